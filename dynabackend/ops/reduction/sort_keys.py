"""Integers that sort as eager sorts elements, and from which the elements can be had again.

Eager takes NaN for the largest value and both zeros for equal. A stable sort leaves equal values in
the order of their positions, whichever way it sorts.
"""

from __future__ import annotations

from dataclasses import dataclass

from dynabackend.ops.build import widen
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F32, F64, I32, I64, DType
from dynabackend_codegen.ir.expr import Expr, apply, bitcast, where

_BITS = {F32: I32, F64: I64}
_INFINITY = {I32: 0xFF << 23, I64: 0x7FF << 52}
_QUIET = {I32: 0x1FF << 22, I64: 0xFFF << 51}  # the least magnitude of a quiet NaN
_MANTISSA = (1 << 23) - 1


@dataclass(frozen=True)
class Keys:
    """Keys as wide as the values, for a sort whose positions nobody reads.

    Zeros keep their order, since their positions take a range of keys. That range is taken from
    the largest payloads of signalling NaNs. NaNs come in the order of their bits.
    """

    element: DType
    is_descending: bool = False

    @property
    def longest(self) -> int:
        """A row may have so many elements."""
        return 1 << 20 if self._wide is F32 else int(I32.highest)

    @property
    def least_nan(self) -> int | None:
        """All keys from this one up are of NaN, in a rising sort of floats."""
        if not self.element.is_float:
            return None
        bits = _BITS[self._wide]
        return int(bits.lowest) + 2 * (_INFINITY[bits] + self.longest) + 1

    def key(self, value: Expr, place: Expr) -> Expr:
        """Return the key of a value at an int32 position."""
        value = widen(value) if value.dtype.is_float else value.to(self._wide)
        if self.is_descending:
            return ~self._encoded(value, self.longest - 1 - place)
        return self._encoded(value, place)

    def value(self, key: Expr) -> Expr:
        return self._decoded(~key if self.is_descending else key).to(self.element)

    @property
    def _wide(self) -> DType:
        if self.element.itemsize == 8:
            return self.element
        return F32 if self.element.is_float else I32

    def _encoded(self, value: Expr, place: Expr) -> Expr:
        if not value.dtype.is_float:
            return value
        bits = bitcast(value, kind := _BITS[value.dtype])
        size, room, quiet = bits & kind.highest, self.longest, _QUIET[kind]
        moved = where(size < quiet, apply(prims.MIN, size, quiet - 1 - room) + room, size)
        zero = place.to(kind) * 2 - room - (bits >> kind.bits - 1)
        # The last addition makes the NaNs that have a sign wrap around, to the top.
        return where(size.eq(0), zero, where(bits < 0, -moved, moved)) + self._turn(kind)

    def _decoded(self, key: Expr) -> Expr:
        if not self.element.is_float:
            return key
        kind, room = key.dtype, self.longest
        key -= self._turn(kind)
        size = where(abs(key) < _QUIET[kind], abs(key) - room, abs(key))
        zero = (key + room) << kind.bits - 1
        return bitcast(where(size <= 0, zero, size | (key & kind.lowest)), self._wide)

    def _turn(self, kind: DType) -> int:
        return int(kind.lowest) + _INFINITY[kind] + self.longest


class PlacedKeys(Keys):
    """Int64 keys that hold all the bits of a value of up to 32 bits, and its position.

    The high word orders the values. A float's low word is its position and its sign. NaNs have 23
    bits of the high word to spare, which leaves room for their payloads below their positions.
    """

    @property
    def longest(self) -> int:
        return int(I32.highest)

    @property
    def least_nan(self) -> int | None:
        return _INFINITY[I32] << 32 if self.element.is_float else None

    def place(self, key: Expr) -> Expr:
        return (
            self.longest - 1 - self._place(~key) if self.is_descending else self._place(key)
        ).to(I64)

    def _place(self, key: Expr) -> Expr:
        high, low = words(key)
        if not self.element.is_float:
            return low
        of_nan = (high - _INFINITY[I32]) << 8 | (low >> 24 & 255)
        return where(high < _INFINITY[I32], low >> 1 & I32.highest, of_nan)

    def _encoded(self, value: Expr, place: Expr) -> Expr:
        high, low = value, place
        if value.dtype.is_float:
            bits = bitcast(value, I32)
            is_nan, sign = (bits & I32.highest) > _INFINITY[I32], bits >> 31 & 1
            high = where(is_nan, place >> 8 | _INFINITY[I32], _signed(bits) - 1)
            low = where(is_nan, place << 24 | sign << 23 | (bits & _MANTISSA), place << 1 | sign)
        return high.to(I64) << 32 | (low.to(I64) & 0xFFFFFFFF)

    def _decoded(self, key: Expr) -> Expr:
        high, low = words(key)
        if not self.element.is_float:
            return high
        nan = (low >> 23) << 31 | (low & _MANTISSA) | _INFINITY[I32]
        return bitcast(where(high < _INFINITY[I32], abs(high + 1) | low << 31, nan), F32)


class SmallKeys(PlacedKeys):
    """Int32 keys that hold a narrow integer and its position."""

    @property
    def longest(self) -> int:
        return 1 << 31 - self.element.bits

    def _encoded(self, value: Expr, place: Expr) -> Expr:
        return value * self.longest + place

    def _decoded(self, key: Expr) -> Expr:
        return key >> 31 - self.element.bits

    def _place(self, key: Expr) -> Expr:
        return key & self.longest - 1


ORDER_OF_NAN = _QUIET[I64]


def order_of(value: Expr) -> Expr:
    """Return an int64 that compares as a value of 64 bits does, and is the same for all NaNs."""
    if not value.dtype.is_float:
        return value
    return where(value.ne(value), ORDER_OF_NAN, _signed(bitcast(value, I64)))


def words(value: Expr) -> tuple[Expr, Expr]:
    return (value >> 32).to(I32), value.to(I32)


def _signed(bits: Expr) -> Expr:
    size = bits & bits.dtype.highest
    return where(bits < 0, -size, size)
