"""Launches compiled kernels directly, without Triton's binding of arguments at every call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from dynabackend_codegen.gpu.emit.emitter import pointer_name
from dynabackend_codegen.gpu.emit.module import Function, Module, launch_lines
from dynabackend_codegen.gpu.loading import load
from dynabackend_codegen.gpu.schedule.stages import Schedule
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.kernel import Kernel

Allocate = Callable[[int, DType], Any]
# It takes a kernel's tensors, sizes and float arguments, and an allocator of scratch.
Launcher = Callable[[Sequence[Any], Sequence[int], Sequence[float], Allocate], Any]


def launcher_through(launch: Callable[..., Any], kernel: Kernel, schedule: Schedule) -> Launcher:
    """Return a launcher that calls a module's own `launch` function."""
    scope: dict[str, Any] = {"launch": launch}
    lines = [
        *_unpacking(kernel, schedule, scope),
        f"return launch({_parameters(kernel, schedule)})",
    ]
    return _defined(lines, scope)


def direct_launcher(module: Module, kernel: Kernel, schedule: Schedule) -> Launcher:
    """Return a launcher for the current CUDA device that looks up each kernel in a table of ours.

    While a profiler has hooks on Triton's launches, they take the usual way.
    """
    import triton

    driver, jitted = triton.runtime.driver.active, load(module.text)
    scope: dict[str, Any] = {"launch": jitted.launch, "knobs": triton.knobs.runtime}
    scope |= {"device": driver.get_current_device(), "current_stream": driver.get_current_stream}

    def launch(function: Function) -> list[str]:
        scope[function.name] = _Compiled(getattr(jitted, function.name), function)
        pointers = [pointer_name(buffer) for buffer in function.buffers]
        # These are all the properties on which Triton specialises.
        key = [
            f"({' | '.join(pointers)}) & 15 and ({''.join(f'{p} & 15 > 0, ' for p in pointers)})"
        ]
        key += [f"{n} == 1, {n} & 15 > 0, {n} >> 31" for n in function.sizes]
        scalars = [*function.sizes, *function.arguments]
        given = ", ".join([*(buffer.name for buffer in function.buffers), *scalars])
        passed = ", ".join([*pointers, *scalars, *map(str, function.blocks.values())])
        return [
            f"key = {', '.join(key)}",
            f"found = {function.name}.get(key) or {function.name}.add(key, {given})",
            "run, function, metadata = found",
            f"run({function.grid}, 1, 1, stream, function, metadata, None, None, None, {passed})",
        ]

    buffers = dict.fromkeys(buffer for function in module.functions for buffer in function.buffers)
    lines = [
        *_unpacking(kernel, schedule, scope),
        "entering, exiting = knobs.launch_enter_hook, knobs.launch_exit_hook",
        'if getattr(entering, "calls", entering) or getattr(exiting, "calls", exiting):',
        f"    return launch({_parameters(kernel, schedule)})",
        "stream = current_stream(device)",
        *(f"{pointer_name(buffer)} = {buffer.name}.data_ptr()" for buffer in buffers),
        *launch_lines(module.functions, launch),
    ]
    return _defined(lines, scope)


class _Compiled(dict[Hashable, tuple[Any, int, Any]]):
    """The loaded variants of one Triton function, which that function's own cache keeps alive."""

    def __init__(self, jitted: Any, function: Function) -> None:
        self._jitted, self._settings = jitted, function.blocks | function.options

    def add(self, key: Hashable, *args: Any) -> tuple[Any, int, Any]:
        compiled = self._jitted.warmup(*args, grid=(1,), **self._settings)
        self[key] = compiled.run, compiled.function, compiled.packed_metadata  # `run` loads it
        return self[key]


def _parameters(kernel: Kernel, schedule: Schedule) -> str:
    named = (*kernel.buffers, *schedule.scratch, *kernel.sizes, *kernel.arguments)
    return ", ".join(each.name for each in named)


def _unpacking(kernel: Kernel, schedule: Schedule, scope: dict[str, Any]) -> list[str]:
    groups = {
        "tensors": kernel.buffers,
        "sizes": kernel.sizes,
        "map(float, arguments)": kernel.arguments,
    }
    lines = [
        f"{''.join(f'{x.name}, ' for x in group)}= {of}" for of, group in groups.items() if group
    ]
    chunkings = dict.fromkeys(filter(None, (stage.chunking for stage in schedule.stages)))
    lines += [f"{symbol} = {each.step}" for each in chunkings for symbol in each.symbols[1:]]
    for buffer, length in schedule.scratch.items():
        scope[buffer.dtype.name] = buffer.dtype
        lines.append(f"{buffer.name} = allocate({length}, {buffer.dtype.name})")
    return lines


def _defined(lines: Sequence[str], scope: dict[str, Any]) -> Launcher:
    text = "\n    ".join(["def launcher(tensors, sizes, arguments, allocate):", *lines])
    exec(compile(text, "<dynabackend launcher>", "exec"), scope)
    return scope.pop("launcher")
