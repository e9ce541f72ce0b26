"""Ops that choose between values: bounds, masks and triangles."""

from __future__ import annotations

import math
from functools import partial

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import converted, define, elementwise, kernel_dtype, scalar, widen
from dynabackend.ops.operands import like_strides, require_dims, require_dtype
from dynabackend.ops.pointwise.logic import isnan
from dynabackend.ops.promotion import (
    Kind,
    Number,
    Operand,
    lowers_to,
    parameter,
    pointwise,
    result_dtype,
    same_dtype,
)
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.env import SizeEnv, is_size
from dynabackend.shapes.layout import broadcast_shapes, contiguous_strides
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import I64, DType
from dynabackend_codegen.ir.expr import Const, Expr, apply, less, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.sizes import Size

lowers_to(aten.maximum, prims.MAX)
lowers_to(aten.minimum, prims.MIN)
lowers_to(aten.fmax, lambda a, b: where((a < b) | isnan(a), b, a))
lowers_to(aten.fmin, lambda a, b: where((b < a) | isnan(a), b, a))


def _may_be_nan(bound: Expr | float) -> bool:
    return math.isnan(bound.value) if isinstance(bound, Const) else isinstance(bound, Expr)


def at_least(x: Expr, bound: Expr | float) -> Expr:
    """Return the larger value, or NaN. With a constant bound that is usually one instruction."""
    return apply(prims.MAX, x, bound) if _may_be_nan(bound) else where(x < bound, bound, x)


def at_most(x: Expr, bound: Expr | float) -> Expr:
    return apply(prims.MIN, x, bound) if _may_be_nan(bound) else where(x > bound, bound, x)


def _require_representable(env: SizeEnv, bound: Operand, dtype: DType) -> None:
    """Decline an integer bound outside the dtype, on which versions of torch disagree."""
    if dtype.is_float or dtype is I64 or not is_size(bound):
        return
    if not (env.at_most(int(dtype.lowest), bound) and env.at_most(bound, int(dtype.highest))):
        raise Unsupported(f"the bound {bound} is outside the range of {dtype}")


@lowers(aten.clamp, aten.clamp_min)
def clamp(x: Tensor, min: Operand = None, max: Operand = None) -> Tensor:
    limits = [(f, bound) for f, bound in ((at_least, min), (at_most, max)) if bound is not None]
    if not limits:
        raise Unsupported("clamp needs a bound")
    dtype = result_dtype(x, min, max)
    tensors = [bound for _, bound in limits if isinstance(bound, Tensor)]
    for _, bound in limits:
        _require_representable(x.env, bound, kernel_dtype(dtype))

    def formula(value: Expr, *elements: Expr) -> Expr:
        bounds = elements or [widen(parameter(bound, kernel_dtype(dtype))) for _, bound in limits]
        for (limit, _), bound in zip(limits, bounds, strict=True):
            value = limit(value, bound)
        return value

    takes = Kind.ANY if len(tensors) == 1 else Kind.NUMERIC
    return pointwise(formula, x, *tensors, dtype=dtype, takes=takes)


lowers(aten.clamp_max)(lambda x, max: clamp(x, max=max))


@lowers(aten.where.self)
def where_(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    require_dtype(condition, torch.bool)
    dtype = result_dtype(a, b)
    return elementwise(where, condition, converted(a, dtype), converted(b, dtype))


@lowers(aten.masked_fill)
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    require_dtype(mask, torch.bool)
    strides = contiguous_strides(broadcast_shapes(x.env, x.shape, mask.shape))
    filler = parameter(value, x.element)
    return elementwise(lambda v, m: where(m, filler, v), x, mask, strides=strides)


@lowers(aten.heaviside)
def heaviside(x: Tensor, values: Tensor) -> Tensor:
    same_dtype(x, values)
    return pointwise(lambda v, at_zero: where(v.eq(0), at_zero, (v > 0).to(v.dtype)), x, values)


@lowers(aten.nan_to_num)
def nan_to_num(
    x: Tensor, nan: Number = None, posinf: Number = None, neginf: Number = None
) -> Tensor:
    def formula(v: Expr) -> Expr:
        if not v.dtype.is_float:
            return v
        largest = x.element.largest_finite
        cases = (
            (isnan(v), nan, 0.0),
            (v.eq(math.inf), posinf, largest),
            (v.eq(-math.inf), neginf, -largest),
        )
        for applies, given, default in cases:
            v = where(applies, scalar(default if given is None else given, v.dtype), v)
        return v

    return pointwise(formula, x, strides=like_strides(x))


def _triangle(is_lower: bool, x: Tensor, diagonal: Size = 0) -> Tensor:
    require_dims(x, 2)

    def formula(at: list[Index]) -> Expr:
        above = at[-1] - at[-2]
        is_kept = less(above, diagonal + 1) if is_lower else less(diagonal - 1, above)
        return where(is_kept, x.at(at), 0)

    return define(x.env, x.device, x.shape, formula)


lowers(aten.tril)(partial(_triangle, True))
lowers(aten.triu)(partial(_triangle, False))
