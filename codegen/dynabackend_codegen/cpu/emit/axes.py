"""The loops that are open at a point of a kernel, and the values of indices there."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter

import sympy

from dynabackend_codegen.cpu.emit.builder import Builder, Value, constant, constant_vector
from dynabackend_codegen.ir.dtypes import BOOL, I32, I64
from dynabackend_codegen.ir.expr import Expr
from dynabackend_codegen.ir.index import Atom, Index, Quotient, Var
from dynabackend_codegen.ir.sizes import BlockCount, Size, is_nonnegative, is_static

# Which copy of each tiled variable is meant. A variable that is left out has one copy.
Point = Mapping[Var, int]
_DEPTH = attrgetter("depth")


@functools.lru_cache(maxsize=4096, typed=True)
def integer(value: int, lanes: int = 1) -> Value:
    return constant(value, I64, lanes)


class Integers:
    """Emits index arithmetic in int64, and folds constants."""

    def __init__(self, builder: Builder, symbols: Mapping[sympy.Symbol, Value]) -> None:
        self._builder = builder
        self._symbols = symbols

    def size(self, size: Size) -> Value:
        if type(size) is int or size.is_Integer:
            return integer(int(size))
        if size.is_Symbol:
            return self._symbols[size]
        if isinstance(size, BlockCount):
            return self.divide_up(*map(self.size, size.args))
        parts = [size.base] * int(size.exp) if size.is_Pow else size.args
        return functools.reduce(self.add if size.is_Add else self.mul, map(self.size, parts))

    def _binary(self, opcode: str, fold: Callable[[int, int], int], a: Value, b: Value) -> Value:
        if a.known is None or b.known is None:
            return self._builder.binary(opcode, a, b)
        return integer(fold(int(a.known), int(b.known)), max(a.lanes, b.lanes))

    def add(self, a: Value, b: Value) -> Value:
        return b if a.known == 0 else a if b.known == 0 else self._binary("add", int.__add__, a, b)

    def sub(self, a: Value, b: Value) -> Value:
        return a if b.known == 0 else self._binary("sub", int.__sub__, a, b)

    def mul(self, a: Value, b: Value) -> Value:
        if a.known == 0 or b.known == 1:
            return a
        return b if a.known == 1 or b.known == 0 else self._binary("mul", int.__mul__, a, b)

    def total(self, terms: Iterable[Value]) -> Value:
        """Add `terms` with the constant last, where it can become part of an address."""
        known, unknown = 0, []
        for term in terms:
            if term.known is None:
                unknown.append(term)
            else:
                known += int(term.known)
        return functools.reduce(self.add, [*sorted(unknown, key=_DEPTH), integer(known)])

    def minimum(self, a: Value, b: Value) -> Value:
        if a.known is not None and b.known is not None:
            return a if a.known < b.known else b
        return self._builder.select(self._builder.compare("icmp slt", a, b), a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        if a.known is not None and b.known is not None:
            return b if a.known < b.known else a
        return self._builder.select(self._builder.compare("icmp slt", a, b), b, a)

    def divide(self, a: Value, b: Value) -> Value:
        """Divide `a >= 0` by `b`. A zero `b` occurs only around an empty loop; it counts as 1."""
        b = self.maximum(b, integer(1))
        return a if b.known == 1 else self._binary("udiv", int.__floordiv__, a, b)

    def divide_up(self, a: Value, b: Value) -> Value:
        return self.divide(self.add(a, self.sub(b, integer(1))), b)

    def floor_divide(self, a: Value, b: Value) -> Value:
        sign = self._builder.binary("ashr", a, integer(63))
        magnitude = self.divide(self._builder.binary("xor", a, sign), b)
        return self._builder.binary("xor", magnitude, sign)


@dataclass(frozen=True)
class Axis:
    """One iteration of an open loop, which covers `copies` unrolled vectors of `lanes` steps.

    If there is a `stop`, the iteration may reach past it. Lanes past it are masked. A scalar copy
    past it reads as the last valid step, and is neither stored nor accumulated.
    """

    start: Value
    copies: int
    lanes: int = 1
    stop: Value | None = None
    place_in_tile: Value | None = None  # where it starts, if it stands for one vector of a tile
    skipped: int = 0  # steps from `start` that earlier rounds of the same iteration have covered


class Axes:
    def __init__(
        self, builder: Builder, integers: Integers, value: Callable[[Expr, Point], Value]
    ) -> None:
        self._builder = builder
        self._integers = integers
        self._value = value
        self.open: dict[Var, Axis] = {}

    def tiled(self, variables: Iterable[Var]) -> list[Var]:
        """Return those of `variables` that are unrolled into several copies, outermost first."""
        return [var for var, axis in self.open.items() if axis.copies > 1 and var in variables]

    def points(self, variables: Iterable[Var]) -> list[dict[Var, int]]:
        """List the unrolled copies, the shortest axis fastest so that few operands stay live."""
        tiled = sorted(self.tiled(variables), key=lambda var: -self.open[var].copies)
        copies = itertools.product(*(range(self.open[var].copies) for var in tiled))
        return [dict(zip(tiled, point, strict=True)) for point in copies]

    def lane(self, variables: Iterable[Var]) -> Var | None:
        return next((v for v in variables if v in self.open and self.open[v].lanes > 1), None)

    def position(self, var: Var, point: Point) -> tuple[Value, Value]:
        """Return the start of this iteration and the offset of the copy's first lane from it."""
        axis, math = self.open[var], self._integers
        shift = integer(axis.skipped + point.get(var, 0) * axis.lanes)
        if axis.stop is None or axis.lanes > 1 or shift.known == 0:
            return axis.start, shift
        last = math.sub(math.sub(axis.stop, integer(1)), axis.start)
        return axis.start, math.minimum(shift, last)

    def remaining(self, var: Var) -> Value | None:
        """Return how many of this iteration's steps are in bounds, or None if all are."""
        axis = self.open[var]
        return None if axis.stop is None else self._integers.sub(axis.stop, axis.start)

    def first_lanes(self, count: Value, lanes: int, skipped: int = 0) -> Value:
        """Return the mask of `skipped + lane < count`."""
        steps = range(skipped, skipped + lanes)
        if count.known is not None:
            return constant_vector([step < count.known for step in steps], BOOL)
        math = self._integers
        bounded = math.maximum(math.minimum(count, integer(1 << 20)), integer(0))
        narrow = self._builder.convert("trunc", bounded, I32)
        return self._builder.compare("icmp slt", constant_vector(steps, I32), narrow)

    def validity(self, variables: Iterable[Var], point: Point) -> Value | None:
        """Return the mask of the copy's lanes that are in bounds, or None if all are."""
        mask = None
        for var in [var for var, axis in self.open.items() if axis.stop and var in variables]:
            axis, count = self.open[var], self.remaining(var)
            skipped = point.get(var, 0) * axis.lanes
            if count is None or (axis.lanes == 1 and skipped == 0):
                continue
            if count.known is not None and skipped + axis.lanes <= count.known:
                continue
            if axis.lanes > 1:
                mask = self.both(mask, self.first_lanes(count, axis.lanes, skipped))
            else:
                mask = self.both(mask, self._builder.compare("icmp slt", integer(skipped), count))
        return mask

    def both(self, a: Value | None, b: Value | None) -> Value | None:
        return b if a is None else a if b is None else self._builder.binary("and", a, b)

    def parts(self, index: Index, point: Point, first_lane: bool = False) -> list[Value]:
        """Return terms that add up to the index, the most loop-invariant first.

        The last is the copy's place in its tile, so all copies share the sum of the others.
        """
        math = self._integers
        parts, shifts = [math.size(index.offset)], []
        for atom, coefficient in index.terms:
            step = math.size(coefficient)
            if isinstance(atom, Var):
                start, copy = self.position(atom, point)
                parts.append(math.mul(start, step))
                shifts.append(math.mul(copy, step))
                lanes = self.open[atom].lanes
                if lanes > 1 and not first_lane:
                    parts.append(math.mul(constant_vector(range(lanes), I64), step))
            else:
                parts.append(math.mul(self._atom(atom, point), step))
        shifts += [part for part in parts if part.known is not None]
        unknown = sorted((p for p in parts if p.known is None), key=lambda p: (p.lanes, p.depth))
        return [*unknown, math.total(shifts)]

    def index(self, index: Index, point: Point, first_lane: bool = False) -> Value:
        return functools.reduce(self._integers.add, self.parts(index, point, first_lane))

    def short_index(self, index: Index, point: Point) -> Value:
        """Return the value of `index` as int32, whose vectors take half the registers."""
        builder, lane = self._builder, self.lane(index.free)
        if lane is None or not is_static(stride := index.stride(lane)):
            return builder.convert("trunc", self.index(index, point), I32)
        first = self.index(index, point, first_lane=True)
        steps = constant_vector([stride * step for step in range(self.open[lane].lanes)], I32)
        return builder.binary("add", builder.convert("trunc", first, I32), steps)

    def is_negative(self, index: Index, point: Point) -> Value:
        lane = self.lane(index.free)
        if lane is None or index.stride(lane) not in (1, -1):
            return self._builder.compare("icmp slt", self.index(index, point), integer(0))
        # It holds for a run of lanes at one end, which 32-bit lanes can work out.
        math, lanes = self._integers, self.open[lane].lanes
        first = self.index(index, point, first_lane=True)
        rises = index.stride(lane) == 1
        count = math.sub(integer(0), first) if rises else math.add(first, integer(1))
        leading = self.first_lanes(count, lanes)
        return leading if rises else self._builder.binary("xor", leading, constant(True, BOOL))

    def _atom(self, atom: Atom, point: Point) -> Value:
        if not isinstance(atom, Quotient):
            return self._value(atom.values[0], point)
        bounds = atom.dividend.bounds()
        is_plain = bounds is not None and is_nonnegative(bounds[0])
        divide = self._integers.divide if is_plain else self._integers.floor_divide
        return divide(self.index(atom.dividend, point), self._integers.size(atom.divisor))
