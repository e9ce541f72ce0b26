"""Compiles kernels before any launch, for the current device or for a GPU that is absent."""

from __future__ import annotations

import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dynabackend_codegen.gpu.arch import GpuArch
from dynabackend_codegen.gpu.emit.emitter import pointer_name
from dynabackend_codegen.gpu.emit.module import Function, Module
from dynabackend_codegen.gpu.emit.values import triton_type
from dynabackend_codegen.gpu.loading import is_interpreting, load, loading_lock
from dynabackend_codegen.gpu.schedule.extents import SizeValues
from dynabackend_codegen.ir.dtypes import BOOL, DType

_ALIGNMENT = 16
_REGISTERS, _TENSOR_MEMORY_COLUMNS = 1 << 16, 512  # the most that one program can have


@dataclass(frozen=True)
class Binary:
    """One compiled Triton function."""

    name: str
    binary: bytes = field(repr=False)  # a cubin or an hsaco
    assembly: str = field(repr=False)  # PTX or AMDGCN
    registers: int  # per thread
    spilled_bytes: int  # per thread
    shared_bytes: int
    threads: int
    tensor_memory_columns: int  # where sm_100 keeps the results of products

    def lacks_on(self, arch: GpuArch) -> str | None:
        """Return the resource for want of which a driver would refuse to launch this, if any."""
        if self.shared_bytes > arch.shared_bytes:
            return "shared memory"
        if arch.backend == "cuda" and self.registers * self.threads > _REGISTERS:
            return "registers"
        return "tensor memory" if self.tensor_memory_columns > _TENSOR_MEMORY_COLUMNS else None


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
        with loading_lock:
            compiled[1, 1, 1]  # loads it, which fails if it needs more than the device has


def compile_function(
    module: Module, function: Function, arch: GpuArch, values: SizeValues
) -> Binary:
    """Compile the code that a launch with aligned tensors and sizes `values` would use."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    if is_interpreting():
        raise RuntimeError("Triton cannot compile while TRITON_INTERPRET is set")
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
    return binary_of(triton.compile(source, target=target, options=function.options), arch)


def binary_of(compiled: Any, arch: GpuArch) -> Binary:
    """Describe a kernel that Triton has compiled."""
    if arch.backend == "cuda":
        binary, assembly = compiled.asm["cubin"], compiled.asm["ptx"]
        registers, spilled = _cuda_usage(binary, assembly, arch)
    else:
        binary, assembly = compiled.asm["hsaco"], compiled.asm["amdgcn"]
        registers = _figure(r"\.vgpr_count:\s+(\d+)", assembly)
        spilled = 4 * _figure(r"\.vgpr_spill_count:\s+(\d+)", assembly)
    used = compiled.metadata
    threads, columns = used.num_warps * arch.warp_size, getattr(used, "tmem_size", None) or 0
    return Binary(
        compiled.name, binary, assembly, registers, spilled, used.shared, threads, columns
    )


def _cuda_usage(cubin: bytes, ptx: str, arch: GpuArch) -> tuple[int, int]:
    """Return a kernel's registers and spilled bytes.

    A cubin states only the size of its stack, which sine and cosine use without spilling. So if
    there is one, the assembler runs again for its report.
    """
    import triton
    from triton.backends.nvidia.compiler import get_ptxas

    def output(*command: object) -> str:
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
        return done.stdout + done.stderr

    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        binary.write_bytes(cubin)
        usage = output(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary)
        registers = _figure(r"REG:(\d+)", usage)
        if not _figure(r"STACK:(\d+)", usage):
            return registers, 0
        source.write_text(ptx)
        (target,) = re.findall(r"\.target (\w+)", ptx)
        assembler = get_ptxas(int(arch.name)).path
        report = output(
            assembler, "-v", "--fmad=false", f"--gpu-name={target}", source, "-o", binary
        )
    return registers, _figure(r"(\d+) bytes spill stores", report)


def _figure(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))


def _type_code(dtype: DType) -> str:
    if dtype is BOOL:
        return "u1"
    return f"fp{dtype.bits}" if dtype.label.startswith("f") else dtype.label
