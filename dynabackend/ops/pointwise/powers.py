"""A power with a constant exponent becomes multiplies and a root, if those stay within 2 ULP."""

from __future__ import annotations

import math

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import elementwise, kernel_dtype, widen
from dynabackend.ops.movement import views
from dynabackend.ops.operands import like_strides
from dynabackend.ops.pointwise.arithmetic import mul
from dynabackend.ops.promotion import (
    Kind,
    Number,
    Operand,
    formula_of,
    parameter,
    pointwise,
    require,
    result_dtype,
)
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.layout import contiguous_strides
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F16, F32, F64, I32, I64, DType
from dynabackend_codegen.ir.expr import Const, Expr, apply, bitcast, const, fma, where

# Past this exponent, a chain of multiplies in float64 costs about as much as `pow`.
LONGEST_CHAIN = 64


@formula_of(aten.sqrt, to_float=True)
def sqrt(x: Expr, /) -> Expr:
    return apply(prims.SQRT, x)


@formula_of(aten.rsqrt, to_float=True)
def rsqrt(x: Expr, /) -> Expr:
    return 1 / sqrt(x)


@lowers(aten.pow)
def pow_(base: Operand, exponent: Operand) -> Tensor:
    dtype = result_dtype(base, exponent)
    if not isinstance(exponent, Tensor):
        formula = lambda x: _power_of_number(x, exponent, kernel_dtype(dtype), base.device.type)
        return pointwise(formula, base, dtype=dtype, takes=Kind.NUMERIC)
    strides = None if isinstance(base, Tensor) else contiguous_strides(exponent.shape)
    return pointwise(power, base, exponent, takes=Kind.NUMERIC, strides=strides)


def power(x: Expr, y: Expr) -> Expr:
    if not x.dtype.is_float:
        return _integer_power(x, y)
    return apply(prims.EXP2, y) if x is const(2, x.dtype) else apply(prims.POW, x, y)


def _power_of_number(x: Expr, exponent: Number, dtype: DType, device: str) -> Expr:
    y = widen(parameter(exponent, dtype))
    if not dtype.is_float:
        if not isinstance(exponent, int) or exponent < 0:
            raise Unsupported("the exponent of an integer may be negative")
        return _chain(x, exponent)
    if not isinstance(y, Const):
        return apply(prims.POW, x, y)
    # Eager takes roots for these, which differ from `pow` at -0.0 and -inf.
    if exponent in (0.5, -0.5) and (dtype is not F16 or device != "cpu"):
        return sqrt(x) if exponent > 0 else rsqrt(x)
    if exponent == -1.5 and dtype is F32 and device != "cpu":
        return apply(prims.POW, x, y)  # a GPU starts from its own reciprocal root
    return _constant_power(x, y.value, spare_digits=dtype.is_half)


def _constant_power(x: Expr, y: float, spare_digits: bool) -> Expr:
    if y in (0, 1, 2, 3, 4):
        return _chain(x, int(y))
    if y in (-1, -2):
        return 1 / _chain(x, int(-y))
    if not (abs(y) <= LONGEST_CHAIN and (2.0 * y).is_integer()):
        return apply(prims.POW, x, y)
    if spare_digits or y == 1.5:
        return _half_integer_power(x, y)
    if y == -1.5:
        return _inverse_cube_of_root(x)
    if x.dtype is F32:
        return _half_integer_power(x.to(F64), y).to(F32)
    return apply(prims.POW, x, y)


def _chain(x: Expr, count: int) -> Expr:
    """Compute `x ** count` by repeated squaring."""
    if count < 2:
        return x if count else const(1, x.dtype)
    square = _chain(x * x, count // 2)
    return square * x if count % 2 else square


def _half_integer_power(x: Expr, y: float) -> Expr:
    if y == int(y):
        return _chain(x if y > 0 else 1 / x, int(abs(y)))
    root = abs(sqrt(x))
    value = _chain(abs(x), int(y)) * root if y > 0 else _chain(1 / root, int(-2 * y))
    return where(x.eq(-math.inf), math.inf if y > 0 else 0, value)


def _inverse_cube_of_root(x: Expr) -> Expr:
    """Compute `x ** -1.5` within 1.5 ULP, from one root and one division.

    Scaling by a power of two keeps the divisor normal wherever the result is finite and not zero.
    """
    shift = 48 if x.dtype is F32 else 384
    large = x > 1

    def scale(exponent: int) -> Expr:
        return where(large, const(2.0**-exponent, x.dtype), 2.0**exponent)

    y = x * scale(shift)
    root = sqrt(y)
    cube = fma(y, root, fma(-root, root, y) * (root * 0.5))  # takes back the root's rounding
    return where(abs(x).eq(math.inf), 0, scale(shift * 3 // 2) / cube)


@lowers(aten.ldexp.Tensor)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.dtype.is_floating_point or not x.dtype.is_floating_point:
        return mul(x, pow_(2.0, exponent))

    def formula(value: Expr, count: Expr) -> Expr:
        wide, count = value.to(F64), count.to(I64)
        if value.dtype is F64:  # the steps down stop short of the subnormals, to round once
            for _ in range(2):
                step = where(count > 1023, 1023, where(count < -1022, const(-969, I64), 0))
                wide, count = wide * _two_to(step), count - step
        count = where(count > 1023, 1023, where(count < -1022, -1022, count))
        return (wide * _two_to(count)).to(value.dtype)

    return elementwise(formula, x, views.expand(exponent, x.shape), strides=like_strides(x))


def _two_to(count: Expr) -> Expr:
    return bitcast((count + 1023) << 52, F64)


@lowers(aten.frexp.Tensor)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    require(Kind.FLOAT, x.dtype)

    def split(value: Expr) -> tuple[Expr, Expr]:
        wide = value.to(F64)
        lift = where(abs(wide) < 1, const(64, I64), 0)  # makes a subnormal normal
        bits = bitcast(wide * _two_to(lift), I64)
        exponent = ((bits >> 52) & 0x7FF) - 1022
        is_regular = wide.ne(0) & (abs(wide) < math.inf)
        mantissa = bitcast(bits - (exponent << 52), F64).to(value.dtype)
        return where(is_regular, mantissa, value), where(is_regular, exponent - lift, 0).to(I32)

    mantissa = elementwise(lambda v: split(v)[0], x, strides=like_strides(x))
    return mantissa, elementwise(lambda v: split(v)[1], x, strides=like_strides(x))


def _integer_power(x: Expr, y: Expr) -> Expr:
    result: Expr = const(1, x.dtype)
    square = x
    for bit in range(x.dtype.bits - x.dtype.is_signed_int):
        result = where((y & (1 << bit)).ne(0), result * square, result)
        square = square * square
    # Under a negative exponent only 1 and -1 survive, and its lowest bit has given their sign.
    return where((y < 0) & x.ne(1) & x.ne(-1), 0, result)
