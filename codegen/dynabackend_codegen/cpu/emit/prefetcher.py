"""Emits the prefetches that `lookahead` chose. They cannot fault, so no address is checked."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from dynabackend_codegen.cpu.emit.axes import Axis, integer
from dynabackend_codegen.cpu.emit.builder import Builder, Value, Variable, constant
from dynabackend_codegen.cpu.emit.memory import Pointers
from dynabackend_codegen.cpu.emit.values import Values
from dynabackend_codegen.cpu.schedule.lookahead import LINE_BYTES, PickedRow, Prefetch
from dynabackend_codegen.cpu.schedule.loops import Loop
from dynabackend_codegen.ir.dots import in_elements
from dynabackend_codegen.ir.dtypes import I32, U8
from dynabackend_codegen.ir.index import Var, linear

_FRACTION_BITS = 16  # of a position in rows
# The arguments of `llvm.prefetch`: for reading, into the second level, of data.
_HINTS = [constant(n, I32) for n in (0, 2, 1)]


def prefetch_run(builder: Builder, base: Value, offset: Value, length: int) -> None:
    """Fetch `length` bytes, which start `offset` bytes after `base`."""
    for shift in range(0, length, LINE_BYTES):
        _prefetch(builder, Pointers(builder).locate(base, U8, [offset, integer(shift)]))


def _prefetch(builder: Builder, pointer: Value) -> None:
    builder.effect(builder.call_text("llvm.prefetch.p0", "void", [pointer, *_HINTS]))


class Prefetcher:
    def __init__(self, prefetches: Sequence[Prefetch | PickedRow], values: Values) -> None:
        self._prefetches, self._values = prefetches, values
        self._builder, self._math = values.tools.builder, values.tools.integers
        self._axes, self._buffers = values.axes, values.given
        self._pointers = Pointers(self._builder)
        self._cursors: dict[Prefetch, tuple[Value, Variable]] = {}  # a block, and a place in it
        self.later: Value | None = None  # a step that comes soon, in a loop that leaves some out

    def step(self, loop: Loop, is_whole: bool) -> None:
        """Emit the prefetching that belongs at the top of an iteration of `loop`."""
        for prefetch in self._prefetches:
            if isinstance(prefetch, PickedRow):
                if loop is prefetch.loops[0]:
                    self._fetch_row(prefetch, loop)
            elif loop is prefetch.loops[0]:
                start = self._next_block(prefetch)
                self._cursors[prefetch] = start, self._builder.variable(integer(0))
            elif loop is prefetch.loops[-1] and is_whole:
                self._fetch(prefetch)

    def _fetch_row(self, row: PickedRow, loop: Loop) -> None:
        """Fetch the row that an index will soon pick, which no hardware can foresee."""
        math, axes = self._math, self._axes
        end, now = self._steps(loop), axes.open[loop.var]
        start = self.later or math.add(now.start, integer(row.ahead))
        later = Axis(math.minimum(start, math.sub(end, integer(1))), now.copies, stop=end)
        buffer, index = in_elements(row.buffer, row.index)
        with self._values.inside(loop.var, later):
            self._values.evaluate(index.values)
            for point in axes.points(index.free):
                offset = axes.index(index * buffer.dtype.itemsize, point)
                prefetch_run(self._builder, self._buffers[buffer], offset, row.length)

    def _next_block(self, prefetch: Prefetch) -> Value:
        math, outer = self._math, prefetch.loops[0]
        buffer, index = in_elements(prefetch.buffer, prefetch.index)
        parts = [math.size(index.offset + outer.step * index.stride(outer.var))]
        for var, stride in index.terms:
            if isinstance(var, Var) and var in self._axes.open:
                parts.append(math.mul(self._axes.open[var].start, math.size(stride)))
            elif not isinstance(var, Var):  # as the matrix that an index has picked
                parts.append(self._axes.index(linear([(var, stride)]), {}))
        offset = math.mul(math.total(parts), integer(buffer.dtype.itemsize))
        # Left to itself, LLVM would work the address out again in the innermost loop.
        return self._pointers.locate(self._buffers[buffer], U8, [offset, integer(0)])

    def _steps(self, loop: Loop) -> Value:
        extent, limit = self._math.size(loop.extent), loop.var.limit
        return self._math.minimum(extent, self._axes.index(limit, {})) if limit else extent

    def _fetch(self, prefetch: Prefetch) -> None:
        builder, math, block = self._builder, self._math, prefetch.block
        itemsize = prefetch.buffer.dtype.itemsize
        counts = (math.divide(self._steps(x), integer(x.advance)) for x in prefetch.loops[1:])
        steps = functools.reduce(math.mul, (math.maximum(n, integer(1)) for n in counts))
        start, cursor = self._cursors[prefetch]
        place, stride = cursor.get(), math.size(block.stride * itemsize)
        length = math.size(block.length * itemsize)
        if block.rows == 1:
            offset, end = place, length
        else:
            passed = builder.binary("lshr", place, integer(_FRACTION_BITS))
            offset, end = math.mul(passed, stride), math.size(block.rows * (1 << _FRACTION_BITS))
            if not prefetch.rows:
                fraction = builder.binary("and", place, integer((1 << _FRACTION_BITS) - 1))
                along = builder.binary("lshr", math.mul(fraction, length), integer(_FRACTION_BITS))
                offset = math.add(offset, along)
        cursor.set(math.add(place, math.divide_up(end, steps)))
        for row in range(max(prefetch.rows, 1)):
            for line in range(prefetch.lines):
                shift = math.add(math.mul(integer(row), stride), integer(line * LINE_BYTES))
                _prefetch(builder, self._pointers.locate(start, U8, [offset, shift]))
