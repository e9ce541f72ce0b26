"""Maps the loops of a stage to threads, vector lanes and registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import partial

from dynabackend_codegen.cost.access import (
    GATHER_COST,
    TRANSPOSE_COST,
    access_cost,
    adjacent_variable,
    contiguous_variable,
    is_near,
    store_cost,
)
from dynabackend_codegen.cost.work import operation_cost
from dynabackend_codegen.cpu.schedule.setting import Setting
from dynabackend_codegen.cpu.schedule.stage import Stage
from dynabackend_codegen.cpu.schedule.tiling import Tiler, Tiling, copies, has_long_code, tile_sizes
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dots import is_dot
from dynabackend_codegen.ir.dtypes import F64
from dynabackend_codegen.ir.expr import Apply, Expr, Load, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Var, in_order
from dynabackend_codegen.ir.kernel import Nest, Store
from dynabackend_codegen.ir.sizes import is_static
from dynabackend_codegen.ir.traversal import postorder
from dynabackend_codegen.staging.records import fields_of
from dynabackend_codegen.staging.scans import can_regroup
from dynabackend_codegen.staging.softmax import unwidened

SHORT_EXTENT = 8

_MOST_COPIES = 32
_MOST_UNROLLED_NODES = 2000
ACROSS_LANES_COST = 12
# A tile of products that broadcasts neither factor loads whole vectors on both of its sides.
_LANES_ON_TERMS_COST = 0.15
_LANES_ON_BATCH_COST = 0.5
_HIDDEN_LOAD_COST = 0.9  # plain loads run beside the arithmetic
_PACKING_COST = 0.5
_ONE_VECTOR_COST = 0.3  # a tile that is one vector wide has a load for each multiplication
_MASKED_STORE_COST = 12  # before AVX-512, with which it is a third of that
_STREAMED_ROWS = 4
_FEWEST_LANES = 4
_SHORT_ROW = 128
_LONG_SCAN = 1024
_FEW_REUSES = 32  # a factor that serves so few results is not packed
_LONG_TERMS = 128  # beside so many, adding across the lanes costs little
_ACROSS_SPEED = 0.85  # the share of the peak that is left after that
_LONG_ROW_BYTES = 4096
_SECOND_CACHE_RATE = 4e11  # a tile's factors of so many bytes in all can be multiplied in a second
_MINOR_STORE = 16  # a store this many times smaller than all of them has no say in the mapping


@dataclass(frozen=True)
class LoopMapping:
    """Threads share out `parallel`, outermost first. No value depends on two of `lanes`.

    An `unrolled` variable has no loop: values that depend on it exist once for each of its steps.
    `tiles` does the same for several steps (or vectors) at a time of a loop that holds others.
    """

    parallel: tuple[Var, ...]
    lanes: frozenset[Var]
    width: int
    unrolled: tuple[Var, ...]
    tiles: dict[Var, int]


def lane_of(variables: Iterable[Var], lanes: frozenset[Var]) -> Var | None:
    return next(iter(lanes.intersection(variables)), None)


def choose_mapping(stage: Stage, setting: Setting) -> LoopMapping:
    return _Mapper(stage, setting).run()


def choose_product_lane(nest: Nest, setting: Setting) -> Var | None:
    """Return the lanes of a product, whose broadcast factor is converted by whole vectors."""
    factors = (x for node in nest.reductions for x in node.args)
    converted = postorder(factor for factor in factors if not isinstance(factor, Load))
    return next(iter(_Mapper(Stage(nest), setting, set(converted)).choose_lanes()), None)


class _Mapper:
    def __init__(
        self, stage: Stage, setting: Setting, packed: Container[Expr] | None = None
    ) -> None:
        self.packed = packed  # for a product, what is computed by vectors whatever the lanes
        self.stage = stage
        self.nest = nest = stage.nest
        self.sizes = sizes = setting.sizes
        self.host = host = setting.host
        self.fields = fields_of(nest)
        self.choices, self.machine = setting.choices, setting.machine
        floats = {node.dtype for node in nest.loads if node.dtype.is_float}
        self.width = host.vector_bits // (64 if floats == {F64} else 32)
        self.reductions = nest.reductions
        domains = [*(frozenset(x.over) for x in nest.stores), *map(loops_of, self.reductions)]
        self.domains = sorted(dict.fromkeys(domains), key=lambda loops: -sizes.points(loops))
        # Loops whose steps must run one at a time, in order.
        self.stepwise = nest.scanned
        if not stage.product_lane:  # a tile adds its rows one after another
            self.stepwise.update(var for store in nest.stores for var in store.colliding)
        self.stepwise.update(*(x.over for x in self.reductions if x.fixed_order and x.over[1:]))
        self.stepwise.update([stage.part] if stage.part else [], stage.blocks)
        self.stepwise.update(v for n in self.reductions if stage.run in n.over for v in n.over)
        self.stepwise.update(nest.counters)

    def run(self) -> LoopMapping:
        take = self.choices.take
        lane = self.stage.product_lane
        lanes = frozenset([lane]) if lane else self.choose_lanes()
        if lane and is_static(lane.extent) and self.reductions[0].reducer is reducers.DOT:
            # Narrow vectors need no masks, and some processors take whole ones in two halves.
            self.width = min(self.width, max(1 << (lane.extent - 1).bit_length(), _FEWEST_LANES))
        unrolled = () if lane else take("unrolled", self._choose_unrolled(lanes), lambda: [()])
        parallel = [var for var in self.nest.parallel if var not in unrolled]
        parallel = self._without_short_rows(parallel)
        tiling = self._tile_reductions(parallel, lanes, unrolled)
        if not lane and all(node.free.issuperset(parallel) for node in self.reductions):
            # An operand is packed, or at least cached, once for all the tasks that reuse it.
            parallel.sort(key=tiling.reusing.__contains__)
        keeps_order = bool(self.stage.part or self.stage.blocks or lane or self.nest.ragged)
        order = take(
            "order",
            tuple(parallel),
            lambda: [tuple(parallel)] if keeps_order else itertools.permutations(parallel),
        )
        bulky = [var for node in self.reductions if has_long_code(node) for var in node.free]
        preferred = {} if lane else self._tile_transposes(lanes, (*unrolled, *bulky))
        preferred |= {var: tile for var, tile in tiling.tiles.items() if tile > 1}
        tiles = {
            var: take(f"tile.{var}", preferred.get(var, 1), partial(tile_sizes, var in lanes))
            for var in self.nest.variables
            if var not in (*unrolled, *self.stepwise, *bulky)
        }
        tiles = {var: tile for var, tile in (preferred | tiles).items() if tile > 1}
        return LoopMapping(order, lanes, self.width, unrolled, tiles)

    def _without_short_rows(self, parallel: list[Var]) -> list[Var]:
        """Finding a thread's share of a short loop takes longer than running it."""
        if self.reductions or len(parallel) != len(self.nest.variables):
            return parallel
        for _ in range(2):
            rows, points = parallel[:-1], self.sizes.points
            if points(rows) >= self.machine.ample_tasks and points(parallel[-1:]) <= _SHORT_ROW:
                parallel = rows
        return parallel

    def choose_lanes(self) -> frozenset[Var]:
        barred = self.stepwise - self._long_scans()
        barred.update(*(node.over for node in self.reductions if node.fixed_order))
        for node in self.reductions:
            columns = node.free.difference(self.nest.parallel)
            if self.stage.outer_axis in node.over and any(not _is_short(var) for var in columns):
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
        found = sorted([*dict.fromkeys(map(completed, starts)), frozenset()], key=self._cost)
        preferred = self._lanes_for_few_rows()
        found.sort(key=lambda lanes: lanes != preferred)
        options = [tuple(in_order(lanes)) for lanes in found]
        return frozenset(self.choices.take("lanes", options[0], lambda: options))

    def _long_scans(self) -> set[Var]:
        """Return the variables along which a scan may take a whole vector at a time."""
        scans = self.nest.scans
        if not (can_regroup(self.nest) and all(node.reducer.prim for node in scans)):
            return set()
        long = (node.along for node in scans if self.sizes.extent(node.along) >= _LONG_SCAN)
        stores = self.nest.stores
        return {v for v in long if all(s.index.stride(v) == 1 and not s.colliding for s in stores)}

    def _lanes_for_few_rows(self) -> frozenset[Var] | None:
        """Return the lanes that spare a product of a few rows the transposing of a factor."""
        total = self.reductions[0] if len(self.reductions) == 1 else None
        if total is None or len(total.args) != 2 or len(total.over) != 1:
            return None
        (term,), points = total.over, self.sizes.points
        columns, rows = sorted((total.free - x.free for x in total.args), key=points, reverse=True)
        loads = [unwidened(x) for x in total.args]
        if not (
            all(isinstance(x, Load) and x.index.stride(term) == 1 for x in loads)
            and 1 < points(rows) <= 2 * self.width
            and min(points(columns), points([term])) >= _LONG_TERMS
        ):
            return None
        # With lanes on the terms, both factors are loaded as vectors. If a tile of the larger does
        # not stay in the first cache, the second must keep up with the arithmetic.
        itemsize = max(loads, key=lambda x: points(x.free)).dtype.itemsize
        speed = self.machine.operation * _SECOND_CACHE_RATE / itemsize
        speed = min(speed if points([term]) * itemsize >= _LONG_ROW_BYTES else 1, _ACROSS_SPEED)
        filled = points(rows) / self._steps(rows, rows) / self.width
        # Fewer rows would do too little for each value that is broadcast, and perhaps converted.
        fewest = SHORT_EXTENT * max(total.dtype.itemsize // itemsize, 1)
        can_block = len(rows) == 1 and (points(rows) > fewest or points(rows) == 2 * self.width)
        return rows if can_block and filled > speed else frozenset([term])

    def _steps(self, loops: Iterable[Var], lanes: frozenset[Var]) -> int:
        extent, width = self.sizes.extent, self.width
        return math.prod(-(-extent(var) // width) if var in lanes else extent(var) for var in loops)

    def _access_cost(self, access: Load | Store, lane: Var | None) -> float:
        cost = access_cost(access.index, lane)
        is_in_block = lane and access in self.fields and access.index.stride(lane) is not None
        if is_in_block:
            return min(cost, TRANSPOSE_COST)
        if isinstance(access, Store):
            return store_cost(access, lane)
        return GATHER_COST if cost == TRANSPOSE_COST and self._is_gathered(access) else cost

    def _is_gathered(self, node: Load) -> bool:
        """Return whether no step takes several adjacent elements, which it could transpose."""
        along = contiguous_variable(node.index)
        is_narrow = along and self.sizes.extent(along) < SHORT_EXTENT  # as a group of channels is
        return any(along in store.colliding for store in self.nest.stores) or any(
            (along in total.over[:-1] or (is_narrow and total.over[1:]))
            and self.sizes.points(total.free - node.free) <= _FEW_REUSES
            for total in self.reductions
            if is_dot(total) and node.free.issuperset(total.over)
        )

    def _cost(self, lanes: frozenset[Var]) -> float:
        total = 0.0
        for node in self.nest.nodes:
            if isinstance(node, Load):
                cost = self._access_cost(node, lane_of(node.free, lanes)) - _HIDDEN_LOAD_COST
            else:
                cost = operation_cost(node)
            if node in (self.packed or ()) and lanes.isdisjoint(node.free):
                cost = (cost + _PACKING_COST * isinstance(node, Load)) / self.width
            total += cost * self._steps(loops_of(node), lanes)
            if isinstance(node, Scan) and node.along in lanes:
                total += ACROSS_LANES_COST * self._steps(node.free, lanes)
            if isinstance(node, Reduce) and not lanes.isdisjoint(node.over):
                total += ACROSS_LANES_COST * self._steps(node.free, lanes)
                if node.reducer.may_change:  # short runs of terms change the state far more often
                    total += len(node.initial) * self._steps(loops_of(node), lanes)
            if isinstance(node, Reduce) and len(node.args) > 1 and len(node.free) > 1:
                is_unshared = all(not lanes.isdisjoint(arg.free) for arg in node.args)
                is_batch = lanes.isdisjoint(node.over)
                weight = _LANES_ON_BATCH_COST if is_batch else _LANES_ON_TERMS_COST
                waste = is_unshared * weight + self._ragged_share(node.free & lanes)
                total += waste * self._steps(loops_of(node), lanes)
        for store in self.nest.stores:
            lane = lane_of(store.over, lanes)
            cost = self._access_cost(store, lane)
            if lane and is_near(lane.extent) and lane.extent < self.width:
                cost += _MASKED_STORE_COST / (3 if self.host.has_masked_memory else 1)
            total += cost * self._steps(store.over, lanes)
        parallel = self.nest.parallel
        return total * max(1, 2 / self._steps(parallel, lanes)) if parallel else total

    def _ragged_share(self, lane: frozenset[Var]) -> float:
        """The work that is added when a product's vectors do not make whole tiles."""
        vectors = self._steps(lane, lane)
        if vectors == 1 and lane and self.packed is not None:
            return _ONE_VECTOR_COST
        widest = self.host.vector_registers // 5
        return min(-vectors % tile for tile in range(2, widest + 1)) / vectors if vectors > 1 else 0

    def _choose_unrolled(self, lanes: frozenset[Var]) -> tuple[Var, ...]:
        nest, chosen = self.nest, list[Var]()
        barred = lanes | self.stepwise | {self.stage.outer_axis}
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
        others = [axis for axis in nest.parallel if axis is not var]
        is_needed = var in nest.parallel and self._steps(others, lanes) < SHORT_EXTENT
        if is_needed or not _is_short(var):
            return False
        if any(has_long_code(node) and var in node.free for node in self.reductions):
            return False
        largest = next(loops for loops in self.domains if var in loops)
        shared = (n for n in nest.nodes if isinstance(n, Apply) and n.free == largest - {var})
        # A register tile shares a conversion just as well.
        if any(node.prim is not prims.CAST for node in shared):
            return True
        is_accumulated = any(var in n.free and is_dot(n) for n in self.reductions)
        if is_accumulated and 2 * var.extent + 3 > self.host.vector_registers:
            return False  # it would leave no room for a tile of two vectors
        stored = sum(self.sizes.points(store.over) for store in nest.stores)
        return any(
            contiguous_variable(store.index) is var
            and self.sizes.points(store.over) * _MINOR_STORE > stored
            for store in nest.stores
        )

    def _tile_reductions(
        self, parallel: list[Var], lanes: frozenset[Var], unrolled: tuple[Var, ...]
    ) -> Tiling:
        looped = [node for node in self.reductions if not set(node.over) <= set(unrolled)]
        outer_axis = self.stage.outer_axis
        if outer_axis not in self.stage.blocks and any(
            outer_axis in node.over and node.free - {*parallel, *unrolled} for node in looped
        ):
            assert outer_axis is not None
            return Tiling({outer_axis: _STREAMED_ROWS}, [])
        if not looped:
            return Tiling({}, [])
        free = [var for var in self.nest.variables if var not in (*unrolled, *self.stepwise)]
        lane, run = self.stage.product_lane, self.stage.run
        is_across = lane and self.nest.stores[0].index.stride(lane) != 1
        traits = bool(lane), bool(run), bool(is_across)
        tiler = Tiler(free, parallel, lanes, self.width, unrolled, self.sizes, self.host, *traits)
        return tiler.tile(looped)

    def _tile_transposes(self, lanes: frozenset[Var], unrolled: tuple[Var, ...]) -> dict[Var, int]:
        """Whole cache lines of an operand that lies across the lanes are read at once."""
        accesses = [(node.index, node.free) for node in self.nest.loads]
        accesses += [(store.index, frozenset(store.over)) for store in self.nest.stores]
        for index, loops in accesses:
            var = adjacent_variable(index)
            is_across = access_cost(index, lane_of(loops, lanes)) == TRANSPOSE_COST
            is_major = loops >= {each for each in self.domains[0] if not _is_short(each)}
            if var and var not in (*unrolled, *self.stepwise) and is_across and is_major:
                most = max(1, _MOST_UNROLLED_NODES // len(self.nest.nodes))
                return {var: max(1, min(self.width, self.sizes.extent(var), most))}
        return {}


def _is_short(var: Var) -> bool:
    return is_static(var.extent) and not var.limit and 0 < var.extent <= SHORT_EXTENT
