"""Puts a stand-in for the CUDA driver under Triton, so that all of a launch but the GPU is real.

Triton's binding, ptxas, resource limits and C launcher run on CPU tensors, and nothing is computed.
It needs a C compiler, as Triton does. A process cannot go back to a real driver afterwards.
"""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from dynabackend.targets import gpu
from dynabackend_codegen.gpu.arch import GpuArch

STREAM = 0x5EED


class Launched(NamedTuple):
    function: int
    programs: int
    threads: int
    shared_bytes: int
    stream: int
    parameters: tuple[bytes, ...]


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


_Pointers = ctypes.POINTER(ctypes.c_void_p)
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(_Config), _Pointers)


class StandInDriver:
    def __init__(self, arch: GpuArch) -> None:
        torch.cuda.is_available()  # so that torch has looked for a driver, and found none
        self._folder = tempfile.TemporaryDirectory()
        path, source = Path(self._folder.name, "libcuda.so.1"), Path(__file__).with_suffix(".c")
        flags = ["-shared", "-fPIC", "-O1", f"-Wl,-soname,{path.name}"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", path], check=True)
        self._library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        ctypes.c_int.in_dll(self._library, "capability").value = int(arch.name)
        ctypes.c_int.in_dll(self._library, "most_shared_bytes").value = arch.shared_bytes
        self.ptx: dict[int, str] = {}  # of each loaded function

        triton.knobs.nvidia.libcuda_path = self._folder.name
        triton.knobs.runtime.kernel_load_end_hook.add(self._remember)
        driver = CudaDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = {0: STREAM}.__getitem__
        driver.get_device_capability = lambda device: divmod(int(arch.name), 10)
        triton.runtime.driver.set_active(driver)
        mock.patch.object(gpu, "is_interpreting", return_value=True).start()  # allows CPU tensors

    def _remember(self, module: int, function: int, name: str, files: Any, *_: Any) -> None:
        self.ptx[function] = Path(files[f"{name}.ptx"]).read_text()

    @contextmanager
    def recording(self) -> Iterator[list[Launched]]:
        launched: list[Launched] = []

        @_Callback
        def record(function: int, config: Any, parameters: Any) -> None:
            sizes = enumerate(_parameter_sizes(self.ptx.get(function, "")))
            values = tuple(ctypes.string_at(parameters[n], size) for n, size in sizes)
            own = config.contents
            shape = own.grid[0] * own.grid[1] * own.grid[2], own.block[0], own.shared_bytes
            launched.append(Launched(function, *shape, own.stream, values))

        hook = ctypes.c_void_p.in_dll(self._library, "on_launch")
        before, hook.value = hook.value, ctypes.cast(record, ctypes.c_void_p).value
        try:
            yield launched
        finally:
            hook.value = before


@functools.cache
def _parameter_sizes(ptx: str) -> list[int]:
    signature = ptx.partition(".entry")[2].partition(")")[0]
    return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", signature)]
