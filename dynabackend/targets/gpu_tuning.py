"""Times a few GPU tile sizes under `mode="max-autotune"`, and remembers the fastest."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Sequence

import torch

from dynabackend.targets.caching import disk_cache
from dynabackend.torch_api.core import spin_on_gpu
from dynabackend_codegen.gpu.target import GpuKernel
from dynabackend_codegen.ir.dtypes import DType

TILE_SCALES = (0.25, 0.5, 2.0, 4.0)  # beside the rules' own choice

_ROUNDS = 10
_FLUSHED_BYTES = 128 << 20  # more than any L2 cache
_SPIN_CYCLES = (1 << 20, 1 << 23, 1 << 26, 1 << 28)

Allocate = Callable[[int, DType], torch.Tensor]


class Autotuner:
    """Picks the fastest of several equivalent kernels. The first is the scheduler's own choice."""

    def __init__(self, candidates: Sequence[GpuKernel], device: torch.device) -> None:
        self._candidates = candidates
        self._device = device
        self._chosen: dict[str, GpuKernel] = {}

    def fastest(
        self,
        tensors: Sequence[torch.Tensor],
        sizes: Sequence[int],
        scalars: Sequence[float],
        allocate: Allocate,
    ) -> GpuKernel:
        usual = self._candidates[0]
        if torch.are_deterministic_algorithms_enabled():
            return usual  # a timing would decide the order of sums
        code = usual.code_for(sizes)
        if code not in self._chosen:
            if torch.cuda.is_current_stream_capturing():
                return usual  # timing would wait for the device
            distinct = {each.code_for(sizes): each for each in reversed(self._candidates)}
            kernels = list(distinct.values())
            identity = repr((torch.cuda.get_device_name(self._device), list(distinct)))
            key = "autotune-" + hashlib.sha256(identity.encode()).hexdigest()
            cache = disk_cache()
            choice = b"0" if len(kernels) == 1 else cache.get(key)
            if choice is None:
                times = [_time(kernel, tensors, sizes, scalars, allocate) for kernel in kernels]
                choice = str(times.index(min(times))).encode()
                cache.put(key, choice)
            self._chosen[code] = kernels[int(choice)]
        return self._chosen[code]


def _time(
    kernel: GpuKernel,
    tensors: Sequence[torch.Tensor],
    sizes: Sequence[int],
    scalars: Sequence[float],
    allocate: Allocate,
) -> float:
    """Return the best time of a few launches, each of which writes to copies of the tensors."""
    from triton.errors import TritonError

    is_written = [buffer in kernel.kernel.written for buffer in kernel.kernel.buffers]
    copies: list[torch.Tensor] = []

    def copy() -> None:
        copies[:] = [_copy(t) if w else t for t, w in zip(tensors, is_written, strict=True)]

    launch = functools.partial(kernel.launch, copies, sizes, scalars, allocate)
    try:
        return min(device_seconds(launch, tensors[0].device, copy) for _ in range(_ROUNDS))
    except TritonError:  # such as tiles that do not fit in shared memory
        return math.inf


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def device_seconds(
    work: Callable[[], object], device: torch.device, prepare: Callable[[], object] = lambda: None
) -> float:
    """Return how long `work` takes on the device, from cold caches and without the host's time.

    The device spins while the host queues the work. If the spin ends first, the device may have
    waited for the host, so the work is repeated behind a longer one. `prepare` runs before each
    attempt. Work that itself waits for the device outlasts every spin, and its waits are counted.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for cycles in _SPIN_CYCLES:
        prepare()
        torch.zeros(_FLUSHED_BYTES, dtype=torch.uint8, device=device)
        spin_on_gpu(cycles)
        start.record()
        work()
        end.record()
        was_queued_in_time = not start.query()
        end.synchronize()
        if was_queued_in_time:
            break
    return start.elapsed_time(end) / 1e3
