"""Chooses how a phase runs: which loops are vectors, which vanish into registers, which are tiled."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.phases import Phase
from dynabackend_codegen.cpu.work import Estimator, loops_of, operation_cost
from dynabackend_codegen.dtypes import F64
from dynabackend_codegen.index import Index, Var
from dynabackend_codegen.ir import Apply, Expr, Fold, Load, Reduce, Scan
from dynabackend_codegen.sizes import is_static
from dynabackend_codegen.traversal import postorder

SHORT_EXTENT = 8
# Up to this stride, a vector is picked out of neighbouring ones rather than gathered.
LONGEST_SHUFFLED_STRIDE = 4
# These folds can accumulate in memory, so their loops may be in any order.
STREAMING_FOLDS = (Fold.SUM, Fold.DOT, Fold.PROD, Fold.MAX, Fold.MIN)

_MOST_COPIES = 32
_MOST_UNROLLED_NODES = 2000
_ACROSS_LANES_COST = 12
_TRANSPOSE_COST = 6
_GATHER_COST = 24
_STREAMED_ROWS = 4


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


def access_cost(index: Index, lane: Var | None) -> float:
    """Of one vector of elements at `index`."""
    stride = 0 if lane is None else index.stride(lane)
    if stride in (0, 1):
        return 1
    if is_static(stride) and abs(stride) <= LONGEST_SHUFFLED_STRIDE:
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
        tiles = self._tile_main_reduction(rows, lanes, unrolled)
        if not tiles:
            tiles = self._tile_transposes(lanes, unrolled)
        tiles = {var: tile for var, tile in tiles.items() if tile > 1 and var not in self.stepwise}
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
                cost = access_cost(node.index, lane_of(node.free, lanes))
            else:
                cost = operation_cost(node)
            total += cost * self._steps(loops_of(node), lanes)
            if isinstance(node, Reduce) and not lanes.isdisjoint(node.over):
                total += _ACROSS_LANES_COST * self._steps(node.free, lanes)
        for store in self.nest.stores:
            total += access_cost(store.index, lane_of(store.over, lanes)) * self._steps(
                store.over, lanes
            )
        return total * max(1, 2 / self._steps(self.nest.rows, lanes)) if self.nest.rows else total

    def _choose_unrolled(self, lanes: frozenset[Var]) -> tuple[Var, ...]:
        nest, chosen = self.nest, list[Var]()
        barred = lanes | self.stepwise | {self.phase.lead}
        candidates = [var for var in nest.variables if _is_short(var) and var not in barred]
        contiguous = {contiguous_variable(store.index) for store in nest.stores}
        for var in sorted(candidates, key=lambda var: var in nest.rows):
            trial = [*chosen, var]
            if not any(var in node.over for node in self.reductions) or var in nest.rows:
                shares_work = any(
                    var not in n.free and n.free and isinstance(n, Apply) for n in nest.nodes
                )
                others = [row for row in nest.rows if row not in trial]
                starves_threads = var in nest.rows and self._steps(others, lanes) < SHORT_EXTENT
                if starves_threads or not (shares_work or var in contiguous):
                    continue
            copies = [_copies(trial, loops_of(node)) for node in nest.nodes]
            if max(copies, default=1) <= _MOST_COPIES and sum(copies) <= _MOST_UNROLLED_NODES:
                chosen = trial
        return tuple(chosen)

    def _tile_main_reduction(
        self, rows: list[Var], lanes: frozenset[Var], unrolled: tuple[Var, ...]
    ) -> dict[Var, int]:
        """Keeps several results in registers, so that they share loads and hide latency.

        Moves the rows that reuse a vector operand inside the loop that loads it.
        """
        looped = [node for node in self.reductions if not set(node.over) <= set(unrolled)]
        if not looped:
            return {}
        bodies = {node: _own_nodes(node, looped) for node in looped}
        main = max(looped, key=lambda node: self.sizes.work(bodies[node]))
        lane, lead = lane_of(loops_of(main), lanes), self.phase.lead
        if lead and any(lead in n.over and n.free - {*rows, *unrolled} for n in looped):
            return {lead: _STREAMED_ROWS}
        inner = [
            node for node in bodies[main] if node is main or not node.free.isdisjoint(main.over)
        ]
        inputs = [
            n for n in inner if isinstance(n, Load | Reduce) and n is not main and lane in n.free
        ]
        kept = [
            v for v in self.nest.variables if v in main.free and v not in unrolled and v is not lane
        ]
        sharing = [var for var in kept if any(var not in node.free for node in inputs)]
        sharing = [
            var for var in sharing if var not in self.stepwise and not _in_condition(var, inner)
        ] or sharing
        siblings = [node for node in looped if node.over == main.over]
        accumulators = sum(_copies(unrolled, node.free) for node in siblings)
        cost = sum(
            operation_cost(n) * _copies(unrolled, loops_of(n))
            for n in inner
            if not isinstance(n, Load)
        )
        registers = self.host.vector_registers
        budget = (
            registers * 3 // 4 if cost == 1 else registers // 2 if cost <= 4 else registers // 4
        )
        budget = max(1, min(budget // accumulators, int(160 // cost)))
        if lane is None or lane in main.over:
            return (
                {sharing[-1]: self._even_tile(sharing[-1], min(budget, 4), lanes)}
                if sharing
                else {}
            )
        if not sharing:
            return {lane: self._even_tile(lane, min(budget, 8 if cost <= 4 else 4), lanes)}
        vectors = self._even_tile(lane, min(4 if registers > 16 else 2, budget), lanes)
        if lane in rows and all(lane in node.free for node in self.reductions):
            reusing = [var for var in rows if var in sharing]
            rows[:] = [var for var in rows if var not in reusing] + reusing
        return {
            lane: vectors,
            sharing[-1]: self._even_tile(sharing[-1], min(budget // vectors, 12), lanes),
        }

    def _even_tile(self, var: Var, most: int, lanes: frozenset[Var]) -> int:
        """A large tile that wastes little on the last step and leaves threads enough to share."""
        steps = self._steps([var], lanes)
        if var in self.nest.rows:
            most = min(most, max(1, self._steps(self.nest.rows, lanes) // 2))
        most = max(1, min(most, steps))
        if not is_static(var.extent):
            return most
        # A smaller tile loads more for each result.
        return min(range(most, 0, -1), key=lambda tile: -(-steps // tile) * (tile + 0.4))

    def _tile_transposes(self, lanes: frozenset[Var], unrolled: tuple[Var, ...]) -> dict[Var, int]:
        """Whole cache lines of an operand that lies across the lanes are read at once."""
        accesses = [(node.index, node.free) for node in self.nest.nodes if isinstance(node, Load)]
        accesses += [(store.index, frozenset(store.over)) for store in self.nest.stores]
        for index, loops in accesses:
            var = contiguous_variable(index)
            is_across = access_cost(index, lane_of(loops, lanes)) == _TRANSPOSE_COST
            if var and var not in unrolled and is_across and loops >= self.domains[0]:
                copies = max(1, _MOST_UNROLLED_NODES // len(self.nest.nodes))
                return {var: min(self.width, self.sizes.extent(var), copies)}
        return {}


def _is_short(var: Var) -> bool:
    return is_static(var.extent) and 0 < var.extent <= SHORT_EXTENT


def _copies(unrolled: Iterable[Var], loops: frozenset[Var]) -> int:
    return math.prod(var.extent for var in unrolled if var in loops)


def _own_nodes(reduction: Reduce, others: list[Reduce]) -> list[Expr]:
    """What its loop computes, with the reductions nested in it but not their insides."""
    nodes = postorder([reduction], lambda node: node is not reduction and node in others)
    nested = dict.fromkeys(
        operand for node in nodes for operand in node.operands if operand in others
    )
    return [*nodes, *nested]


def _in_condition(var: Var, nodes: list[Expr]) -> bool:
    return any(isinstance(n, Load) and var in n.mask.free for n in nodes)
