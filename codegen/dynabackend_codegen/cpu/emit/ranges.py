"""The part of each loop that one thread runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from math import lcm

from dynabackend_codegen.cpu.emit.axes import Axes, Integers, integer
from dynabackend_codegen.cpu.emit.builder import Value
from dynabackend_codegen.cpu.schedule.loops import Loop, LoopTree, loops_in
from dynabackend_codegen.cpu.schedule.stage import Stage


@dataclass(frozen=True)
class Share:
    """A thread's range of iterations of the parallel loops that have not been entered yet."""

    first: Value
    stop: Value


def iterations(loops: Sequence[Loop], integers: Integers) -> Value:
    counts = (
        integers.divide_up(integers.size(loop.var.extent), integer(loop.step)) for loop in loops
    )
    return functools.reduce(integers.mul, counts, integer(1))


@dataclass(frozen=True)
class Ranges:
    stage: Stage
    tree: LoopTree
    integers: Integers
    axes: Axes

    def of(self, loop: Loop, share: Share) -> tuple[Value, Value]:
        """Return this thread's start and stop in `loop`: multiples of its step, or its extent."""
        math, part = self.integers, self.stage.part
        extent = math.size(loop.extent)
        if loop.var.limit is not None:
            extent = math.minimum(extent, self.axes.index(loop.var.limit, {}))
        if loop.is_parallel:
            each = self._iterations_inside(loop)
            start, stop = math.divide(share.first, each), math.divide_up(share.stop, each)
        elif loop.var is self.stage.outer_axis and part is not None and part in self.axes.open:
            # Every loop over the outer_axis must divide it in the same places.
            unit = lcm(*(x.step for x in loops_in(self.tree.body) if x.var is loop.var))
            units = math.divide_up(extent, integer(part.extent * unit))
            each = math.mul(units, integer(unit // loop.step))
            start = math.mul(self.axes.open[part].start, each)
            stop = math.add(start, each)
        else:
            return integer(0), extent
        start, stop = (math.minimum(math.mul(n, integer(loop.step)), extent) for n in (start, stop))
        return start, stop

    def inside(self, loop: Loop, position: Value, share: Share) -> Share:
        if not loop.is_parallel or loop is self.tree.parallel[-1]:
            return share
        math = self.integers
        done = math.mul(math.divide(position, integer(loop.step)), self._iterations_inside(loop))
        first = math.maximum(math.sub(share.first, done), integer(0))
        return Share(first, math.sub(share.stop, done))

    def _iterations_inside(self, loop: Loop) -> Value:
        return iterations(self.tree.parallel[self.tree.parallel.index(loop) + 1 :], self.integers)
