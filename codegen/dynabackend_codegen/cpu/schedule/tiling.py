"""Register tiles: several results of a reduction at once, which share loads and hide latency."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from dynabackend_codegen.cost.work import Estimator, operation_cost
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.ir.expr import Apply, Expr, Load, Reduce, loops_of
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.sizes import is_static, normal
from dynabackend_codegen.ir.traversal import postorder

# Two units, four cycles each, and some slack: fewer operations in a step leave them waiting.
LATENCY = 10
_LOOP_COST = 1.0
_SCALAR_LOAD_COST = 0.25
_ROW_LOAD_COST = 0.4  # each row of a matrix is a stream of its own
_VECTOR_LOAD_COST = 0.5
_TRANSPOSED_ROWS, _RAGGED_TRANSPOSE_COST = 8, 1.1
_RAGGED_WINDOW_COST = 1.25  # the many rows of such a tile also spill, as taps share their pixels
_PANEL_LOAD_COST = 0.8
_UNCACHED_PANEL_COST = 1.2
_MOST_WORK_IN_A_STEP = 160
_MOST_VECTORS = 8
_MOST_ROWS = 14
_MOST_GATHERED_ROWS = 6  # a longer burst of cache misses stalls the arithmetic
_MOST_DOT_ROWS = 4
_MINOR_SHARE = 4
_MOST_ADDRESSES = 8
_LONGEST_CHAINS = 12
_WAYS, _PAGE_BYTES = 8, 4096  # the first cache holds so many lines that are whole pages apart
FIRST_CACHE_BYTES = 32 << 10
_MOST_COPIED_STATE = 4


def copies(unrolled: Iterable[Var], loops: Collection[Var]) -> int:
    return math.prod(var.extent for var in unrolled if var in loops)


def tile_sizes(is_vector: bool) -> range:
    """Return the numbers of steps, or of vectors, that a register tile can have along one loop."""
    return range(1, 1 + (_MOST_VECTORS if is_vector else _MOST_ROWS))


def has_long_code(node: Reduce) -> bool:
    """Return whether a reduction's state is so large that many copies would take LLVM seconds."""
    return bool(node.reducer.may_change) or len(node.initial) > _MOST_COPIED_STATE


def _most_rows(factor: Load, var: Var) -> int:
    """Return how many steps of `var` a tile can read from a factor at full speed."""
    stride = factor.index.stride(var)
    if stride is None or not is_static(step := normal(stride * factor.dtype.itemsize)):
        return _MOST_ADDRESSES  # each needs a register for its address
    return _WAYS if step and not step % _PAGE_BYTES else _MOST_ROWS


def _gathers(factors: Iterable[Expr], var: Var) -> bool:
    """Return whether a factor is computed from rows that an index picks at each step of `var`."""
    nodes = postorder(x for x in factors if not isinstance(x, Load))
    return any(var in x.free for node in nodes if isinstance(node, Load) for x in node.index.values)


@dataclass(frozen=True)
class Tiling:
    tiles: dict[Var, int]
    reusing: list[Var]  # kept variables along which the bulkiest operand stays the same


@dataclass(frozen=True)
class _Step:
    """One step of the loop that some sibling reductions share."""

    reductions: list[Reduce]
    operations: list[Expr]  # the reductions included
    inputs: list[Expr]  # loaded from a buffer or from a thread's own array
    copies: dict[Expr, int]  # of each of those, before any tiling


@dataclass(frozen=True)
class Tiler:
    variables: Sequence[Var]  # those that may be tiled, outermost first
    parallel: Sequence[Var]
    lanes: frozenset[Var]
    width: int
    unrolled: Sequence[Var]
    sizes: Estimator
    host: Host
    streams_panels: bool = False  # its vectors come from the second cache
    converts_rows: bool = False  # each tile does so for itself
    transposes_results: bool = False  # its lanes lie across the memory that it stores to

    def tile(self, reductions: Sequence[Reduce]) -> Tiling:
        """The costliest reduction chooses first; others that matter tile what it leaves."""
        if all(node.free.isdisjoint(self.variables) for node in reductions):
            return Tiling({}, [])
        bodies = {node: _own_nodes(node, {*reductions}) for node in reductions}
        work = {node: self.sizes.work(body) for node, body in bodies.items()}
        main, *others = sorted(reductions, key=lambda node: -work[node])
        first = self._step(main, bodies)
        tiling, lane = self._tile_step(first, {}), next(iter(self.lanes & main.free), None)
        # Siblings share a step, so one of them stands for all.
        steps = {(node.over, self._looped(node)): node for node in reversed(others)}
        others = [node for node in others if node in steps.values()]
        for node in (node for node in others if work[node] * _MINOR_SHARE >= work[main]):
            tiles = tiling.tiles | self._tile_step(self._step(node, bodies), tiling.tiles).tiles
            own = (
                {v: n for v, n in each.items() if v in main.free} for each in (tiling.tiles, tiles)
            )
            times = [self._time(first, each, lane) for each in own]
            if math.isinf(times[0]) or math.isfinite(times[1]):  # or the first would spill
                tiling.tiles.update(tiles)
        return tiling

    def _step(self, reduction: Reduce, bodies: dict[Reduce, list[Expr]]) -> _Step:
        loops = self._looped(reduction)
        siblings = [n for n in bodies if n.over == reduction.over and self._looped(n) == loops]
        body = dict.fromkeys(node for sibling in siblings for node in bodies[sibling])
        # What lacks one of the loops is computed elsewhere, and only loaded here.
        operations = [n for n in body if self._looped(n) == loops and not isinstance(n, Load)]
        own = {*operations}
        operands = dict.fromkeys(x for node in operations for x in node.operands)
        varying = (node for node in operands if not node.free.isdisjoint(reduction.over))
        inputs = [node for node in varying if node not in own]
        counts = {x: copies(self.unrolled, loops_of(x)) for x in (*operations, *inputs)}
        return _Step(siblings, operations, inputs, counts)

    def _tile_step(self, step: _Step, fixed: dict[Var, int]) -> Tiling:
        main, inputs = step.reductions[0], step.inputs
        kept = [var for var in self.variables if var in main.free]
        lane = next((var for var in kept if var in self.lanes), None)
        loads = [node for node in inputs if isinstance(node, Load)]
        streams = [node for node in loads if self._looped(node) == self._looped(main)]
        if lane and any(node.index.stride(lane) not in (0, 1) for node in streams):
            return Tiling({}, [])  # transposing it takes all the registers

        def sharing(nodes: Sequence[Expr]) -> list[Var]:
            return [var for var in kept if any(var not in node.free for node in nodes)]

        bulkiest = max(inputs, key=lambda node: self.sizes.points(node.free), default=main)
        anchors = [node for node in inputs if lane in node.free] or [bulkiest]
        reusing = [var for var in sharing(anchors) if var is not lane]
        others = [var for var in sharing(inputs) if var not in reusing]
        is_matrix = reusing and step.operations == step.reductions
        most = _WAYS if is_matrix else _MOST_DOT_ROWS
        limits = {lane: _MOST_VECTORS} if lane else dict.fromkeys(others[-1:], most)
        for var in reusing[-1:]:
            # Over a symbolic extent, each copy needs a register for its address.
            most = _MOST_ROWS if is_static(var.extent) else _MOST_ADDRESSES
            if lane and self.sizes.extent(lane) > self.width and _gathers(inputs, var):
                most = _MOST_GATHERED_ROWS
            limits[var] = min([most, *(_most_rows(node, var) for node in loads)])
        choices = [[fixed[var]] if var in fixed else range(1, n + 1) for var, n in limits.items()]
        tilings = [dict(zip(limits, sizes, strict=True)) for sizes in itertools.product(*choices)]
        return Tiling(min(tilings, key=lambda tiles: self._time(step, tiles, lane)), reusing)

    def _time(self, step: _Step, tiles: dict[Var, int], lane: Var | None) -> float:
        counts = dict(step.copies)
        for var, size in tiles.items():
            counts |= {node: n * size for node, n in counts.items() if var in node.free}
        count = counts.__getitem__
        main = step.reductions[0]
        arithmetic = sum(operation_cost(node) * count(node) for node in step.operations)
        if has_long_code(main) and count(main) > 2:
            return math.inf
        intermediate = len(step.operations) - len(step.reductions)
        registers = sum(count(n) * self._state_registers(n) for n in step.reductions)
        registers += min(map(count, step.inputs), default=0) + 1
        registers += not lane and any(isinstance(x, Apply) for x in step.inputs)  # to convert in
        registers += min(count(main), intermediate) * 2 + 3 * bool(intermediate)
        if registers > self.host.vector_registers or arithmetic > _MOST_WORK_IN_A_STEP:
            return math.inf
        if self.converts_rows and count(main) > _LONGEST_CHAINS and max(tiles.values()) > _WAYS:
            return math.inf  # its conversions would no longer hide behind the last run's sums
        chain = 1 + arithmetic / count(main) / 3 if intermediate else 1
        time = max(arithmetic, LATENCY * chain if lane else 0, sum(map(count, step.inputs)))
        time += _LOOP_COST + sum(count(node) * self._load_cost(node, step) for node in step.inputs)
        time *= math.prod(self._steps(var, n) for var, n in tiles.items())
        if lane and len(tiles) > 1:
            panel = self.sizes.points(main.over) * tiles[lane] * self.host.vector_bits // 8
            time *= 1 if panel <= self.host.l2_bytes * 0.6 else _UNCACHED_PANEL_COST
        is_ragged = lane and count(main) != _TRANSPOSED_ROWS * tiles.get(lane, 1)
        if is_ragged and self.transposes_results:
            if len(main.over) <= 1 + self.converts_rows:
                time *= _RAGGED_TRANSPOSE_COST
            elif self.width > _TRANSPOSED_ROWS:  # narrower vectors leave no room for such a tile
                time *= _RAGGED_WINDOW_COST
        # With few tiles in all, some thread is left waiting for the last one.
        shares = math.prod(self._steps(var, tiles.get(var, 1)) for var in self.parallel)
        return time * (1 + 1 / shares)

    def _load_cost(self, node: Expr, step: _Step) -> float:
        if self.lanes.isdisjoint(node.free):
            is_matrix = self.streams_panels and len(step.reductions[0].over) == 1
            is_row = is_matrix and not self.transposes_results
            cost = _ROW_LOAD_COST if is_row else _SCALAR_LOAD_COST
            return cost + _SCALAR_LOAD_COST * self.converts_rows
        # With lanes on the terms, the smaller factor streams past each tile of the larger.
        sizes = [self.sizes.points(x.free) * x.dtype.itemsize for x in (node, *step.inputs)]
        streams = FIRST_CACHE_BYTES < sizes[0] < max(sizes)
        streams &= not self.lanes.isdisjoint(step.reductions[0].over)
        return _PANEL_LOAD_COST if self.streams_panels or streams else _VECTOR_LOAD_COST

    def _state_registers(self, node: Reduce) -> int:
        """Siblings share a running maximum. Beside float32, 64-bit lanes take two registers."""
        if node.shares_state:  # such a state is seldom in registers
            return 0
        state = node.initial[1:] if node.reducer.rescaled_by else node.initial
        return sum(math.ceil(self.width * x.dtype.bits / self.host.vector_bits) for x in state)

    def _looped(self, node: Expr) -> frozenset[Var]:
        return loops_of(node).difference(self.unrolled)

    def _steps(self, var: Var, tile: int) -> int:
        step = tile * (self.width if var in self.lanes else 1)
        return max(1, math.ceil(self.sizes.extent(var) / step))


def _own_nodes(reduction: Reduce, others: Collection[Reduce]) -> list[Expr]:
    """What its loops compute, without the reductions that are nested in them."""
    return postorder([reduction], lambda node: node is not reduction and node in others)
