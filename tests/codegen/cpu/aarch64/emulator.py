"""Runs AArch64 kernels under qemu-user, on memory of this process.

It is also a pytest plugin, with which any suite plans and generates its kernels for AArch64:

    python -m pytest -p tests.codegen.cpu.aarch64.emulator tests/ops
"""

import atexit
import ctypes
import functools
import itertools
import shutil
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

COMPILER, LINKER, QEMU = TOOLS = "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-ld", "qemu-aarch64"


class Emulator:
    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="dynabackend-aarch64-"))
        atexit.register(shutil.rmtree, self._folder)
        source, server = Path(__file__).with_name("server.c"), self._folder / "server"
        flags = ["-rdynamic", "-pthread", "-Wl,--no-as-needed", "-lm", "-ldl"]
        subprocess.run([COMPILER, source, "-o", server, *flags], check=True)
        loader = subprocess.check_output([COMPILER, "-print-file-name=libc.so.6"], text=True)
        self._command = [QEMU, "-L", Path(loader.strip()).resolve().parents[1], server]
        self._process, self._lock = None, threading.Lock()
        self._numbers, self._sides = itertools.count(), itertools.cycle([1, 1, 0])

    def load(self, ir_text, host):
        """Returns the path of a library with the function `kernel` of `ir_text`."""
        from dynabackend_codegen.cpu import jit

        code = self._folder / f"{next(self._numbers)}.o"
        code.write_bytes(jit.compile_object(ir_text, host))
        subprocess.run([LINKER, "-shared", code, "-o", code.with_suffix(".so")], check=True)
        return bytes(code.with_suffix(".so"))

    def run(self, library, buffers, numbers, threads=1):
        """Runs a kernel on `buffers`, given as addresses and lengths, and returns its status."""
        blocks = _merged(buffers)
        request = [
            _packed(len(library), len(blocks), len(buffers) + len(numbers), threads),
            library,
        ]
        side = next(self._sides)
        for start, stop in blocks:
            request += [_packed(stop - start, side), ctypes.string_at(start, stop - start)]
        for address, length in buffers:
            number = next(n for n, (_, stop) in enumerate(blocks) if address + length <= stop)
            request.append(_packed(number, address - blocks[number][0]))
        request += [_packed(-1, number) for number in numbers]
        with self._lock:
            if self._process is None:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                self._process = subprocess.Popen(self._command, cwd=self._folder, **pipes)
            self._process.stdin.write(b"".join(request))
            self._process.stdin.flush()
            if not (status := self._process.stdout.read(8)):
                ended, self._process = self._process, None
                raise RuntimeError(f"the emulated kernel ended with status {ended.wait()}")
            for start, stop in blocks:
                ctypes.memmove(start, self._process.stdout.read(stop - start), stop - start)
        return struct.unpack("q", status)[0]


def _packed(*numbers):
    return b"".join(struct.pack("d" if isinstance(n, float) else "q", n) for n in numbers)


def _merged(buffers):
    """Returns the ranges of addresses that the buffers cover, with those that overlap joined."""
    blocks = []
    for address, length in sorted(buffers):
        if blocks and address < blocks[-1][1]:
            blocks[-1][1] = max(blocks[-1][1], address + length)
        else:
            blocks.append([address, address + length])
    return blocks


@functools.cache
def emulator():
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        pytest.skip(f"{', '.join(missing)} must be on the PATH")
    return Emulator()


def elementwise(body, inputs, outputs, host, lanes):
    """Does what `benchmarks.ulp.elementwise` does, for an AArch64 `host`."""
    from benchmarks import ulp
    from dynabackend_codegen.ir.dtypes import BOOL

    kinds = ["ptr"] * (len(inputs) + len(outputs)) + ["i64"]
    words = [f"{kind} %w{n}" for n, kind in enumerate(kinds)]
    entry = [
        "define i32 @kernel(ptr %words, i64 %threads) {",
        *(f"%at{n} = getelementptr i64, ptr %words, i64 {n}" for n in range(len(kinds))),
        *(f"%w{n} = load {kind}, ptr %at{n}" for n, kind in enumerate(kinds)),
        f"call void @map({', '.join([words[-1], *words[:-1]])})",
        "ret i32 0\n}",
    ]
    text = ulp.elementwise_ir(body, inputs, outputs, host, lanes)
    library = emulator().load("\n".join([text, *entry]), host)

    def run(*arrays):
        count = len(arrays[0])
        padded = [np.pad(array, (0, -count % lanes), "edge") for array in arrays]
        results = [np.empty(len(padded[0]), ulp.storage_type(dtype)) for dtype in outputs]
        emulator().run(library, [(a.ctypes.data, a.nbytes) for a in padded + results], [count])
        pairs = zip(results, outputs, strict=True)
        return [r[:count].view(bool) if dtype is BOOL else r[:count] for r, dtype in pairs]

    return run


@pytest.fixture(autouse=True)
def arm(monkeypatch, request):
    """Has the CPU target take this for an AArch64 machine. A parameter names its processor."""
    import dataclasses

    import torch

    from dynabackend.targets import cpu, memory
    from dynabackend_codegen.cost.machine import Survey
    from dynabackend_codegen.cpu.host import named_host

    class EmulatedKernel(cpu.NativeKernel):
        def __init__(self, kernel, *_):
            self.kernel, self._library = kernel, emulator().load(kernel.source, kernel.host)

        def run(self, tensors, sizes, scalars):
            buffers = [(x.data_ptr(), memory.span(x.detach()).nbytes) for x in tensors]
            numbers = [*map(int, sizes), *map(float, scalars)]
            return emulator().run(self._library, buffers, numbers, torch.get_num_threads())

    emulator()
    chosen = dataclasses.replace(named_host("neon"), cpu=getattr(request, "param", "generic"))
    monkeypatch.setattr(cpu, "native_host", lambda: chosen)
    monkeypatch.setattr(cpu, "survey_of_cpu", lambda _: Survey(is_tuned=False))  # nothing is timed
    monkeypatch.setattr(cpu, "NativeKernel", EmulatedKernel)
    return chosen
