"""Writes a plan as one straight-line Python function: no sympy and no graph at run time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from dynabackend.errors import note_updated_inputs
from dynabackend.graph.graph import Node, Route, leaves, tensors_in
from dynabackend.graph.values import Opaque, Stored, Tensor, View
from dynabackend.importing.signature import Source as SymbolSource
from dynabackend.planning.costs import nbytes
from dynabackend.planning.plan import Allocation, Bracket, Launch, Plan, Step
from dynabackend.runtime import recycling
from dynabackend.runtime.effects import logging_call
from dynabackend.runtime.executable import ANY_SIZE, OTHERWISE, PROFILED, Executable, raise_fault
from dynabackend.runtime.source import Source
from dynabackend.runtime.verify import Verifier
from dynabackend.shapes.env import Range, Scalar
from dynabackend.targets import memory
from dynabackend.targets.target import CompiledKernel
from dynabackend.torch_api.core import PROFILER_FLAG, ProfilerEvent, empty_on_cpu, is_zero_tensor
from dynabackend_codegen.ir.sizes import is_static

# A batch of kernels ends when this much memory is waiting for its end to be freed.
_LARGEST_DELAYED_BYTES = 8 << 20
_ALIGNMENT = 64


@dataclass
class Program:
    plan: Plan
    kernels: Mapping[Launch, CompiledKernel]
    sources: Mapping[sympy.Symbol, SymbolSource]
    # Dynamo guards only forward passes on torch's settings, and `compile_graph` has no Dynamo.
    settings: Mapping[Callable[[], bool], bool]
    # Saved-tensor hooks may hand a backward graph other strides than tracing saw.
    checks_inputs: bool
    verifier: Verifier | None = None
    profiles: bool = False  # each kernel is an event of the profiler

    def __post_init__(self) -> None:
        self.graph = self.plan.graph
        self.source = Source(self.plan.destinations)
        self.last_use = {
            value: n for n, step in enumerate(self.plan.steps) for value in self._operands(step)
        }
        updated = [(update.target, update.value) for update in self.graph.mutations]
        self.kept = set(self._owners(leaves([self.graph.outputs, updated])))
        # Tensors whose memory is addressed by our idea of their strides.
        self.addressed = {tensor for launch in self.plan.launches for tensor in launch.tensors}
        passed = [self.graph.outputs, [(node.args, node.kwargs) for node in self.graph.calls]]
        self.addressed.update(t.base for t in tensors_in(passed) if isinstance(t, View))
        # Memory that we held on to would be of no use to ATen, and would add to its peak.
        results = tensors_in([n.result for n in self.graph.calls if n.route is not Route.PYTHON])
        self.recycles = all(nbytes(tensor) < memory.LARGE_BUFFER_BYTES for tensor in results)
        self.defined: set[Any] = set()
        self.unchecked = list(self.graph.env.requirements)
        self.known_symbols = set(self.graph.env.hints)

    def executable(self) -> Executable:
        source = self.source
        if not self.profiles:
            flag = f"{source.bind(torch.autograd.profiler, 'profiler')}.{PROFILER_FLAG}"
            source.add(f"if {flag}: return {PROFILED}(args)")
        source.bind(list(self.kernels.values()), "kernels")  # their code must outlive the function
        self._guard()
        guards = source.text
        self._write()
        with_events = lambda: replace(self, profiles=True).executable()
        return Executable(source.text, source.namespace, guards, with_events=with_events)

    def _owners(self, values: Iterable[Any]) -> list[Tensor | Opaque]:
        """Return the tensors whose memory some values use, and the objects among them."""
        bases = (x.base if isinstance(x, Tensor) else x for x in values)
        return [self.plan.destinations.get(x, x) for x in bases if isinstance(x, Tensor | Opaque)]  # type: ignore[arg-type]

    def _operands(self, step: Step) -> list[Tensor | Opaque]:
        step = step.call if isinstance(step, Bracket) else step
        if isinstance(step, Node):
            return self._owners(leaves((step.args, step.kwargs, step.result)))
        return self._owners(step.tensors if isinstance(step, Launch) else [step.tensor])

    def _write(self) -> None:
        """Write the steps, and around them what a failure leaves to do."""
        source, failing = self.source, []
        for n in self.plan.restored:
            source.add(f"input{n}, copy{n} = args[{n}], args[{n}].clone()")
            failing.append(f"input{n}.detach().copy_(copy{n})")
        if self.plan.fails_after_updating:
            failing.append(f"{source.bind(note_updated_inputs)}(error)")
        if failing:
            source.add("try:")
            source.depth += 1
        self._write_steps()
        if failing:
            source.depth -= 1
            source.add(f"except Exception as error: {'; '.join(failing)}; raise")

    def _write_steps(self) -> None:
        self._take_inputs()
        if self.verifier:
            self.source.add("overwritten = {}")
        steps, start = self.plan.steps, 0
        while start < len(steps):
            step, stop = steps[start], start + 1
            if isinstance(step, Node):
                self._call(step)
            elif isinstance(step, Allocation):
                self._allocate(step.tensor)
            elif isinstance(step, Bracket):
                self._bracket(step)
            elif self._is_native(step):
                stop = self._end_of_batch(start)
                self._run_batch(start, stop)
            else:
                self._launch(step)
            self._free(start, stop)
            start = stop
        source = self.source
        for update in self.graph.mutations:
            if self.plan.destinations.get(update.value) is not update.target:
                source.add(source.call(torch.ops.aten.copy_.default, update.target, update.value))
        source.add(f"return {source.value(self.graph.outputs, memory.view)}")

    def _guard(self) -> None:
        source, env = self.source, self.graph.env
        for symbol, origin in self.sources.items():
            source.add(f"{symbol} = {origin.code('args')}")
        for derived in env.derived:
            source.add(f"{derived.result.name} = {source.call(derived.function, *derived.args)}")
        # In the order in which they were made, since a later one may divide by an earlier size.
        conditions = [f"({source.formula(guard)})" for guard in env.guards]
        conditions += [f"{source.call(x)} is {on}" for x, on in self.settings.items()]
        if env.ranges:
            conditions.append(f"({ANY_SIZE} or {' and '.join(map(self._suits, env.ranges))})")
        if conditions:
            source.add(f"if not ({' and '.join(conditions)}): return {OTHERWISE}(args)")

    def _suits(self, sizes: Range) -> str:
        within = f"{sizes.least} <= {self.source.formula(sizes.size)} <= {sizes.most}"
        if sizes.room is None:
            return within
        return f"({within} or {self.source.formula(sizes.room)} >= 0)"

    def _bracket(self, bracket: Bracket) -> None:
        source, loop = self.source, bracket.call.op
        if bracket.opens:
            source.add(f"for {loop.start} in range(0, {source.size(loop.units)}, {loop.step}):")
        source.depth += 1 if bracket.opens else -1
        for symbol, size in loop.sizes.items() if bracket.opens else ():
            source.add(f"{symbol} = {source.formula(size)}")

    def _take_inputs(self) -> None:
        source = self.source
        needed = self.kept.union(self.last_use)
        names = []
        for value in self.graph.inputs:
            is_needed = isinstance(value, Tensor | Opaque) and value in needed
            names.append(source.value(value) if is_needed or isinstance(value, Scalar) else "_")
            self.defined.add(value)
        if names:
            source.add(f"{', '.join(names)}, = args")
            source.add("args.clear()")
        for value, name in zip(self.graph.inputs, self.graph.input_names, strict=True):
            if self.checks_inputs and isinstance(value, Stored):
                self._conform(value, f"the saved tensor or gradient {name}")
        for value, held in self.graph.constants.items():
            self.defined.add(value)
            source.add(f"{source.name(value)} = {source.bind(held, 'constant')}")

    def _conform(self, tensor: Stored, origin: str) -> None:
        if tensor in self.addressed:
            source, name = self.source, self.source.name(tensor)
            shape, strides, dtype = map(source.value, (tensor.shape, tensor.strides, tensor.dtype))
            layout = tensor.shape, tensor.strides, tensor.dtype, tensor.device
            fix = source.call(memory.conform, tensor, *layout, origin)
            differs = f"{name}.stride() != {strides} or {name}.shape != {shape}"
            differs += f" or {name}.dtype is not {dtype}"
            differs += f" or {name}.is_neg() or {source.call(is_zero_tensor, tensor)}"
            differs += f" or not {name}.is_{tensor.device.type}"
            differs += f" or type({name}) not in {source.bind(memory.PLAIN_TYPES, 'plain')}"
            source.add(f"if {differs}: {name} = {fix}")

    @functools.cached_property
    def _writable(self) -> set[Tensor]:
        """Return the tensors that a kernel, a mutating op or the caller may write to."""
        graph = self.graph
        updates = [(node.args, node.kwargs) for node in graph.calls if node.epoch > 0]
        exposed = tensors_in([[*leaves(graph.outputs)][: graph.first_saved], updates])
        return {*self.plan.destinations.values(), *(tensor.base for tensor in exposed)}

    def _call(self, node: Node) -> None:
        source = self.source
        is_overwritten = lambda: not self._writable.isdisjoint(tensors_in(node.result))
        function = logging_call(node.op, node.args, node.kwargs, is_overwritten) or node.op
        if node.op is torch.ops.aten._local_scalar_dense.default and node.route is Route.PYTHON:
            function = torch.Tensor.item  # it is far quicker to call
        source.add(f"result = {source.call(function, *node.args, **node.kwargs)}")
        unbound = {unknown.name for unknown in node.binds}
        self._unpack(node.result, "result", unbound)
        source.add("del result")
        self.known_symbols.update(node.binds)
        for condition in [c for c in self.unchecked if c.free_symbols <= self.known_symbols]:
            self.unchecked.remove(condition)
            text = source.formula(condition)
            message = f"data-dependent sizes do not fit together: expected {text}"
            source.add(f"if not ({text}): raise RuntimeError({message!r})")
        for tensor in tensors_in(node.result):
            if isinstance(tensor, Stored):
                self._conform(tensor, node.op_name)

    def _unpack(self, value: Any, code: str, unbound: set[str]) -> None:
        if isinstance(value, list | tuple):
            for position, item in enumerate(value):
                self._unpack(item, f"{code}[{position}]", unbound)
        elif isinstance(value, dict):
            for key, item in value.items():
                self._unpack(item, f"{code}[{key!r}]", unbound)
        elif isinstance(value, Tensor | Opaque):
            self.source.add(f"{self.source.name(value)} = {code}")
            self.defined.add(value)
            if unbound and isinstance(value, Tensor):
                self._unpack(value.shape, f"{code}.shape", unbound)
                self._unpack(value.strides, f"{code}.stride()", unbound)
        elif isinstance(value, Scalar | sympy.Symbol) and value.name in unbound:
            unbound.remove(value.name)
            self.source.add(f"{value.name} = {code}")

    def _allocate(self, tensor: Tensor) -> None:
        if tensor not in self.defined:
            self.defined.add(tensor)
            layout = (tensor.shape, tensor.strides)
            if tensor.device.type == "cpu":
                size = memory.size_in_bytes(tensor)
                allocate = self._cpu_allocator(size if is_static(size) else self.source.size(size))
                call = allocate + self.source.value((*layout, tensor.dtype))
            else:
                call = self.source.call(
                    torch.empty_strided, *layout, dtype=tensor.dtype, device=tensor.device
                )
            self.source.add(f"{self.source.name(tensor)} = {call}")

    def _free(self, start: int, stop: int) -> None:
        touched = (x for step in self.plan.steps[start:stop] for x in self._operands(step))
        ended = (x for x in dict.fromkeys(touched) if self.last_use[x] < stop)
        dead = [x for x in ended if x in self.defined and x not in self.kept]
        if dead and not self.verifier:  # which may go back to any earlier value
            self.source.add(f"del {', '.join(map(self.source.name, dead))}")

    def _launch(self, launch: Launch) -> None:
        source = self.source
        for tensor in launch.written:
            self._allocate(tensor)
        tensors, sizes = source.value(tuple(launch.tensors)), source.value(launch.sizes)
        kernel = source.bind(self.kernels[launch], "kernel")
        line = f"code = {kernel}.run({tensors}, {sizes}, [{', '.join(launch.scalars)}])"
        if self.profiles:
            inputs = [t for t in launch.tensors if t not in launch.written or isinstance(t, Stored)]
            name = "dynabackend::" + "_".join(launch.ops)
            event = source.call(ProfilerEvent, name, tuple(inputs))
            line = f"with {event}: {line}"
        verifier = self.verifier
        if verifier:
            source.add(f"check = {source.bind(verifier.before(launch, source.name))}(locals())")
        source.add(line)
        self._check_faults([launch])
        if verifier:
            source.add("check()")

    def _check_faults(self, launches: Sequence[Launch]) -> None:
        faults = self.source.bind([launch.kernel.faults for launch in launches], "faults")
        self.source.add(f"if code: {self.source.bind(raise_fault)}({faults}, code)")

    def _is_native(self, step: Step) -> bool:
        is_launch = isinstance(step, Launch) and not (self.profiles or self.verifier)
        return is_launch and self.kernels[step].address is not None  # type: ignore[index]

    def _end_of_batch(self, start: int) -> int:
        steps, stop, delayed = self.plan.steps, start, 0
        while (
            stop < len(steps) and self._is_native(steps[stop]) and delayed < _LARGEST_DELAYED_BYTES
        ):
            for value in self._operands(steps[stop]):
                if self.last_use[value] == stop and value in self.defined:
                    assert isinstance(value, Tensor)
                    is_ours = value.origin is not None or self.checks_inputs
                    delayed += nbytes(value) * is_ours
            stop += 1
        return stop

    def _run_batch(self, start: int, stop: int) -> None:
        """Emit one native call for consecutive kernels, with their temporaries in one buffer."""
        source = self.source
        launches: list[Any] = self.plan.steps[start:stop]
        lives: dict[Tensor, tuple[int, int]] = {}
        for position, launch in enumerate(launches, start):
            for tensor in [tensor for tensor in launch.written if tensor not in lives]:
                is_seen = tensor in self.kept or tensor in self.defined
                if self.last_use[tensor] < stop and not is_seen:
                    lives[tensor] = (position, self.last_use[tensor])
                else:
                    self._allocate(tensor)
        pointers = self._scratch(memory.assign_slots(lives)) if lives else {}
        words = [f"{source.bind(torch.get_num_threads)}()", str(len(launches))]
        for launch in launches:
            arguments = [pointers.get(t) or f"{source.name(t)}.data_ptr()" for t in launch.tensors]
            arguments += [*map(source.size, launch.sizes), *map("float({})".format, launch.scalars)]
            kernel: Any = self.kernels[launch]
            words += [source.member(kernel, "address"), str(len(arguments)), *arguments]
        source.add(f"code = {source.member(kernel, 'run_batch')}({', '.join(words)})")
        self._check_faults(launches)
        if lives:
            source.add("del scratch")

    def _scratch(self, slots: list[memory.Slot]) -> dict[Tensor, str]:
        source, pointers = self.source, dict[Tensor, str]()
        offset: int | str = 0
        for number, slot in enumerate(slots):
            pointers |= dict.fromkeys(slot.tensors, f"base + {offset}")
            sizes = list(dict.fromkeys(map(memory.size_in_bytes, slot.tensors)))
            if isinstance(offset, int) and all(map(is_static, sizes)):
                offset = (offset + max(sizes) + _ALIGNMENT - 1) & -_ALIGNMENT
            else:
                largest = f"max(0, {', '.join(map(source.size, sizes))})"
                source.add(f"end{number} = {offset} + {largest} + {_ALIGNMENT - 1} & {-_ALIGNMENT}")
                offset = f"end{number}"
        allocate = self._cpu_allocator(offset, recycling.recycled_scratch)
        source.add(f"scratch = {allocate}(({offset},), (1,), {source.bind(torch.uint8)})")
        source.add("base = scratch.data_ptr()")
        return pointers

    def _cpu_allocator(self, size: Any, recycled: Any = recycling.recycled_empty_on_cpu) -> str:
        """Return the code of an allocator for `size` bytes, given as a number or as code."""
        large = recycled if self.recycles else memory.large_empty_on_cpu
        bind, limit = self.source.bind, recycling.SMALLEST_BYTES
        if isinstance(size, str):
            return f"({bind(empty_on_cpu)} if {size} < {limit} else {bind(large)})"
        return bind(empty_on_cpu if size < limit else large)
