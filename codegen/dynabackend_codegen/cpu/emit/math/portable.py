"""These math functions of float32 and float64 need no special instruction."""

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
    from_sleef,
    horner,
    long_horner,
    mad,
    power_of_two,
    rounder,
    square_root,
    unless_rare,
    with_sign_of,
)
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F32, F64, I32
from dynabackend_codegen.ir.expr import Expr, const, where
from dynabackend_codegen.ir.prims import Prim

# Arguments are clamped this far out, in binades. Results there underflow all the way to zero, so
# the -inf of a masked softmax never meets the slow handling of denormals.
EXP2_REACH = {F32: 240.0, F64: 2000.0}
_HEADROOM = {F32: 64, F64: 512}
# Beyond this, three floats hold too little of pi to reduce an angle.
LARGEST_FAST_ANGLE = {F32: 2.0**17, F64: 2.0**47}
_SQRT_HALF_BITS = {F32: 0x3F3504F3, F64: 0x3FE6A09E667F3BCD}


def _scaled(x: Expr, rounded: Expr) -> Expr:
    """Multiply by `2**n` as two normal factors. `rounded` ends in `n` plus two biases."""
    shift, bias = FRACTION_BITS[x.dtype], EXPONENT_BIAS[x.dtype]
    half = (bits_of(rounded) << (shift - 1)) & ((2 * bias + 1) << shift)
    return x * from_bits(half) * from_bits((bits_of(rounded) << shift) - half)


def _split_by_ln2(x: Expr, bias: int = 0) -> tuple[Expr, Expr]:
    """Return `n + bias + rounder` and `r`, where `x = n * ln(2) + r`."""
    high, low = fitted.LN_2[x.dtype]
    shift = rounder(x.dtype, offset=bias)
    rounded = mad(x, math.log2(math.e), shift)
    n = rounded - shift
    return rounded, mad(n, -low, mad(n, -high, x))


def _split_fraction(x: Expr, bias: int = 0) -> tuple[Expr, Expr]:
    """Return `n + bias + rounder` and `r`, where `x = n + r`."""
    shift = rounder(x.dtype, offset=bias)
    rounded = x + shift
    return rounded, x - (rounded - shift)


def exp(x: Expr, doublings: int = 0) -> Expr:
    """Return `exp(x) * 2**doublings`, which overflows only if that product does."""
    reach, bias = EXP2_REACH[x.dtype] * math.log(2), 2 * EXPONENT_BIAS[x.dtype] + doublings
    rounded, r = _split_by_ln2(at_most(at_least(x, -reach), reach), bias)
    return _scaled(horner(r, (1, *fitted.EXP[x.dtype])), rounded)


def exp_of_nonpositive(x: Expr) -> Expr:
    """This has the bits of `exp`. With a smaller polynomial, one factor reaches the denormals."""
    dtype, headroom = x.dtype, _HEADROOM[x.dtype]
    bias = EXPONENT_BIAS[dtype] + headroom
    rounded, r = _split_by_ln2(at_least(x, (1 - bias) * math.log(2)), bias)
    shrunk = [math.ldexp(term, -headroom) for term in (1, *fitted.EXP[dtype])]
    return horner(r, shrunk) * from_bits(bits_of(rounded) << FRACTION_BITS[dtype])


def exp_of_gap(x: Expr) -> Expr:
    """`x` must be infinite if it is positive, and the factor then overflows."""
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
    """Return `e` and `f`, where a normal `x` is `2**e * (1 + f)` and `1 + f` is nearest to 1."""
    shift = FRACTION_BITS[x.dtype]
    offset = bits_of(x) - _SQRT_HALF_BITS[x.dtype]
    mantissa = from_bits(bits_of(x) - (offset & (-1 << shift)))
    return (offset >> shift).to(I32).to(x.dtype), mantissa - 1


def _split_any_exponent(x: Expr) -> tuple[Expr, Expr]:
    is_denormal = x < 2.0 ** (1 - EXPONENT_BIAS[x.dtype])
    e, f = split_exponent(x * where(is_denormal, const(2.0**60, x.dtype), 1))
    return where(is_denormal, e - 60, e), f


def _log1p_excess(f: Expr) -> Expr:
    """Return `log(1 + f) - f`, from the series of `2 * atanh(s)`."""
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


def wide_log2(x: Expr) -> Expr:
    """Return the logarithm of a normal float64, to the precision that float32 results need."""
    e, f = split_exponent(x)
    s = f / (f + 2)
    return mad(s, horner(s * s, fitted.WIDE_LOG2), e)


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
    """Return an integer that ends in `n`, and `r` in two parts, where `size = n * pi/2 + r`."""
    first, second, third = fitted.HALF_PI[size.dtype]
    rounded = mad(size, 2 / math.pi, rounder(size.dtype))
    n = rounded - rounder(size.dtype)
    exact = mad(n, -first, size)
    product = n * second
    head = exact - product
    tail = ((exact - head) - product) + mad(n, -second, product)
    return bits_of(rounded), head, mad(n, -third, tail)


def _circular_excesses(head: Expr, tail: Expr) -> tuple[Expr, Expr]:
    """Return `sin(r) - head` and `cos(r) - 1`, where `r = head + tail`."""
    dtype, square = head.dtype, head * head
    sine = mad(head * square, horner(square, fitted.SIN[dtype]), tail)
    return sine, mad(square, horner(square, (-0.5, *fitted.COS[dtype])), -head * tail)


def _sine(size: Expr, quarter_turns: int) -> Expr:
    """Return `sin(size + quarter_turns * pi/2)`."""
    dtype = size.dtype
    if dtype is F32:  # rounding the reduced angle costs half a unit, and spares a third of the work
        shift = rounder(dtype, offset=quarter_turns)
        rounded, r = mad(size, 2 / math.pi, shift), size
        for part in fitted.HALF_PI[dtype]:
            r = mad(rounded - shift, -part, r)
        quadrant, square = bits_of(rounded), r * r
        sine = mad(r * square, horner(square, fitted.SIN[dtype]), r)
        cosine = horner(square, (1, -0.5, *fitted.COS[dtype]))
    else:
        quadrant, head, tail = split_quadrants(size)
        sine, cosine = _circular_excesses(head, tail)
        quadrant, sine, cosine = quadrant + quarter_turns, head + sine, cosine + 1
    return _negated_by(quadrant << (dtype.bits - 2), where((quadrant & 1).eq(0), sine, cosine))


def _negated_by(bits: Expr, x: Expr) -> Expr:
    """Return `-x` where the top one of `bits` is set."""
    return from_bits(bits_of(x) ^ (bits & bits.dtype.lowest))


def _at_any_angle(prim: Prim, x: Expr, usual: Expr) -> Expr:
    def large(angle: Expr, is_large: Expr) -> Expr:
        # SLEEF picks one method for a whole vector. With only large lanes, it is always the same.
        return from_sleef(prim, where(is_large, angle, 1e15))

    is_large = abs(x) > LARGEST_FAST_ANGLE[x.dtype]
    return unless_rare(usual, is_large, large, x, is_large)


def sin(x: Expr) -> Expr:
    return _at_any_angle(prims.SIN, x, _negated_by(bits_of(x), _sine(abs(x), 0)))


def cos(x: Expr) -> Expr:
    return _at_any_angle(prims.COS, x, _sine(abs(x), 1))


def _quotient(top: tuple[Expr, Expr], bottom: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
    """Divide two unrounded sums, and return the quotient with a correction to it."""
    inverse = 1 / (bottom[0] + bottom[1])
    rough = (top[0] + top[1]) * inverse
    return rough, mad(-rough, bottom[1], mad(-rough, bottom[0], top[0]) + top[1]) * inverse


def tan(x: Expr) -> Expr:
    quadrant, head, tail = split_quadrants(abs(x))
    sine, cosine = _circular_excesses(head, tail)
    sine = mad(cosine, tail, sine)
    is_even = (quadrant & 1).eq(0)
    rough, correction = _quotient(
        (where(is_even, head, 1), where(is_even, sine, cosine)),
        (where(is_even, 1, head), where(is_even, cosine, sine)),
    )
    sign = bits_of(x) ^ (quadrant << (x.dtype.bits - 1))
    return _at_any_angle(prims.TAN, x, _negated_by(sign, rough + correction))


def _arcsine(size: Expr) -> tuple[Expr, Expr]:
    """Return `asin(size)` in two parts, or `acos(size)` where `size` is 0.5 or more."""
    is_small = size < 0.5
    square = where(is_small, size * size, mad(size, -0.5, 0.5))
    root = square_root(square)
    head = where(is_small, size, root + root)
    return head, head * square * horner(square, fitted.ASIN[size.dtype])


def _less_from(quarter_turns: Expr, head: Expr, tail: Expr) -> Expr:
    """Return `quarter_turns * pi/2 - (head + tail)`."""
    high, low, _ = fitted.HALF_PI[head.dtype]
    rough = mad(quarter_turns, high, -head)
    lost = mad(quarter_turns, high, -rough) - head
    return rough + (mad(quarter_turns, low, lost) - tail)


def asin(x: Expr) -> Expr:
    turns = where(abs(x) < 0.5, const(0, x.dtype), 1)
    return with_sign_of(x, _less_from(turns, *_arcsine(abs(x))))


def acos(x: Expr) -> Expr:
    is_small = abs(x) < 0.5
    turns = where(is_small, 1, where(x < 0, const(2, x.dtype), 0))
    sign = bits_of(where(is_small, x, -x))
    return _less_from(turns, *(_negated_by(sign, part) for part in _arcsine(abs(x))))


def sinh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    near = mad(size * square, horner(square, fitted.SINH[x.dtype]), size)
    half = exp(size, -1)
    return with_sign_of(x, where(size < ranges.SINH_SERIES_END, near, half - 0.25 / half))


def cosh(x: Expr) -> Expr:
    half = exp(abs(x), -1)
    return half + 0.25 / half


def atanh(x: Expr) -> Expr:
    """Halve `log1p(2x / (1 - x))`. A small `x` keeps the leading `2x` out of the division."""
    size = abs(x)
    twice, is_small = size + size, size < 0.5
    ratio = where(is_small, twice * size, twice) / (1 - size) + where(is_small, twice, 0)
    return with_sign_of(x, where(size <= 1, log1p(ratio) * 0.5, math.nan))


def _log_of_twice(x: Expr) -> Expr:
    """SLEEF squares the float64 operand of `asinh` and `acosh`, so a huge one takes this way."""
    return log(x) + math.log(2)


def asinh(x: Expr) -> Expr:
    result = unless_rare(from_sleef(prims.ASINH, x), abs(x) > 2.0**500, _log_of_twice, abs(x))
    return with_sign_of(x, result)  # SLEEF loses the sign of the least denormal


def acosh(x: Expr) -> Expr:
    return unless_rare(from_sleef(prims.ACOSH, x), abs(x) > 2.0**500, _log_of_twice, x)


def hypot(x: Expr, y: Expr) -> Expr:
    """Float64 operands are scaled by a power of two, so that their squares stay in range."""
    total = abs(x) + abs(y)
    scale = where(total > 2.0**500, 2.0**-600, where(total < 2.0**-400, const(2.0**600, F64), 1))
    a, b = x * scale, y * scale
    result = square_root(mad(a, a, b * b)) * from_bits((2046 << 52) - bits_of(scale))
    return where(abs(x).eq(math.inf) | abs(y).eq(math.inf), math.inf, result)  # even beside a NaN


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


def erfc(x: Expr) -> Expr:
    """The tail is `exp(-x**2) * (1 + p) / (1 + 2x)`, with each rounding that matters undone."""
    dtype, centre = x.dtype, ranges.ERFC_CENTRE[x.dtype]
    size = at_most(abs(x), ranges.ERFC_SATURATION[dtype])
    square, twice = size * size, size + size
    near = mad(-x, horner(square, fitted.ERFC_NEAR[dtype]), 1 - x)
    p = long_horner((size - centre) / (size + centre), fitted.ERFC_FAR[dtype])
    bottom = twice + 1
    rough, correction = _quotient((const(1, dtype), p), (bottom, 1 - (bottom - twice)))
    rounded, r = _split_by_ln2(-square, 2 * EXPONENT_BIAS[dtype])
    correction = mad(rough, mad(-size, size, square), correction)
    growth = mad(r * r, horner(r, fitted.EXPM1[dtype]), r)
    far = _scaled(rough + mad(rough, growth, mad(correction, growth, correction)), rounded)
    return where(size < ranges.ERFC_SERIES_END, near, where(x < 0, 2 - far, far))
