"""The LLVM module of a kernel: its entry point, scratch memory and threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dynabackend_codegen.cpu.axes import Integers, integer
from dynabackend_codegen.cpu.builder import Builder, Module, Value, constant
from dynabackend_codegen.cpu.emit import Emitter
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.instructions import Instructions
from dynabackend_codegen.cpu.lookahead import choose_prefetches
from dynabackend_codegen.cpu.loops import build_loops
from dynabackend_codegen.cpu.memory import Pointers
from dynabackend_codegen.cpu.phases import Phase, Splitter
from dynabackend_codegen.cpu.prefetcher import Prefetcher
from dynabackend_codegen.cpu.ranges import Share, iterations
from dynabackend_codegen.cpu.reducers import Tools
from dynabackend_codegen.cpu.schedule import Schedule, choose_schedule
from dynabackend_codegen.cpu.values import Status, Values
from dynabackend_codegen.cpu.work import MEMORY_ACCESS_COST, PARALLEL_WORK, Estimator, element_cost
from dynabackend_codegen.dtypes import BOOL, F64, I32, I64, U8, DType
from dynabackend_codegen.ir import Argument, Load, loops_of
from dynabackend_codegen.kernel import OUT_OF_MEMORY, Kernel
from dynabackend_codegen.sizes import Size, estimate, product

_ALIGNMENT = 64
_MOST_STACK_BYTES = 32 << 10
# What a kernel shares with its threads, in words. Pointers to its temporaries follow.
_WORDS, _STATUS, _IS_TEAM, _TEMPORARIES = range(4)


def emit_kernel(kernel: Kernel, host: Host, threaded: bool) -> str:
    return _KernelEmitter(kernel, host, threaded).run()


def scratch_bytes(kernel: Kernel, host: Host, sizes: Sequence[int], threads: int) -> int:
    """The most that a call allocates at once: partial results, and the arrays of each thread."""
    return _KernelEmitter(kernel, host, threads > 1).scratch_bytes(sizes, threads)


class _KernelEmitter:
    def __init__(self, kernel: Kernel, host: Host, threaded: bool) -> None:
        self.kernel = kernel
        self.host = host
        self.threaded = threaded
        self.module = Module()
        self.sizes = Estimator(kernel.hints)
        splitter = Splitter(self.sizes, host)
        self.phases = [phase for nest in kernel.nests for phase in splitter.phases(nest)]
        self.temporaries = splitter.temporaries
        parameters = (*kernel.buffers, *kernel.sizes, *kernel.arguments)
        self.positions = {parameter: n for n, parameter in enumerate(parameters)}
        self.positions |= {buffer: n for n, buffer in enumerate(self.temporaries, _TEMPORARIES)}

    def run(self) -> str:
        entry = _Function(self.module, self.kernel, Value("%words", None))
        builder, notes = entry.builder, []
        shared = builder.stack_bytes(8 * (_TEMPORARIES + len(self.temporaries)))
        entry.set_word(shared, _WORDS, entry.words)
        entry.set_word(shared, _STATUS, integer(0))
        lengths = [entry.integers.size(n * b.dtype.itemsize) for b, n in self.temporaries.items()]
        with entry.scratch(lengths, shared) as pointers:
            for position, pointer in enumerate(pointers, _TEMPORARIES):
                entry.set_word(shared, position, pointer)
            for number, phase in enumerate(self.phases):
                name, schedule = f"phase{number}", choose_schedule(phase, self.sizes, self.host)
                notes.append(f"; {name}: {schedule}\n")
                is_parallel = self._worker(name, phase, schedule)
                entry.run_phase(name, shared, _work(phase) if is_parallel else 0)
        status = builder.convert("trunc", entry.word(shared, _STATUS, I64), I32)
        builder.finish("i32 @kernel(ptr %words, i64 %threads)", str(status))
        return "".join(notes) + str(self.module)

    def scratch_bytes(self, sizes: Sequence[int], threads: int) -> int:
        shared, values = Value("%shared", None), dict(zip(self.kernel.sizes, sizes, strict=True))
        function = _Function(self.module, self.kernel, shared, indirect=True)
        # With constants for the sizes, the arithmetic that a kernel would do folds to numbers.
        math = Integers(function.builder, {symbol: integer(n) for symbol, n in values.items()})
        function.integers = math
        most = 0
        for phase in self.phases:
            schedule = choose_schedule(phase, self.sizes, self.host)
            emitter = self._emitter(function, shared, phase, schedule)
            team = threads if estimate(_work(phase), values) >= PARALLEL_WORK else 1
            busy = min(team, _folded(iterations(emitter.tree.rows, math)))
            most = max(most, busy * _allocated([a.bytes for a in emitter.arrays.values()]))
        partials = [math.size(n * b.dtype.itemsize) for b, n in self.temporaries.items()]
        return most + _allocated(partials)

    def _worker(self, name: str, phase: Phase, schedule: Schedule) -> bool:
        """Emits what each thread runs for a phase. Returns whether threads can share it."""
        shared = Value("%shared", None)
        function = _Function(self.module, self.kernel, shared, indirect=True)
        emitter = self._emitter(function, shared, phase, schedule)
        builder, rows = function.builder, emitter.tree.rows
        total = iterations(rows, function.integers)
        is_parallel = self.threaded and bool(rows)
        share = function.share_of(total, shared) if is_parallel else Share(integer(0), total)
        arrays = list(emitter.arrays.values())
        with (
            builder.when(builder.compare("icmp slt", share.first, share.stop)),
            function.scratch([array.bytes for array in arrays], shared) as pointers,
        ):
            for array, pointer in zip(arrays, pointers, strict=True):
                array.pointer = pointer
            emitter.run(share)
        builder.finish(f"internal void @{name}(ptr %shared) noinline")
        return is_parallel

    def _emitter(
        self, function: _Function, shared: Value, phase: Phase, schedule: Schedule
    ) -> Emitter:
        builder, math, nest = function.builder, function.integers, phase.nest
        loads = [node for node in nest.nodes if isinstance(node, Load)]
        buffers = {
            buffer: function.word(
                shared if buffer in self.temporaries else function.words,
                self.positions[buffer],
                None,
            )
            for buffer in dict.fromkeys(x.buffer for group in (loads, nest.stores) for x in group)
        }
        arguments = {
            node: function.word(function.words, self.positions[node], F64)
            for node in nest.nodes
            if isinstance(node, Argument)
        }
        tools = Tools(builder, Instructions(builder, self.host), self.host)
        status = Status(builder, function.word_address(shared, _STATUS), self.kernel.faults)
        tree = build_loops(phase, schedule, self.sizes, self.host)
        values = Values(tools, math, buffers, arguments, status)
        prefetches = choose_prefetches(tree, self.sizes, self.host)
        prefetcher = Prefetcher(prefetches, builder, math, values.axes, buffers)
        return Emitter(phase, schedule, tree, tools, math, values, prefetcher)


def _folded(value: Value) -> int:
    assert value.known is not None
    return int(value.known)


def _allocated(lengths: Sequence[Value]) -> int:
    """The bytes of a block of scratch, unless it is small enough for the stack."""
    total = sum(map(_folded, lengths))
    return total if total > _MOST_STACK_BYTES else 0


def _work(phase: Phase) -> Size:
    costs = [(loops_of(node), element_cost(node)) for node in phase.nest.nodes]
    costs += [(frozenset(store.over), MEMORY_ACCESS_COST) for store in phase.nest.stores]
    totals: dict[Size, float] = {}
    for loops, cost in costs:
        points = product(var.extent for var in loops)
        totals[points] = totals.get(points, 0) + cost
    return sum(points * round(cost) for points, cost in totals.items())


class _Function:
    """What the kernel and its workers have in common."""

    def __init__(
        self, module: Module, kernel: Kernel, argument: Value, indirect: bool = False
    ) -> None:
        self.builder = Builder(module)
        self._pointers = Pointers(self.builder)
        self.words = self.word(argument, _WORDS, None) if indirect else argument
        positions = enumerate(kernel.sizes, len(kernel.buffers))
        self.integers = Integers(
            self.builder, {s: self.word(self.words, n, I64) for n, s in positions}
        )

    def word_address(self, block: Value, position: int) -> Value:
        return self._pointers.advance(block, I64, [integer(position)])

    def word(self, block: Value, position: int, dtype: DType | None) -> Value:
        kind = Value("", dtype).type
        return self.builder.here(f"load {kind}, {self.word_address(block, position)}", dtype)

    def set_word(self, block: Value, position: int, value: Value) -> None:
        self.builder.effect(f"store {value}, {self.word_address(block, position)}")

    @contextmanager
    def scratch(self, lengths: Sequence[Value], shared: Value) -> Iterator[list[Value]]:
        """Aligned pointers to so many bytes each. Without memory for them, the body is skipped."""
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

    def share_of(self, total: Value, shared: Value) -> Share:
        """Outside a team of our own, OpenMP would answer for some caller's team."""
        builder, math = self.builder, self.integers
        member, members = builder.variable(integer(0)), builder.variable(integer(1))
        with builder.when(builder.compare("icmp ne", self.word(shared, _IS_TEAM, I64), integer(0))):
            member.set(self._ask("omp_get_thread_num"))
            members.set(self._ask("omp_get_num_threads"))
        own, count = member.get(), members.get()
        first, stop = (math.mul(total, n) for n in (own, math.add(own, integer(1))))
        return Share(math.divide(first, count), math.divide(stop, count))

    def _ask(self, query: str) -> Value:
        answer = self.builder.here(self.builder.call_text(query, "i32", ()), I32)
        return self.builder.convert("sext", answer, I64)

    def run_phase(self, name: str, shared: Value, work: Size) -> None:
        builder, threads = self.builder, Value("%threads", I64)
        if type(work) is int and work < PARALLEL_WORK:
            self.set_word(shared, _IS_TEAM, integer(0))
            builder.effect(f"call void @{name}({shared})")
            return
        is_large = builder.compare("icmp sge", self.integers.size(work), integer(PARALLEL_WORK))
        is_team = builder.binary("and", is_large, builder.compare("icmp sgt", threads, integer(1)))
        self.set_word(shared, _IS_TEAM, builder.convert("zext", is_team, I64))
        # Always the whole team: OpenMP would otherwise stop and start the threads left out.
        team = (
            Value(f"@{name}", None),
            shared,
            builder.convert("trunc", threads, I32),
            constant(0, I32),
        )
        with builder.when(is_team):
            builder.effect(builder.call_text("GOMP_parallel", "void", team))
        with builder.when(builder.compare("icmp eq", is_team, constant(False, BOOL))):
            builder.effect(f"call void @{name}({shared})")
