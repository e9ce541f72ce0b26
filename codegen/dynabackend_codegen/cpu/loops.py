"""Arranges tasks in a tree of loops, sharing a loop wherever their order allows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.phases import Phase
from dynabackend_codegen.cpu.schedule import Schedule, access_cost, contiguous_variable, lane_of
from dynabackend_codegen.cpu.tasks import Task, find_tasks
from dynabackend_codegen.cpu.work import Estimator, operation_cost
from dynabackend_codegen.index import Var
from dynabackend_codegen.ir import Expr, Fold, Load, Reduce, Scan, loops_of
from dynabackend_codegen.kernel import Store, StoreMode
from dynabackend_codegen.sizes import is_static

_MOST_UNROLLED_WORK = 256
_LONG_CHAIN = 8  # the cost of an operation whose steps wait for each other, as a polynomial's do
_MOST_TAPS = 7
_ROUNDS = 4


@dataclass(eq=False)
class Loop:
    var: Var
    copies: int  # steps, or vectors, in each iteration
    lanes: int
    is_row: bool  # threads share it out
    body: list[Loop | Task] = field(default_factory=list)
    opens: list[Task] = field(default_factory=list)  # reductions and scans that start with it
    may_repeat: bool = False  # running a step twice changes nothing
    rounds: int = 1  # how often its body is written out; it divides the extent

    @property
    def step(self) -> int:
        return self.copies * self.lanes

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
    depth: int  # the number of loops that its task shares with all of its users


@dataclass(frozen=True)
class LoopTree:
    body: list[Loop | Task]
    rows: list[Loop]
    arrays: dict[Task, Array]
    paths: dict[Task, tuple[Loop, ...]]  # the loops around each task


def loops_in(body: Sequence[Loop | Task]) -> list[Loop]:
    return [x for item in body if isinstance(item, Loop) for x in (item, *loops_in(item.body))]


def build_loops(phase: Phase, schedule: Schedule, sizes: Estimator, host: Host) -> LoopTree:
    """A matrix that would have to wait for a second pass is computed again instead."""

    def is_quadratic(array: Array) -> bool:
        is_fixed = all(is_static(var.extent) for var in array.dims)
        is_small = is_fixed and sizes.points(array.dims) * 8 <= host.l2_bytes
        return len(array.dims) > 1 and not is_small

    unshared: set[Expr] = set()
    while True:
        tasks = find_tasks(phase, schedule, sizes, host, unshared)
        tree = _TreeBuilder(phase, schedule, host).run(tasks)
        matrices = {
            task.subject
            for task, array in tree.arrays.items()
            if isinstance(task.subject, Reduce) and is_quadratic(array) and not task.is_streamed
        }
        if matrices <= unshared:
            return tree
        unshared |= matrices


class _TreeBuilder:
    def __init__(self, phase: Phase, schedule: Schedule, host: Host) -> None:
        self.registers = host.vector_registers
        self.schedule = schedule
        self.lead = phase.lead
        self.in_place = phase.nest.updated_in_place
        self.paths: dict[Task, tuple[Loop, ...]] = {}
        self.rows: list[Loop] = []

    def run(self, tasks: list[Task]) -> LoopTree:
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
                tiled = [(var, var.extent) for var in self.schedule.unrolled if var in free]
                tiled += [
                    (loop.var, loop.copies) for loop in self.paths[task][:depth] if loop.var in free
                ]
                dims = tuple(var for var in task.loops[depth:] if var in free)
                arrays[task] = Array(dims, tuple(tiled), depth)
        return LoopTree(body, self.rows, arrays, self.paths)

    def _arrange(self, tasks: list[Task], path: tuple[Loop, ...]) -> list[Loop | Task]:
        depth, rows = len(path), self.schedule.rows
        following = {task: task.loops[depth] if depth < len(task.loops) else None for task in tasks}
        is_in_rows = depth < len(rows) and all(loop.is_row for loop in path)
        shared = [task for task in tasks if is_in_rows and following[task] is rows[depth]]
        groups = self._group([task for task in tasks if task not in shared], following)
        body: list[Loop | Task] = []
        for group in [*groups, shared] if shared else groups:
            var = following[group[0]]
            if var is None:
                body += group
                self.paths.update(dict.fromkeys(group, path))
                continue
            lanes = self.schedule.width if var in self.schedule.lanes else 1
            loop = Loop(var, self._copies(var, group, path), lanes, is_row=group is shared)
            self.rows += [loop] if loop.is_row else []
            for task in group:
                is_scan = isinstance(task.subject, Scan) and task.subject.along is var
                loop.opens += [task] if is_scan or task.result_depth == depth else []
            loop.body = self._arrange(group, (*path, loop))
            loop.may_repeat = all(self._is_repeatable(task, var) for task in group)
            loop.rounds = self._rounds(loop)
            body.append(loop)
        return body

    def _is_repeatable(self, task: Task, var: Var) -> bool:
        subject = task.subject
        if isinstance(subject, Store):
            return subject.mode is StoreMode.ONCE and subject.buffer not in self.in_place
        accumulates = isinstance(subject, Scan) or task.binds(var) or task.is_streamed
        return not accumulates and var is not self.lead

    def _rounds(self, loop: Loop) -> int:
        """A tile of products takes a few cycles, beside which a loop's own instructions count."""
        var = loop.var

        def is_product(task: Loop | Task) -> bool:
            return (
                isinstance(task, Task)
                and isinstance(task.subject, Reduce)
                and task.subject.fold is Fold.DOT
                and task.binds(var)
                and all(isinstance(node, Load) or node is task.subject for node in task.nodes)
            )

        is_plain = loop.step == 1 and var is not self.lead and all(map(is_product, loop.body))
        if not is_plain or not is_static(var.extent):
            return 1
        return var.extent if 0 < var.extent <= _MOST_TAPS else math.gcd(var.extent, _ROUNDS)

    def _group(self, tasks: list[Task], following: dict[Task, Var | None]) -> list[list[Task]]:
        """Tasks that share their next loop, or have none, in the order in which they run."""

        def delay(earlier: Task, later: Task) -> int:
            var = following[earlier]
            if var is not following[later]:
                return 1
            # A transposing task wants a tile of its own shape.
            is_alone = (
                var and self._transposes(later, var) and len(earlier.loops) > len(later.loops)
            )
            return int(bool(var and (earlier.binds(var) or is_alone)))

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
        lane = lane_of(task.loops, self.schedule.lanes)
        indices = [node.index for node in task.nodes if isinstance(node, Load)]
        indices += [task.subject.index] if isinstance(task.subject, Store) else []
        return task.loops[-1] is var and any(
            contiguous_variable(index) is var and access_cost(index, lane) > 1 for index in indices
        )

    def _copies(self, var: Var, tasks: list[Task], path: tuple[Loop, ...]) -> int:
        schedule = self.schedule
        if any(task.loops[-1] is not var for task in tasks):
            return schedule.tiles.get(var, 1)
        subjects = [task.subject for task in tasks]
        if any(isinstance(s, Store) and s.colliding for s in subjects):
            return 1
        tiled = {v: v.extent for v in schedule.unrolled} | {loop.var: loop.copies for loop in path}

        def copies_of(node: Expr) -> int:
            return math.prod(tiled.get(other, 1) for other in loops_of(node))

        nodes = {node for task in tasks for node in task.nodes if var in loops_of(node)}
        work = sum(operation_cost(node) * copies_of(node) for node in nodes) + 1
        # The costliest operation is the one whose copies must keep the units busy.
        cost, parallel = max(((operation_cost(n), copies_of(n)) for n in nodes), default=(0, 1))
        reductions = [subject for subject in subjects if isinstance(subject, Reduce)]
        if any(self._transposes(task, var) for task in tasks):
            wanted = schedule.width if work < _MOST_UNROLLED_WORK / 2 else schedule.width // 2
        elif any(node.fold is Fold.EXPSUM for node in reductions):
            # Each iteration rescales what it has so far.
            wanted = max(4, self.registers // 4 // parallel)
        else:
            is_brief = is_static(var.extent) and var.extent < 8 * schedule.width
            chains = 4 if reductions else 1 if is_brief else 4 if cost >= _LONG_CHAIN else 2
            is_vector = (
                lane_of((v for task in tasks for v in task.loops), schedule.lanes) is not None
            )
            wanted = min(chains // parallel, int(_MOST_UNROLLED_WORK // work)) if is_vector else 1
        if is_static(var.extent):
            wanted = min(wanted, var.extent // (schedule.width if var in schedule.lanes else 1))
        return max(1, wanted)
