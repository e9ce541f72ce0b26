"""Kernels as native functions in this process, and how they are called.

A kernel is `i32 kernel(ptr words, i64 threads)`. The 8-byte words are its buffers, sizes and
arguments. It returns 0, the position of a fault plus one, or `OUT_OF_MEMORY`.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from dynabackend_codegen.cache import DiskCache
from dynabackend_codegen.choices import Policy, Supplied, by_cost
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.jit import (
    Loaded,
    cached_function,
    link,
    load_function,
    register_symbols,
)
from dynabackend_codegen.ir.kernel import FAULT_BITS, Kernel

if TYPE_CHECKING:
    from dynabackend_codegen.cpu.schedule.schedule import Schedule


@dataclass(frozen=True)
class CpuKernel:
    """A kernel and how to schedule it. With `threaded`, `link_threads` must have succeeded.

    The scheduler and the emitter are imported late, since a warm cache needs neither.
    """

    kernel: Kernel
    host: Host
    machine: Machine
    threaded: bool
    policy: Policy = by_cost

    @cached_property
    def schedule(self) -> Schedule:
        from dynabackend_codegen.cpu.schedule.schedule import choose

        return choose(self.kernel, self.host, self.machine, self.policy)

    @property
    def source(self) -> str:
        from dynabackend_codegen.cpu.emit.module import emit_kernel

        return emit_kernel(self.kernel, self.schedule, self.host, self.threaded)

    def scratch_bytes(self, sizes: Sequence[int], threads: int) -> int:
        from dynabackend_codegen.cpu.emit.module import scratch_bytes

        threads = threads if self.threaded else 1
        return scratch_bytes(self.kernel, self.schedule, self.host, sizes, threads)

    def load(self, fingerprint: str, cache: DiskCache) -> Loaded:
        """Return its machine code. `fingerprint` must differ for kernels that differ."""
        supplied = self.policy.values if isinstance(self.policy, Supplied) else None
        if not (self.policy is by_cost or supplied is not None):
            return load_function(self.source, "kernel", self.host)
        key = f"{self.threaded} {self.machine} {supplied} {fingerprint}"
        return cached_function(key, lambda: self.source, "kernel", self.host, cache)


_BATCH_RUNNER = f"""
define internal i32 @run_batch(ptr %block) nounwind {{
entry:
  %threads = load i64, ptr %block
  %count.at = getelementptr i64, ptr %block, i64 1
  %count = load i64, ptr %count.at
  %first = getelementptr i64, ptr %block, i64 2
  br label %launch
launch:
  %number = phi i64 [0, %entry], [%next.number, %advance]
  %item = phi ptr [%first, %entry], [%next.item, %advance]
  %kernel = load ptr, ptr %item
  %words = getelementptr i64, ptr %item, i64 2
  %status = call i32 %kernel(ptr %words, i64 %threads)
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %advance, label %failed
advance:
  %length.at = getelementptr i64, ptr %item, i64 1
  %length = load i64, ptr %length.at
  %next.item = getelementptr i64, ptr %words, i64 %length
  %next.number = add i64 %number, 1
  %more = icmp slt i64 %next.number, %count
  br i1 %more, label %launch, label %done
failed:
  %narrow = trunc i64 %number to i32
  %shifted = shl i32 %narrow, {FAULT_BITS}
  %code = or i32 %shifted, %status
  ret i32 %code
done:
  ret i32 0
}}

declare i32 @PyIndex_Check(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyErr_Occurred()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyLong_FromLongLong(i64)

define ptr @builtin(ptr %self, ptr %objects, i64 %count) nounwind {{
entry:
  %block = alloca i64, i64 %count
  br label %convert
convert:
  %number = phi i64 [0, %entry], [%next.number, %converted]
  %object.at = getelementptr ptr, ptr %objects, i64 %number
  %object = load ptr, ptr %object.at
  %word.at = getelementptr i64, ptr %block, i64 %number
  %kind = call i32 @PyIndex_Check(ptr %object)
  %is.float = icmp eq i32 %kind, 0
  br i1 %is.float, label %float, label %integer
integer:
  %whole = call i64 @PyLong_AsLongLong(ptr %object)
  store i64 %whole, ptr %word.at
  br label %converted
float:
  %real = call double @PyFloat_AsDouble(ptr %object)
  store double %real, ptr %word.at
  br label %converted
converted:
  %next.number = add i64 %number, 1
  %more = icmp slt i64 %next.number, %count
  br i1 %more, label %convert, label %check
check:
  %error = call ptr @PyErr_Occurred()
  %is.valid = icmp eq ptr %error, null
  br i1 %is.valid, label %run, label %raise
run:
  %thread = call ptr @PyEval_SaveThread()
  %code = call i32 @run_batch(ptr %block)
  call void @PyEval_RestoreThread(ptr %thread)
  %wide = sext i32 %code to i64
  %result = call ptr @PyLong_FromLongLong(i64 %wide)
  ret ptr %result
raise:
  ret ptr null
}}
"""
_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def batch_runner(host: Host, cache: DiskCache, code: bytes | None = None) -> Callable[..., int]:
    """Return a function that runs several kernels in one native call, without the GIL.

    It takes the thread count, the kernel count, and for each kernel its address, its number of
    words and those words, as ints and floats. It stops at a failure and returns
    `position << FAULT_BITS | status`. It is a built-in function, made through Python's stable ABI,
    since a call through ctypes takes longer than a small kernel. With the `code` that
    `code_of_runner` gave for this host, nothing is compiled.
    """
    api, names = ctypes.pythonapi, re.findall(r"declare \w+ @(\w+)", _BATCH_RUNNER)
    register_symbols({name: ctypes.cast(api[name], ctypes.c_void_p).value or 0 for name in names})
    if code is None:
        loaded = cached_function("batch", lambda: _BATCH_RUNNER, "builtin", host, cache)
    else:
        loaded = link(code, "builtin")
    method = _MethodDef(b"run_batch", loaded.address, _METH_FASTCALL, None)
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    # Its `self` keeps the definition and the code alive.
    return signature(("PyCFunction_NewEx", api))(ctypes.byref(method), (method, loaded), None)


def code_of_runner(runner: Callable[..., int]) -> bytes:
    return runner.__self__[1].code  # type: ignore[attr-defined]
