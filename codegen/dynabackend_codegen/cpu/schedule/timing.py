"""Estimates the time of a scheduled stage from its loops, its instructions and its cache misses."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dynabackend_codegen.cost.access import access_cost
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.cost.work import Estimator, operation_cost
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.schedule.loops import Loop, LoopTree, Tail
from dynabackend_codegen.cpu.schedule.mapping import ACROSS_LANES_COST, LoopMapping, lane_of
from dynabackend_codegen.cpu.schedule.stage import Stage
from dynabackend_codegen.cpu.schedule.tasks import Task
from dynabackend_codegen.cpu.schedule.tiling import LATENCY, copies
from dynabackend_codegen.ir.expr import Expr, Load, Reduce, loops_of
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Store

_LINE_BYTES = 64
_LOOP_ENTRY_COST = 6  # in simple vector instructions, as the other costs here are
_STORE_COST = 2
_LAST_CACHE_BYTES = 16 << 20
_OVERLAP = 0.3  # of the shorter of arithmetic and memory traffic, this much is not hidden


@dataclass(frozen=True)
class _Access:
    """Memory that a task touches. Scratch is used again by each iteration of its outer loops."""

    key: object
    variables: frozenset[Var]
    itemsize: int
    adjacent: Var | None  # the variable along which its elements are neighbours
    scratch_depth: int = 0


class Timer:
    def __init__(
        self,
        stage: Stage,
        mapping: LoopMapping,
        tree: LoopTree,
        sizes: Estimator,
        host: Host,
        machine: Machine,
    ) -> None:
        self.mapping, self.tree, self.sizes = mapping, tree, sizes
        self.host, self.machine, self.stage = host, machine, stage
        self._accesses = {task: self._accesses_of(task) for task in tree.paths}

    def seconds(self, is_threaded: bool) -> float:
        machine, tree = self.machine, self.tree
        tasks = math.prod(self._trips(loop, whole=True) for loop in tree.parallel)
        busy = tasks / math.ceil(tasks / machine.processors) if is_threaded else 1
        instruction = machine.operation * machine.processors * self.host.vector_bits / 32
        shared, repeated = self._instructions()
        arithmetic = (shared / busy + repeated) * instruction
        everything = self._touched(tree.paths, 0)
        near, far = (
            self._missed(tree.body, 0, size)
            for size in (self.host.l2_bytes * 0.75, _LAST_CACHE_BYTES)
        )
        first_touch = machine.traffic(everything) if everything > self.host.l2_bytes else 0
        again = (
            max(near - everything, 0) * machine.cached_byte / 2
            + max(far - everything, 0) * machine.memory_byte
        )
        memory = (first_touch + again) * machine.processors / busy
        return (
            max(arithmetic, memory)
            + _OVERLAP * min(arithmetic, memory)
            + machine.launch * is_threaded
        )

    def _extent(self, var: Var, in_part: bool) -> float:
        part = self.stage.part if in_part and var is self.stage.outer_axis else None
        return self.sizes.extent(var) / (part.extent if part else 1)

    def _trips(self, loop: Loop, whole: bool = False) -> float:
        extent = self._extent(loop.var, in_part=True) / (2 if loop.skips else 1)  # as if causal
        extent = extent if loop.extent == loop.var.extent else loop.extent
        if loop.tail is Tail.PEELED and not whole:
            return math.ceil(extent / loop.lanes) / loop.copies
        return max(1, math.ceil(extent / loop.step))

    def _instructions(self) -> tuple[float, float]:
        """Return the instructions that threads share out, and those that each of them runs."""
        arithmetic, loads = Counter[tuple[Loop, ...]](), Counter[tuple[Loop, ...]]()
        counted: set[object] = set()

        def add(
            counter: Counter[tuple[Loop, ...]],
            key: object,
            loops: Iterable[Var],
            path: Sequence[Loop],
            cost: float,
        ) -> None:
            used = set(loops)
            depth = max((n + 1 for n, loop in enumerate(path) if loop.var in used), default=0)
            place = tuple(path[:depth])
            if (key, place) not in counted:
                counted.add((key, place))
                tile = math.prod(loop.copies for loop in place if loop.var in used)
                counter[place] += cost * tile * copies(self.mapping.unrolled, used)  # type: ignore[assignment]

        lanes = self.mapping.lanes
        for task, path in self.tree.paths.items():
            subject = task.subject
            for node in task.nodes:
                if isinstance(node, Load):
                    cost = access_cost(node.index, lane_of(node.free, lanes))
                    add(loads if cost == 1 else arithmetic, node, node.free, path, cost)
                else:
                    width = (
                        max(x.dtype.itemsize for x in (node, *node.operands))
                        * self.mapping.width
                        * 8
                    )
                    wide = (
                        max(1, width / self.host.vector_bits)
                        if lane_of(loops_of(node), lanes)
                        else 1
                    )
                    add(
                        arithmetic,
                        node,
                        loops_of(node),
                        path,
                        operation_cost(node, self.machine) * wide,
                    )
            for other in task.needs:
                if other in self.tree.arrays and isinstance(other.subject, Expr):
                    add(loads, other, other.subject.free, path, 1)
            if isinstance(subject, Store):
                cost = _STORE_COST * access_cost(subject.index, lane_of(subject.over, lanes))
                add(loads, subject, subject.over, path, cost)
                continue
            if task in self.tree.arrays:
                add(loads, (task, "kept"), subject.free, path, _STORE_COST + task.is_streamed)
            if isinstance(subject, Reduce) and not lanes.isdisjoint(subject.over):
                add(arithmetic, (task, "merged"), subject.free, path, ACROSS_LANES_COST)

        totals = [0.0, 0.0]
        places = {path[:n] for path in self.tree.paths.values() for n in range(len(path) + 1)}
        for place in places:
            body = place[-1].body if place else self.tree.body
            waits = any(task in self.tree.sums for task in body if isinstance(task, Task))
            step = max(arithmetic[place], loads[place], LATENCY * 0.8 * waits)
            step += 0.1 * min(arithmetic[place], loads[place]) + 0.25
            step += _LOOP_ENTRY_COST * sum(isinstance(item, Loop) for item in body)
            is_shared = not self.tree.parallel or self.tree.parallel[-1] in place
            if not is_shared and place and place[0].is_parallel:
                outer = math.prod(self._trips(x, whole=True) for x in place if x.is_parallel)
                is_shared = outer >= self.machine.processors
            totals[not is_shared] += step * math.prod(map(self._trips, place))
        return totals[0], totals[1]

    def _accesses_of(self, task: Task) -> list[_Access]:
        found = []
        for each in [*task.nodes, task.subject]:
            if isinstance(each, Load | Store):
                index = each.index
                adjacent = next((var for var in index.free if index.stride(var) == 1), None)
                itemsize = each.buffer.dtype.itemsize * (1 + isinstance(each, Store))
                found.append(_Access((each.buffer, index.free), index.free, itemsize, adjacent))
        for other in (task, *task.needs):
            if array := self.tree.arrays.get(other):
                itemsize = sum(dtype.itemsize for dtype in array.dtypes)
                assert isinstance(other.subject, Expr)
                found.append(_Access(other, other.subject.free, itemsize, None, array.depth))
        return found

    def _touched(self, tasks: Iterable[Task], depth: int, scratch: bool = False) -> float:
        """Return the bytes that `tasks` touch while their first `depth` loops take one step."""
        found: dict[object, float] = {}
        for task in tasks:
            for access in self._accesses[task]:
                is_scratch = isinstance(access.key, Task)
                if is_scratch and not (scratch or depth):
                    continue
                open_loops = self.tree.paths[task][: max(depth, access.scratch_depth)]
                steps = {loop.var: loop.step for loop in open_loops}
                runs = {
                    v: min(steps.get(v, math.inf), self._extent(v, self.stage.part in steps))
                    for v in access.variables
                }
                count = math.prod(runs.values()) * access.itemsize
                if access.adjacent in steps and runs[access.adjacent] < self.sizes.extent(
                    access.adjacent
                ):
                    count *= max(1, _LINE_BYTES / (runs[access.adjacent] * access.itemsize))
                found[access.key] = max(found.get(access.key, 0), count)
        return sum(found.values())

    def _missed(self, body: Sequence[Loop | Task], depth: int, capacity: float) -> float:
        """Return the bytes that one run of `body` brings into a cache that starts without them."""
        if self._touched(_tasks_in(body), depth, scratch=True) <= capacity:
            return self._touched(_tasks_in(body), depth)
        total = self._touched([item for item in body if isinstance(item, Task)], depth)
        for loop in (item for item in body if isinstance(item, Loop)):
            inside = _tasks_in(loop.body)
            if self._touched(inside, depth + 1, scratch=True) <= capacity:
                total += self._touched(inside, depth)
            else:
                total += self._trips(loop) * self._missed(loop.body, depth + 1, capacity)
        return total


def _tasks_in(body: Sequence[Loop | Task]) -> list[Task]:
    return [t for x in body for t in (_tasks_in(x.body) if isinstance(x, Loop) else [x])]
