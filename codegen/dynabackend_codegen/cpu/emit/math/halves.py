"""These functions convert between float32 and the half types in integer arithmetic."""

from __future__ import annotations

from dynabackend_codegen.ir.dtypes import F32, I16, I32
from dynabackend_codegen.ir.expr import Expr, bitcast, const, where


def round_to_bfloat16(x: Expr) -> Expr:
    bits = bitcast(x, I32)
    # Copying the last kept bit into the lowest one tips exactly the ties that must round up.
    rounded = (bits | (bits >> 16 & 1)) + 0x7FFF
    return bitcast(where(x.eq(x), rounded, 0x7FC00000) & 0xFFFF0000, F32)


def encode_float16(x: Expr) -> Expr:
    """Return the bits of the nearest float16."""
    size = abs(x)
    bits = bitcast(size, I32)
    normal = (bits + (bits >> 13 & 1) + (0xFFF - (112 << 23))) >> 13
    denormal = bitcast(size + 0.5, I32) - 0x3F000000  # near 0.5, floats are 2**-24 apart
    finite = where(size < 2.0**-14, denormal, normal)
    magnitude = where(size < 2.0**16, finite, where(x.eq(x), const(0x7C00, I32), 0x7E00))
    return (magnitude | (bitcast(x, I32) >> 16 & 0x8000)).to(I16)


def decode_float16(raw: Expr) -> Expr:
    wide = raw.to(I32)
    size = wide & 0x7FFF
    normal = (size << 13) + (112 << 23)
    denormal = bitcast(size.to(F32) * 2.0**-24, I32)
    magnitude = where(size < 0x400, denormal, where(size < 0x7C00, normal, normal | 0x7F800000))
    return bitcast(magnitude | (wide & 0x80000000), F32)
