"""The LLVM module of a kernel: its entry point, scratch memory and threads."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from sympy import Symbol

from dynabackend_codegen.cpu.emit.accumulators import Tools
from dynabackend_codegen.cpu.emit.axes import Integers, integer
from dynabackend_codegen.cpu.emit.builder import Builder, Module, Value, llvm_type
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
# The first words of the block that a kernel shares with its threads. Its temporaries and counters
# follow.
_HEADER = _WORDS, _STATUS, _PARTS, _CLAIMED = "words", "status", "parts", "claimed"
_SHARED = Value("%shared", None)
# A stage's loops are cut into equal parts, and each call of its worker runs a range of them.
_FIRST_PART, _STOP_PART = Value("%first", I64), Value("%stop", I64)
_WORKER = f"({_FIRST_PART}, {_STOP_PART}, {_SHARED}) noinline"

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
        self.module = Module(hides_counters=not schedule.sweep)
        sweep = schedule.sweep
        self.axes = sweep.axes if sweep else ()
        loops = dict.fromkeys(loop for stage in schedule.stages for loop in stage.loops)
        self.widths = {loop.width: loop.step for loop in loops if loop.width}
        self.counters = sweep.counters if sweep else [*(x.counter for x in loops), *self.widths]
        state = {b: held.rows * held.length for b, held in sweep.state.items()} if sweep else {}
        self.state = state if self.axes else {}  # what each task holds for itself
        self.temporaries = schedule.temporaries | ({} if self.axes else state)
        in_block = (*_HEADER, *self.temporaries, *self.state, *self.counters)
        self._function = functools.partial(_Function, self.module, kernel, in_block)
        self.numbers = {id(stage): n for n, stage in enumerate(schedule.stages)}

    def run(self) -> str:
        entry = self._function(Value("%words", None))
        builder, stages, count = entry.builder, self.schedule.stages, self.schedule.in_tasks
        entry.start_block({_WORDS: entry.words})
        with entry.allocated(self.temporaries):
            if count:
                self._tasks(stages[:count])
                is_shared = self.threaded and any(axis.count != 1 for axis in self.axes)
                entry.run_stage("tasks", int(is_shared), 1)
            self._steps(entry, _in_loops(stages[count:]), self.threaded)
        status = builder.convert("trunc", entry.get(_STATUS, I64), I32)
        # Without loops it is just a few calls, on which LLVM need spend no effort.
        traits = "" if builder.has_loops else " noinline optnone"
        builder.finish(f"i32 @kernel(ptr %words, i64 %threads){traits}", str(status))
        return "".join(f"; {line}\n" for line in str(self.schedule).splitlines()) + str(self.module)

    def _steps(self, function: _Function, steps: Steps, threaded: bool) -> None:
        """Emit the calls of some stages, within their time loops."""
        builder, math, one = function.builder, function.integers, integer(1)
        for step in steps:
            if not isinstance(step, Repeat):
                with function.only_if(*step.stage.only_if) if step.stage.only_if else nullcontext():
                    self._stage(function, step, threaded)
                continue
            loop = step.loop
            count = math.size(loop.count)
            count = math.minimum(count, integer(loop.most)) if loop.most else count
            with builder.loop(integer(0), count, loop.step, loop.counter.name) as number:
                counter = math.sub(math.sub(count, one), number) if loop.is_reversed else number
                function.bind(loop.counter, counter)
                if loop.width:
                    left = math.sub(count, number)
                    function.bind(loop.width, math.minimum(left, integer(loop.step)))
                if not threaded:
                    self._prefetch_rounds(function, step)
                self._steps(function, step.body, threaded)

    def _prefetch_rounds(self, function: _Function, repeat: Repeat[StageSchedule]) -> None:
        stages = (each.stage for each in repeat.body if not isinstance(each, Repeat))
        accesses = (
            x for stage in stages for x in stage.nest.accesses if x[0] in self.kernel.buffers
        )
        widths = self.schedule.sweep.widths if self.schedule.sweep else {}
        for (buffer, start), length in runs_of_a_later_round(accesses, repeat.loop, widths).items():
            base = function.get(buffer)
            offset = function.integers.size(start * buffer.dtype.itemsize)
            prefetch_run(function.builder, base, offset, length)

    def _stage(self, function: _Function, stage: StageSchedule, threaded: bool) -> None:
        builder, name = function.builder, f"stage{self.numbers[id(stage)]}"
        work = stage.work if self._worker(name, stage, threaded) else 0
        before = function.get(_STATUS, I64) if stage.stage.switch else None
        if stage.stage.nest.ragged:
            function.set(_CLAIMED, integer(0))
        function.run_stage(name, work, stage.parallel_work)
        if before:
            code = function.get(_STATUS, I64)
            with builder.when(builder.compare("icmp eq", code, integer(RUN_AGAIN)), rarely=True):
                builder.effect(f"store i64 0, {function.get(stage.stage.switch)}")
                function.set(_STATUS, before)
                function.run_stage(name, work, stage.parallel_work)

    def _tasks(self, stages: Sequence[StageSchedule]) -> None:
        """Emit what each thread runs of a recurrence, with a block of words of its own."""
        function = self._function()
        builder, math = function.builder, function.integers
        counts, outer_status = [math.size(x.count) for x in self.axes], function.address(_STATUS)
        with function.fixed_shares(functools.reduce(math.mul, counts)) as share:
            function.start_block({x: function.get(x) for x in (_WORDS, *self.temporaries)})
            with (
                function.allocated(self.state),
                builder.loop(share.first, share.stop, 1, "task") as task,
            ):
                for axis, count in zip(reversed(self.axes), reversed(counts), strict=True):
                    task, outer = math.divide(task, count), task
                    function.bind(axis.counter, math.sub(outer, math.mul(task, count)))
                    if not is_static(axis.width):
                        left = math.size(normal(axis.extent - axis.counter * axis.block))
                        function.bind(axis.width, math.minimum(left, integer(axis.block)))
                self._steps(function, _in_loops(stages), threaded=False)
        status = function.get(_STATUS, I64)
        with builder.when(builder.compare("icmp ne", status, integer(0)), rarely=True):
            builder.effect(f"store {status}, {outer_status}")
        builder.finish(f"internal void @tasks{_WORKER}")

    def scratch_bytes(self, sizes: Sequence[int], threads: int) -> int:
        function, values = self._function(), dict(zip(self.kernel.sizes, sizes, strict=True))
        values |= self.schedule.sweep.widths if self.schedule.sweep else {}
        values |= self.widths
        # With constants for the sizes, the arithmetic that a kernel would do folds to numbers.
        function.symbols |= {symbol: integer(n) for symbol, n in values.items()}
        math, most = function.integers, 0
        for stage in self.schedule.stages:
            emitter = self._emitter(function, stage)
            team = threads if estimate(stage.work, values) >= stage.parallel_work else 1
            busy = min(team, int(iterations(stage.tree.parallel, math).known or 0))
            arrays = [array for each in emitter.arrays.values() for array in each]
            most = max(most, busy * _allocated([array.bytes for array in arrays]))
        partials, state = map(function.lengths, (self.temporaries, self.state))
        return most + _allocated(partials) + threads * _allocated(state)

    def _worker(self, name: str, stage: StageSchedule, threaded: bool) -> bool:
        """Emits what each thread runs for a stage. Returns whether threads can share it."""
        function = self._function()
        function.symbols |= {x: function.get(x, I64) for x in self.counters}
        emitter = self._emitter(function, stage)
        builder, loops = function.builder, emitter.tree.parallel
        owned, math = stage.stage.owned, function.integers
        total = math.size(owned.limit) if owned else iterations(loops, math)
        is_parallel = threaded and bool(loops or owned)
        arrays = [array for each in emitter.arrays.values() for array in each]
        shares: AbstractContextManager[Share]
        if not is_parallel:
            shares = nullcontext(Share(integer(0), total))
        elif stage.stage.nest.ragged:
            shares = function.claimed_shares(total)
        else:
            shares = function.fixed_shares(total, is_mirrored=bool(stage.stage.skipping))
        with (
            function.scratch([array.bytes for array in arrays]) as pointers,
            shares as share,
            builder.when(builder.compare("icmp slt", share.first, share.stop)),
        ):
            for array, pointer in zip(arrays, pointers, strict=True):
                array.pointer = pointer
            emitter.run(share)
        builder.finish(f"internal void @{name}{_WORKER}")
        return is_parallel

    def _emitter(self, function: _Function, stage: StageSchedule) -> Emitter:
        builder, nest, skipping = function.builder, stage.stage.nest, stage.stage.skipping
        ends = [x for x in postorder(skipping.ends if skipping else ()) if isinstance(x, Load)]
        accesses = (x for group in (nest.loads, ends, nest.stores) for x in group)
        buffers = dict.fromkeys(in_elements(x.buffer, x.index)[0] for x in accesses)
        given: dict[Any, Value] = {buffer: function.get(buffer) for buffer in buffers}
        given |= {x: function.get(x, F64) for x in nest.nodes if isinstance(x, Argument)}
        instructions = Instructions(builder, self.host, bool(self.schedule.sweep))
        tools = Tools(builder, instructions, function.integers, self.host)
        status = Status(builder, function.address(_STATUS), self.kernel.faults)
        return (OwnerEmitter if stage.stage.owned else Emitter)(stage, Values(tools, given, status))


def _in_loops(stages: Sequence[StageSchedule]) -> Steps:
    return nested((stage, stage.loops) for stage in stages)


def _allocated(lengths: Sequence[Value]) -> int:
    """Return the heap bytes of a scratch block, or 0 if it is small enough for the stack."""
    total = sum(int(length.known or 0) for length in lengths)
    return total if total > _MOST_STACK_BYTES else 0


class _Function:
    """Holds the emitting state that the entry point and the worker functions both need."""

    def __init__(
        self, module: Module, kernel: Kernel, in_block: Sequence[Any], words: Value | None = None
    ) -> None:
        """Only the entry point is given `words`. A worker finds them in the shared block."""
        self.builder = Builder(module)
        self._pointers, self._block = Pointers(self.builder), _SHARED
        self._places = {each: n for n, each in enumerate(in_block)}
        parameters = (*kernel.buffers, *kernel.sizes, *kernel.arguments)
        self._positions: dict[Any, int] = {each: n for n, each in enumerate(parameters)}
        self.words = words or self.get(_WORDS)
        self.symbols = {symbol: self.get(symbol, I64) for symbol in kernel.sizes}
        self.integers = Integers(self.builder, self.symbols)

    def address(self, key: Any) -> Value:
        """Return where a word of the block lies, or else a parameter of the kernel."""
        if key in self._places:
            return self._pointers.advance(self._block, I64, [integer(self._places[key])])
        return self._pointers.advance(self.words, I64, [integer(self._positions[key])])

    def get(self, key: Any, dtype: DType | None = None) -> Value:
        return self.builder.here(f"load {llvm_type(dtype)}, {self.address(key)}", dtype)

    def set(self, key: Any, value: Value) -> None:
        self.builder.effect(f"store {value}, {self.address(key)}")

    def bind(self, symbol: Symbol, value: Value) -> None:
        self.symbols[symbol] = value
        self.set(symbol, value)

    def start_block(self, contents: Mapping[Any, Value]) -> None:
        """Go on with a new block, which the stages that this function runs will share."""
        self._block = self.builder.stack_bytes(8 * len(self._places))
        for key, value in {**contents, _STATUS: integer(0)}.items():
            self.set(key, value)

    def only_if(self, buffer: Buffer, value: int) -> AbstractContextManager[None]:
        held = self.builder.here(f"load i64, {self.get(buffer)}", I64)
        return self.builder.when(self.builder.compare("icmp eq", held, integer(value)))

    def lengths(self, buffers: Mapping[Buffer, Size]) -> list[Value]:
        return [self.integers.size(n * buffer.dtype.itemsize) for buffer, n in buffers.items()]

    @contextmanager
    def allocated(self, buffers: Mapping[Buffer, Size]) -> Iterator[None]:
        with self.scratch(self.lengths(buffers)) as pointers:
            for buffer, pointer in zip(buffers, pointers, strict=True):
                self.set(buffer, pointer)
            yield

    @contextmanager
    def scratch(self, lengths: Sequence[Value]) -> Iterator[list[Value]]:
        """Yield aligned buffers of `lengths` bytes. If allocation fails, the body is skipped."""
        builder, math, alignment = self.builder, self.integers, integer(_ALIGNMENT)
        offsets = [integer(0)]
        for length in lengths:
            padded = math.mul(math.divide_up(length, alignment), alignment)
            offsets.append(math.add(offsets[-1], padded))
        total = offsets.pop()
        if total.known is not None and total.known <= _MOST_STACK_BYTES:
            base = builder.stack_bytes(int(total.known)) if lengths else _SHARED
            yield [self._pointers.advance(base, U8, [offset]) for offset in offsets]
            return
        block = builder.here(builder.call_text("malloc", "ptr", [math.add(total, alignment)]), None)
        address = builder.convert("ptrtoint", block, I64)
        with builder.when(builder.compare("icmp eq", address, integer(0)), rarely=True):
            self.set(_STATUS, integer(OUT_OF_MEMORY))
        padding = builder.binary("and", math.sub(integer(0), address), integer(_ALIGNMENT - 1))
        with builder.when(builder.compare("icmp ne", address, integer(0))):
            yield [self._pointers.advance(block, U8, [padding, offset]) for offset in offsets]
            builder.effect(builder.call_text("free", "void", [block]))

    @contextmanager
    def fixed_shares(self, total: Value, is_mirrored: bool = False) -> Iterator[Share]:
        """Loop over a worker's shares of `total` iterations.

        Under a mask, later rows may have more work. So a thread may take a share from each end.
        """
        builder, math, turns = self.builder, self.integers, integer(1 + is_mirrored)
        count = math.mul(self.get(_PARTS, I64), turns)
        ends = [_FIRST_PART, _STOP_PART]
        with builder.loop(integer(0), turns, 1, "turn") as turn:
            if is_mirrored:
                is_first = builder.compare("icmp eq", turn, integer(0))
                others = [math.sub(count, end) for end in reversed(ends)]
                ends = [builder.select(is_first, *pair) for pair in zip(ends, others, strict=True)]
            yield Share(*(math.divide(math.mul(total, end), count) for end in ends))

    @contextmanager
    def claimed_shares(self, total: Value) -> Iterator[Share]:
        """Loop over small shares for as long as any is left, since their work depends on data."""
        builder, math = self.builder, self.integers
        count = math.mul(self.get(_PARTS, I64), integer(_CLAIMS_FOR_A_THREAD))
        count = math.minimum(count, total)
        latest = builder.variable(integer(0))
        with (
            builder.loop(integer(0), count, 1, "turn"),
            builder.when(builder.compare("icmp slt", latest.get(), count)),
        ):
            counter = self.address(_CLAIMED)
            latest.set(number := builder.here(f"atomicrmw add {counter}, i64 1 monotonic", I64))
            ends = (math.minimum(n, count) for n in (number, math.add(number, integer(1))))
            yield Share(*(math.divide(math.mul(total, end), count) for end in ends))

    def run_stage(self, name: str, work: Size, least: int) -> None:
        """Run a stage on all threads if it has `least` work, and else on this one."""
        builder, zero, one = self.builder, integer(0), integer(1)

        def run(is_shared: bool) -> None:
            self.set(_PARTS, parts := Value("%threads", I64) if is_shared else one)
            if is_shared:
                arguments = (zero, parts, one, Value(f"@{name}", None), self._block)
                builder.effect(builder.call_text(PARALLEL_FOR, "i32", arguments))
            else:
                builder.effect(f"call void @{name}({zero}, {one}, {self._block})")

        if is_static(work):
            return run(work >= least)
        for test, is_shared in (("icmp sge", True), ("icmp slt", False)):
            with builder.when(builder.compare(test, self.integers.size(work), integer(least))):
                run(is_shared)
