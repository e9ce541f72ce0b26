"""These float32 functions work in float64, where textbook formulas lose nothing that shows."""

from __future__ import annotations

import math

from dynabackend_codegen.cpu.emit.math import coefficients as fitted
from dynabackend_codegen.cpu.emit.math import portable, ranges
from dynabackend_codegen.cpu.emit.math.steps import (
    at_least,
    at_most,
    bits_of,
    horner,
    mad,
    power_of_two,
    rounder,
    square_root,
    unless_rare,
    with_sign_of,
)
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F32, F64
from dynabackend_codegen.ir.expr import Expr, apply, const, where


def _exp2(x: Expr) -> Expr:
    x = at_most(at_least(x, -300), 300)
    rounded = x + rounder(F64)
    return horner(x - (rounded - rounder(F64)), fitted.WIDE_EXP2) * power_of_two(bits_of(rounded))


def _is_whole(x: Expr) -> Expr:
    return apply(prims.TRUNC, x).eq(x)


def pow(x: Expr, y: Expr) -> Expr:
    size = abs(x)
    log2 = portable.wide_log2(size.to(F64))
    # Zero, infinity and NaN: a logarithm that is -inf, inf or NaN gives the right power.
    is_usual = (size > 0) & (size < math.inf)
    log2 = where(is_usual, log2, where(size.eq(0), -math.inf, size).to(F64))
    result = _exp2(log2 * y.to(F64)).to(F32)
    result = where(y.eq(0) | x.eq(1) | (size.eq(1) & _is_whole(y)), 1, result)
    result = where(_is_whole(y) & ~_is_whole(y * 0.5), with_sign_of(x, result), result)
    return where((x < 0) & is_usual & ~_is_whole(y), math.nan, result)


def hypot(x: Expr, y: Expr) -> Expr:
    a, b = x.to(F64), y.to(F64)
    is_infinite = abs(x).eq(math.inf) | abs(y).eq(math.inf)  # even beside a NaN
    return where(is_infinite, math.inf, square_root(mad(a, a, b * b)).to(F32))


def _angle(rise: Expr, run: Expr) -> Expr:
    """Return `atan2` in the first quadrant. The operands are not both zero or both infinite."""
    is_steep = run < rise
    t = where(is_steep, run, rise) / where(is_steep, rise, run)
    angle = t * horner(t * t, (1, *fitted.WIDE_ATAN))
    return where(is_steep, math.pi / 2 - angle, angle)


def atan(x: Expr) -> Expr:
    return with_sign_of(x, _angle(abs(x).to(F64), const(1, F64)).to(F32))


def atan2(y: Expr, x: Expr) -> Expr:
    rise = at_most(abs(y).to(F64), 1e100)
    run = at_least(at_most(abs(x).to(F64), 1e100), 1e-100)
    angle = _angle(rise, run)
    return with_sign_of(y, where(bits_of(x) < 0, math.pi - angle, angle).to(F32))


def asinh(x: Expr) -> Expr:
    size = abs(x).to(F64)
    excess = at_most(size * size, 1e100) / (at_most(square_root(mad(size, size, 1)), 1e50) + 1)
    return with_sign_of(x, portable.log1p(size + excess).to(F32))


def acosh(x: Expr) -> Expr:
    wide = x.to(F64)
    return portable.log(wide + square_root(wide - 1) * square_root(wide + 1)).to(F32)


def lgamma(x: Expr) -> Expr:
    of_size = _lgamma_of_positive(abs(x).to(F64))
    result = unless_rare(of_size.to(F32), x < 0, _reflected_lgamma, x, of_size)
    return where(x.eq(0) | abs(x).eq(math.inf), math.inf, result)


def _log(x: Expr) -> Expr:
    return portable.wide_log2(x) * math.log(2)


def _lgamma_of_positive(x: Expr) -> Expr:
    """Small operands have the zeros at 1 and 2 as factors, and large ones use Stirling's series."""
    log, is_small = _log(x), x < ranges.LGAMMA_SERIES_END
    y = where(x < 1, x + 1, x)
    t = 1 / where(is_small, y + ranges.LGAMMA_OFFSET, x)
    near = (y - 1) * (y - 2) * horner(t, fitted.LGAMMA_NEAR) - where(x < 1, log, 0)
    far = mad(x - 0.5, log, mad(t, horner(t * t, fitted.LGAMMA_FAR), math.log(math.tau) / 2) - x)
    return where(is_small, near + 0.0, far)  # the sum makes the zero at 1 a positive one


def _reflected_lgamma(x: Expr, of_size: Expr) -> Expr:
    r = (x - apply(prims.ROUND, x)).to(F64)
    product = abs(x.to(F64) * r) * horner(r * r, fitted.SINC)
    result = where(r.eq(0), math.inf, -_log(product) - of_size).to(F32)
    # The two terms cancel near the zeros, all of which are below -2.
    return unless_rare(result, (abs(result) < 1 / 32) & (x < -2), _lgamma_in_float64, x)


def _lgamma_in_float64(x: Expr) -> Expr:
    return apply(prims.LGAMMA, x.to(F64)).to(F32)
