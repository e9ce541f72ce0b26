"""Translates a loop tree into the LLVM instructions that one thread runs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from dynabackend_codegen.cpu.emit.accumulators import (
    Accumulator,
    State,
    TableAccumulator,
    accumulator_for,
)
from dynabackend_codegen.cpu.emit.arrays import LocalArray
from dynabackend_codegen.cpu.emit.axes import Axis, Point, integer
from dynabackend_codegen.cpu.emit.builder import Value, Variable, constant, mangled
from dynabackend_codegen.cpu.emit.prefetcher import Prefetcher
from dynabackend_codegen.cpu.emit.ranges import Ranges, Share
from dynabackend_codegen.cpu.emit.records import load_records, store_records
from dynabackend_codegen.cpu.emit.values import Values
from dynabackend_codegen.cpu.schedule.loops import Loop, Tail, loops_in
from dynabackend_codegen.cpu.schedule.mapping import lane_of
from dynabackend_codegen.cpu.schedule.schedule import StageSchedule
from dynabackend_codegen.cpu.schedule.tasks import Task
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F32, I64, DType
from dynabackend_codegen.ir.expr import Expr, Reduce, Scan
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Store, StoreMode
from dynabackend_codegen.ir.state import identity


@dataclass(eq=False)
class _Running:
    """A reduction in registers: the variables of its state, for each copy of its result."""

    accumulator: Accumulator
    states: Sequence[tuple[Point, list[Variable]]]
    is_shared: bool = False  # another reduction of the same state advances the same variables


@dataclass(frozen=True)
class _Stretch:
    """A part of a loop's range whose iterations all have the same code."""

    start: Value
    stop: Value
    copies: int
    is_whole: bool  # nothing needs a mask
    steps_back: bool = False  # the last iteration overlaps the one before it, so as to be whole
    rounds: int = 1


class Emitter:
    def __init__(self, schedule: StageSchedule, values: Values) -> None:
        self.values, self.axes = values, values.axes
        self.tools = tools = values.tools
        self.builder, self.integers, self.op = tools.builder, tools.integers, tools.instructions.one
        self.prefetcher = Prefetcher(schedule.prefetches, values)
        self.mapping, self.tree = schedule.mapping, schedule.tree
        self.ranges = Ranges(schedule.stage, self.tree, self.integers, self.axes)
        self.arrays = {
            task: [LocalArray(array, x, self.mapping, tools, self.axes) for x in array.dtypes]
            for task, array in self.tree.arrays.items()
        }
        self.running: dict[Task, _Running] = {}
        self.scans: dict[Task, list[tuple[Point, Variable]]] = {}
        self.depth = 0  # how many loops of the tree are open

    def run(self, share: Share) -> None:
        for var in self.mapping.unrolled:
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
        self.values.evaluate(loop.var.values)
        start, stop = self._masked_range(loop) if loop.skips else self.ranges.of(loop, share)
        self._open(loop)
        if length := loop.block:
            blocked = [self.running[task] for task in loop.flushes]
            with self.builder.loop(start, stop, length, f"{loop.var.name}.block") as first:
                last = math.minimum(math.add(first, integer(length)), stop)
                self._iterate(loop, first, last, share)
                self._advance(blocked, lambda running, _, state: running.accumulator.flush(state))
        else:
            self._iterate(loop, start, stop, share)
        self._close(loop)

    def _masked_range(self, loop: Loop) -> tuple[Value, Value]:
        """Return the least range of a loop that holds the live terms of all of a tile."""
        math, builder, skipping = self.integers, self.builder, self.ranges.stage.skipping
        assert skipping is not None
        start, stop = skipping.ends

        def extreme(end: Expr, prim: prims.Prim) -> Value:
            self.values.evaluate([end])
            ends = (self.values.at(end, point) for point in self.axes.points(end.free))
            vector = functools.reduce(functools.partial(self.op, prim), ends)
            name = f"llvm.vector.reduce.s{prim}.{mangled(I64, vector.lanes)}"
            return vector if vector.lanes == 1 else builder.call(name, I64, 1, vector)

        unit, extent = integer(loop.skips), math.size(loop.var.extent)
        first = math.divide(math.maximum(extreme(start, prims.MIN), integer(0)), unit)
        last = math.divide_up(extreme(stop, prims.MAX), unit)
        return math.mul(first, unit), math.minimum(math.mul(last, unit), extent)

    def _iterate(self, loop: Loop, start: Value, stop: Value, share: Share) -> None:
        for stretch in self._stretches(loop, start, stop):
            copies, end, rounds = stretch.copies, stretch.stop, stretch.rounds
            advance = rounds * copies * loop.lanes
            with self.builder.loop(stretch.start, end, advance, loop.var.name) as position:
                self.depth += 1
                first = position
                if stretch.steps_back:
                    first = self.integers.minimum(position, integer(loop.extent - loop.step))
                limit = None if stretch.is_whole else end
                for skipped in range(rounds):
                    axis = Axis(first, copies, loop.lanes, limit, skipped=skipped)
                    with self.values.inside(loop.var, axis), self._rolled(loop.rolls):
                        if skipped:
                            self._end_round(loop)
                        else:
                            self.prefetcher.step(loop, advance == loop.advance)
                        self._body(loop.body, self.ranges.inside(loop, position, share))
                self.depth -= 1

    def _stretches(self, loop: Loop, start: Value, stop: Value) -> list[_Stretch]:
        """Return the whole iterations of a loop, and then its tail."""
        math, step = self.integers, loop.advance
        left = replace(loop, copies=loop.copies * loop.rounds).leftover
        whole = _Stretch(start, stop, loop.copies, is_whole=True, rounds=loop.rounds)
        if step == 1 or left == 0:
            return [whole]
        if loop.tail is not Tail.PEELED and loop.rounds == 1:
            steps_back = loop.tail is Tail.OVERLAPPED
            return [_Stretch(start, stop, loop.copies, is_whole=steps_back, steps_back=steps_back)]
        stop = math.maximum(stop, start) if loop.var.limit else stop  # a limit may be negative
        count = math.divide(math.sub(stop, start), integer(step))
        middle = math.add(start, math.mul(count, integer(step)))
        if loop.lanes == 1 == loop.rounds and left:
            rest = _Stretch(middle, stop, left, is_whole=True)
        else:
            rest = _Stretch(middle, stop, 1, is_whole=(left or 1) % loop.lanes == 0)
        both = replace(whole, stop=middle), rest
        return [x for x in both if x.start.known is None or x.start.known != x.stop.known]

    def _end_round(self, loop: Loop) -> None:
        """Finish one round's sums before the next one's loads, or LLVM would hold all and spill."""
        host = self.tools.host
        for running in (each for task, each in self.running.items() if task.binds(loop.var)):
            for _, (total, *_) in running.states:
                if total.dtype and total.dtype.bits * total.lanes == host.vector_bits:
                    total.set(self.builder.pinned(total.get(), "v" if host.is_x86 else "w"))
        self.builder.forget_loads()

    @contextmanager
    def _rolled(self, lane: Var | None) -> Iterator[None]:
        """Run the body once for each vector in the tile of `lane`."""
        if lane is None or self.axes.open[lane].copies == 1:
            yield
            return
        tile, math = self.axes.open[lane], self.integers
        length = integer(tile.copies * tile.lanes)
        with self.builder.loop(integer(0), length, tile.lanes, "vector") as offset:
            single = Axis(math.add(tile.start, offset), 1, tile.lanes, tile.stop, offset)
            with self.values.inside(lane, single):
                yield

    def _open(self, loop: Loop) -> None:
        maxima: dict[tuple[Expr, tuple[int, ...]], Variable] = {}
        sharing: dict[Reduce, _Running] = {}
        for task in loop.opens:
            node = task.subject
            assert isinstance(node, Reduce | Scan)
            lanes = self.mapping.width if lane_of(task.loops, self.mapping.lanes) else 1
            if isinstance(node, Scan):
                neutral = constant(identity(node.reducer, node.dtype).value, node.dtype, lanes)
                points = self.axes.points(node.free)
                self.scans[task] = [(point, self.builder.variable(neutral)) for point in points]
                continue
            if task.is_streamed:
                for array, value in zip(self.arrays[task], node.initial, strict=True):
                    array.fill(value.value)  # type: ignore[attr-defined]
                continue
            accumulator = accumulator_for(node, lanes, self.tree.sums[task], self.tools)
            states: list[tuple[Point, list[Variable]]] = []
            first = sharing.setdefault(node.picking(0), _Running(accumulator, states))
            is_shared = first.states is not states
            self.running[task] = _Running(accumulator, first.states, is_shared)
            for point in () if is_shared else self.axes.points(node.free):
                variables = [self.builder.variable(value) for value in accumulator.start()]
                if accumulator.follows_maximum:  # siblings then share their exponentials too
                    copy = tuple(n for var, n in point.items() if var in node.args[0].free)
                    variables[0] = maxima.setdefault((node.args[0], (lanes, *copy)), variables[0])
                states.append((point, variables))

    def _close(self, loop: Loop) -> None:
        for task in loop.opens:
            node = task.subject
            if task in self.running:
                assert isinstance(node, Reduce)
                running = self.running.pop(task)
                across_lanes = not self.mapping.lanes.isdisjoint(node.over)
                for point, variables in running.states:
                    state = tuple(variable.get() for variable in variables)
                    self.values.define(node, point, running.accumulator.result(state, across_lanes))
                self._keep(task)
        for task, array in self.tree.arrays.items():
            is_complete = array.depth <= self.depth <= task.result_depth
            if is_complete and any(task in inner.body for inner in loops_in([loop])):
                assert isinstance(task.subject, Expr)
                read = functools.partial(self._read, task, self.builder.depth)
                self.values.kept[task.subject] = read

    def _read(self, task: Task, floor: int, point: Point) -> Value:
        node, held = task.subject, tuple(array.read(point, floor) for array in self.arrays[task])
        assert isinstance(node, Expr)
        if isinstance(node, Reduce) and task.is_streamed and not node.reducer.prim:
            return TableAccumulator(node, 1, self.tools).result(held, across_lanes=False)
        return self._converted(held[0], node.dtype)

    def _converted(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.op(prims.CAST, value, dtype=dtype)

    def _keep(self, task: Task) -> None:
        if task in self.arrays:
            assert isinstance(task.subject, Expr)
            for point in self.axes.points(task.subject.free):
                self.arrays[task][0].write(point, self.values.at(task.subject, point))

    def _advance(
        self, reductions: Sequence[_Running], change: Callable[[_Running, Point, State], State]
    ) -> None:
        """All read their states before any writes, since some share a variable."""
        reductions = [running for running in reductions if not running.is_shared]
        distinct = dict.fromkeys(x for each in reductions for _, own in each.states for x in own)
        old = {variable: variable.get() for variable in distinct}
        for running in reductions:
            for point, variables in running.states:
                state = change(running, point, tuple(old[variable] for variable in variables))
                for variable, value in zip(variables, state, strict=True):
                    if value is not old[variable]:
                        variable.set(value)

    def _tasks(self, tasks: Sequence[Task]) -> None:
        values = self.values
        load_records(values, (node for task in tasks for node in task.nodes))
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
        running = [self.running[task] for task in tasks if task in self.running]
        terms = lambda each, point: values.terms(each.accumulator.node, point)
        seldom = [each for each in running if each.accumulator.node.reducer.may_change]
        for each in (each for each in seldom if not each.is_shared):
            assert isinstance(each.accumulator, TableAccumulator)
            for copy, variables in each.states:
                each.accumulator.update_seldom(variables, terms(each, copy))
        update = lambda each, point, state: each.accumulator.update(state, terms(each, point))
        self._advance([each for each in running if each not in seldom], update)
        stores = [task.subject for task in tasks if isinstance(task.subject, Store)]
        for store in stores:  # every load comes before every store
            for point in self.axes.points(store.over):
                values.at(store.value, point)
        for store in store_records(values, stores):
            # A bad index has been replaced by a harmless one, whose element must not be lost.
            with values.status.unless_faulty() if store.index.values else nullcontext():
                self._store(store)

    def _scan(self, task: Task, node: Scan) -> None:
        row, builder = node.reducer.flat((node.dtype,)), self.builder
        lanes = self.mapping.width if node.along in self.mapping.lanes else 1
        combine = lambda *operands: self.tools.instructions.evaluate(row.step, operands)[0]
        neutral = constant(identity(node.reducer, node.dtype).value, node.dtype, lanes)
        for kept, variable in self.scans[task]:
            total = variable.get()
            for point in ({**kept, **step} for step in self.axes.points([node.along])):
                terms = self.values.at(node.arg, point)
                # In ever longer runs of lanes, the upper half takes in the lower half's last total.
                # Unlike a scan by shifts, this never lets a sum of nonnegative terms fall.
                for half in (1 << n for n in range(lanes.bit_length() - 1)):
                    lasts = [n - n % half - 1 if n & half else lanes for n in range(lanes)]
                    terms = builder.splat(terms, lanes)
                    terms = combine(builder.shuffle(terms, neutral, lasts), terms)
                total = combine(total, terms)
                self.values.define(node, point, total)
                total = builder.shuffle(total, total, [lanes - 1] * lanes) if lanes > 1 else total
            variable.set(total)
        self._keep(task)

    def _stream(self, task: Task) -> None:
        node, arrays = task.subject, self.arrays[task]
        assert isinstance(node, Reduce)
        accumulator = (Accumulator if node.reducer.prim else TableAccumulator)(node, 1, self.tools)
        for point in self.axes.points(node.free):
            terms = self.values.terms(node, point)
            state = tuple(array.read(point, self.builder.depth) for array in arrays)
            if node.reducer.prim:  # its array may be wider than its terms
                addition = self._converted(accumulator.total(terms), arrays[0].dtype)
                state = accumulator.merge(state, (addition,))
            else:
                state = accumulator.update(state, terms)
            for array, value in zip(arrays, state, strict=True):
                array.write(point, value)

    def _store(self, store: Store) -> None:
        memory, value = self.values.memory, functools.partial(self.values.at, store.value)
        is_once = store.mode is StoreMode.ONCE
        between = memory.interleavable(store.index) if is_once else None
        across = between or (memory.transposable(store.index) if is_once else None)
        write = memory.store_interleaved if between else memory.store_transposed
        for point in self.axes.points(set(store.over) - {across}):
            if across:
                write(store, point, across, value)
                continue
            new = value(point)
            if store.mode.combiner:
                old = memory.load(store.buffer, store.index, point, None, self.builder.depth)
                new = self._combined(store.mode.combiner, old, new)
            memory.store(store, point, new)

    def _combined(self, prim: prims.Prim, old: Value, new: Value) -> Value:
        assert old.dtype is not None
        wide = F32 if old.dtype.is_half else old.dtype
        prim = prim if wide.is_float or wide.is_int else prims.OR
        combined = self.op(prim, self._converted(old, wide), self._converted(new, wide))
        return self._converted(combined, old.dtype)
