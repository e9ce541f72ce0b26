"""Chooses how a phase runs: which loops are vectors, which are unrolled and which are tiled."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.phases import Phase
from dynabackend_codegen.cpu.tiling import Tiler, Tiling, copies
from dynabackend_codegen.cpu.work import Estimator, operation_cost
from dynabackend_codegen.dtypes import F64
from dynabackend_codegen.index import Index, Var
from dynabackend_codegen.ir import Apply, Fold, Load, Reduce, Scan, loops_of
from dynabackend_codegen.sizes import Size, is_static

SHORT_EXTENT = 8

_LONGEST_SHUFFLED_STRIDE = 4
_MOST_COPIES = 32
_MOST_UNROLLED_NODES = 2000
_ACROSS_LANES_COST = 12
# A tile of products that broadcasts neither factor loads whole vectors on both of its sides.
_LANES_ON_TERMS_COST = 0.15
_LANES_ON_BATCH_COST = 0.5
_HIDDEN_LOAD_COST = 0.9  # plain loads run beside the arithmetic
_TRANSPOSE_COST = 6
_GATHER_COST = 24
_STREAMED_ROWS = 4
_MINOR_STORE = 16  # a store this many times smaller than all of them has no say in the schedule


@dataclass(frozen=True)
class Schedule:
    """`rows` are shared among threads, outermost first. No value depends on two `lanes`.

    An `unrolled` variable has no loop: values that depend on it exist once for each of its steps.
    `tiles` does the same for several steps (or vectors) at a time of a loop that holds others.
    """

    rows: tuple[Var, ...]
    lanes: frozenset[Var]
    width: int
    unrolled: tuple[Var, ...]
    tiles: Mapping[Var, int]

    def __str__(self) -> str:
        lanes = sorted(var.name for var in self.lanes)
        return (
            f"threads over {list(self.rows)}, {self.width} lanes on [{', '.join(lanes)}], "
            f"unrolled {list(self.unrolled)}, tiles {dict(self.tiles)}"
        )


def is_near(stride: Size) -> bool:
    """Whether lanes this far apart are picked out of neighbouring vectors, and not gathered."""
    return is_static(stride) and abs(stride) <= _LONGEST_SHUFFLED_STRIDE


def access_cost(index: Index, lane: Var | None) -> float:
    """Of one vector of elements at `index`."""
    stride = 0 if lane is None else index.stride(lane)
    if stride in (0, 1):
        return 1
    if is_near(stride):
        return 2 * abs(stride)
    return _TRANSPOSE_COST if stride is not None and contiguous_variable(index) else _GATHER_COST


def contiguous_variable(index: Index) -> Var | None:
    return next((v for v, _ in index.terms if isinstance(v, Var) and index.stride(v) == 1), None)


def lane_of(variables: Iterable[Var], lanes: frozenset[Var]) -> Var | None:
    return next(iter(lanes.intersection(variables)), None)


def choose_schedule(phase: Phase, sizes: Estimator, host: Host) -> Schedule:
    return _Scheduler(phase, sizes, host).run()


class _Scheduler:
    def __init__(self, phase: Phase, sizes: Estimator, host: Host) -> None:
        self.phase = phase
        self.nest = nest = phase.nest
        self.sizes = sizes
        self.host = host
        floats = {
            node.dtype for node in nest.nodes if isinstance(node, Load) and node.dtype.is_float
        }
        self.width = host.vector_bits // (64 if floats == {F64} else 32)
        self.reductions = [node for node in nest.nodes if isinstance(node, Reduce)]
        domains = [frozenset(store.over) for store in nest.stores] + [
            *map(loops_of, self.reductions)
        ]
        self.domains = sorted(dict.fromkeys(domains), key=lambda loops: -sizes.points(loops))
        # Loops whose steps must run one at a time, in order.
        self.stepwise = {node.along for node in nest.nodes if isinstance(node, Scan)}
        self.stepwise.update(var for store in nest.stores for var in store.colliding)
        self.stepwise.update(v for n in self.reductions if n.ordered and n.over[1:] for v in n.over)
        self.stepwise.update([phase.chunk] if phase.chunk else [])

    def run(self) -> Schedule:
        lanes = self._choose_lanes()
        unrolled = self._choose_unrolled(lanes)
        rows = [var for var in self.nest.rows if var not in unrolled]
        tiling = self._tile_reductions(rows, lanes, unrolled)
        # An operand is packed, or at least cached, once for all the rows that reuse it.
        if all(node.free.issuperset(rows) for node in self.reductions):
            rows.sort(key=tiling.reusing.__contains__)
        tiles = {var: tile for var, tile in tiling.tiles.items() if tile > 1}
        tiles = self._tile_transposes(lanes, unrolled) | tiles
        return Schedule(tuple(rows), lanes, self.width, unrolled, tiles)

    def _choose_lanes(self) -> frozenset[Var]:
        barred = self.stepwise | {var for n in self.reductions if n.ordered for var in n.over}
        for node in self.reductions:
            columns = node.free.difference(self.nest.rows)
            if self.phase.lead in node.over and any(not _is_short(var) for var in columns):
                barred.update(node.over)
        allowed = [var for var in self.nest.variables if var not in barred]

        def fits(var: Var, lanes: frozenset[Var]) -> bool:
            return all(lanes.isdisjoint(loops) for loops in self.domains if var in loops)

        def completed(lanes: frozenset[Var]) -> frozenset[Var]:
            for loops in self.domains:
                choices = [lanes | {var} for var in allowed if var in loops and fits(var, lanes)]
                lanes = min([lanes, *choices], key=self._cost) if choices else lanes
            return lanes

        starts = [frozenset([var]) for var in reversed(allowed)]
        return min([*dict.fromkeys(map(completed, starts)), frozenset()], key=self._cost)

    def _steps(self, loops: Iterable[Var], lanes: frozenset[Var]) -> int:
        extent, width = self.sizes.extent, self.width
        return math.prod(-(-extent(var) // width) if var in lanes else extent(var) for var in loops)

    def _cost(self, lanes: frozenset[Var]) -> float:
        total = 0.0
        for node in self.nest.nodes:
            if isinstance(node, Load):
                cost = access_cost(node.index, lane_of(node.free, lanes)) - _HIDDEN_LOAD_COST
            else:
                cost = operation_cost(node)
            total += cost * self._steps(loops_of(node), lanes)
            if isinstance(node, Reduce) and not lanes.isdisjoint(node.over):
                total += _ACROSS_LANES_COST * self._steps(node.free, lanes)
            if isinstance(node, Reduce) and len(node.args) > 1 and len(node.free) > 1:
                is_unshared = all(not lanes.isdisjoint(arg.free) for arg in node.args)
                weight = (
                    _LANES_ON_BATCH_COST if lanes.isdisjoint(node.over) else _LANES_ON_TERMS_COST
                )
                waste = is_unshared * weight + self._ragged_share(node.free & lanes)
                total += waste * self._steps(loops_of(node), lanes)
        for store in self.nest.stores:
            total += access_cost(store.index, lane_of(store.over, lanes)) * self._steps(
                store.over, lanes
            )
        return total * max(1, 2 / self._steps(self.nest.rows, lanes)) if self.nest.rows else total

    def _ragged_share(self, lane: frozenset[Var]) -> float:
        """The work that is added when a product's vectors do not make whole tiles."""
        vectors = self._steps(lane, lane)
        widest = self.host.vector_registers // 5
        return min(-vectors % tile for tile in range(2, widest + 1)) / vectors if vectors > 1 else 0

    def _choose_unrolled(self, lanes: frozenset[Var]) -> tuple[Var, ...]:
        nest, chosen = self.nest, list[Var]()
        barred = lanes | self.stepwise | {self.phase.lead}
        # A reduction loses all of its loops or none, since it would take too many loads at once.
        groups = [node.over for node in self.reductions]
        barred |= {v for over in groups if not all(map(_is_short, over)) for v in over}
        groups += [(var,) for var in nest.variables if self._gains_by_unrolling(var, lanes)]
        for group in groups:
            trial = list(dict.fromkeys([*chosen, *group]))
            if all(_is_short(var) and var not in barred for var in group):
                counts = [copies(trial, loops_of(node)) for node in nest.nodes]
                if max(counts, default=1) <= _MOST_COPIES and sum(counts) <= _MOST_UNROLLED_NODES:
                    chosen = trial
        return tuple(chosen)

    def _gains_by_unrolling(self, var: Var, lanes: frozenset[Var]) -> bool:
        """Whether its steps share most of their work, or lie side by side in memory."""
        nest = self.nest
        others = [row for row in nest.rows if row is not var]
        if not _is_short(var) or (var in nest.rows and self._steps(others, lanes) < SHORT_EXTENT):
            return False
        largest = next(loops for loops in self.domains if var in loops)
        if any(isinstance(node, Apply) and node.free == largest - {var} for node in nest.nodes):
            return True
        is_accumulated = any(var in n.free and n.fold is Fold.DOT for n in self.reductions)
        if is_accumulated and 2 * var.extent + 3 > self.host.vector_registers:
            return False  # it would leave no room for a tile of two vectors
        stored = sum(self.sizes.points(store.over) for store in nest.stores)
        return any(
            contiguous_variable(store.index) is var
            and self.sizes.points(store.over) * _MINOR_STORE > stored
            for store in nest.stores
        )

    def _tile_reductions(
        self, rows: list[Var], lanes: frozenset[Var], unrolled: tuple[Var, ...]
    ) -> Tiling:
        looped = [node for node in self.reductions if not set(node.over) <= set(unrolled)]
        lead = self.phase.lead
        if any(lead in node.over and node.free - {*rows, *unrolled} for node in looped):
            assert lead is not None
            return Tiling({lead: _STREAMED_ROWS}, [])
        if not looped:
            return Tiling({}, [])
        free = [var for var in self.nest.variables if var not in (*unrolled, *self.stepwise)]
        return Tiler(free, rows, lanes, self.width, unrolled, self.sizes, self.host).tile(looped)

    def _tile_transposes(self, lanes: frozenset[Var], unrolled: tuple[Var, ...]) -> dict[Var, int]:
        """Whole cache lines of an operand that lies across the lanes are read at once."""
        accesses = [(node.index, node.free) for node in self.nest.nodes if isinstance(node, Load)]
        accesses += [(store.index, frozenset(store.over)) for store in self.nest.stores]
        for index, loops in accesses:
            var = contiguous_variable(index)
            is_across = access_cost(index, lane_of(loops, lanes)) == _TRANSPOSE_COST
            if (
                var
                and var not in (*unrolled, *self.stepwise)
                and is_across
                and loops >= self.domains[0]
            ):
                most = max(1, _MOST_UNROLLED_NODES // len(self.nest.nodes))
                return {var: max(1, min(self.width, self.sizes.extent(var), most))}
        return {}


def _is_short(var: Var) -> bool:
    return is_static(var.extent) and 0 < var.extent <= SHORT_EXTENT
