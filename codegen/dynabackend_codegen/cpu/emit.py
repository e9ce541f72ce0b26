"""Translates a loop tree into the LLVM instructions that one thread runs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from math import prod

from dynabackend_codegen import prims
from dynabackend_codegen.cpu.arrays import LocalArray
from dynabackend_codegen.cpu.axes import Axis, Integers, Point, integer
from dynabackend_codegen.cpu.builder import Value, Variable, constant
from dynabackend_codegen.cpu.loops import Loop, LoopTree, loops_in
from dynabackend_codegen.cpu.phases import Phase
from dynabackend_codegen.cpu.prefetcher import Prefetcher
from dynabackend_codegen.cpu.ranges import Ranges, Share
from dynabackend_codegen.cpu.reducers import Reducer, State, Tools, reducer_for
from dynabackend_codegen.cpu.schedule import Schedule, lane_of
from dynabackend_codegen.cpu.tasks import Task
from dynabackend_codegen.cpu.values import Values
from dynabackend_codegen.dtypes import F32, F64, DType
from dynabackend_codegen.ir import COMBINERS, Apply, Expr, Fold, Load, Reduce, Scan, identity
from dynabackend_codegen.kernel import Store, StoreMode
from dynabackend_codegen.sizes import is_static


@dataclass
class _Running:
    """A reduction in registers: the variables of its state, for each copy of its result."""

    reducer: Reducer
    states: Sequence[tuple[Point, list[Variable]]]


@dataclass(frozen=True)
class _Stretch:
    """A part of a loop's range whose iterations all have the same code."""

    start: Value
    stop: Value
    copies: int
    is_whole: bool  # nothing needs a mask
    steps_back: bool = False  # the last iteration overlaps the one before it, so as to be whole


class Emitter:
    def __init__(
        self,
        phase: Phase,
        schedule: Schedule,
        tree: LoopTree,
        tools: Tools,
        integers: Integers,
        values: Values,
        prefetcher: Prefetcher,
    ) -> None:
        self.prefetcher = prefetcher
        self.schedule = schedule
        self.tree = tree
        self.ranges = Ranges(phase, tree, integers, values.axes)
        self.tools = tools
        self.builder = tools.builder
        self.op = tools.instructions.one
        self.integers = integers
        self.values = values
        self.axes = values.axes
        self.arrays = {
            task: LocalArray(
                array,
                _array_dtype(task),
                schedule,
                self.builder,
                tools.instructions,
                integers,
                self.axes,
            )
            for task, array in tree.arrays.items()
        }
        self.running: dict[Task, _Running] = {}
        self.scans: dict[Task, list[tuple[Point, Variable]]] = {}
        self.depth = 0  # how many loops of the tree are open

    def run(self, share: Share) -> None:
        for var in self.schedule.unrolled:
            self.axes.open[var] = Axis(integer(0), var.extent)
        self._body(self.tree.body, share)

    def _body(self, body: Sequence[Loop | Task], share: Share) -> None:
        for is_loop, items in itertools.groupby(body, lambda item: isinstance(item, Loop)):
            if is_loop:
                for loop in items:
                    assert isinstance(loop, Loop)
                    self._loop(loop, share)
            else:
                self._tasks([task for task in items if isinstance(task, Task)])

    def _loop(self, loop: Loop, share: Share) -> None:
        math = self.integers
        start, stop = self.ranges.of(loop, share)
        self._open(loop)
        lengths = {task: self._block_length(task, loop) for task in self.running}
        blocked = [self.running[task] for task, length in lengths.items() if length]
        if blocked:
            length = min(filter(None, lengths.values()))
            with self.builder.loop(start, stop, length, f"{loop.var.name}.block") as first:
                last = math.minimum(math.add(first, integer(length)), stop)
                self._iterate(loop, first, last, length, share)
                self._advance(blocked, lambda running, point, state: running.reducer.flush(state))
        else:
            self._iterate(loop, start, stop, 0, share)
        self._close(loop)

    def _block_length(self, task: Task, loop: Loop) -> int:
        """After how much of `loop` a running sum is flushed; 0 if that is another loop's job."""
        reducer = self.running[task].reducer
        if not reducer.block or loop.var not in task.loops[task.result_depth :]:
            return 0
        inner = [var.extent for var in task.loops[task.loops.index(loop.var) + 1 :]]
        if not all(map(is_static, inner)) or prod(inner) > reducer.block:
            return 0
        is_outermost = loop.var is task.loops[task.result_depth]
        extent, steps = loop.var.extent, reducer.block // max(1, prod(inner))
        if not is_outermost and is_static(extent) and prod(inner) * extent <= reducer.block:
            return 0
        return steps if reducer.node.ordered else steps * loop.step

    def _iterate(self, loop: Loop, start: Value, stop: Value, block: int, share: Share) -> None:
        rounds = loop.rounds if block % loop.rounds == 0 else 1
        for stretch in self._stretches(loop, start, stop, block):
            copies, end = stretch.copies, stretch.stop
            advance = rounds * copies * loop.lanes
            with self.builder.loop(stretch.start, end, advance, loop.var.name) as position:
                self.depth += 1
                first = position
                if stretch.steps_back:
                    first = self.integers.minimum(position, integer(loop.var.extent - loop.step))
                limit = None if stretch.is_whole else end
                for skipped in range(rounds):
                    axis = Axis(first, copies, loop.lanes, limit, skipped=skipped)
                    with self.values.inside(loop.var, axis), self._rolled(loop):
                        if skipped:
                            self.builder.forget_loads()
                        else:
                            self.prefetcher.step(loop, copies == loop.copies)
                        self._body(loop.body, self.ranges.inside(loop, position, share))
                self.depth -= 1

    def _stretches(self, loop: Loop, start: Value, stop: Value, block: int) -> list[_Stretch]:
        """Whole iterations, and then what is left over."""
        math, step, extent = self.integers, loop.step, loop.var.extent
        left = extent % step if is_static(extent) and block % step == 0 else None
        if step == 1 or left == 0:
            return [_Stretch(start, stop, loop.copies, is_whole=True)]
        if not self._splits_off_leftovers(loop):
            steps_back = bool(left) and loop.may_repeat and extent > step
            return [_Stretch(start, stop, loop.copies, is_whole=steps_back, steps_back=steps_back)]
        count = math.divide(math.sub(stop, start), integer(step))
        middle = math.add(start, math.mul(count, integer(step)))
        if loop.lanes == 1 and left:
            rest = _Stretch(middle, stop, left, is_whole=True)
        else:
            rest = _Stretch(middle, stop, 1, is_whole=(left or 1) % loop.lanes == 0)
        both = _Stretch(start, middle, loop.copies, is_whole=True), rest
        return [x for x in both if x.start.known is None or x.start.known != x.stop.known]

    def _splits_off_leftovers(self, loop: Loop) -> bool:
        """Otherwise every iteration is masked, which is slower but takes half the code."""
        if loop.is_innermost:
            is_brief = is_static(loop.var.extent) and loop.var.extent < 8 * self.schedule.width
            is_one_vector = loop.var in self.schedule.lanes and loop.copies == 1
            return not (is_brief and is_one_vector and self.tools.host.has_masked_memory)
        tasks = (
            item for inner in loops_in([loop]) for item in inner.body if isinstance(item, Task)
        )
        return all(isinstance(task.subject, Store) and not task.needs for task in tasks)

    @contextmanager
    def _rolled(self, loop: Loop) -> Iterator[None]:
        """Packs a tile's vectors in a loop. Unrolled, the transposes would be most of the code."""
        first = loop.body[0]
        lane = lane_of(first.loops, self.schedule.lanes) if isinstance(first, Task) else None
        packs = all(
            isinstance(task, Task)
            and task in self.arrays
            and not task.needs
            and lane in task.loops[:-1]
            and isinstance(task.subject, Load | Apply)
            for task in loop.body
        )
        if lane is None or not packs or self.axes.open[lane].copies == 1:
            yield
            return
        tile, math = self.axes.open[lane], self.integers
        with self.builder.loop(
            integer(0), integer(tile.copies * tile.lanes), tile.lanes, "vector"
        ) as offset:
            single = Axis(math.add(tile.start, offset), 1, tile.lanes, tile.stop, offset)
            with self.values.inside(lane, single):
                yield

    def _open(self, loop: Loop) -> None:
        peaks: dict[tuple[Expr, tuple[int, ...]], Variable] = {}
        for task in loop.opens:
            node = task.subject
            assert isinstance(node, Reduce | Scan)
            lanes = self.schedule.width if lane_of(task.loops, self.schedule.lanes) else 1
            if isinstance(node, Scan):
                neutral = constant(identity(node.fold, node.dtype).value, node.dtype, lanes)
                self.scans[task] = [
                    (p, self.builder.variable(neutral)) for p in self.axes.points(node.free)
                ]
            elif task.is_streamed:
                self.arrays[task].fill(identity(node.fold, node.dtype).value)
            else:
                points, states = self.axes.points(node.free), []
                reducer = reducer_for(node, lanes, self._steps(task, loop), len(points), self.tools)
                for point in points:
                    variables = [self.builder.variable(value) for value in reducer.start()]
                    if reducer.follows_peak:  # siblings then share their exponentials too
                        copy = tuple(n for var, n in point.items() if var in node.args[0].free)
                        variables[0] = peaks.setdefault(
                            (node.args[0], (lanes, *copy)), variables[0]
                        )
                    states.append((point, variables))
                self.running[task] = _Running(reducer, states)

    def _steps(self, task: Task, loop: Loop) -> int | None:
        assert isinstance(task.subject, Reduce)
        extents = [var.extent for var in task.subject.over]
        if not all(map(is_static, extents)):
            return None
        return prod(extents) // (1 if task.subject.ordered else loop.step)

    def _close(self, loop: Loop) -> None:
        for task in loop.opens:
            node = task.subject
            if task in self.running:
                assert isinstance(node, Reduce)
                running = self.running.pop(task)
                across_lanes = not self.schedule.lanes.isdisjoint(node.over)
                for point, variables in running.states:
                    state = tuple(variable.get() for variable in variables)
                    self.values.define(node, point, running.reducer.result(state, across_lanes))
                self._keep(task)
        for task, array in self.arrays.items():
            is_complete = array.depth <= self.depth <= task.result_depth
            if is_complete and any(task in inner.body for inner in loops_in([loop])):
                assert isinstance(task.subject, Expr)
                self.values.kept[task.subject] = functools.partial(
                    self._read, task, self.builder.depth
                )

    def _read(self, task: Task, floor: int, point: Point) -> Value:
        assert isinstance(task.subject, Expr)
        return self._converted(self.arrays[task].read(point, floor), task.subject.dtype)

    def _converted(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.op(prims.CAST, value, dtype=dtype)

    def _keep(self, task: Task) -> None:
        if task in self.arrays:
            assert isinstance(task.subject, Expr)
            for point in self.axes.points(task.subject.free):
                self.arrays[task].write(point, self.values.at(task.subject, point))

    def _advance(
        self, reductions: Sequence[_Running], change: Callable[[_Running, Point, State], State]
    ) -> None:
        """All read their states before any writes, since some share a variable."""
        distinct = dict.fromkeys(
            v for r in reductions for _, variables in r.states for v in variables
        )
        old = {variable: variable.get() for variable in distinct}
        for running in reductions:
            for point, variables in running.states:
                state = change(running, point, tuple(old[variable] for variable in variables))
                for variable, value in zip(variables, state, strict=True):
                    if value is not old[variable]:
                        variable.set(value)

    def _tasks(self, tasks: Sequence[Task]) -> None:
        values = self.values
        for task in tasks:
            node = task.subject
            if isinstance(node, Store | Scan) or task in self.running or task.is_streamed:
                values.evaluate(node.operands)
            else:
                values.evaluate([node])
                for point in self.axes.points(node.free):
                    values.at(node, point)
                self._keep(task)
            if isinstance(node, Scan):
                self._scan(task, node)
            elif task.is_streamed:
                self._stream(task)
        self._advance(
            [self.running[task] for task in tasks if task in self.running],
            lambda r, point, state: r.reducer.update(state, values.terms(r.reducer.node, point)),
        )
        stores = [task.subject for task in tasks if isinstance(task.subject, Store)]
        for store in stores:  # every load comes before every store
            for point in self.axes.points(store.over):
                values.at(store.value, point)
        for store in stores:
            # A bad index has been replaced by a harmless one, whose element must not be lost.
            with values.status.unless_faulty() if store.index.values else nullcontext():
                self._store(store)

    def _scan(self, task: Task, node: Scan) -> None:
        for kept, variable in self.scans[task]:
            total = variable.get()
            for point in ({**kept, **step} for step in self.axes.points([node.along])):
                total = self.op(COMBINERS[node.fold], total, self.values.at(node.arg, point))
                self.values.define(node, point, total)
            variable.set(total)
        self._keep(task)

    def _stream(self, task: Task) -> None:
        node, array = task.subject, self.arrays[task]
        assert isinstance(node, Reduce)
        reducer = Reducer(node, 1, self.tools)
        for point in self.axes.points(node.free):
            addition = self._converted(reducer.total(self.values.terms(node, point)), array.dtype)
            array.write(point, reducer.combine(array.read(point, self.builder.depth), addition))

    def _store(self, store: Store) -> None:
        memory, value = self.values.memory, functools.partial(self.values.at, store.value)
        across = memory.transposable(store.index) if store.mode is StoreMode.ONCE else None
        for point in self.axes.points(set(store.over) - {across}):
            if across:
                memory.store_transposed(store.buffer, store.index, store.over, point, across, value)
                continue
            new = value(point)
            if store.mode is StoreMode.ADD:
                new = self._added(
                    memory.load(store.buffer, store.index, point, None, self.builder.depth), new
                )
            memory.store(store.buffer, store.index, store.over, point, new)

    def _added(self, old: Value, new: Value) -> Value:
        assert old.dtype is not None
        wide = F32 if old.dtype.is_half else old.dtype
        prim = prims.ADD if wide.is_float or wide.is_int else prims.OR
        return self._converted(
            self.op(prim, self._converted(old, wide), self._converted(new, wide)), old.dtype
        )


def _array_dtype(task: Task) -> DType:
    """Sums that accumulate in memory have no blocks to keep them accurate, so they are wider."""
    node = task.subject
    assert isinstance(node, Expr)
    is_sum = isinstance(node, Reduce) and node.fold in (Fold.SUM, Fold.DOT)
    return F64 if task.is_streamed and is_sum and node.dtype is F32 else node.dtype
