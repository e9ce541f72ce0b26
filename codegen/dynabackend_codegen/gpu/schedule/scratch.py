"""Memory through which one stage hands values to a later one."""

from __future__ import annotations

from collections.abc import Sequence

from dynabackend_codegen.ir import expr as ir
from dynabackend_codegen.ir.dtypes import F32, I32, DType
from dynabackend_codegen.ir.expr import Buffer, Expr, Reduce, State, family_of
from dynabackend_codegen.ir.index import Var, as_index, flatten
from dynabackend_codegen.ir.kernel import Nest, Store, StoreMode
from dynabackend_codegen.ir.reducers import part_of
from dynabackend_codegen.ir.sizes import Size, normal, product
from dynabackend_codegen.ir.top_k import ranked
from dynabackend_codegen.passes.split_reduction import merged_from_parts


class Scratch:
    """Allots buffers, and builds the stores that fill them and the values that read them."""

    def __init__(self) -> None:
        self.lengths: dict[Buffer, Size] = {}

    def save(self, value: Expr, over: Sequence[Var], role: str = "saved") -> tuple[Store, Expr]:
        """Return a store of `value` to a new buffer over `over`, and the load that reads it."""
        shape = [var.extent for var in over]
        buffer = self._allot(role, value.dtype, product(shape))
        index = flatten([var.index for var in over], shape)
        return Store(buffer, index, value, tuple(over)), ir.load(buffer, index)

    def save_partials(
        self, nodes: Sequence[Reduce], parts: Sequence[Var], order: Sequence[Var]
    ) -> tuple[list[Store], dict[Expr, Expr]]:
        """Return stores of the partial results of `nodes`, and reductions that merge them."""
        saved: dict[Expr, tuple[Store, Expr]] = {}

        def partial(node: Reduce) -> Expr:
            if node not in saved:
                over = [*parts, *(var for var in order if var in node.free)]
                saved[node] = self.save(node, over, "partial")
            return saved[node][1]

        finished: dict[Expr, Expr] = {}
        stores: list[Store] = []
        states: dict[Reduce, State] = {}
        for node in nodes:
            if not ranks_kept(node):
                finished[node] = merged_from_parts(node, parts, partial)
                continue
            if (family := family_of(node)) not in states:
                states[family] = self._merged_ranks(family, parts, order, stores)
            finished[node] = node.reducer.finish(states[family])
        return stores + [store for store, _ in saved.values()], finished

    def _merged_ranks(
        self, node: Reduce, parts: Sequence[Var], order: Sequence[Var], stores: list[Store]
    ) -> State:
        """Store each part's best keys and positions in a row, and return the best of all rows."""
        count, rank = ranks_kept(node), Var(ranks_kept(node), "rank")
        over = (*(var for var in order if var in node.free), *parts)
        shape = [var.extent for var in (*over, rank)]
        first = flatten([*(var.index for var in over), as_index(0)], shape)
        terms = []
        for side in (0, count):
            buffer = self._allot("partial", node.initial[side].dtype, product(shape))
            for n in range(count):
                entry = Reduce(part_of(node.reducer, side + n), node.over, node.args, False)
                stores.append(Store(buffer, first + n, entry, over))
            terms.append(ir.load(buffer, first + rank.index))
        keys, places = ranked(count, True, terms[0].dtype)
        return tuple(Reduce(each, (*parts, rank), tuple(terms), False) for each in (*keys, *places))

    def widen_additions(self, nest: Nest) -> list[Nest]:
        """Rewrite atomic additions to narrow elements so that they work on 32-bit copies.

        Hardware has none for small integers, and those for half floats round at every term.
        """
        before, during, after = [], [], []
        for store in nest.stores:
            dtype, index, over = store.buffer.dtype, store.index, store.over
            if store.mode is not StoreMode.ADD or dtype.itemsize >= 4:
                during.append(store)
                continue
            bounds = index.bounds()
            if bounds is None:
                raise NotImplementedError(f"cannot bound the elements of {store.buffer.name}")
            wide = self._allot("sums", F32 if dtype.is_float else I32, normal(bounds[1] + 1))
            old, new = ir.load(store.buffer, index), ir.load(wide, index)
            indexing = tuple(var for var in over if var in index.free)
            before.append(Store(wide, index, old.to(wide.dtype), indexing, StoreMode.LAST_WINS))
            during.append(Store(wide, index, store.value.to(wide.dtype), over, StoreMode.ADD))
            after.append(Store(store.buffer, index, new.to(dtype), indexing, StoreMode.LAST_WINS))
        return [Nest(tuple(stores), nest.parallel) for stores in (before, during, after) if stores]

    def _allot(self, role: str, dtype: DType, length: Size) -> Buffer:
        buffer = Buffer(f"{role}{len(self.lengths)}", dtype)
        self.lengths[buffer] = length
        return buffer


def ranks_kept(node: Reduce) -> int:
    """Return how many of the best terms `node` keeps, or 0 if it is no top-k reduction."""
    count, family = len(node.initial) // 2, node.reducer.family or node.reducer
    if not count or len(node.args) != 2 or family.absorb is None:
        return 0
    families = (
        ranked(count, largest, node.args[0].dtype)[0][0].family for largest in (True, False)
    )
    return count if family in families else 0
