"""Arranges tasks in a tree of loops, sharing a loop wherever their order allows."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from dynabackend_codegen.cost.access import TRANSPOSE_COST, access_cost, adjacent_variable
from dynabackend_codegen.cost.work import operation_cost
from dynabackend_codegen.cpu.schedule.mapping import LoopMapping, lane_of
from dynabackend_codegen.cpu.schedule.setting import Setting
from dynabackend_codegen.cpu.schedule.stage import Stage
from dynabackend_codegen.cpu.schedule.summation import SUM_BLOCK, Summation, summation_for
from dynabackend_codegen.cpu.schedule.tasks import Task, find_tasks
from dynabackend_codegen.cpu.schedule.tiling import LATENCY
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dots import BF16_DOT, is_dot
from dynabackend_codegen.ir.dtypes import F32, F64, DType
from dynabackend_codegen.ir.expr import Apply, Expr, Load, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Store, StoreMode
from dynabackend_codegen.ir.sizes import Size, is_static
from dynabackend_codegen.staging.names import label, labels
from dynabackend_codegen.staging.records import fields_of

_MOST_UNROLLED_WORK = 256
_MOST_COPIED_GATHERS = 256  # beside so many, a transpose saves little and LLVM takes seconds
_LONG_CHAIN = 8  # the cost of an operation whose steps wait for each other, as a polynomial's do
_MOST_TAPS = 7
_MOST_WINDOW = 9
_ROUNDS = 4
_PLACES_AT_ONCE = 4
_LONGEST_PEELED = 600  # in nodes; a second copy of more would take LLVM too long


class Tail(enum.StrEnum):
    """What a loop does with the steps that do not fill an iteration."""

    PEELED = enum.auto()  # a loop of their own follows
    MASKED = enum.auto()  # every iteration is masked, which is slower but takes half the code
    OVERLAPPED = enum.auto()  # the last iteration steps back, and repeats some steps


@dataclass(eq=False)
class Loop:
    var: Var
    copies: int  # steps, or vectors, in each iteration
    lanes: int
    is_parallel: bool  # threads share it out
    # Nested loops over adjacent memory run as one: the innermost has all steps, and the others one.
    extent: Size
    body: list[Loop | Task] = field(default_factory=list)
    opens: list[Task] = field(default_factory=list)  # reductions and scans that start with it
    tail: Tail = Tail.MASKED
    block: int = 0  # if not 0, the sums of `flushes` go to their totals after so many steps
    flushes: list[Task] = field(default_factory=list)
    skips: int = 0  # if not 0, it keeps to the stage's masked range, in multiples of this
    rolls: Var | None = None  # its body takes the tile of this variable one vector at a time
    rounds: int = 1  # how often its body is written out; steps that are left run one by one

    @property
    def step(self) -> int:
        return self.copies * self.lanes

    @property
    def leftover(self) -> int | None:
        """The steps after the last whole iteration, or None if their number is not fixed."""
        var = self.var
        if not is_static(self.extent) or self.block % self.step:
            return None
        if self.skips and self.skips % self.step:
            return None
        if var.limit is None:
            return self.extent % self.step
        ends = [var.extent, var.limit.offset, *(step for _, step in var.limit.terms)]
        return 0 if all(is_static(end) and not end % self.step for end in ends) else None

    @property
    def advance(self) -> int:
        return self.step * self.rounds

    @property
    def is_innermost(self) -> bool:
        return all(isinstance(item, Task) for item in self.body)


@dataclass(frozen=True, eq=False)
class Array:
    """Where a value waits for users in other loops.

    It has an element for each point of `dims`, for each copy of `tiled` in the enclosing loops.
    """

    dims: tuple[Var, ...]
    tiled: tuple[tuple[Var, int], ...]
    dtypes: tuple[DType, ...]  # of the value, or of the state of a reduction that accumulates here
    depth: int  # the number of loops that its task shares with all of its users
    packs_along: Var | None = None  # it is written by vectors along this dim, and read by elements
    panel: Var | None = None  # this dim counts whole tiles of the lanes


@dataclass(frozen=True)
class LoopTree:
    body: list[Loop | Task]
    parallel: list[Loop]
    arrays: dict[Task, Array]
    paths: dict[Task, tuple[Loop, ...]]  # the loops around each task
    sums: dict[Task, Summation]  # for each reduction that accumulates in registers


def loops_in(body: Sequence[Loop | Task]) -> list[Loop]:
    return [x for item in body if isinstance(item, Loop) for x in (item, *loops_in(item.body))]


def build_loops(stage: Stage, mapping: LoopMapping, setting: Setting) -> LoopTree:
    """A matrix that would have to wait for a second pass is computed again instead."""
    sizes, host = setting.sizes, setting.host

    def is_quadratic(array: Array) -> bool:
        is_fixed = all(is_static(var.extent) for var in array.dims)
        is_small = is_fixed and sizes.points(array.dims) * 8 <= host.l2_bytes
        return len(array.dims) > 1 and not is_small

    unshared: set[Expr] = set()
    while True:
        tasks = find_tasks(stage, mapping, setting, unshared)
        tree = _TreeBuilder(stage, mapping, setting).run(tasks)
        matrices = {
            task.subject
            for task, array in tree.arrays.items()
            if isinstance(task.subject, Reduce) and is_quadratic(array) and not task.is_streamed
        }
        if matrices <= unshared:
            return tree
        unshared |= matrices


class _TreeBuilder:
    def __init__(self, stage: Stage, mapping: LoopMapping, setting: Setting) -> None:
        self.host, self.sizes = setting.host, setting.sizes
        self.choices = setting.choices
        self.blocks = stage.blocks
        self.stage = stage
        self.names: dict[Task, str] = {}
        self.registers = setting.host.vector_registers
        self.mapping = mapping
        self.outer_axis = stage.outer_axis
        self.in_place = stage.nest.updated_in_place
        self.paths: dict[Task, tuple[Loop, ...]] = {}
        self.parallel: list[Loop] = []

    def run(self, tasks: list[Task]) -> LoopTree:
        self.names = labels(tasks, lambda task: label(task.subject))
        body = self._arrange(tasks, ())
        depths = {task: task.result_depth for task in tasks}
        for user in tasks:
            for task in user.needs:
                pairs = zip(self.paths[task], self.paths[user], strict=False)
                depths[task] = min(depths[task], sum(ours is theirs for ours, theirs in pairs))
        arrays = {}
        for task, depth in depths.items():
            if isinstance(task.subject, Expr) and (depth < task.result_depth or task.is_streamed):
                free = task.subject.free
                tiled = [(var, var.extent) for var in self.mapping.unrolled if var in free]
                tiled += [(x.var, x.copies) for x in self.paths[task][:depth] if x.var in free]
                dims = tuple(var for var in task.loops[depth:] if var in free)
                panel = self._panel(task, depth, tasks)
                if panel:
                    tiled.append((panel.var, panel.copies))
                    dims = (panel.var, *(var for var in dims if var is not panel.var))
                along = task.packs_along
                along = along if along in set(dims) - self.mapping.lanes else None
                dtypes, panel_var = self._held_dtypes(task), panel.var if panel else None
                arrays[task] = Array(dims, tuple(tiled), dtypes, depth, along, panel_var)
        sums = {
            task: self._summation(task)
            for task in tasks
            if isinstance(task.subject, Reduce)
            and task.result_depth < len(task.loops)
            and not task.is_streamed
        }
        for loop in loops_in(body):
            inside = (task for task in sums if loop in self.paths[task][task.result_depth :])
            lengths = {task: _block_length(task, sums[task], loop) for task in inside}
            loop.flushes = [task for task, length in lengths.items() if length]
            loop.block = min((lengths[task] for task in loop.flushes), default=0)
            loop.rolls = self._rolled_lane(loop, arrays)
        return LoopTree(body, self.parallel, arrays, self.paths, sums)

    def _panel(self, task: Task, depth: int, tasks: list[Task]) -> Loop | None:
        """Return the loop over a packed factor's lanes, if all of its users take the same tiles."""
        lane = self.stage.product_lane
        is_copy = not isinstance(task.subject, Reduce)
        if not (is_copy and lane in task.loops[depth:] and task.loops[depth + 1 :]):
            return None
        users = [task, *(user for user in tasks if task in user.needs)]
        loops = [loop for user in users for loop in self.paths[user] if loop.var is lane]
        kinds = {(loop.step, loop.leftover == 0 or loop.tail) for loop in loops}
        return loops[0] if len(kinds) == 1 and loops[0].tail is not Tail.PEELED else None

    def _flat_loops(self, task: Task) -> tuple[Var, ...]:
        """Return the innermost loops of a transposing copy that together walk adjacent memory."""
        loads = [node for node in task.nodes if isinstance(node, Load)]
        lane = self.stage.product_lane
        is_copy = not (task.needs or isinstance(task.subject, Store | Reduce))
        if not is_copy or len(loads) != 1 or any(x.indices for x in task.nodes if x not in loads):
            return ()
        flat, step = list[Var](), 1
        for var in reversed(task.loops if lane in task.loops else ()):
            is_whole = is_static(var.extent) and not var.limit and var not in self.blocks
            if var is lane or var in self.mapping.parallel or var in self.mapping.tiles:
                break
            if not is_whole or loads[0].index.stride(var) != step:
                break
            flat.insert(0, var)
            step *= var.extent
        return tuple(flat) if len(flat) > 1 else ()

    def _new_loop(
        self, var: Var, tasks: list[Task], path: tuple[Loop, ...], name: str, is_parallel: bool
    ) -> Loop:
        width, flat = self.mapping.width, self._flat_loops(tasks[0])
        outside = [loop.extent for loop in path if loop.var in flat]
        if var in flat and len(tasks) == 1 and outside == [1] * flat.index(var):
            extent = math.prod(each.extent for each in flat) if var is flat[-1] else 1
            return Loop(var, min(width, extent), 1, False, extent, tail=Tail.OVERLAPPED)
        if all(task.packs_along is var for task in tasks):
            if var in self.mapping.lanes:
                return Loop(var, self.mapping.tiles.get(var, 1), width, False, var.extent)
            return Loop(var, 1, width, False, var.extent, tail=Tail.PEELED)
        lanes = width if var in self.mapping.lanes else 1
        return Loop(var, self._copies(var, tasks, path, name), lanes, is_parallel, var.extent)

    def _skipping_unit(self, var: Var, path: tuple[Loop, ...]) -> int:
        skipping = self.stage.skipping
        if not skipping or var is not skipping.var:
            return 0
        shared = {loop.var for loop in path if loop.is_parallel}.union(self.mapping.unrolled)
        # A fixed order of summation needs its blocks to start where they always do.
        is_fixed = any(x.fixed_order and var in x.over for x in self.stage.nest.reductions)
        return (SUM_BLOCK if is_fixed else 16) * (skipping.is_on.free <= shared)

    def _held_dtypes(self, task: Task) -> tuple[DType, ...]:
        node = task.subject
        assert isinstance(node, Expr)
        if not (task.is_streamed and isinstance(node, Reduce)):
            return (node.dtype,)
        # A sum that takes single terms in memory has no blocks to keep it accurate.
        is_sum = node.reducer.prim is prims.ADD and self.outer_axis not in self.blocks
        return (F64,) if is_sum and node.dtype is F32 else tuple(x.dtype for x in node.initial)

    def _summation(self, task: Task) -> Summation:
        node, path, mapping = task.subject, self.paths[task], self.mapping
        assert isinstance(node, Reduce)
        lanes = mapping.width if lane_of(task.loops, mapping.lanes) else 1
        tile = [loop.copies for loop in path[: task.result_depth] if loop.var in node.free]
        tile += [var.extent for var in mapping.unrolled if var in node.free]
        step, terms = path[task.result_depth].step, self.sizes.points(node.over)
        return summation_for(node, lanes, step, math.prod(tile), terms)

    def _rolled_lane(self, loop: Loop, arrays: dict[Task, Array]) -> Var | None:
        """A tile's vectors are packed in a loop, or the transposes would be most of the code."""
        first = loop.body[0]
        lane = lane_of(first.loops, self.mapping.lanes) if isinstance(first, Task) else None
        packs = all(
            isinstance(task, Task)
            and task in arrays
            and not task.needs
            and isinstance(task.subject, Load | Apply)
            and lane in task.subject.free.intersection(task.loops[:-1])
            for task in loop.body
        )
        return lane if packs else None

    def _tail(self, loop: Loop, tasks: list[Task], name: str) -> Tail:
        var, legal = loop.var, [Tail.MASKED]
        is_fixed = is_static(var.extent) and not (var.limit or loop.skips)
        if is_fixed and var.extent > loop.step and all(self._is_repeatable(t, var) for t in tasks):
            legal.append(Tail.OVERLAPPED)
        if all(task.packs_along is var for task in tasks):
            legal = legal[::-1] if self.outer_axis else legal
        elif loop.is_innermost and len({x for task in tasks for x in task.nodes}) > _LONGEST_PEELED:
            legal.insert(0, Tail.PEELED)
        elif loop.is_innermost:
            is_brief = is_static(var.extent) and var.extent < 8 * self.mapping.width
            is_one_vector = var in self.mapping.lanes and loop.copies == 1
            is_masked = is_brief and is_one_vector and self.host.has_masked_memory
            legal.insert(0 if is_masked else 2, Tail.PEELED)
        elif all(isinstance(task.subject, Store) and not task.needs for task in tasks):
            legal.append(Tail.PEELED)
        return self.choices.take(f"{name}.tail", legal[-1], lambda: legal)

    def _arrange(self, tasks: list[Task], path: tuple[Loop, ...]) -> list[Loop | Task]:
        depth, parallel = len(path), self.mapping.parallel
        following = {task: task.loops[depth] if depth < len(task.loops) else None for task in tasks}
        enclosing = [var for var in self.stage.enclosing if var not in self.mapping.unrolled]
        level = depth - len(enclosing)
        is_shared = [loop.var for loop in path if not loop.is_parallel] == enclosing
        is_shared &= level < len(parallel)
        shared = [task for task in tasks if is_shared and following[task] is parallel[level]]
        groups = self._group([task for task in tasks if task not in shared], following)
        body: list[Loop | Task] = []
        for group in [*groups, shared] if shared else groups:
            var = following[group[0]]
            if var is None:
                body += group
                self.paths.update(dict.fromkeys(group, path))
                continue
            name = f"{self.names[group[-1]]}.{var}"
            loop = self._new_loop(var, group, path, name, is_parallel=group is shared)
            loop.skips = self._skipping_unit(var, path)
            self.parallel += [loop] if loop.is_parallel else []
            for task in group:
                is_scan = isinstance(task.subject, Scan) and task.subject.along is var
                loop.opens += [task] if is_scan or task.result_depth == depth else []
            loop.body = self._arrange(group, (*path, loop))
            if loop.step > 1 and loop.tail is Tail.MASKED:
                loop.tail = self._tail(loop, group, name)
            loop.rounds = self._rounds(loop)
            body.append(loop)
        return body

    def _is_repeatable(self, task: Task, var: Var) -> bool:
        subject = task.subject
        if isinstance(subject, Store):
            return subject.mode is StoreMode.ONCE and subject.buffer not in self.in_place
        accumulates = isinstance(subject, Scan) or task.binds(var) or task.is_streamed
        return not accumulates and var is not self.outer_axis

    def _rounds(self, loop: Loop) -> int:
        """A tile of products takes a few cycles, beside which a loop's own instructions count."""
        var = loop.var

        def is_product(task: Loop | Task) -> bool:
            return (
                isinstance(task, Task)
                and is_dot(task.subject)
                and task.binds(var)
                and all(isinstance(x, Load) or var not in x.free for x in task.nodes)
            )

        is_single = loop.step == 1 and var is not self.outer_axis and not loop.is_parallel
        (inner, *others), extent = loop.body, var.extent
        if isinstance(inner, Loop) and is_single and not (others or var.limit or loop.skips):
            is_window = inner.is_innermost and 1 < inner.rounds == inner.extent
            is_window &= is_static(extent)
            is_window &= all(task.binds(var) for task in inner.body if isinstance(task, Task))
            return max(extent, 1) if is_window and extent * inner.rounds <= _MOST_WINDOW else 1
        is_plain = is_single and all(map(is_product, loop.body))
        if not is_plain or not is_static(var.extent) or var.extent > _MOST_TAPS:
            return _ROUNDS if is_plain else 1
        return 1 if var.limit or loop.skips else max(var.extent, 1)

    def _group(self, tasks: list[Task], following: dict[Task, Var | None]) -> list[list[Task]]:
        """Tasks that share their next loop, or have none, in the order in which they run."""

        def delay(earlier: Task, later: Task) -> int:
            var = following[earlier]
            if var is None or var is not following[later]:
                return int(var is not following[later])
            # A transposing task wants a tile of its own shape.
            is_alone = self._transposes(later, var) and len(earlier.loops) > len(later.loops)
            is_epilogue = isinstance(later.subject, Store) and isinstance(earlier.subject, Reduce)
            is_alone |= self.stage.defers_epilogue and is_epilogue and later.loops[-1] is var
            is_packed = earlier.packs_along is var and var not in self.mapping.lanes
            return int(earlier.binds(var) or is_alone or is_packed)

        turns: dict[Task, int] = {}
        for task in tasks:
            needed = (turns[other] + delay(other, task) for other in task.needs if other in turns)
            turns[task] = max(needed, default=0)
        # An old value is overwritten only when nothing else is left to read it.
        updates = [
            t for t in tasks if isinstance(t.subject, Store) and t.subject.buffer in self.in_place
        ]
        if updates:
            var = following[updates[0]]
            last = max(turns[task] + (following[task] is not var) for task in tasks)
            turns.update(dict.fromkeys(updates, last))
        # A value is made as late as it can be, if it then need not be kept.
        for task in reversed(tasks):
            users = [user for user in tasks if task in user.needs]
            if users:
                latest = min(turns[user] - delay(task, user) for user in users)
                if any(turns[user] == latest for user in users):
                    turns[task] = latest
        groups: dict[tuple[int, Var | None], list[Task]] = {}
        for task in sorted(tasks, key=turns.__getitem__):
            groups.setdefault((turns[task], following[task]), []).append(task)
        return list(groups.values())

    def _transposes(self, task: Task, var: Var) -> bool:
        """Whether `var`, its innermost loop, walks along memory that lies across the lanes."""
        lane = lane_of(task.loops, self.mapping.lanes)
        indices = [node.index for node in task.nodes if isinstance(node, Load)]
        indices += [task.subject.index] if isinstance(task.subject, Store) else []
        return task.loops[-1] is var is not lane and any(
            adjacent_variable(index) is var and access_cost(index, lane) > 1 for index in indices
        )

    def _copies(self, var: Var, tasks: list[Task], path: tuple[Loop, ...], name: str) -> int:
        mapping = self.mapping
        if any(task.loops[-1] is not var for task in tasks):
            return mapping.tiles.get(var, 1)
        subjects = [task.subject for task in tasks]
        scatters = [s for s in subjects if isinstance(s, Store) and s.colliding]
        if var in self.blocks or scatters:
            # A load may wait for the addresses of all earlier stores, so several are found first.
            is_plain = len(scatters) == len(tasks) == 1 and not (mapping.lanes or self.stage.owned)
            is_picked = is_plain and any(var in x.free for x in scatters[0].index.values)
            is_long = self.sizes.extent(var) >= 8 * _PLACES_AT_ONCE and not var.limit
            return _PLACES_AT_ONCE if is_picked and is_long else 1
        tiled = {v: v.extent for v in mapping.unrolled} | {loop.var: loop.copies for loop in path}

        def copies_of(node: Expr) -> int:
            return math.prod(tiled.get(other, 1) for other in loops_of(node))

        nodes = {node for task in tasks for node in task.nodes if var in loops_of(node)}
        work = sum(operation_cost(node) * copies_of(node) for node in nodes) + 1
        # The costliest operation is the one whose copies must keep the units busy.
        cost, parallel = max(((operation_cost(n), copies_of(n)) for n in nodes), default=(0, 1))
        reductions = [subject for subject in subjects if isinstance(subject, Reduce)]
        if any(self._transposes(task, var) for task in tasks):
            wanted = mapping.width if work < _MOST_UNROLLED_WORK / 2 else mapping.width // 2
            loads = (node for node in nodes if isinstance(node, Load))
            costs = (access_cost(x.index, lane_of(x.free, mapping.lanes)) for x in loads)
            gathers = sum(each > TRANSPOSE_COST for each in costs)
            gathers += len(nodes & fields_of(self.stage.nest))  # their shuffles take twice the code
            wanted = min(wanted, _MOST_COPIED_GATHERS // max(gathers, 1))
        elif any(node.reducer.rescaled_by for node in reductions):
            # Each iteration rescales what it has so far.
            wanted = max(4, self.registers // 4 // parallel)
        else:
            is_brief = self.sizes.extent(var) < 8 * mapping.width
            chains = 4 if reductions else 1 if is_brief else 4 if cost >= _LONG_CHAIN else 2
            if any(node.reducer is BF16_DOT for node in reductions) and parallel < LATENCY:
                chains = max(chains, 2 * parallel)  # its instruction takes half as long again
            is_vector = any(not mapping.lanes.isdisjoint(task.loops) for task in tasks)
            wanted = min(chains // parallel, int(_MOST_UNROLLED_WORK // work)) if is_vector else 1
        if is_static(var.extent):
            wanted = min(wanted, var.extent // (mapping.width if var in mapping.lanes else 1))
        return self.choices.take(f"{name}.copies", max(1, wanted), lambda: (1, 2, 3, 4))


def _block_length(task: Task, summation: Summation, loop: Loop) -> int:
    """Return how much of `loop` a partial sum covers, or 0 if another loop flushes that sum."""
    block = summation.block
    inner = [var.extent for var in task.loops[task.loops.index(loop.var) + 1 :]]
    if not block or not all(map(is_static, inner)) or math.prod(inner) > block:
        return 0
    is_outermost = loop.var is task.loops[task.result_depth]
    extent, steps = loop.var.extent, block // max(1, math.prod(inner))
    if not is_outermost and is_static(extent) and math.prod(inner) * extent <= block:
        return 0
    assert isinstance(task.subject, Reduce)
    return steps if task.subject.fixed_order else steps * loop.step
