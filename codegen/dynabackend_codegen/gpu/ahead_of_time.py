"""Compiles kernels before any launch, for the current device or for a GPU that is absent."""

from __future__ import annotations

import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from dynabackend_codegen.gpu.arch import GpuArch
from dynabackend_codegen.gpu.emit.emitter import pointer_name
from dynabackend_codegen.gpu.emit.module import Function, Module
from dynabackend_codegen.gpu.emit.values import triton_type
from dynabackend_codegen.gpu.loading import is_interpreting, load
from dynabackend_codegen.gpu.schedule.extents import SizeValues
from dynabackend_codegen.ir.dtypes import BOOL, DType

_ALIGNMENT = 16


@dataclass(frozen=True)
class Binary:
    """One compiled Triton function."""

    name: str
    binary: bytes = field(repr=False)  # a cubin or an hsaco
    assembly: str = field(repr=False)  # PTX or AMDGCN
    registers: int  # per thread
    spilled_bytes: int  # per thread


def compile_module(module: Module, arch: GpuArch, values: SizeValues) -> list[Binary]:
    """Compile the code that a launch with aligned tensors and sizes `values` would use."""
    if is_interpreting():
        raise RuntimeError("Triton cannot compile while TRITON_INTERPRET is set")
    return [_compile(module, function, arch, values) for function in module.functions]


def warm_up(module: Module, values: SizeValues) -> None:
    """Fill Triton's cache for the current device, for aligned tensors and sizes `values`."""
    import triton
    import triton.language as tl

    for function in module.functions:
        types = (triton_type(buffer.dtype).removeprefix("tl.") for buffer in function.buffers)
        args = [triton.MockTensor(getattr(tl, name)) for name in types]
        args += [*(values[name] for name in function.sizes), *(0.0 for _ in function.arguments)]
        jitted = getattr(load(module.text), function.name)
        compiled = jitted.warmup(*args, grid=(1,), **function.blocks, **function.options)
        compiled[1, 1, 1]  # loads it, which fails if it needs more than the device has


def _compile(module: Module, function: Function, arch: GpuArch, values: SizeValues) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = {pointer_name(b): f"*{_type_code(b.dtype)}" for b in function.buffers}
    aligned = list(signature) + [n for n in function.sizes if values[n] % _ALIGNMENT == 0]
    constants = {name: 1 for name in function.sizes if values[name] == 1} | function.blocks
    signature |= {n: "i32" if -(1 << 31) <= values[n] < 1 << 31 else "i64" for n in function.sizes}
    signature |= dict.fromkeys(function.arguments, "fp64") | dict.fromkeys(constants, "constexpr")
    hints = {
        (place,): [["tt.divisibility", _ALIGNMENT]]
        for place, name in enumerate(signature)
        if name in aligned
    }
    source = ASTSource(getattr(load(module.text), function.name), signature, constants, hints)
    is_cuda = arch.backend == "cuda"
    target = GPUTarget(arch.backend, int(arch.name) if is_cuda else arch.name, arch.warp_size)
    compiled = triton.compile(source, target=target, options=function.options)

    binary = compiled.asm["cubin" if is_cuda else "hsaco"]
    assembly = compiled.asm["ptx" if is_cuda else "amdgcn"]
    if is_cuda:
        registers, spilled = _cuda_usage(compiled.asm["ptx"], arch, function)
    else:
        registers = _figure(r"\.vgpr_count:\s+(\d+)", assembly)
        spilled = 4 * _figure(r"\.vgpr_spill_count:\s+(\d+)", assembly)
    return Binary(function.name, binary, assembly, registers, spilled)


def _cuda_usage(ptx: str, arch: GpuArch, function: Function) -> tuple[int, int]:
    """Return the registers and spilled bytes that the assembler reports.

    A cubin states only the size of its stack, which sine and cosine use without spilling.
    """
    from triton.backends.nvidia.compiler import get_ptxas

    target = re.search(r"\.target (\w+)", ptx)
    assert target is not None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{function.name}.ptx")
        path.write_text(ptx)
        command = [get_ptxas(int(arch.name)).path, "-v", "--fmad=false", f"--gpu-name={target[1]}"]
        command += [str(path), "-o", str(path.with_suffix(".cubin"))]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return _figure(r"Used (\d+) registers", report), _figure(r"(\d+) bytes spill stores", report)


def _figure(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))


def _type_code(dtype: DType) -> str:
    if dtype is BOOL:
        return "u1"
    return f"fp{dtype.bits}" if dtype.label.startswith("f") else dtype.label
