"""Prefetches the rows that an index will soon pick, which no hardware can foresee."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dynabackend_codegen.cpu.emit.axes import Axis, Integers, integer
from dynabackend_codegen.cpu.emit.builder import Builder, Value
from dynabackend_codegen.cpu.emit.prefetcher import Prefetcher, prefetch_run
from dynabackend_codegen.cpu.emit.values import Values
from dynabackend_codegen.cpu.schedule.lookahead import PickedRow, Prefetch
from dynabackend_codegen.cpu.schedule.loops import Loop
from dynabackend_codegen.ir.dots import in_elements
from dynabackend_codegen.ir.expr import Buffer


class RowPrefetcher(Prefetcher):
    def __init__(
        self,
        prefetches: Sequence[Prefetch | PickedRow],
        builder: Builder,
        integers: Integers,
        values: Values,
        buffers: Mapping[Buffer, Value],
    ) -> None:
        blocks = [each for each in prefetches if isinstance(each, Prefetch)]
        super().__init__(blocks, builder, integers, values.axes, buffers)
        self._rows = [each for each in prefetches if isinstance(each, PickedRow)]
        self._values = values
        self.later: Value | None = None  # a step that comes soon, in a loop that leaves some out

    def step(self, loop: Loop, is_whole: bool) -> None:
        super().step(loop, is_whole)
        math, axes, var = self._math, self._axes, loop.var
        for row in (row for row in self._rows if row.loops[0] is loop):
            end, now = self._steps(loop), axes.open[var]
            start = self.later or math.add(now.start, integer(row.ahead))
            later = Axis(math.minimum(start, math.sub(end, integer(1))), now.copies, stop=end)
            buffer, index = in_elements(row.buffer, row.index)
            with self._values.inside(var, later):
                self._values.evaluate(index.values)
                for point in axes.points(index.free):
                    offset = axes.index(index * buffer.dtype.itemsize, point)
                    prefetch_run(self._builder, self._buffers[buffer], offset, row.length)
