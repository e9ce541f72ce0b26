"""The one record through which plans and schedules know their hardware."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """The rates and sizes of one target. Times are in seconds, with all processors at work.

    The figures are nominal and not measured at run time, so that plans and results repeat.
    """

    operation: float  # one element's share of a simple vector instruction
    cached_byte: float
    memory_byte: float
    launch: float  # starting one more kernel and allocating its result
    cache_bytes: int  # this much of a tensor is likely to be in some cache
    local_bytes: int  # what one task may keep close between its passes
    fewest_tasks: int  # with fewer independent tasks than this, processors go idle
    ample_tasks: int  # with this many they stay busy, even if tasks become vector lanes
    serial_points: int  # a loop nest of up to this many points gains nothing from threads
    parallel_work: float  # fewer operations than this are not worth waking threads for
    writes_race: bool = False  # colliding writes land in no fixed order

    def traffic(self, count: float) -> float:
        """Return the time that it takes to read or write a tensor of `count` bytes."""
        cached = min(count, self.cache_bytes)
        return cached * self.cached_byte + (count - cached) * self.memory_byte
