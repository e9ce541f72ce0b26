"""Kernels as native functions in this process, and how they are called.

A kernel is `i32 kernel(ptr words, i64 threads)`. The 8-byte words are its buffers, sizes and
arguments. It returns 0, the position of a fault plus one, or `OUT_OF_MEMORY`.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from dynabackend_codegen.cache import DiskCache
from dynabackend_codegen.choices import Policy, Supplied, by_cost
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.jit import Loaded, cached_function, load_function
from dynabackend_codegen.ir.kernel import FAULT_BITS, Kernel

if TYPE_CHECKING:
    from dynabackend_codegen.cpu.schedule.schedule import Schedule

OPENMP_SYMBOLS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


@dataclass(frozen=True)
class CpuKernel:
    """A kernel and how to schedule it. With `threaded`, OPENMP_SYMBOLS must resolve.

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
define i32 @run_batch(ptr %block) nounwind {{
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
"""


def batch_runner(host: Host, cache: DiskCache) -> Callable[[bytes], int]:
    """Runs several kernels in one native call, without the GIL.

    Its block holds the thread count, the kernel count, and for each kernel its address, its number
    of words and those words. It stops at a failure and returns `position << FAULT_BITS | status`.
    """
    loaded = cached_function("batch", lambda: _BATCH_RUNNER, "run_batch", host, cache)
    function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(loaded.address)
    function.code = loaded  # type: ignore[attr-defined]
    return function
