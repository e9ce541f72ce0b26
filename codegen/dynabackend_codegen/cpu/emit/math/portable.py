"""Math functions of float32 and float64 that need no special instruction."""

from __future__ import annotations

import math

from dynabackend_codegen.cpu.emit.math import coefficients as fitted
from dynabackend_codegen.cpu.emit.math import ranges
from dynabackend_codegen.cpu.emit.math.steps import (
    EXPONENT_BIAS,
    FRACTION_BITS,
    at_least,
    at_most,
    bits_of,
    from_bits,
    horner,
    mad,
    power_of_two,
    rounder,
    unless_rare,
    with_sign_of,
)
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F32, F64, I32
from dynabackend_codegen.ir.expr import Expr, const, where

# Arguments are clamped this far out, in binades. Results there underflow all the way to zero, so
# the -inf of a masked softmax never meets the slow handling of denormals.
EXP2_REACH = {F32: 240.0, F64: 2000.0}
_HEADROOM = {F32: 64, F64: 512}
# Beyond this, three floats hold too little of pi to reduce an angle.
LARGEST_FAST_ANGLE = {F32: 2.0**17, F64: 2.0**30}
_SQRT_HALF_BITS = {F32: 0x3F3504F3, F64: 0x3FE6A09E667F3BCD}


def _scaled(x: Expr, rounded: Expr) -> Expr:
    """`x * 2**n`, by two factors that are both normal. `rounded` ends in `n` plus two biases."""
    shift, bias = FRACTION_BITS[x.dtype], EXPONENT_BIAS[x.dtype]
    half = (bits_of(rounded) << (shift - 1)) & ((2 * bias + 1) << shift)
    return x * from_bits(half) * from_bits((bits_of(rounded) << shift) - half)


def _split_by_ln2(x: Expr, bias: int = 0) -> tuple[Expr, Expr]:
    """`n + bias + rounder` and `r`, where `x = n * ln(2) + r`."""
    high, low = fitted.LN_2[x.dtype]
    shift = rounder(x.dtype, offset=bias)
    rounded = mad(x, math.log2(math.e), shift)
    n = rounded - shift
    return rounded, mad(n, -low, mad(n, -high, x))


def _split_fraction(x: Expr, bias: int = 0) -> tuple[Expr, Expr]:
    """`n + bias + rounder` and `r`, where `x = n + r`."""
    shift = rounder(x.dtype, offset=bias)
    rounded = x + shift
    return rounded, x - (rounded - shift)


def exp(x: Expr) -> Expr:
    reach = EXP2_REACH[x.dtype] * math.log(2)
    rounded, r = _split_by_ln2(at_most(at_least(x, -reach), reach), 2 * EXPONENT_BIAS[x.dtype])
    return _scaled(horner(r, (1, *fitted.EXP[x.dtype])), rounded)


def exp_of_nonpositive(x: Expr) -> Expr:
    """The bits of `exp`. One factor reaches the denormals, if the polynomial is made smaller."""
    dtype, headroom = x.dtype, _HEADROOM[x.dtype]
    bias = EXPONENT_BIAS[dtype] + headroom
    rounded, r = _split_by_ln2(at_least(x, (1 - bias) * math.log(2)), bias)
    shrunk = [math.ldexp(term, -headroom) for term in (1, *fitted.EXP[dtype])]
    return horner(r, shrunk) * from_bits(bits_of(rounded) << FRACTION_BITS[dtype])


def exp_of_gap(x: Expr) -> Expr:
    """Of `x` that is infinite if it is positive: the factor then overflows."""
    overflow = EXPONENT_BIAS[x.dtype] + 1 - _HEADROOM[x.dtype]
    return exp_of_nonpositive(at_most(x, overflow * math.log(2)))


def exp2(x: Expr) -> Expr:
    reach = EXP2_REACH[x.dtype]
    rounded, r = _split_fraction(at_most(at_least(x, -reach), reach), 2 * EXPONENT_BIAS[x.dtype])
    return _scaled(horner(r, (1, *fitted.EXP2[x.dtype])), rounded)


def expm1(x: Expr) -> Expr:
    dtype = x.dtype
    high, low = fitted.LN_2[dtype]
    clamped = at_most(at_least(x, -40), (EXPONENT_BIAS[dtype] + 1.25) * math.log(2))
    rounded, r = _split_by_ln2(clamped)
    n = rounded - rounder(dtype)
    head = mad(n, -high, clamped)  # exact, unlike r
    tail = mad(r * r, horner(r, fitted.EXPM1[dtype]), n * -low)
    scale = power_of_two(bits_of(rounded) - 1)  # halved, since 2**n may overflow on its own
    half = mad(tail, scale, mad(head, scale, scale - 0.5))
    return where(abs(x) < 2.0**-60, x, half + half)


def split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """`e` and `f`, where the normal `x` is `2**e * (1 + f)` and `1 + f` is within sqrt(2) of 1."""
    shift = FRACTION_BITS[x.dtype]
    offset = bits_of(x) - _SQRT_HALF_BITS[x.dtype]
    mantissa = from_bits(bits_of(x) - (offset & (-1 << shift)))
    return (offset >> shift).to(I32).to(x.dtype), mantissa - 1


def _split_any_exponent(x: Expr) -> tuple[Expr, Expr]:
    is_denormal = x < 2.0 ** (1 - EXPONENT_BIAS[x.dtype])
    e, f = split_exponent(x * where(is_denormal, const(2.0**60, x.dtype), 1))
    return where(is_denormal, e - 60, e), f


def _log1p_excess(f: Expr) -> Expr:
    """`log(1 + f) - f`, from the series of `2 * atanh(s)`."""
    s = f / (f + 2)
    square = s * s
    return s * mad(square, horner(square, fitted.LOG[f.dtype]), -f)


def _with_log_specials(x: Expr, usual: Expr) -> Expr:
    below = where(x.eq(0), const(-math.inf, x.dtype), math.nan)
    return where(x <= 0, below, where(x < math.inf, usual, x))


def log(x: Expr) -> Expr:
    high, low = fitted.LN_2[x.dtype]
    e, f = _split_any_exponent(x)
    return _with_log_specials(x, mad(e, high, f + mad(e, low, _log1p_excess(f))))


def log2(x: Expr) -> Expr:
    high, low = fitted.LOG2_E[x.dtype]
    e, f = _split_any_exponent(x)
    return _with_log_specials(x, e + mad(f, high, mad(_log1p_excess(f), high, f * low)))


def log10(x: Expr) -> Expr:
    high, low = fitted.LOG10_E[x.dtype]
    binade_high, binade_low = fitted.LOG10_2[x.dtype]
    e, f = _split_any_exponent(x)
    small = mad(_log1p_excess(f), high, mad(e, binade_low, f * low))
    return _with_log_specials(x, mad(e, binade_high, mad(f, high, small)))


def log1p(x: Expr) -> Expr:
    high, low = fitted.LN_2[x.dtype]
    total = x + 1
    lost = (x - (total - 1)) / total
    e, f = split_exponent(total)
    usual = mad(e, high, f + (mad(e, low, lost) + _log1p_excess(f)))
    return _with_log_specials(total, with_sign_of(x, usual))


def split_quadrants(size: Expr) -> tuple[Expr, Expr, Expr]:
    """An integer ending in the bits of `n`, and `r` in two parts, where `size = n * pi/2 + r`."""
    first, second, third = fitted.HALF_PI[size.dtype]
    rounded = mad(size, 2 / math.pi, rounder(size.dtype))
    n = rounded - rounder(size.dtype)
    exact = mad(n, -first, size)
    product = n * second
    head = exact - product
    tail = ((exact - head) - product) + mad(n, -second, product)
    return bits_of(rounded), head, mad(n, -third, tail)


def _sine(quadrant: Expr, head: Expr, tail: Expr) -> Expr:
    """`sin(quadrant * pi/2 + head + tail)`."""
    dtype, square = head.dtype, head * head
    sine = head + mad(head * square, horner(square, fitted.SIN[dtype]), tail)
    cosine = mad(square, horner(square, (-0.5, *fitted.COS[dtype])), -head * tail) + 1
    return _negated_by(quadrant << (dtype.bits - 2), where((quadrant & 1).eq(0), sine, cosine))


def _negated_by(bits: Expr, x: Expr) -> Expr:
    """`-x` where the top one of `bits` is set."""
    return from_bits(bits_of(x) ^ (bits & bits.dtype.lowest))


def sin(x: Expr) -> Expr:
    usual = _negated_by(bits_of(x), _sine(*split_quadrants(abs(x))))
    return unless_rare(usual, abs(x) > LARGEST_FAST_ANGLE[x.dtype], prims.SIN, x)


def cos(x: Expr) -> Expr:
    quadrant, head, tail = split_quadrants(abs(x))
    usual = _sine(quadrant + 1, head, tail)
    return unless_rare(usual, abs(x) > LARGEST_FAST_ANGLE[x.dtype], prims.COS, x)


def tanh(x: Expr) -> Expr:
    size = at_most(abs(x), 20)
    square = size * size
    near = mad(size * square, horner(square, fitted.TANH[x.dtype]), size)
    rounded, r = _split_by_ln2(size + size)
    far = 1 - 2 / mad(horner(r, (1, *fitted.EXP[x.dtype])), power_of_two(bits_of(rounded)), 1)
    return with_sign_of(x, where(size < ranges.TANH_SERIES_END, near, far))


def erf(x: Expr) -> Expr:
    dtype = x.dtype
    size = at_most(abs(x), ranges.ERF_SATURATION[dtype])
    near = mad(size, horner(size * size, fitted.ERF_NEAR[dtype]), size)
    rounded, r = _split_fraction(horner(size - ranges.ERF_SERIES_END, fitted.ERF_FAR[dtype]))
    far = mad(-horner(r, (1, *fitted.EXP2[dtype])), power_of_two(bits_of(rounded)), 1)
    return with_sign_of(x, where(size < ranges.ERF_SERIES_END, near, far))
