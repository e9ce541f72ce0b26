"""Tasks: the stores, reductions and kept values of a stage, each with the loops that it runs in.

Everything else is recomputed by each task that needs it.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from dynabackend_codegen.cost.access import access_cost, contiguous_variable
from dynabackend_codegen.cost.work import operation_cost
from dynabackend_codegen.cpu.schedule.mapping import LoopMapping, lane_of
from dynabackend_codegen.cpu.schedule.products import packs_rows
from dynabackend_codegen.cpu.schedule.setting import Setting
from dynabackend_codegen.cpu.schedule.stage import Stage
from dynabackend_codegen.cpu.schedule.tiling import FIRST_CACHE_BYTES
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dots import WORD_DOTS, is_dot
from dynabackend_codegen.ir.expr import Apply, Expr, Load, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Store
from dynabackend_codegen.ir.sizes import is_static
from dynabackend_codegen.ir.traversal import postorder
from dynabackend_codegen.staging.names import labels

# Keeping a value costs a store, and a load for each use.
_KEEPING_COST = 2.5
_FEWEST_REUSES = 3
_REUSES_OF_A_CAST = 8  # its copy is larger than what it is made from


@dataclass(eq=False)
class Task:
    subject: Store | Expr
    loops: tuple[Var, ...]  # outermost first
    needs: dict[Task, None] = field(default_factory=dict)
    nodes: list[Expr] = field(default_factory=list)  # what it evaluates itself
    # A factor of a product is copied by vectors along this variable, even if users broadcast it.
    packs_along: Var | None = None

    def binds(self, var: Var) -> bool:
        return isinstance(self.subject, Reduce) and var in self.subject.over

    @property
    def result_depth(self) -> int:
        """How many of its loops are still open when a result is complete."""
        return next((n for n, var in enumerate(self.loops) if self.binds(var)), len(self.loops))

    @property
    def is_streamed(self) -> bool:
        """Whether it is a reduction with a kept loop inside a reduced one."""
        return not all(map(self.binds, self.loops[self.result_depth :]))


def find_tasks(
    stage: Stage, mapping: LoopMapping, setting: Setting, unshared: Collection[Expr]
) -> list[Task]:
    """Each task comes after those that it needs. Each user of an `unshared` value computes it."""
    return _TaskFinder(stage, mapping, setting).run(unshared)


def _is_conversion(node: Expr, total: Reduce) -> bool:
    if total.reducer in WORD_DOTS:
        return isinstance(node, Apply) and not any(isinstance(x, Reduce) for x in postorder([node]))
    return node.applies(prims.CAST) and isinstance(node.operands[0], Load)


class _TaskFinder:
    def __init__(self, stage: Stage, mapping: LoopMapping, setting: Setting) -> None:
        self.stage = stage
        self.mapping = mapping
        self.sizes = sizes = setting.sizes
        self.host = setting.host
        self.choices = setting.choices
        self.factors = self._packed_factors(setting)
        products = filter(is_dot, stage.nest.nodes)
        self.conversions = {x for node in products for x in node.args if _is_conversion(x, node)}
        self.costs: dict[Expr, float] = {}  # of one evaluation, given the reductions' results
        for node in stage.nest.nodes:
            if self._needs_loops(node):
                self.costs[node] = 1
                continue
            own = operation_cost(node)
            if isinstance(node, Load):
                own = access_cost(node.index, lane_of(node.free, mapping.lanes))
            repeats = sizes.points(node.over) if isinstance(node, Reduce) else 1
            loops = self._looped(node.free)
            varying = (x for x in set(node.operands) if self._looped(x.free) == loops)
            self.costs[node] = min(repeats * (own + sum(self.costs[x] for x in varying)), 1e6)

    def _packed_factors(self, setting: Setting) -> dict[Expr, Var | None]:
        """Return the factors of a blocked product that must be kept, each with its own lanes."""
        lane, found = self.stage.product_lane, dict[Expr, Var | None]()
        for total in self.stage.nest.nodes if lane else ():
            if lane and is_dot(total):
                for factor in total.args:
                    if packs_rows(factor, total, lane, setting):
                        found[factor] = self._adjacent_variable(factor)
                    elif not isinstance(factor, Load) and not factor.free >= total.free:
                        found[factor] = None
        return found

    def _adjacent_variable(self, factor: Expr) -> Var | None:
        """Return the long variable along which all loads of a factor are adjacent or the same."""
        loads = [node for node in postorder([factor]) if isinstance(node, Load)]
        loads.sort(key=lambda node: -self.sizes.points(node.free))
        var = contiguous_variable(loads[0].index) if loads else None
        if var is None or var in self.stage.blocks or self.sizes.extent(var) < self.mapping.width:
            return None
        # A vector that all rows share may be gathered.
        matrices = (node for node in loads if node.free != {var} or node is loads[0])
        return var if all(node.index.stride(var) in (0, 1) for node in matrices) else None

    def _looped(self, variables: frozenset[Var]) -> frozenset[Var]:
        return variables.difference(self.mapping.unrolled)

    def _needs_loops(self, node: Expr) -> bool:
        return isinstance(node, Scan) or (
            isinstance(node, Reduce) and bool(self._looped(frozenset(node.over)))
        )

    def run(self, unshared: Collection[Expr]) -> list[Task]:
        nest = self.stage.nest
        updated = [store for store in nest.stores if store.buffer in nest.updated_in_place]
        stores = [
            Task(s, self._store_loops(updated[0] if s in updated else s)) for s in nest.stores
        ]
        users: dict[Expr, dict[Task, None]] = {}
        for task in stores:
            for operand in task.subject.operands:
                users.setdefault(operand, {})[task] = None
        tasks = []
        for node, name in reversed(labels(nest.nodes).items()):
            owners = users[node]
            verdict = None if node in unshared else self._is_worth_keeping(node, list(owners))
            is_kept = verdict is not None and self.choices.flag(f"keep.{name}", verdict)
            if is_kept or self._needs_loops(node):
                groups = [[owner] for owner in owners] if node in unshared else [list(owners)]
                owners = {}
                for group in groups:
                    tasks.append(self._task(node, max(group, key=lambda t: len(t.loops))))
                    owners[tasks[-1]] = None
                    for owner in group:
                        owner.needs[tasks[-1]] = None
            for owner in owners:
                owner.nodes.append(node)
            for operand in node.operands:
                users.setdefault(operand, {}).update(owners)
        return [*reversed(tasks), *stores]

    def _task(self, node: Expr, user: Task) -> Task:
        loops, along = self._loops(node, user), self.factors.get(node)
        lane = self.stage.product_lane
        if lane and self.stage.run in node.free and lane not in node.free:
            return Task(node, user.loops, packs_along=self.stage.run)
        if node in self.conversions and not lane and self.mapping.lanes.isdisjoint(node.free):
            along = self._adjacent_variable(node)
        along = None if along in (*self.mapping.parallel, self.stage.outer_axis) else along
        if lane and lane in loops[:-1] and not isinstance(node, Reduce):
            # Panels that are packed together are read row by row, in the order of their memory.
            depth = loops.index(lane) + 1
            is_apart = loops[:depth] != user.loops[:depth]
            along = lane if is_apart and self._adjacent_variable(node) is lane else None
        if along is None or along not in loops:
            return Task(node, loops)
        return Task(node, (*(var for var in loops if var is not along), along), packs_along=along)

    def _store_loops(self, store: Store) -> tuple[Var, ...]:
        mapping, outer_axis = self.mapping, self.stage.outer_axis
        outer = (*(v for v in self.stage.enclosing if v not in mapping.unrolled), *mapping.parallel)
        inner = [var for var in store.over if var not in (*outer, *mapping.unrolled)]
        # Lanes that are tiled for a reduction's sake go outside the rows that reuse them.
        if scanned := self.stage.nest.scanned:
            inner.sort(key=scanned.__contains__)  # running totals are held in registers
        elif not (store.colliding or self.stage.product_lane):
            inner.sort(
                key=lambda var: (
                    var not in self.stage.nest.counters,
                    var is not outer_axis,
                    var not in self.stage.blocks,
                    not (var in mapping.lanes and var in mapping.tiles),
                )
            )
        return (*outer, *inner)

    def _loops(self, node: Expr, user: Task) -> tuple[Var, ...]:
        """In the user's order, so that the two can share loops."""
        outer_axis, part = self.stage.outer_axis, self.stage.part
        wanted = node.free | {part} if part and outer_axis in loops_of(node) else node.free
        if self.stage.product_lane:  # each block packs what it needs for itself
            wanted |= self.stage.blocks
        kept = [var for var in user.loops if var in wanted]
        if not isinstance(node, Reduce):
            return tuple(kept)
        bound = [var for var in node.over if var not in self.mapping.unrolled]
        if node.fixed_order or outer_axis not in bound:
            return (*kept, *bound)
        bound.sort(key=lambda var: var is not outer_axis)
        can_stream = node.reducer.prim or outer_axis in self.stage.blocks
        if not can_stream or not self.mapping.lanes.isdisjoint(bound):
            return (*kept, *bound)
        parallel = [var for var in kept if var in self.mapping.parallel]
        return (*parallel, *bound, *(var for var in kept if var not in parallel))

    def _is_worth_keeping(self, node: Expr, users: list[Task]) -> bool | None:
        """Return whether to keep a value in an array, or None if it is never computed twice."""
        free = self._looped(node.free)
        if not free or not (node.operands or node.indices):
            return None
        if node in self.factors:
            return True
        if any(user.packs_along in free - self.mapping.lanes for user in users):
            return None  # its array would be read by elements, and such a user takes vectors
        cost = self.costs[node]
        own = {self.stage.part, *(self.stage.blocks if self.stage.product_lane else ())}
        for user in users:
            order = user.loops[: max(map(user.loops.index, free)) + 1]
            skipped = [var for var in order if var not in free and var not in own]
            if skipped and self._trips(skipped) >= _FEWEST_REUSES:
                # A loop that it does not depend on would compute it again at every step.
                stored = order[order.index(skipped[0]) :]
                is_costly = cost > _KEEPING_COST or self._is_scattered(node, order[-1])
                is_costly |= node in self.conversions and self._trips(skipped) >= _REUSES_OF_A_CAST
                is_copy = isinstance(node, Load) or node in self.conversions
                is_wide = self._is_read_widely(node, user)
                room = FIRST_CACHE_BYTES if is_wide else 16 * self.host.l2_bytes
                return is_costly and self._fits(node, stored, room, is_copy)
        if len(users) < 2:
            return None
        if cost <= _KEEPING_COST:
            return False
        shared = {*self.mapping.parallel, self.stage.outer_axis}
        inner = tuple(var for var in users[0].loops if var not in shared)
        return self._fits(node, inner, self.host.l2_bytes * max(1, cost / 30) / 2, False)

    def _is_read_widely(self, node: Expr, user: Task) -> bool:
        """Whether it is a half factor whose float32 copy the second cache would feed too slowly."""
        is_half = node in self.conversions and node.operands[0].dtype.is_half
        return is_half and self.host.vector_bits > 256 and any(map(user.binds, self.mapping.lanes))

    def _step(self, var: Var) -> int:
        """Return how many steps of `var` an iteration of its loop takes."""
        mapping = self.mapping
        return mapping.tiles.get(var, 1) * (mapping.width if var in mapping.lanes else 1)

    def _trips(self, loops: list[Var]) -> float:
        return math.prod(max(1, self.sizes.extent(var) / self._step(var)) for var in loops)

    def _is_scattered(self, node: Expr, innermost: Var) -> bool:
        """Whether it is a vector load that lands on another page at each step of its loop."""
        lane = lane_of(node.free, self.mapping.lanes)
        if not isinstance(node, Load) or lane is None or lane is innermost:
            return False
        if (stride := node.index.stride(innermost)) is None:
            return any(innermost in value.free for value in node.index.values)
        return self.sizes.size(stride) > self._step(lane)

    def _fits(self, node: Expr, stored: tuple[Var, ...], limit: float, is_copy: bool) -> bool:
        dims = [var for var in stored if var in node.free]
        if not is_copy and sum(not is_static(var.extent) for var in dims) > 1:
            return False  # it might be quadratic in sizes that we have not seen
        count = self.sizes.points(dims)
        for var in node.free.difference(dims):
            count *= var.extent if var in self.mapping.unrolled else self._step(var)
        return count * max(node.dtype.itemsize, 4) <= limit
