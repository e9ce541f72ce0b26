"""Runs kernels as machine code, on torch's own threads."""

from __future__ import annotations

import ctypes
import functools
import struct
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from dynabackend.fusion.plan import Launch
from dynabackend.options import Options
from dynabackend.runtime.caching import disk_cache
from dynabackend_codegen.cpu.host import Host, native_host
from dynabackend_codegen.cpu.jit import register_symbols
from dynabackend_codegen.cpu.native import OPENMP_SYMBOLS, CpuKernel, batch_runner


def settings(launch: Launch, options: Options) -> Host:
    return native_host()


def compile_kernel(launch: Launch, options: Options, fingerprint: str) -> NativeKernel:
    return NativeKernel(
        CpuKernel(launch.kernel, fingerprint, native_host(), _has_openmp(), disk_cache())
    )


class NativeKernel:
    """Programs pack the addresses and arguments of several kernels for one `run_batch`."""

    def __init__(self, kernel: CpuKernel) -> None:
        self.kernel = kernel
        self.address = kernel.address
        self.run_batch = _batch_runner(kernel.host)

    @property
    def source(self) -> str:
        return self.kernel.source

    def scratch_bytes(self, sizes: Sequence[int]) -> int:
        return self.kernel.scratch_bytes(sizes, torch.get_num_threads())

    def run(
        self, tensors: Sequence[torch.Tensor], sizes: Sequence[int], scalars: Sequence[float]
    ) -> int:
        words = [*(tensor.data_ptr() for tensor in tensors), *sizes]
        header = (torch.get_num_threads(), 1, self.address, len(words) + len(scalars))
        layout = f"{len(header) + len(words)}q{len(scalars)}d"
        return self.run_batch(struct.pack(layout, *header, *words, *scalars))


@functools.cache
def _batch_runner(host: Host) -> Callable[[bytes], int]:
    return batch_runner(host, disk_cache())


@functools.cache
def _has_openmp() -> bool:
    """Shares the OpenMP runtime that torch has loaded. A second pool would fight its threads."""
    if torch.backends.openmp.is_available():
        for path in Path(torch.__file__).parent.glob("lib/*torch_cpu.*"):
            try:
                library = ctypes.CDLL(str(path))  # a look-up searches its dependencies too
                functions = {name: getattr(library, name) for name in OPENMP_SYMBOLS}
            except (OSError, AttributeError):
                continue
            register_symbols(
                {n: ctypes.cast(f, ctypes.c_void_p).value or 0 for n, f in functions.items()}
            )
            return True
    warnings.warn(
        "dynabackend cannot find torch's OpenMP runtime, so its CPU kernels run on one thread.",
        stacklevel=2,
    )
    return False
