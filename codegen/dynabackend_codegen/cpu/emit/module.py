"""The LLVM module of a kernel: its entry point, scratch memory and threads."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from sympy import Symbol

from dynabackend_codegen.cpu.emit.accumulators import Tools
from dynabackend_codegen.cpu.emit.axes import Integers, integer
from dynabackend_codegen.cpu.emit.builder import Builder, Module, Value
from dynabackend_codegen.cpu.emit.gathers import RowPrefetcher
from dynabackend_codegen.cpu.emit.instructions import Instructions
from dynabackend_codegen.cpu.emit.loops import Emitter
from dynabackend_codegen.cpu.emit.memory import Pointers
from dynabackend_codegen.cpu.emit.owners import OwnerEmitter
from dynabackend_codegen.cpu.emit.prefetcher import prefetch_run
from dynabackend_codegen.cpu.emit.ranges import Share, iterations
from dynabackend_codegen.cpu.emit.values import RUN_AGAIN, Status, Values
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.schedule.lookahead import runs_of_a_later_round
from dynabackend_codegen.cpu.schedule.schedule import Schedule, StageSchedule
from dynabackend_codegen.cpu.threads import PARALLEL_FOR
from dynabackend_codegen.ir.dots import in_elements
from dynabackend_codegen.ir.dtypes import F64, I32, I64, U8, DType
from dynabackend_codegen.ir.expr import Argument, Buffer, Load
from dynabackend_codegen.ir.kernel import OUT_OF_MEMORY, Kernel, Repeat, nested
from dynabackend_codegen.ir.sizes import Size, estimate, is_static, normal
from dynabackend_codegen.ir.traversal import postorder

_ALIGNMENT = 64
_CLAIMS_FOR_A_THREAD = 32
_MOST_STACK_BYTES = 32 << 10
# What a kernel shares with its threads, in words. Its temporaries and counters follow.
_WORDS, _STATUS, _PARTS, _CLAIMED, _TEMPORARIES = range(5)
# A stage's loops are cut into equal parts, and each call of its worker runs a range of them.
_FIRST_PART, _STOP_PART = Value("%first", I64), Value("%stop", I64)

Steps = Sequence[StageSchedule | Repeat[StageSchedule]]


def emit_kernel(kernel: Kernel, schedule: Schedule, host: Host, threaded: bool) -> str:
    return _KernelEmitter(kernel, schedule, host, threaded).run()


def scratch_bytes(
    kernel: Kernel, schedule: Schedule, host: Host, sizes: Sequence[int], threads: int
) -> int:
    """Return the most that a call allocates at once: partial results, and each thread's arrays."""
    return _KernelEmitter(kernel, schedule, host, threads > 1).scratch_bytes(sizes, threads)


class _KernelEmitter:
    def __init__(self, kernel: Kernel, schedule: Schedule, host: Host, threaded: bool) -> None:
        self.kernel = kernel
        self.schedule = schedule
        self.host = host
        self.threaded = threaded
        self.module = Module()
        sweep = schedule.sweep
        self.axes = sweep.axes if sweep else ()
        loops = dict.fromkeys(loop for stage in schedule.stages for loop in stage.loops)
        self.widths = {loop.width: loop.step for loop in loops if loop.width}
        self.counters = sweep.counters if sweep else [*(x.counter for x in loops), *self.widths]
        state = {b: held.rows * held.length for b, held in sweep.state.items()} if sweep else {}
        self.state = state if self.axes else {}  # what each task holds for itself
        self.temporaries = schedule.temporaries | ({} if self.axes else state)
        parameters = (*kernel.buffers, *kernel.sizes, *kernel.arguments)
        self.positions = {parameter: n for n, parameter in enumerate(parameters)}
        in_block = (*self.temporaries, *self.state, *self.counters)
        self.places = {each: n for n, each in enumerate(in_block, _TEMPORARIES)}
        self.numbers = {id(stage): n for n, stage in enumerate(schedule.stages)}

    def run(self) -> str:
        entry = _Function(self.module, self.kernel, Value("%words", None))
        builder, stages, count = entry.builder, self.schedule.stages, self.schedule.in_tasks
        shared = builder.stack_bytes(8 * (_TEMPORARIES + len(self.places)))
        entry.set_word(shared, _WORDS, entry.words)
        entry.set_word(shared, _STATUS, integer(0))
        with self._allocated(entry, shared, self.temporaries):
            if count:
                self._tasks(stages[:count])
                is_shared = self.threaded and any(axis.count != 1 for axis in self.axes)
                entry.run_stage("tasks", shared, int(is_shared), 1)
            self._steps(entry, shared, _in_loops(stages[count:]), self.threaded)
        status = builder.convert("trunc", entry.word(shared, _STATUS, I64), I32)
        builder.finish("i32 @kernel(ptr %words, i64 %threads)", str(status))
        return "".join(f"; {line}\n" for line in str(self.schedule).splitlines()) + str(self.module)

    @contextmanager
    def _allocated(
        self, function: _Function, shared: Value, buffers: Mapping[Buffer, Size]
    ) -> Iterator[None]:
        lengths = [function.integers.size(n * b.dtype.itemsize) for b, n in buffers.items()]
        with function.scratch(lengths, shared) as pointers:
            for buffer, pointer in zip(buffers, pointers, strict=True):
                function.set_word(shared, self.places[buffer], pointer)
            yield

    def _bind(self, function: _Function, shared: Value, symbol: Symbol, value: Value) -> None:
        function.symbols[symbol] = value
        function.set_word(shared, self.places[symbol], value)

    def _steps(self, function: _Function, shared: Value, steps: Steps, threaded: bool) -> None:
        """Emit the calls of some stages, within their time loops."""
        builder, math, one = function.builder, function.integers, integer(1)
        for step in steps:
            if not isinstance(step, Repeat):
                with self._only_if(function, shared, step.stage.only_if):
                    self._stage(function, shared, step, threaded)
                continue
            loop = step.loop
            count = math.size(loop.count)
            count = math.minimum(count, integer(loop.most)) if loop.most else count
            with builder.loop(integer(0), count, loop.step, loop.counter.name) as number:
                counter = math.sub(math.sub(count, one), number) if loop.is_reversed else number
                self._bind(function, shared, loop.counter, counter)
                if loop.width:
                    width = math.minimum(math.sub(count, number), integer(loop.step))
                    self._bind(function, shared, loop.width, width)
                if not threaded:
                    self._prefetch_rounds(function, step)
                self._steps(function, shared, step.body, threaded)

    def _only_if(
        self, function: _Function, shared: Value, test: tuple[Buffer, int] | None
    ) -> AbstractContextManager[None]:
        if test is None:
            return nullcontext()
        held = function.word(function.word(shared, self.places[test[0]], None), 0, I64)
        return function.builder.when(function.builder.compare("icmp eq", held, integer(test[1])))

    def _prefetch_rounds(self, function: _Function, repeat: Repeat[StageSchedule]) -> None:
        stages = (each.stage for each in repeat.body if not isinstance(each, Repeat))
        accesses = (x for stage in stages for x in stage.nest.accesses if x[0] in self.positions)
        widths = self.schedule.sweep.widths if self.schedule.sweep else {}
        for (buffer, start), length in runs_of_a_later_round(accesses, repeat.loop, widths).items():
            base = function.word(function.words, self.positions[buffer], None)
            offset = function.integers.size(start * buffer.dtype.itemsize)
            prefetch_run(function.builder, base, offset, length)

    def _stage(
        self, function: _Function, shared: Value, stage: StageSchedule, threaded: bool
    ) -> None:
        builder, name = function.builder, f"stage{self.numbers[id(stage)]}"
        work = stage.work if self._worker(name, stage, threaded) else 0
        before = function.word(shared, _STATUS, I64) if stage.stage.switch else None
        if stage.stage.nest.ragged:
            function.set_word(shared, _CLAIMED, integer(0))
        function.run_stage(name, shared, work, stage.parallel_work)
        if stage.stage.switch and before:
            code = function.word(shared, _STATUS, I64)
            with builder.when(builder.compare("icmp eq", code, integer(RUN_AGAIN)), rarely=True):
                switch = function.word(shared, self.places[stage.stage.switch], None)
                function.set_word(switch, 0, integer(0))
                function.set_word(shared, _STATUS, before)
                function.run_stage(name, shared, work, stage.parallel_work)

    def _tasks(self, stages: Sequence[StageSchedule]) -> None:
        """Emit what each thread runs of a recurrence, with a block of words of its own."""
        shared = Value("%shared", None)
        function = _Function(self.module, self.kernel, shared, indirect=True)
        builder, math = function.builder, function.integers
        own = builder.stack_bytes(8 * (_TEMPORARIES + len(self.places)))
        for place in (_WORDS, *map(self.places.__getitem__, self.temporaries)):
            function.set_word(own, place, function.word(shared, place, None))
        function.set_word(own, _STATUS, integer(0))
        counts = [math.size(axis.count) for axis in self.axes]
        with (
            function.fixed_shares(functools.reduce(math.mul, counts), shared) as share,
            self._allocated(function, own, self.state),
            builder.loop(share.first, share.stop, 1, "task") as task,
        ):
            for axis, count in zip(reversed(self.axes), reversed(counts), strict=True):
                task, outer = math.divide(task, count), task
                self._bind(function, own, axis.counter, math.sub(outer, math.mul(task, count)))
                if not is_static(axis.width):
                    left = math.size(normal(axis.extent - axis.counter * axis.block))
                    self._bind(function, own, axis.width, math.minimum(left, integer(axis.block)))
            self._steps(function, own, _in_loops(stages), threaded=False)
        status = function.word(own, _STATUS, I64)
        with builder.when(builder.compare("icmp ne", status, integer(0)), rarely=True):
            function.set_word(shared, _STATUS, status)
        builder.finish(f"internal void @tasks({_FIRST_PART}, {_STOP_PART}, {shared}) noinline")

    def scratch_bytes(self, sizes: Sequence[int], threads: int) -> int:
        shared, values = Value("%shared", None), dict(zip(self.kernel.sizes, sizes, strict=True))
        function = _Function(self.module, self.kernel, shared, indirect=True)
        values |= {axis.width: axis.block for axis in self.axes if not is_static(axis.width)}
        values |= self.widths
        # With constants for the sizes, the arithmetic that a kernel would do folds to numbers.
        math = Integers(function.builder, {symbol: integer(n) for symbol, n in values.items()})
        function.integers = math
        most = 0
        for stage in self.schedule.stages:
            emitter = self._emitter(function, shared, stage)
            team = threads if estimate(stage.work, values) >= stage.parallel_work else 1
            busy = min(team, _folded(iterations(stage.tree.parallel, math)))
            arrays = [array for each in emitter.arrays.values() for array in each]
            most = max(most, busy * _allocated([array.bytes for array in arrays]))
        partials = [math.size(n * b.dtype.itemsize) for b, n in self.temporaries.items()]
        state = [math.size(n * b.dtype.itemsize) for b, n in self.state.items()]
        return most + _allocated(partials) + threads * _allocated(state)

    def _worker(self, name: str, stage: StageSchedule, threaded: bool) -> bool:
        """Emits what each thread runs for a stage. Returns whether threads can share it."""
        shared = Value("%shared", None)
        function = _Function(self.module, self.kernel, shared, indirect=True)
        function.symbols |= {x: function.word(shared, self.places[x], I64) for x in self.counters}
        emitter = self._emitter(function, shared, stage)
        builder, loops = function.builder, emitter.tree.parallel
        owned, math = stage.stage.owned, function.integers
        total = math.size(owned.limit) if owned else iterations(loops, math)
        is_parallel = threaded and bool(loops or owned)
        arrays = [array for each in emitter.arrays.values() for array in each]
        shares: AbstractContextManager[Share]
        if not is_parallel:
            shares = nullcontext(Share(integer(0), total))
        elif stage.stage.nest.ragged:
            shares = function.claimed_shares(total, shared)
        else:
            shares = function.fixed_shares(total, shared, is_mirrored=bool(stage.stage.skipping))
        with (
            function.scratch([array.bytes for array in arrays], shared) as pointers,
            shares as share,
            builder.when(builder.compare("icmp slt", share.first, share.stop)),
        ):
            for array, pointer in zip(arrays, pointers, strict=True):
                array.pointer = pointer
            emitter.run(share)
        builder.finish(f"internal void @{name}({_FIRST_PART}, {_STOP_PART}, {shared}) noinline")
        return is_parallel

    def _emitter(self, function: _Function, shared: Value, stage: StageSchedule) -> Emitter:
        builder, math, nest = function.builder, function.integers, stage.stage.nest
        skipping = stage.stage.skipping
        ends = postorder(skipping.ends) if skipping else []
        loads = [node for node in (*nest.nodes, *ends) if isinstance(node, Load)]
        used = (in_elements(x.buffer, x.index)[0] for xs in (loads, nest.stores) for x in xs)
        buffers = {
            buffer: function.word(shared, self.places[buffer], None)
            if buffer in self.places
            else function.word(function.words, self.positions[buffer], None)
            for buffer in dict.fromkeys(used)
        }
        arguments = {
            node: function.word(function.words, self.positions[node], F64)
            for node in nest.nodes
            if isinstance(node, Argument)
        }
        tools = Tools(
            builder, Instructions(builder, self.host, bool(self.schedule.sweep)), self.host
        )
        status = Status(builder, function.word_address(shared, _STATUS), self.kernel.faults)
        values = Values(tools, math, buffers, arguments, status)
        prefetcher = RowPrefetcher(stage.prefetches, builder, math, values, buffers)
        return (OwnerEmitter if stage.stage.owned else Emitter)(
            stage, tools, math, values, prefetcher
        )


def _in_loops(stages: Sequence[StageSchedule]) -> Steps:
    return nested((stage, stage.loops) for stage in stages)


def _folded(value: Value) -> int:
    assert value.known is not None
    return int(value.known)


def _allocated(lengths: Sequence[Value]) -> int:
    """Return the heap bytes of a scratch block, or 0 if it is small enough for the stack."""
    total = sum(map(_folded, lengths))
    return total if total > _MOST_STACK_BYTES else 0


class _Function:
    """Holds the emitting state that the entry point and the worker functions both need."""

    def __init__(
        self, module: Module, kernel: Kernel, argument: Value, indirect: bool = False
    ) -> None:
        self.builder = Builder(module)
        self._pointers = Pointers(self.builder)
        self.words = self.word(argument, _WORDS, None) if indirect else argument
        positions = enumerate(kernel.sizes, len(kernel.buffers))
        self.symbols = {s: self.word(self.words, n, I64) for n, s in positions}
        self.integers = Integers(self.builder, self.symbols)

    def word_address(self, block: Value, position: int) -> Value:
        return self._pointers.advance(block, I64, [integer(position)])

    def word(self, block: Value, position: int, dtype: DType | None) -> Value:
        kind = Value("", dtype).type
        return self.builder.here(f"load {kind}, {self.word_address(block, position)}", dtype)

    def set_word(self, block: Value, position: int, value: Value) -> None:
        self.builder.effect(f"store {value}, {self.word_address(block, position)}")

    @contextmanager
    def scratch(self, lengths: Sequence[Value], shared: Value) -> Iterator[list[Value]]:
        """Yield aligned buffers of `lengths` bytes. If allocation fails, the body is skipped."""
        builder, math, alignment = self.builder, self.integers, integer(_ALIGNMENT)
        offsets = [integer(0)]
        for length in lengths:
            offsets.append(
                math.add(offsets[-1], math.mul(math.divide_up(length, alignment), alignment))
            )
        total = offsets.pop()
        if total.known is not None and total.known <= _MOST_STACK_BYTES:
            base = builder.stack_bytes(int(total.known))
            yield [self._pointers.advance(base, U8, [offset]) for offset in offsets]
            return
        block = builder.here(builder.call_text("malloc", "ptr", [math.add(total, alignment)]), None)
        address = builder.convert("ptrtoint", block, I64)
        with builder.when(builder.compare("icmp eq", address, integer(0)), rarely=True):
            self.set_word(shared, _STATUS, integer(OUT_OF_MEMORY))
        padding = builder.binary("and", math.sub(integer(0), address), integer(_ALIGNMENT - 1))
        with builder.when(builder.compare("icmp ne", address, integer(0))):
            yield [self._pointers.advance(block, U8, [padding, offset]) for offset in offsets]
            builder.effect(builder.call_text("free", "void", [block]))

    @contextmanager
    def fixed_shares(
        self, total: Value, shared: Value, is_mirrored: bool = False
    ) -> Iterator[Share]:
        """Loop over a worker's shares of `total` iterations.

        Under a mask, later rows may have more work. So a thread may take a share from each end.
        """
        builder, math, turns = self.builder, self.integers, integer(1 + is_mirrored)
        count = math.mul(self.word(shared, _PARTS, I64), turns)
        ends = [_FIRST_PART, _STOP_PART]
        with builder.loop(integer(0), turns, 1, "turn") as turn:
            if is_mirrored:
                is_first = builder.compare("icmp eq", turn, integer(0))
                others = [math.sub(count, end) for end in reversed(ends)]
                ends = [builder.select(is_first, *pair) for pair in zip(ends, others, strict=True)]
            yield Share(*(math.divide(math.mul(total, end), count) for end in ends))

    @contextmanager
    def claimed_shares(self, total: Value, shared: Value) -> Iterator[Share]:
        """Loop over small shares for as long as any is left, since their work depends on data."""
        builder, math = self.builder, self.integers
        count = math.mul(self.word(shared, _PARTS, I64), integer(_CLAIMS_FOR_A_THREAD))
        count = math.minimum(count, total)
        latest = builder.variable(integer(0))
        with (
            builder.loop(integer(0), count, 1, "turn"),
            builder.when(builder.compare("icmp slt", latest.get(), count)),
        ):
            counter = self.word_address(shared, _CLAIMED)
            latest.set(number := builder.here(f"atomicrmw add {counter}, i64 1 monotonic", I64))
            ends = (math.minimum(n, count) for n in (number, math.add(number, integer(1))))
            yield Share(*(math.divide(math.mul(total, end), count) for end in ends))

    def run_stage(self, name: str, shared: Value, work: Size, least: int) -> None:
        builder, threads, zero, one = self.builder, Value("%threads", I64), integer(0), integer(1)
        alone = f"call void @{name}({zero}, {one}, {shared})"
        if type(work) is int and work < least:
            self.set_word(shared, _PARTS, one)
            builder.effect(alone)
            return
        is_large = builder.compare("icmp sge", self.integers.size(work), integer(least))
        parts = builder.select(is_large, threads, one)
        self.set_word(shared, _PARTS, parts)
        with builder.when(builder.compare("icmp sgt", parts, one)):
            arguments = (zero, parts, one, Value(f"@{name}", None), shared)
            builder.effect(builder.call_text(PARALLEL_FOR, "i32", arguments))
        with builder.when(builder.compare("icmp sle", parts, one)):
            builder.effect(alone)
