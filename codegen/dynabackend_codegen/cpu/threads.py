"""Finds the function through which kernels share their loops among threads.

It is `i32 torch_parallel_for(i64 first, i64 stop, i64 grain, ptr worker, ptr shared)`, from torch's
stable C interface. It calls `worker(first, stop, shared)` for ranges that together cover the whole.
So kernels run on the threads that torch already has, whichever runtime it was built with: GNU's,
LLVM's or Intel's OpenMP, or its own pool. A second pool would compete with that one.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from dynabackend_codegen.cpu.jit import register_from

PARALLEL_FOR = "torch_parallel_for"


def link_threads(libraries: Iterable[Path]) -> bool:
    """Let kernels call the function, and return whether one of the libraries has it."""
    return register_from(libraries, [PARALLEL_FOR])
