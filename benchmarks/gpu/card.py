"""The device of a worker of `scripts/gpu-check`: a GPU, or in a rehearsal the CPU in its place."""

import gc
import os
from collections.abc import Callable

import torch

from benchmarks.harness.jobs import Result
from benchmarks.harness.race import seconds_per_call
from dynabackend.tuning import clocks

# A rehearsal runs the same kernels on small CPU tensors, in Triton's interpreter.
IS_REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
TARGET = "cuda:90" if IS_REHEARSAL else None

Work = Callable[[], object]


def device_seconds(work: Work) -> float:
    """Return the device's time for `work`, from cold caches and without the host's time."""
    if IS_REHEARSAL:
        return seconds_per_call(work, ())
    return clocks.device_seconds(work, torch.device(DEVICE, torch.cuda.current_device()))


def wall_seconds(work: Work, calls: int) -> float:
    """Return the time for each of some calls in a row, which the slower of host and device sets."""
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    return seconds_per_call(work, (), calls) + seconds_per_call(synchronize, ()) / calls


def peak_bytes(work: Work) -> int | None:
    """Return the most that `work` adds to the memory of live tensors, with its results."""
    if IS_REHEARSAL:
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def is_lost() -> bool:
    """Return whether a failed assertion or an illegal address has made the device unusable."""
    try:
        torch.get_device_module(DEVICE).synchronize()
    except RuntimeError:
        return True
    return False


def survey(_: str) -> Result:
    """Describe the card and measure its rates, after proving that Triton can drive it."""
    import triton

    found = {"name": "no GPU", "memory": None}
    if not IS_REHEARSAL:
        if not torch.cuda.is_available():
            return Result("failed", "torch finds no GPU; --rehearse needs none")
        triton.runtime.driver.active.get_current_target()  # it needs a C compiler and Python.h
        card = torch.cuda.get_device_properties(DEVICE)
        found = {"name": f"{card.name} (sm_{card.major}{card.minor})", "memory": card.total_memory}

    def best(work: Work) -> float:
        return min(device_seconds(work) for _ in range(5))

    side = 64 if IS_REHEARSAL else 8192
    source, target = torch.rand(2, 4 * side * side, device=DEVICE)
    rates = {"copy": 2 * source.nbytes / best(lambda: target.copy_(source))}
    for dtype in (torch.float32, torch.bfloat16):
        left, right = torch.randn(2, side, side, dtype=dtype, device=DEVICE)
        rates[str(dtype)] = 2 * side**3 / best(lambda: left @ right.T)
    return Result("passed", data=found | {"rates": rates})
