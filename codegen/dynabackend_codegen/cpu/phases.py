"""Cuts a nest into phases, in each of which threads can work without meeting.

Most nests are one phase. A reduction that runs across the threads' rows is done for fixed chunks
of them, and a later phase combines the chunks. Their number depends on sizes alone, so results do
not depend on the number of threads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.work import MEMORY_ACCESS_COST, PARALLEL_WORK, Estimator
from dynabackend_codegen.index import Var, flatten, in_order
from dynabackend_codegen.ir import Buffer, Expr, Fold, Load, Reduce, Scan, load, loops_of
from dynabackend_codegen.kernel import Nest, Store
from dynabackend_codegen.sizes import Size, is_static, product
from dynabackend_codegen.traversal import Rewriter, postorder

_FEWEST_ROWS = 8
_MOST_CHUNKS = 64
_MOST_PARTIAL_RESULTS = 1 << 21
# Accumulators for this many columns fit in registers.
_REGISTER_COLUMNS = 128


@dataclass(frozen=True)
class Phase:
    """Threads share out the `rows` of `nest`, which all of its stores have and no reduction binds.

    `lead` is a reduced variable that should be the outermost loop within a row, so that memory
    is read in order. If there is a `chunk`, it is the last row, and stands for a range of `lead`.
    """

    nest: Nest
    lead: Var | None = None
    chunk: Var | None = None


class Splitter:
    def __init__(self, sizes: Estimator, host: Host) -> None:
        self._sizes = sizes
        self._host = host
        self._chunks: set[Var] = set()
        self.temporaries: dict[Buffer, Size] = {}  # with their lengths

    def phases(self, nest: Nest) -> list[Phase]:
        return _with_repeats_ordered(self._split(nest))

    def _split(self, nest: Nest) -> list[Phase]:
        sizes = self._sizes
        stored = sum(sizes.points(store.over) for store in nest.stores) * MEMORY_ACCESS_COST
        is_fixed = all(is_static(var.extent) for var in nest.variables)
        if is_fixed and sizes.work(nest.nodes) + stored < PARALLEL_WORK:
            return [Phase(replace(nest, rows=()))]
        if any(s.colliding for s in nest.stores) or any(isinstance(n, Scan) for n in nest.nodes):
            (store,) = nest.stores
            bound = {var for node in nest.nodes if isinstance(node, Reduce) for var in node.over}
            apart = set(nest.rows) - bound - set(store.colliding)
            return [Phase(replace(nest, rows=tuple(takewhile(apart.__contains__, store.over))))]
        rows, lead = self._choose_rows(nest)
        if lead is None or sizes.points(rows) >= _FEWEST_ROWS:
            return self._peel(nest, rows, lead, chunked=False)
        return self._peel(nest, rows, lead, chunked=True)

    def _choose_rows(self, nest: Nest) -> tuple[tuple[Var, ...], Var | None]:
        sizes, rows = self._sizes, nest.rows
        reductions = [
            node
            for node in nest.nodes
            if isinstance(node, Reduce)
            and node.over
            and not node.ordered
            and self._chunks.isdisjoint(node.over)
        ]
        crossing = [node for node in reductions if not set(rows).isdisjoint(node.over)]
        if crossing:
            kept = tuple(takewhile(lambda var: all(var in node.free for node in crossing), rows))
            return kept, self._lead([var for var in rows if any(var in n.over for n in crossing)])
        outermost = [node for node in reductions if node.free <= set(rows)]
        if not outermost:
            widest = max((store.over for store in nest.stores), key=sizes.points)
            return (widest if sizes.points(rows) < _FEWEST_ROWS and not reductions else rows), None
        main = max(outermost, key=lambda node: sizes.work(postorder([node])))
        lead = self._lead(main.over)
        for node in postorder([main]):
            if isinstance(node, Load) and node.free >= loops_of(main):
                step = abs(sizes.size(node.index.stride(lead) or 0))
                columns = [v for v in rows if 0 < abs(sizes.size(node.index.stride(v) or 0)) < step]
                batch = tuple(takewhile(lambda var: var not in columns, rows))
                is_wide = sizes.points(columns) > _REGISTER_COLUMNS
                is_tall = (
                    sizes.points([lead, *columns]) * node.dtype.itemsize > self._host.l2_bytes // 2
                )
                if (
                    columns
                    and is_tall
                    and sizes.extent(lead) > 2 * _FEWEST_ROWS
                    and (is_wide or sizes.points(batch) < _FEWEST_ROWS)
                ):
                    return batch, lead
        is_long = sizes.extent(lead) >= _FEWEST_ROWS or not is_static(lead.extent)
        if sizes.points(rows) < _FEWEST_ROWS and is_long:
            return (), lead
        return rows, None

    def _lead(self, variables: Sequence[Var]) -> Var:
        long = [var for var in variables if self._sizes.extent(var) >= _MOST_CHUNKS]
        return long[0] if long else max(variables, key=self._sizes.extent)

    def _peel(
        self, nest: Nest, rows: tuple[Var, ...], lead: Var | None, chunked: bool
    ) -> list[Phase]:
        """Takes out, innermost first, the reductions that no single row can finish."""
        split = {*rows, lead} if chunked and lead else set(rows)
        in_place = nest.updated_in_place
        stores, phases = list(nest.stores), []
        while True:
            ready, blocked = self._first_foreign(stores, split)
            if not ready:
                break
            replaced: dict[Expr, Expr] = {}
            across = [
                node
                for node in ready
                if chunked and lead in node.over and not node.ordered and node.free.issuperset(rows)
            ]
            if across:
                assert lead is not None
                along = [
                    store
                    for store in stores
                    if split.issubset(store.over)
                    and blocked.isdisjoint(store.operands)
                    and store.buffer not in in_place
                ]
                stores = [store for store in stores if store not in along]
                phase, replaced = self._chunked_phase(across, along, stores, rows, lead)
                phases.append(phase)
            apart: list[Store] = []
            replaced |= {
                n: self._stored(n, in_order(n.free), apart) for n in ready if n not in across
            }
            phases += self._by_loops(apart)
            rewriter = Rewriter(replaced=replaced)
            stores = [store.rewritten(rewriter) for store in stores]

        whole = tuple(store for store in stores if split.issubset(store.over))
        rest = self._by_loops([store for store in stores if store not in whole])
        last_rows, last_lead = ((*rows, lead), None) if chunked and lead else (rows, lead)
        last = [Phase(Nest(whole, last_rows), last_lead)] if whole else []
        updates_first = any(store.buffer in in_place for store in whole)
        tail = rest + last if updates_first else last + rest
        return phases + sorted(tail, key=lambda p: any(s.buffer in in_place for s in p.nest.stores))

    def _first_foreign(
        self, stores: Sequence[Store], split: set[Var]
    ) -> tuple[list[Reduce], set[Expr]]:
        """The innermost reductions that no row can finish, and all that waits for them."""

        def is_foreign(node: Reduce) -> bool:
            return not node.free >= split and (
                not split.isdisjoint(node.over)
                or self._sizes.work(postorder([node])) > PARALLEL_WORK
            )

        ready: list[Reduce] = []
        blocked: set[Expr] = set()
        for node in Nest(tuple(stores), ()).nodes:
            if not blocked.isdisjoint(node.operands):
                blocked.add(node)
            elif isinstance(node, Reduce) and is_foreign(node):
                ready.append(node)
                blocked.add(node)
        return ready, blocked

    def _chunked_phase(
        self,
        reductions: list[Reduce],
        along: list[Store],
        later: list[Store],
        rows: tuple[Var, ...],
        lead: Var,
    ) -> tuple[Phase, dict[Expr, Expr]]:
        """For `along` and chunks of the reductions; and what stands for its results in `later`."""
        chunk = self._chunk(lead, reductions)
        partials: list[Store] = []
        replaced: dict[Expr, Expr] = {n: self._in_chunks(n, chunk, partials) for n in reductions}
        # A row's own reductions are kept for later phases rather than done again.
        done = set(postorder(reductions))
        for node in postorder((x for s in later for x in s.operands), replaced.__contains__):
            if node in done and isinstance(node, Reduce) and node.free == {*rows, lead}:
                replaced[node] = self._stored(node, [*rows, lead], along)
        nest = Nest((*along, *dict.fromkeys(partials)), (*rows, chunk))
        return Phase(nest, lead, chunk), replaced

    def _by_loops(self, stores: Sequence[Store]) -> list[Phase]:
        groups: dict[frozenset[Var], list[Store]] = {}
        for store in stores:
            groups.setdefault(frozenset(store.over), []).append(store)
        return [
            p for group in groups.values() for p in self._split(Nest(tuple(group), group[0].over))
        ]

    def _chunk(self, lead: Var, reductions: Sequence[Reduce]) -> Var:
        extent = self._sizes.extent(lead)
        results = sum(self._sizes.points(node.free) for node in reductions)
        most = max(_FEWEST_ROWS, _MOST_PARTIAL_RESULTS // max(results, 1))
        count = min(_MOST_CHUNKS, most, max(extent // 128, min(extent, _FEWEST_ROWS), 2))
        chunk = Var(1 << count.bit_length() - 1, "chunk")
        self._chunks.add(chunk)
        return chunk

    def _in_chunks(self, node: Reduce, chunk: Var, partials: list[Store]) -> Reduce:
        """The same value from the results of chunks. Adds the stores of those to `partials`."""
        fold, parts = Fold.SUM if node.fold is Fold.DOT else node.fold, [node]
        guide = {Fold.ARGMAX: Fold.MAX, Fold.ARGMIN: Fold.MIN, Fold.EXPSUM: Fold.PEAK}.get(fold)
        if guide:
            parts.insert(0, Reduce(guide, node.over, node.args[:1], False))
        loops = [chunk, *in_order(node.free)]
        return Reduce(fold, (chunk,), tuple(self._stored(p, loops, partials) for p in parts), False)

    def _stored(self, value: Expr, loops: Sequence[Var], stores: list[Store]) -> Expr:
        """A load of `value` from a new temporary, unless one of `stores` holds it already."""
        for store in stores:
            if store.value is value and store.over == tuple(loops):
                return load(store.buffer, store.index)
        buffer = Buffer(f"partial{len(self.temporaries)}", value.dtype)
        extents = [var.extent for var in loops]
        self.temporaries[buffer] = product(extents)
        index = flatten([var.index for var in loops], extents)
        stores.append(Store(buffer, index, value, tuple(loops)))
        return load(buffer, index)


def _with_repeats_ordered(phases: list[Phase]) -> list[Phase]:
    """A reduction that several phases compute must have the same bits in each."""
    counts = Counter(n for phase in phases for n in phase.nest.nodes if isinstance(n, Reduce))
    repeated = {(node.fold, node.over) for node, count in counts.items() if count > 1}
    repeated -= {
        (n.fold, n.over)
        for p in phases
        for n in p.nest.nodes
        if isinstance(n, Reduce) and p.lead in n.over
    }
    if not repeated:
        return phases

    def order(node: Expr) -> Expr:
        is_repeated = isinstance(node, Reduce) and (node.fold, node.over) in repeated
        return Reduce(node.fold, node.over, node.args, True) if is_repeated else node  # type: ignore[attr-defined]

    rewriter = Rewriter(after=order)
    return [replace(phase, nest=phase.nest.rewritten(rewriter)) for phase in phases]
