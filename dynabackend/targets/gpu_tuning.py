"""Times work on a GPU."""

from __future__ import annotations

from collections.abc import Callable

import torch

from dynabackend.torch_api.core import spin_on_gpu

_FLUSHED_BYTES = 128 << 20  # more than any L2 cache
_SPIN_CYCLES = (1 << 20, 1 << 23, 1 << 26, 1 << 28)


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
