"""Emits the per-thread scratch buffers that hold values for a later loop."""

from __future__ import annotations

import functools
import math

from dynabackend_codegen.cpu.emit.accumulators import Tools
from dynabackend_codegen.cpu.emit.axes import Axes, Point, integer
from dynabackend_codegen.cpu.emit.builder import Value, constant
from dynabackend_codegen.cpu.emit.instructions import memory_dtype
from dynabackend_codegen.cpu.emit.memory import Pointers
from dynabackend_codegen.cpu.schedule.loops import Array
from dynabackend_codegen.cpu.schedule.mapping import LoopMapping, lane_of
from dynabackend_codegen.ir.dtypes import BF16, F32, DType
from dynabackend_codegen.ir.index import Var

# No loop takes more vectors than this at a time, so padding to it spares all masks.
_MOST_VECTORS = 8


class LocalArray:
    """A per-thread scratch buffer. Its vectorized axis is innermost, whatever the loop order."""

    def __init__(
        self, array: Array, dtype: DType, mapping: LoopMapping, tools: Tools, axes: Axes
    ) -> None:
        builder, instructions, integers, _ = tools
        self.dtype = dtype
        self.depth = array.depth
        self._held = F32 if dtype is BF16 else dtype  # decoding float16 would change NaN bits
        self._stored = memory_dtype(self._held)
        self._builder, self._instructions = builder, instructions
        self._integers, self._axes = integers, axes
        self._pointers = Pointers(builder)
        self._tiled = sorted(array.tiled, key=lambda tile: tile[0] in mapping.lanes)
        lane = lane_of([*array.dims, *dict(array.tiled)], mapping.lanes)
        self._lanes = mapping.width if lane else 1
        self._along, self._panel = array.packs_along, array.panel
        self._panel_width = self._lanes * dict(array.tiled).get(array.panel, 1)  # type: ignore[arg-type]
        adjacent = array.packs_along or (lane if lane in array.dims and not array.panel else None)
        stride = integer(self._lanes)
        self._strides: dict[Var, Value] = {}
        if adjacent:
            self._strides[adjacent] = integer(1)
            width = integer(mapping.width)
            stride = integers.size(adjacent.extent + mapping.width * _MOST_VECTORS)
            stride = integers.mul(integers.divide_up(stride, width), width)
        self._copy_stride = stride
        stride = integers.mul(stride, integer(math.prod(copies for _, copies in array.tiled)))
        for var in reversed(array.dims):
            if var is not adjacent:
                self._strides[var] = stride
                stride = integers.mul(stride, self._counted(var, integers.size(var.extent)))
        self._length = stride
        self.bytes = integers.mul(stride, integer(self._stored.itemsize))
        self.pointer = Value("null", None)

    def _counted(self, var: Var, steps: Value) -> Value:
        """Return so many steps of a dim in its own unit. A tile that steps back is the last one."""
        if var is not self._panel:
            return steps
        return self._integers.divide_up(steps, integer(self._panel_width))

    def _address(self, point: Point) -> Value:
        integers = self._integers
        copy = functools.reduce(lambda n, tile: n * tile[1] + point.get(tile[0], 0), self._tiled, 0)
        starts, shift = [], integers.mul(integer(copy), self._copy_stride)
        for var, stride in self._strides.items():
            start, steps = self._axes.position(var, point)
            if var is self._panel:
                place = self._axes.open[var].place_in_tile or integer(0)
                start, steps = self._counted(var, integers.sub(start, place)), integer(0)
            starts.append(integers.mul(start, stride))
            shift = integers.add(shift, integers.mul(steps, stride))
        places = (self._axes.open[var].place_in_tile for var, _ in self._tiled)
        starts += [place for place in places if place is not None]
        parts = [*sorted(starts, key=lambda part: part.depth), shift]
        return self._pointers.locate(self.pointer, self._stored, parts)

    def read(self, point: Point, floor: int) -> Value:
        raw = self._pointers.read(self._address(point), self._stored, self._lanes, floor=floor)
        return self._instructions.from_memory(raw, self._held)._replace(dtype=self.dtype)

    def write(self, point: Point, value: Value) -> None:
        raw = self._instructions.to_memory(value._replace(dtype=self._held))
        scalar_dims = [var for var in self._strides if self._axes.open[var].lanes == 1]
        valid = self._axes.validity(scalar_dims, point)
        lanes = self._axes.open[self._along].lanes if self._along else self._lanes
        self._pointers.write(self._address(point), self._builder.splat(raw, lanes), valid)

    def fill(self, value: float) -> None:
        raw = self._instructions.to_memory(constant(value, self._held, self._lanes))
        with self._builder.loop(integer(0), self._length, self._lanes, "fill") as position:
            place = self._pointers.advance(self.pointer, self._stored, [position])
            self._pointers.write(place, raw)
