"""Launches compiled kernels directly, without Triton's binding of arguments at every call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from dynabackend_codegen.gpu.emit.emitter import fault_message, pointer_name
from dynabackend_codegen.gpu.emit.module import Function, Module, launch_lines
from dynabackend_codegen.gpu.loading import load, loading_lock
from dynabackend_codegen.gpu.schedule.stages import Schedule
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.kernel import Kernel

Allocate = Callable[[int, DType], Any]
# It takes a kernel's tensors, sizes and float arguments, and an allocator of scratch. It returns
# 0, or in Triton's interpreter the position of a fault plus one.
Launcher = Callable[[Sequence[Any], Sequence[int], Sequence[float], Allocate], int]
# It binds a loaded function, warps, shared bytes, argument types and a count of null pointers.
NativeLauncher = Callable[[int, int, int, str, int], Callable[..., None]]

_LETTERS = {"i32": "i", "i64": "l", "fp64": "d"}
_SCRATCH_SIZES = ("global_scratch_size", "profile_scratch_size")


def launcher_through(launch: Callable[..., Any], kernel: Kernel, schedule: Schedule) -> Launcher:
    """Return a launcher that calls a module's own `launch`, which may list its failures."""
    scope: dict[str, Any] = {"launch": launch, "faults": [*map(fault_message, kernel.faults)]}
    lines = [
        *_unpacking(kernel, schedule, scope),
        f"failures = launch({_parameters(kernel, schedule)})",
        "return faults.index(failures[0]) + 1 if failures else 0",
    ]
    return _defined(lines, scope)


def direct_launcher(
    module: Module, kernel: Kernel, schedule: Schedule, native: NativeLauncher | None
) -> Launcher:
    """Return a launcher for the current CUDA device that looks up each kernel in a table of ours.

    While a profiler has hooks on Triton's launches, they take the usual way.
    """
    import triton

    driver, jitted = triton.runtime.driver.active, load(module.text)
    scope: dict[str, Any] = {"launch": jitted.launch, "knobs": triton.knobs.runtime}
    scope |= {"device": driver.get_current_device(), "current_stream": driver.get_current_stream}

    def launch(function: Function) -> list[str]:
        table = function.name
        scope[table] = {}
        scope[f"add_{table}"] = _adder(scope[table], getattr(jitted, table), function, native)
        pointers = [pointer_name(buffer) for buffer in function.buffers]
        # These are all the properties on which Triton specialises.
        each = "".join(f"{pointer} & 15 > 0, " for pointer in pointers)
        key = [f"({' | '.join(pointers)}) & 15 and ({each})"]
        key += [f"{n} == 1, {n} & 15 > 0, {n} >> 31" for n in function.sizes]
        scalars = [*function.sizes, *function.arguments]
        given = ", ".join([*(buffer.name for buffer in function.buffers), *scalars])
        passed = ", ".join([function.grid, "1, 1, stream", *pointers, *scalars])
        return [
            f"key = {', '.join(key)}",
            f"quick, thorough = {table}.get(key) or add_{table}(key, {given})",
            f"try: quick({passed})",
            # Nothing was launched. Only Triton's launcher gives a new thread its context.
            f"except RuntimeError: thorough({passed})",
        ]

    buffers = dict.fromkeys(buffer for function in module.functions for buffer in function.buffers)
    lines = [
        *_unpacking(kernel, schedule, scope),
        "hook = knobs.launch_enter_hook",
        'if getattr(hook, "calls", hook):',
        f"    return launch({_parameters(kernel, schedule)}) or 0",
        "stream = current_stream(device)",
        *(f"{pointer_name(buffer)} = {buffer.name}.data_ptr()" for buffer in buffers),
        *launch_lines(module.functions, launch),
        "return 0",
    ]
    return _defined(lines, scope)


def _adder(
    table: dict[Hashable, Any], jitted: Any, function: Function, native: NativeLauncher | None
) -> Callable[..., Any]:
    """Return a function that compiles a variant for some arguments, and enters its launchers."""

    def add(key: Hashable, *args: Any) -> Any:
        compiled = jitted.warmup(*args, grid=(1,), **function.blocks, **function.options)
        with loading_lock:
            run, blocks = compiled.run, tuple(function.blocks.values())  # this loads it

        def thorough(x: int, y: int, z: int, stream: int, *args: Any) -> None:
            handles = compiled.function, compiled.packed_metadata
            run(x, y, z, stream, *handles, None, None, None, *args, *blocks)

        table[key] = (native and _bound(native, compiled, len(args))) or thorough, thorough
        return table[key]

    return add


def _bound(native: NativeLauncher, compiled: Any, count: int) -> Callable[..., None] | None:
    """Return a native launcher of `count` arguments, unless the kernel needs more than it gives."""
    metadata, types = compiled.metadata, [*compiled.src.signature.values()][:count]
    scratch = [getattr(metadata, name) for name in _SCRATCH_SIZES if hasattr(metadata, name)]
    if any(scratch) or "constexpr" in types:  # a size of 1 is compiled in
        return None
    letters = "".join("O" if kind.startswith("*") else _LETTERS[kind] for kind in types)
    try:
        return native(compiled.function, metadata.num_warps, metadata.shared, letters, len(scratch))
    except ValueError:  # there are too many arguments
        return None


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
