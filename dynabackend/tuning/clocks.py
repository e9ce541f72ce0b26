"""Times work on a CPU or a GPU, and decides whether one piece of work is quicker than another."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dynabackend.targets.target import Target
from dynabackend.torch_api.core import spin_on_gpu
from dynabackend.tuning.trials import Trial

_FLUSHED_BYTES = 128 << 20  # more than any L2 cache
_SPIN_CYCLES = (1 << 20, 1 << 23, 1 << 26, 1 << 28)
_FEWEST_LAPS, _MOST_LAPS = 3, 20
_RACE_SECONDS = 0.1
_HOPELESS = 1.5  # more laps would not close such a gap
# A smaller gain is likely to be noise.
_LEAST_GAIN, _LEAST_SECONDS_GAINED = 1.05, 1e-6


class Work(NamedTuple):
    name: str
    run: Callable[[], Any]
    prepare: Callable[[], object] = lambda: None  # it comes before each run, and is not timed


Clock = Callable[[Work], float]


class Race(NamedTuple):
    holder: float  # the least seconds of each
    challenger: float

    @property
    def is_won(self) -> bool:
        return self.challenger * _LEAST_GAIN + _LEAST_SECONDS_GAINED < self.holder

    @property
    def is_hopeless(self) -> bool:
        return self.challenger > self.holder * _HOPELESS


def race(clock: Clock, holder: Work, challenger: Work) -> Race:
    """Time two pieces of work in turns, so that both meet the same noise. A win must repeat."""
    first = _heat(clock, holder, challenger)
    return _heat(clock, holder, challenger) if first.is_won else first


def wins(trial: Trial, clock: Clock, holder: Work, challenger: Work) -> bool:
    """Hold a race, note its times in `trial`, and return whether the challenger has won."""
    result = race(clock, holder, challenger)
    for work, seconds in zip((holder, challenger), result, strict=True):
        trial.seconds[work.name] = min(seconds, trial.seconds.get(work.name, math.inf))
    return result.is_won


def _heat(clock: Clock, holder: Work, challenger: Work) -> Race:
    least, spent = Race(math.inf, math.inf), 0.0
    for lap in range(1, _MOST_LAPS + 1):
        seconds = clock(holder), clock(challenger)
        least, spent = Race(*map(min, least, seconds)), spent + sum(seconds)
        if lap >= _FEWEST_LAPS and (spent > _RACE_SECONDS or least.is_hopeless):
            break
    return least


def clock_for(target: Target, device: torch.device) -> Clock | None:
    """Return the clock for a target's kernels, or None if they do not run at their real speed."""
    if not target.runs_natively:
        return None
    if device.type == "cpu":
        return _host_seconds

    def clock(work: Work) -> float:
        with torch.cuda.device(device):
            return device_seconds(work.run, device, work.prepare)

    return clock


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _host_seconds(work: Work) -> float:
    work.prepare()
    start = time.perf_counter()
    work.run()
    return time.perf_counter() - start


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
