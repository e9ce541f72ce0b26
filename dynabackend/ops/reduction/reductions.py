"""Sums, products, extrema, vector norms and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Assembled, Tensor, Write
from dynabackend.ops.build import (
    contiguous,
    converted,
    elementwise,
    indices_of,
    kernel_dtype,
    reduction,
    scalar,
    variables,
    widen,
)
from dynabackend.ops.movement import views
from dynabackend.ops.operands import require_indexable
from dynabackend.ops.pointwise.transcendental import logaddexp
from dynabackend.ops.promotion import Kind, float_dtype, require
from dynabackend.ops.registry import TRACING_KERNELS, aten, lowers
from dynabackend.shapes.env import is_size
from dynabackend.shapes.layout import contiguous_strides, wrap_dims
from dynabackend.torch_api.ops import python_kernels
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import BOOL, F32, F64, I32, I64, DType
from dynabackend_codegen.ir.expr import Scan, apply, const, where
from dynabackend_codegen.ir.sizes import Size, product
from dynabackend_codegen.ir.state import Reducer

Dims = int | Sequence[int] | None
DTypeOption = torch.dtype | None


def reduced_dims(x: Tensor, dim: Dims) -> list[int]:
    """Return the dims that a `dim` argument names. None and an empty list name them all."""
    if dim is None or (isinstance(dim, Sequence) and not dim):
        return list(range(x.ndim))
    return wrap_dims(dim, x.ndim)


def term_count(x: Tensor, dims: Sequence[int]) -> Size:
    return product(x.shape[dim] for dim in dims)


def average(x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    """Return the mean, still in the type in which it was summed."""
    total = reduction(reducers.SUM, dims, x, keepdim=keepdim)
    return elementwise(lambda s: s / scalar(term_count(x, dims), s.dtype), total)


def sum_of_squares(x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    return reduction(reducers.DOT, dims, x, term=lambda v: (widen(v), widen(v)), keepdim=keepdim)


def exponential_sum(x: Tensor, dims: Sequence[int], keepdim: bool) -> tuple[Tensor, Tensor]:
    """Return a finite maximum `m` and the sum of `exp(x - m)`, which take one pass together."""
    term = lambda v: (widen(v), const(1, widen(v).dtype))
    return (
        reduction(reducers.RUNNING_MAX, dims, x, keepdim=keepdim),
        reduction(reducers.EXP_SUM, dims, x, term=term, keepdim=keepdim),
    )


def _total_dtype(x: Tensor, dtype: DTypeOption) -> torch.dtype:
    return dtype or (x.dtype if x.element.is_float else torch.int64)


def _accumulator(element: DType) -> DType:
    return F32 if element.is_half else I64 if element.is_int else element


_LOGICAL = {reducers.SUM: reducers.MAX, reducers.PROD: reducers.MIN}


def _total(
    kind: Reducer, x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeOption = None
) -> Tensor:
    dtype = _total_dtype(x, dtype)
    element = kernel_dtype(dtype)
    kind = _LOGICAL[kind] if element is BOOL else kind
    term = lambda v: v.to(element).to(_accumulator(element))
    return converted(reduction(kind, reduced_dims(x, dim), x, term=term, keepdim=keepdim), dtype)


sum_ = lowers(aten.sum)(partial(_total, reducers.SUM))
lowers(aten.prod)(partial(_total, reducers.PROD))


@lowers(aten.nansum)
def nansum(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if x.element.is_float:
        x = elementwise(lambda v: where(widen(v).eq(widen(v)), v, 0), x)
    return sum_(x, *args, **kwargs)


@lowers(aten.mean)
def mean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeOption = None
) -> Tensor:
    dtype = dtype or x.dtype
    require(Kind.FLOAT, dtype)
    # On CPUs the terms of a half-precision mean are not rounded to half precision first.
    stays_wide = kernel_dtype(dtype).is_half and x.device.type == "cpu" and x.dtype != dtype
    terms = converted(x, torch.float32 if stays_wide else dtype)
    return converted(average(terms, reduced_dims(x, dim), keepdim), dtype)


@lowers(aten.trace)
def trace(x: Tensor) -> Tensor:
    if x.ndim != 2 or x.element is BOOL or x.element.is_half:
        raise Unsupported("it takes a matrix of integers, float32 or float64")
    return sum_(views.diagonal(x))


@lowers(aten.count_nonzero)
def count_nonzero(x: Tensor, dim: Dims = None) -> Tensor:
    return reduction(reducers.SUM, reduced_dims(x, dim), x, term=lambda v: v.to(BOOL).to(I64))


def _logical(reducer: Reducer, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    dims = range(x.ndim) if dim is None else wrap_dims(dim, x.ndim)
    verdict = reduction(reducer, dims, x, term=lambda v: v.to(BOOL), keepdim=keepdim)
    return converted(verdict, torch.uint8) if x.dtype == torch.uint8 else verdict


lowers(aten.any)(partial(_logical, reducers.MAX))
lowers(aten.all)(partial(_logical, reducers.MIN))


def _nonempty_dims(x: Tensor, dim: Dims) -> list[int]:
    dims = reduced_dims(x, dim)
    require_indexable(x, *(x.shape[d] for d in dims))
    return dims


def _extremum(reducer: Reducer, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return converted(reduction(reducer, _nonempty_dims(x, dim), x, keepdim=keepdim), x.dtype)


def _position(reducer: Reducer, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    term = lambda v: v.to(I32) if v.dtype is BOOL else widen(v)
    return reduction(reducer, _nonempty_dims(x, dim), x, term=term, keepdim=keepdim)


def _only_position(reducer: Reducer, x: Tensor, *along: Any) -> Tensor:
    require(Kind.NUMERIC, x.dtype)
    return _position(reducer, x, *along)


amax = lowers(aten.amax, aten.max.default)(partial(_extremum, reducers.MAX))
amin = lowers(aten.amin, aten.min.default)(partial(_extremum, reducers.MIN))
lowers(aten.argmax)(partial(_only_position, reducers.ARGMAX))
lowers(aten.argmin)(partial(_only_position, reducers.ARGMIN))
lowers(aten.max.dim)(lambda *args: (amax(*args), _position(reducers.ARGMAX, *args)))
lowers(aten.min.dim)(lambda *args: (amin(*args), _position(reducers.ARGMIN, *args)))


@lowers(aten.aminmax)
def aminmax(x: Tensor, *, dim: Dims = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


@lowers(aten.logsumexp)
def logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    if x.ndim and not dim:
        raise Unsupported("no dim is given")
    x = converted(x, float_dtype(x.dtype))
    top, total = exponential_sum(x, reduced_dims(x, dim), keepdim)
    return elementwise(lambda s, m: (apply(prims.LOG, s) + m).to(x.element), total, top)


def norm_order(x: Tensor, order: Any) -> float:
    """Return the order of a norm, which selects its formula and so must be a constant."""
    if isinstance(order, int | float):
        return order
    if not is_size(order):
        raise Unsupported("the order is known only at run time")
    return x.env.constant(order)


def p_norm(x: Tensor, order: float, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    """Return the vector norm, still in the type in which it was accumulated."""

    def reduced(kind: Reducer, term: Any) -> Tensor:
        return reduction(kind, dims, x, term=lambda v: term(widen(v)), keepdim=keepdim)

    if order == 0:
        return reduced(reducers.SUM, lambda v: v.ne(0).to(v.dtype))
    if order == 1 or term_count(x, dims) == 1:
        return reduced(reducers.SUM, abs)
    if order == 2:
        return elementwise(lambda s: apply(prims.SQRT, s), sum_of_squares(x, dims, keepdim))
    if math.isinf(order):
        return reduced(reducers.MAX if order > 0 else reducers.MIN, abs)
    powers = reduced(reducers.SUM, lambda v: apply(prims.POW, abs(v), order))
    return elementwise(lambda s: apply(prims.POW, s, 1 / order), powers)


@lowers(aten.linalg_vector_norm, aten.norm)
def vector_norm(
    x: Tensor, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeOption = None
) -> Tensor:
    require(Kind.FLOAT, x.dtype)
    dtype = dtype or x.dtype
    if torch.promote_types(x.dtype, dtype) != dtype:
        raise Unsupported(f"{x.dtype} does not widen to {dtype}")
    order = 2 if ord is None else norm_order(x, ord)
    dims = _nonempty_dims(x, dim) if order < 0 or order == math.inf else reduced_dims(x, dim)
    return converted(p_norm(converted(x, dtype), order, dims, keepdim), dtype)


def _scan(reducer: Reducer, x: Tensor, dim: int, *, dtype: DTypeOption = None) -> Tensor:
    dtype = _total_dtype(x, dtype)
    element = kernel_dtype(dtype)
    require(Kind.NUMERIC, dtype)
    dims = wrap_dims(dim, x.ndim)
    if term_count(x, dims) == 1 or 0 in x.shape:
        return contiguous(converted(x, dtype))
    running = F64 if element is F32 and x.device.type == "cpu" else _accumulator(element)
    over = variables(x.shape)
    at = indices_of(over)
    along = over.pop(dims[0])  # it goes innermost, so that one running total is enough
    value = Scan(reducer, along, x.at(at).to(element).to(running)).to(element)
    layout = replace(x.type, strides=contiguous_strides(x.shape), dtype=dtype)
    return Assembled(x.env, layout, [Write((*over, along), tuple(at), value)])


lowers(aten.cumsum)(partial(_scan, reducers.SUM))
lowers(aten.cumprod)(partial(_scan, reducers.PROD))


def _cumprod_backward(grad: Any, x: Any, dim: int, products: Any) -> Any:
    """Follow eager's formula in two scans. Torch traces it with three, and stores their masks."""
    if torch.is_grad_enabled() or x.is_complex() or x.numel() <= 1:  # masks would cut derivatives
        with python_kernels({_CUMPROD_BACKWARD: None}):
            return aten.cumprod_backward.default.decompose(grad, x, dim, products)
    length = x.shape[dim]
    steps = torch.arange(length, device=x.device).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    first = torch.where(x == 0, steps, length).amin(dim, keepdim=True)
    second = torch.where((x == 0) & (steps > first), steps, length).amin(dim, keepdim=True)
    before = torch.where(steps < first, grad * products, 0).flip(dim).cumsum(dim).flip(dim) / x
    after = grad * torch.where(steps > first, x, 1).cumprod(dim)
    total = torch.where((steps >= first) & (steps < second), after, 0).sum(dim, keepdim=True)
    total = total * torch.where(first > 0, products.gather(dim, (first - 1).clamp_min(0)), 1)
    return torch.where(steps < first, before, torch.where(steps == first, total, 0))


_CUMPROD_BACKWARD = aten.cumprod_backward.default, "CompositeImplicitAutograd"
TRACING_KERNELS[_CUMPROD_BACKWARD] = _cumprod_backward

_LOG_SUM_EXP = Reducer(
    "log_sum_exp",
    init=lambda dtype: (const(-math.inf, dtype),),
    combine=lambda a, b: (logaddexp(a[0], b[0]),),
    reference=lambda x: np.logaddexp.reduce(reducers.wide(x), -1),
    rounds=True,
    cost=prims.EXP.cost + prims.LOG1P.cost,
)


@lowers(aten.logcumsumexp, aten._logcumsumexp)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    require(Kind.FLOAT, x.dtype)
    return _scan(_LOG_SUM_EXP, x, dim)
