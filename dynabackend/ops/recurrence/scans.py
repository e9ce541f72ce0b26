"""Builds the recurrence of a scan, and that of a scan which needs another's states backwards."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from dynabackend.errors import Unsupported
from dynabackend.graph.recurrence import Place, Recurrence, Round
from dynabackend.graph.values import Tensor
from dynabackend.torch_api.symbols import FloorDiv
from dynabackend_codegen.ir.sizes import Size, is_static, normal

# It takes the round, the carries and the slices, and returns the new carries and the outputs.
Step = Callable[[Round, list[Tensor], list[Tensor]], Sequence[Tensor]]


class Scan(NamedTuple):
    step: Step
    carries: Sequence[Tensor]
    sequences: Sequence[Tensor]  # each has time as its first dim
    length: Size
    reverse: bool = False


class _Runner:
    """Adds the rounds of one scan to a recurrence."""

    def __init__(self, loop: Recurrence, scan: Scan, wanted: Container[int] = ()) -> None:
        """`wanted` holds the positions of the results that anything uses."""
        self._loop, self._scan, self._wanted = loop, scan, wanted
        self.state = [loop.held(x.shape, x.dtype) for x in scan.carries]
        self._outputs: dict[int, Place] = {}
        self._count = len(self.state)
        start = loop.round()
        for place, value in zip(self.state, scan.carries, strict=True):
            start.write(place, start.part(value))

    def advance(self, time: Size, given: Sequence[Place] = (), noted: Sequence[Place] = ()) -> None:
        """Add one step. It gets `given` before its slices, and copies its carries to `noted`."""
        now, scan = self._loop.round(), self._scan
        carries = [*map(now.read, self.state)]
        slices = [*map(now.read, given), *(now.part(x, time) for x in scan.sequences)]
        results = scan.step(now, carries, slices)
        self._count = len(results)
        for place, old in zip(noted, carries, strict=False):
            now.write(place, old)
        for place, old, new in zip(self.state, carries, results, strict=False):
            is_alike = (new.dtype, new.ndim) == (old.dtype, old.ndim)
            if not (is_alike and all(map(new.env.equal, new.shape, old.shape))):
                raise Unsupported("a carry changes its shape or its dtype")
            now.write(place, new)
        for number, value in enumerate(results):
            if number >= len(carries) and number in self._wanted:
                self._outputs[number] = self._loop.output((scan.length, *value.shape), value.dtype)
                now.write(self._outputs[number].row(time), value)

    def results(self) -> list[Tensor | None]:
        end = self._loop.round()
        for number, place in enumerate(self.state):
            if number in self._wanted:
                self._outputs[number] = self._loop.output(place.type.shape, place.type.dtype)
                end.write(self._outputs[number], end.read(place))
        return [self._outputs[n].holder if n in self._outputs else None for n in range(self._count)]


def _copy(loop: Recurrence, sources: Sequence[Place], targets: Sequence[Place]) -> None:
    now = loop.round()
    for source, target in zip(sources, targets, strict=True):
        now.write(target, now.read(source))


def run_scan(loop: Recurrence, scan: Scan, wanted: Container[int]) -> list[Tensor | None]:
    """Return the last carries and then the stacked outputs, with None for those not `wanted`."""
    runner = _Runner(loop, scan, wanted)
    with loop.loop(scan.length, reverse=scan.reverse) as time:
        runner.advance(time)
    return runner.results()


def run_rescan(
    loop: Recurrence, first: Scan, second: Scan, wanted: Container[int]
) -> list[Tensor | None]:
    """Run `second` against the direction of `first`, whose carries come before its own slices.

    Those carries are saved once for each chunk of steps, and found again a chunk at a time. So
    memory grows with the square root of the length.
    """
    length = first.length
    chunk = 1 << math.isqrt(max(loop.env.estimate(length) - 1, 0)).bit_length()
    count = -(-length // chunk) if is_static(length) else FloorDiv(length + chunk - 1, chunk)
    replay, runner = _Runner(loop, first), _Runner(loop, second, wanted)
    saved, recent = (
        [loop.held(x.shape, x.dtype, rows) for x in first.carries] for rows in (count, chunk)
    )

    def steps_of(number: Size, reverse: bool) -> AbstractContextManager[Size]:
        return loop.loop(normal(length - number * chunk), chunk, reverse)

    with loop.loop(count, reverse=first.reverse) as number:
        _copy(loop, replay.state, [each.row(number) for each in saved])
        with steps_of(number, first.reverse) as step:
            replay.advance(number * chunk + step)
    with loop.loop(count, reverse=second.reverse) as number:
        _copy(loop, [each.row(number) for each in saved], replay.state)
        with steps_of(number, first.reverse) as step:
            replay.advance(number * chunk + step, noted=[each.row(step) for each in recent])
        with steps_of(number, second.reverse) as step:
            runner.advance(number * chunk + step, given=[each.row(step) for each in recent])
    return runner.results()
