"""The math functions whose results are exact."""

from __future__ import annotations

from dynabackend_codegen.cpu.emit.math.steps import (
    FRACTION_BITS,
    bits_of,
    from_bits,
    from_libm,
    from_sleef,
    mad,
    unless_rare,
    with_sign_of,
)
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F32, F64
from dynabackend_codegen.ir.expr import Expr, apply, const, fma, where


def nextafter(x: Expr, towards: Expr) -> Expr:
    bits = bits_of(x)
    moved = from_bits(where((x < towards) ^ (x < 0), bits + 1, bits - 1))
    moved = where(x.eq(0), with_sign_of(towards, from_bits(const(1, bits.dtype))), moved)
    return where((x < towards) | (x > towards), moved, where(x.eq(x), towards, x))


def fmod(x: Expr, y: Expr) -> Expr:
    """A quotient that fits the mantissa is right or one too high, and leaves an exact rest."""
    size, divisor = abs(x), abs(y)
    quotient = apply(prims.TRUNC, size / divisor)
    rest = mad(-quotient, divisor, size)
    rest = where(size < divisor, size, where(rest < 0, rest + divisor, rest))
    is_long = (quotient > 2.0 ** FRACTION_BITS[x.dtype]) & (divisor > 0)
    return with_sign_of(x, unless_rare(rest, is_long, _long_fmod, size, divisor))


def _long_fmod(x: Expr, y: Expr) -> Expr:
    if x.dtype is F32:
        return unless_rare(_wide_fmod(x, y, 48), x > y * 2.0**48, _wide_fmod, x, y)
    # SLEEF defines no result for a larger quotient.
    return unless_rare(from_sleef(prims.FMOD, x, y), x > y * 1e300, _longest_fmod, x, y)


def _wide_fmod(x: Expr, y: Expr, quotient_bits: int = 288) -> Expr:
    """Divide float32 operands in float64, by 48 bits of the quotient at a time."""
    rest, divisor = x.to(F64), y.to(F64)
    for shift in reversed(range(0, quotient_bits, 48)):
        digits = apply(prims.ROUND, rest * (1 / divisor * 2.0**-shift))
        rest = fma(-digits, divisor * 2.0**shift, rest)
    return where(rest < 0, rest + divisor, rest).to(F32)


def _longest_fmod(x: Expr, y: Expr) -> Expr:
    return from_libm(prims.FMOD, x, y)
