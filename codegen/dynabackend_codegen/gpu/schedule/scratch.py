"""Memory through which one stage hands values to a later one."""

from __future__ import annotations

from collections.abc import Sequence

from dynabackend_codegen.ir import expr as ir
from dynabackend_codegen.ir.dtypes import F32, I32, DType
from dynabackend_codegen.ir.expr import Buffer, Expr, Reduce
from dynabackend_codegen.ir.index import Var, flatten
from dynabackend_codegen.ir.kernel import Nest, Store, StoreMode
from dynabackend_codegen.ir.sizes import Size, normal, product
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

        finished: dict[Expr, Expr] = {n: merged_from_parts(n, parts, partial) for n in nodes}
        return [store for store, _ in saved.values()], finished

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
