"""This module lowers math functions, and the special functions that are short formulas of them."""

from __future__ import annotations

import math
from functools import partial

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import scalar
from dynabackend.ops.pointwise.logic import isinf, isnan
from dynabackend.ops.promotion import Kind, Number, formula_of, lowers_to, pointwise, result_dtype
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.layout import contiguous_strides
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.expr import Expr, apply, where

for _prim in prims.PRIMS.values():
    if _prim.is_math and _prim.arity == 1:
        lowers_to(getattr(aten, _prim.name), _prim, to_float=True)
lowers_to(aten.atan2, prims.ATAN2, to_float=True)
lowers_to(aten.hypot, prims.HYPOT, takes=Kind.FLOAT)
lowers_to(aten.deg2rad, lambda x: x * (math.pi / 180), to_float=True)
lowers_to(aten.rad2deg, lambda x: x * (180 / math.pi), to_float=True)


@lowers(aten.nextafter)
def nextafter(x: Tensor, towards: Tensor) -> Tensor:
    if result_dtype(x, towards).itemsize < 4:
        raise Unsupported("a step in half precision cannot be taken in float32")
    return pointwise(lambda a, b: apply(prims.NEXTAFTER, a, b), x, towards, takes=Kind.FLOAT)


@formula_of(aten.sinc, to_float=True)
def sinc(x: Expr, /) -> Expr:
    angle = x * math.pi
    return where(x.eq(0), 1, apply(prims.SIN, angle) / angle)


def _times_logarithm(log: prims.Prim, x: Expr, y: Expr) -> Expr:
    return where(x.eq(0) & ~isnan(y), 0, x * apply(log, y))


lowers_to(aten.xlogy, partial(_times_logarithm, prims.LOG), to_float=True)
lowers_to(aten.special_xlog1py, partial(_times_logarithm, prims.LOG1P), to_float=True)


@formula_of(aten.special_entr, to_float=True)
def entr(x: Expr, /) -> Expr:
    return where(x < 0, -math.inf, where(x.eq(0), 0, -x * apply(prims.LOG, x)))


@lowers(aten.mvlgamma)
def mvlgamma(x: Tensor, p: int) -> Tensor:
    if x.dtype == torch.bool or x.env.constant(p) < 1:
        raise Unsupported("mvlgamma takes numbers and a positive dimension")
    count = x.env.constant(p)

    def formula(v: Expr) -> Expr:
        terms = [apply(prims.LGAMMA, v - half / 2) for half in range(count)]
        return sum(terms[1:], terms[0]) + count * (count - 1) / 4 * math.log(math.pi)

    return pointwise(formula, x, to_float=True, strides=contiguous_strides(x.shape))


def _log_of_sum(power: prims.Prim, a: Expr, b: Expr) -> Expr:
    """Return the logarithm of `power(a) + power(b)`, to the base of that exponential."""
    excess = apply(prims.LOG1P, apply(power, -abs(a - b)))
    excess = excess * math.log2(math.e) if power is prims.EXP2 else excess
    # A NaN operand arrives through `excess`, which is NaN for equal infinities too.
    return where(isinf(a) & a.eq(b), a, where(a < b, b, a) + excess)


logaddexp = partial(_log_of_sum, prims.EXP)
lowers_to(aten.logaddexp, logaddexp, takes=Kind.FLOAT)
lowers_to(aten.logaddexp2, partial(_log_of_sum, prims.EXP2), takes=Kind.FLOAT)


@formula_of(aten.logit, to_float=True)
def logit(x: Expr, /, eps: Number = None) -> Expr:
    if eps is not None:
        low = scalar(eps, x.dtype)
        x = where(low < 0, x, where(x < low, low, where(x > 1 - low, 1 - low, x)))
    return apply(prims.LOG, x / (1 - x))


@formula_of(aten.logit_backward, takes=Kind.FLOAT)
def logit_backward(grad: Expr, x: Expr, /, eps: Number = None) -> Expr:
    slope = grad / (x * (1 - x))
    unclamped = where((x < 0) | (x > 1), math.nan, slope)
    if eps is None:
        return unclamped
    low = scalar(eps, x.dtype)
    return where(low < 0, unclamped, where((x >= low) & (x <= 1 - low), slope, 0))
