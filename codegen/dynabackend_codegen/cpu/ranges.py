"""The part of each loop that one thread runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from math import lcm

from dynabackend_codegen.cpu.axes import Axes, Integers, integer
from dynabackend_codegen.cpu.builder import Value
from dynabackend_codegen.cpu.loops import Loop, LoopTree, loops_in
from dynabackend_codegen.cpu.phases import Phase


@dataclass(frozen=True)
class Share:
    """A thread's range of iterations of the row loops that have not been entered yet."""

    first: Value
    stop: Value


def iterations(rows: Sequence[Loop], integers: Integers) -> Value:
    counts = (integers.divide_up(integers.size(row.var.extent), integer(row.step)) for row in rows)
    return functools.reduce(integers.mul, counts, integer(1))


@dataclass(frozen=True)
class Ranges:
    phase: Phase
    tree: LoopTree
    integers: Integers
    axes: Axes

    def of(self, loop: Loop, share: Share) -> tuple[Value, Value]:
        """It starts at a multiple of the loop's step, and stops at one or at the extent."""
        math, chunk = self.integers, self.phase.chunk
        extent = math.size(loop.var.extent)
        if loop.is_row:
            each = self._iterations_inside(loop)
            start, stop = math.divide(share.first, each), math.divide_up(share.stop, each)
        elif loop.var is self.phase.lead and chunk is not None and chunk in self.axes.open:
            # Every loop over the lead must cut it in the same places.
            unit = lcm(*(x.step for x in loops_in(self.tree.body) if x.var is loop.var))
            units = math.divide_up(extent, integer(chunk.extent * unit))
            each = math.mul(units, integer(unit // loop.step))
            start = math.mul(self.axes.open[chunk].start, each)
            stop = math.add(start, each)
        else:
            return integer(0), extent
        start, stop = (math.minimum(math.mul(n, integer(loop.step)), extent) for n in (start, stop))
        return start, stop

    def inside(self, loop: Loop, position: Value, share: Share) -> Share:
        if not loop.is_row or loop is self.tree.rows[-1]:
            return share
        math = self.integers
        done = math.mul(math.divide(position, integer(loop.step)), self._iterations_inside(loop))
        first = math.maximum(math.sub(share.first, done), integer(0))
        return Share(first, math.sub(share.stop, done))

    def _iterations_inside(self, row: Loop) -> Value:
        return iterations(self.tree.rows[self.tree.rows.index(row) + 1 :], self.integers)
