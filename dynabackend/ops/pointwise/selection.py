"""Ops that choose between values: bounds, masks and triangles."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import converted, define, elementwise, kernel_dtype, scalar, widen
from dynabackend.ops.operands import like_strides
from dynabackend.ops.pointwise.logic import isnan
from dynabackend.ops.promotion import (
    Kind,
    Number,
    Operand,
    formula_of,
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
from dynabackend_codegen.ir.expr import Const, Expr, apply, const, less, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.sizes import Size


@formula_of(aten.maximum)
def maximum(a: Expr, b: Expr, /) -> Expr:
    return apply(prims.MAX, a, b)


@formula_of(aten.minimum)
def minimum(a: Expr, b: Expr, /) -> Expr:
    return apply(prims.MIN, a, b)


@formula_of(aten.fmax)
def fmax(a: Expr, b: Expr, /) -> Expr:
    return where((a < b) | isnan(a), b, a)


@formula_of(aten.fmin)
def fmin(a: Expr, b: Expr, /) -> Expr:
    return where((b < a) | isnan(a), b, a)


def _may_be_nan(bound: Expr | float) -> bool:
    if isinstance(bound, Const):
        return math.isnan(bound.value)
    return isinstance(bound, Expr)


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


@lowers(aten.clamp)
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


@lowers(aten.clamp_min)
def clamp_min(x: Tensor, min: Operand) -> Tensor:
    return clamp(x, min=min)


@lowers(aten.clamp_max)
def clamp_max(x: Tensor, max: Operand) -> Tensor:
    return clamp(x, max=max)


@lowers(aten.where.self)
def where_(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    _require_mask(condition)
    dtype = result_dtype(a, b)
    return elementwise(where, condition, converted(a, dtype), converted(b, dtype))


@lowers(aten.masked_fill)
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    _require_mask(mask)
    strides = contiguous_strides(broadcast_shapes(x.env, x.shape, mask.shape))
    filler = parameter(value, x.element)
    return elementwise(lambda v, m: where(m, filler, v), x, mask, strides=strides)


def _require_mask(mask: Tensor) -> None:
    if mask.dtype != torch.bool:
        raise Unsupported("the mask must be of bools")


@lowers(aten.heaviside)
def heaviside(x: Tensor, values: Tensor) -> Tensor:
    return pointwise(
        lambda v, at_zero: where(v.eq(0), at_zero, (v > 0).to(v.dtype)),
        x,
        values,
        dtype=same_dtype(x, values),
    )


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


@lowers(aten.tril)
def tril(x: Tensor, diagonal: Size = 0) -> Tensor:
    return _triangle(x, lambda above: less(above, diagonal + 1))


@lowers(aten.triu)
def triu(x: Tensor, diagonal: Size = 0) -> Tensor:
    return _triangle(x, lambda above: less(diagonal - 1, above))


def _triangle(x: Tensor, keeps: Callable[[Index], Expr]) -> Tensor:
    if x.ndim < 2:
        raise Unsupported("a triangle needs two dims")
    zero = const(0, x.element)
    return define(
        x.env, x.device, x.shape, lambda at: where(keeps(at[-1] - at[-2]), x.at(at), zero)
    )
