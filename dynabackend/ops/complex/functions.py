"""Complex functions as formulas of real and imaginary parts.

Arithmetic takes eager's steps, so it has eager's NaNs and signed zeros. The other functions have
the special values and branch cuts of C99, from which eager takes them.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from dynabackend.ops.pointwise.logic import isinf, isnan
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F32, F64
from dynabackend_codegen.ir.expr import Const, Expr, apply, const, fma, where

Pair: TypeAlias = tuple[Expr, Expr]

# An exponential may overflow beyond the first number, although its product with a sine does not.
# The second is then taken off its argument, which is exact.
_LARGE_EXPONENT = {F32: (88.0, 64.0), F64: (709.0, 512.0)}
# Parts are scaled by 2 to this power or its negative, to keep their hypotenuse normal and finite.
_RESCALING = {F32: 64, F64: 512}


def _is(x: Expr, value: float) -> bool:
    return isinstance(x, Const) and x.value == value


def _times(a: Expr, b: Expr) -> Expr:
    return b if _is(a, 1) else a if _is(b, 1) else a * b


def _with_sign_of(sign: Expr, size: Expr | float) -> Expr:
    return apply(prims.COPYSIGN, size, sign)


def _is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def mul(x: Pair, y: Pair) -> Pair:
    (a, b), (c, d) = x, y
    return _times(a, c) - _times(b, d), _times(a, d) + _times(b, c)


def add(x: Pair, y: Pair, alpha: Pair) -> Pair:
    """Eager multiplies even by an `alpha` of 1, which decides the signs of zeros."""
    c, d = mul(alpha, y)
    return x[0] + c, x[1] + d


def div(x: Pair, y: Pair) -> Pair:
    """Divide by Smith's method, which squares nothing and so does not overflow."""
    (a, b), (c, d) = x, y
    if d is const(0, d.dtype):
        ratio, scale, is_zero = _with_sign_of(c, 0), 1 / (c + 0), c.eq(0)
        return where(is_zero, a, a + b * ratio) * scale, where(is_zero, b, b - a * ratio) * scale
    is_wide, is_zero = abs(c) >= abs(d), c.eq(0) & d.eq(0)
    large, small = where(is_wide, c, d), where(is_wide, d, c)
    ratio = small / large
    scale = where(is_zero, math.inf, 1 / fma(small, ratio, large))
    real = where(is_wide, fma(b, ratio, a), fma(a, ratio, b))
    imag = where(is_wide, fma(-a, ratio, b), fma(b, ratio, -a))
    return where(is_zero, a, real) * scale, where(is_zero, b, imag) * scale


def sgn(z: Pair) -> Pair:
    size = apply(prims.HYPOT, *z)
    return where(size.eq(0), 0, z[0] / size), where(size.eq(0), 0, z[1] / size)


def _reduced_exponent(x: Expr, size: Expr) -> Pair:
    """Return an `x` whose exponential is in range, and the factor that makes up for the change."""
    limit, step = _LARGE_EXPONENT[x.dtype]
    is_large = size > limit
    factor = where(is_large, const(math.exp(step), x.dtype), 1)
    return where(is_large, x - _with_sign_of(x, step), x), factor


def exp(z: Pair) -> Pair:
    a, b = z
    cosine, sine = apply(prims.COS, b), apply(prims.SIN, b)
    if _is(a, 0):
        return cosine, sine
    reduced, factor = _reduced_exponent(a, a)
    size = apply(prims.EXP, reduced)
    # Without an angle, an infinite exponent still decides the size.
    has_no_angle = isinf(a) & ~_is_finite(b)
    real = where(has_no_angle, size, size * cosine * factor)
    imag = where(has_no_angle & (a < 0), _with_sign_of(b, 0), size * sine * factor)
    return real, where(b.eq(0), b, imag)


def _hyperbolic(z: Pair, along: prims.Prim, across: prims.Prim) -> Pair:
    """Return `along(a) * cos(b)` and `across(a) * sin(b)`, where a zero factor beats any other."""
    a, b = z
    reduced, factor = _reduced_exponent(a, abs(a))

    def product(prim: prims.Prim, circular: Expr) -> Expr:
        growth = apply(prim, reduced)
        zero = _with_sign_of(growth, 0) * _with_sign_of(circular, 0)
        return where(growth.eq(0) | circular.eq(0), zero, growth * circular * factor)

    real = where(isinf(a) & ~_is_finite(b), math.inf, product(along, apply(prims.COS, b)))
    return real, product(across, apply(prims.SIN, b))


def sinh(z: Pair) -> Pair:
    return _hyperbolic(z, prims.SINH, prims.COSH)


def cosh(z: Pair) -> Pair:
    return _hyperbolic(z, prims.COSH, prims.SINH)


def sin(z: Pair) -> Pair:
    imag, real = sinh((z[1], z[0]))
    return real, imag


def cos(z: Pair) -> Pair:
    return cosh((-z[1], z[0]))


def _rescaled(z: Pair) -> tuple[Expr, Expr]:
    """Return -1, 0 or 1 for tiny, usual or huge parts, and the factor that makes them usual."""
    total, dtype = abs(z[0]) + abs(z[1]), z[0].dtype
    power = 2.0 ** _RESCALING[dtype]
    is_huge, is_tiny = total > power**1.5, total < power**-1.5
    side = where(is_huge, 1, where(is_tiny, const(-1, dtype), 0))
    return side, where(is_huge, 1 / power, where(is_tiny, const(power, dtype), 1))


def sqrt(z: Pair) -> Pair:
    a, b = z
    side, scale = _rescaled(z)
    root = 2.0 ** (_RESCALING[a.dtype] // 2)
    mean = (apply(prims.HYPOT, a * scale, b * scale) + abs(a * scale)) * 0.5
    restoring = where(side > 0, root, where(side < 0, const(1 / root, a.dtype), 1))
    large = where(isinf(b), math.inf, apply(prims.SQRT, mean) * restoring)
    small = where(isinf(b) | large.eq(0), large, abs(b) / (large + large))
    return where(a < 0, small, large), _with_sign_of(b, where(a < 0, large, small))


def log(z: Pair) -> Pair:
    a, b = z
    side, scale = _rescaled(z)
    size = apply(prims.HYPOT, a * scale, b * scale)
    far = fma(side, _RESCALING[a.dtype] * math.log(2), apply(prims.LOG, size))
    # Near the unit circle the result is what is left of `a**2 + b**2 - 1`, so no digit may go.
    large, small = apply(prims.MAX, abs(a), abs(b)), apply(prims.MIN, abs(a), abs(b))
    first, second = large * large, small * small
    lost, also_lost = fma(large, large, -first), fma(small, small, -second)
    both = lost + also_lost
    share = both - lost
    rest = (lost - (both - share)) + (also_lost - share)
    taken = where(first < 0.5, const(0.5, a.dtype), 1)  # so that both differences are exact
    near = apply(prims.LOG1P, (((first - taken) + (second - (1 - taken))) + both) + rest) * 0.5
    return where((large > 0.5) & (large < 2), near, far), apply(prims.ATAN2, b, a)


def pow_(base: Pair, exponent: Pair) -> Pair:
    return exp(_mul_keeping_infinities(exponent, log(base)))


def _mul_keeping_infinities(x: Pair, y: Pair) -> Pair:
    """Multiply as C does, where an infinite factor makes an infinity of what would be two NaNs."""

    def direction(z: Pair) -> Pair:
        is_infinite = isinf(z[0]) | isinf(z[1])
        real, imag = (
            where(is_infinite | isnan(part), _with_sign_of(part, isinf(part).to(part.dtype)), part)
            for part in z
        )
        return real, imag

    real, imag = mul(x, y)
    is_lost = isnan(real) & isnan(imag) & (isinf(x[0]) | isinf(x[1]) | isinf(y[0]) | isinf(y[1]))
    a, b = mul(direction(x), direction(y))
    return where(is_lost, a * math.inf, real), where(is_lost, b * math.inf, imag)
