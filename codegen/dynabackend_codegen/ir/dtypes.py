"""The element types of kernels."""

from __future__ import annotations

import enum
import math
import struct

Number = bool | int | float


class DType(enum.Enum):
    """An element type. The two half types are only loaded, stored, selected and cast."""

    BOOL = "bool", 1
    U8 = "u8", 1
    I8 = "i8", 1
    I16 = "i16", 2
    I32 = "i32", 4
    I64 = "i64", 8
    F16 = "f16", 2
    BF16 = "bf16", 2
    F32 = "f32", 4
    F64 = "f64", 8

    def __init__(self, label: str, itemsize: int) -> None:
        self.label = label
        self.itemsize = itemsize
        self.is_float = "f" in label
        self.is_half = self.is_float and itemsize == 2
        self.is_signed_int = label.startswith("i")
        self.is_int = self.is_signed_int or label == "u8"

    __hash__ = object.__hash__

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    def __repr__(self) -> str:
        return self.label

    __str__ = __repr__

    @property
    def lowest(self) -> Number:
        """The least value of the type, which is the identity of max."""
        if self.is_float:
            return -math.inf
        return self.convert(-(1 << (self.bits - 1)) if self.is_signed_int else 0)

    @property
    def highest(self) -> Number:
        """The greatest value of the type, which is the identity of min."""
        if self.is_float:
            return math.inf
        return self.convert((1 << (self.bits - self.is_signed_int)) - 1)

    @property
    def largest_finite(self) -> float:
        return _LARGEST_FINITE[self]

    def convert(self, value: Number) -> Number:
        """Return `value` as this type holds it: integers wrap, floats round to nearest even."""
        if self is DType.BOOL:
            return bool(value)
        if self.is_int:
            wrapped = int(value) % (1 << self.bits)
            negative = self.is_signed_int and wrapped >> (self.bits - 1)
            return wrapped - (1 << self.bits) if negative else wrapped
        if self is DType.F64:
            return float(value)
        single = _round_through("f", float(value))
        if self is DType.F32 or not math.isfinite(single):
            return single
        if self is DType.F16:
            return _round_through("e", single)
        (bits,) = struct.unpack("I", struct.pack("f", single))
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        return struct.unpack("f", struct.pack("I", bits))[0]


def _round_through(code: str, value: float) -> float:
    try:
        return struct.unpack(f"<{code}", struct.pack(f"<{code}", value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)


BOOL, U8, I8, I16, I32, I64, F16, BF16, F32, F64 = DType

_LARGEST_FINITE = {
    F16: 65504.0,
    BF16: float.fromhex("0x1.fep127"),
    F32: float.fromhex("0x1.fffffep127"),
    F64: float.fromhex("0x1.fffffffffffffp1023"),
}
