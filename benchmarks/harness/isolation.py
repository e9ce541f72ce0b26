"""Measurements that need a process to themselves, and that process's memory (Linux)."""

import ctypes
import gc
import multiprocessing
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar
from unittest import mock

from benchmarks.harness.host import proc_bytes

T = TypeVar("T")


def in_fresh_process(fn: Callable[..., T], *args: Any, environment: Mapping[str, str]) -> T:
    with (
        mock.patch.dict(os.environ, environment),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(fn, *args).result()


def fits_in_memory(size: float) -> bool:
    return size < 0.6 * proc_bytes("meminfo", "MemAvailable")


def settled_resident_bytes() -> int:
    """Resident memory once freed blocks, which a later call would reuse unseen, are given back."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return proc_bytes("self/status", "VmRSS")


def peak_resident_bytes(fn: Callable[[], T]) -> tuple[int, T]:
    """The most memory that was resident while `fn` ran, and what it returned."""
    with open("/proc/self/clear_refs", "w") as control:
        control.write("5")  # lowers this process's high-water mark to what is resident now
    result = fn()
    return proc_bytes("self/status", "VmHWM"), result
