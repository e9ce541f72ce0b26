"""Softmax, log-softmax and their gradients. The results are contiguous."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import converted, elementwise, reduction, widen
from dynabackend.ops.promotion import Kind, require, same_dtype
from dynabackend.ops.reduction.reductions import exponential_sum
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.layout import contiguous_strides, wrap_dims
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import F16, F32, DType
from dynabackend_codegen.ir.expr import Expr, apply, where


def _result_element(x: Tensor, half_to_float: bool) -> DType:
    require(Kind.FLOAT, x.dtype)
    if half_to_float and (x.device.type == "cpu" or x.element is not F16):
        raise Unsupported("half_to_float is for float16 on GPUs")
    return F32 if half_to_float else x.element


def _result(element: DType, formula: Callable[..., Expr], x: Tensor, *others: Tensor) -> Tensor:
    rounded = lambda *values: formula(*map(widen, values)).to(element)
    return elementwise(rounded, x, *others, strides=contiguous_strides(x.shape))


def _normalized_exponentials(x: Tensor, dim: int, element: DType, masked_rows: bool) -> Tensor:
    """Build a softmax. With `masked_rows`, a row that is all -inf gives zeros, not NaNs."""
    dims = wrap_dims(dim, x.ndim)
    top = reduction(reducers.MAX, dims, x, keepdim=True)
    if masked_rows:
        top = elementwise(lambda m: where(m.eq(-math.inf), 0, m), top)
    powers = elementwise(lambda v, m: apply(prims.EXP, widen(v) - m), x, top)
    total = reduction(reducers.SUM, dims, powers, keepdim=True)
    scale = elementwise(lambda s: where(s.eq(0), 0, 1 / s) if masked_rows else 1 / s, total)
    return _result(element, lambda e, r: e * r, powers, scale)


@lowers(aten._softmax)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _normalized_exponentials(x, dim, _result_element(x, half_to_float), masked_rows=False)


@lowers(aten._safe_softmax)
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = converted(x, dtype or x.dtype)
    return _normalized_exponentials(x, dim, _result_element(x, False), masked_rows=True)


@lowers(aten._log_softmax)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    element = _result_element(x, half_to_float)
    top, total = exponential_sum(x, wrap_dims(dim, x.ndim), keepdim=True)
    # The sum is 0 or inf where the true maximum is infinite, and there eager gives NaNs.
    log_total = elementwise(
        lambda s: where((s > 0) & (s < math.inf), apply(prims.LOG, s), math.nan), total
    )
    return _result(element, lambda v, m, log: v - m - log, x, top, log_total)


def _gradient_element(grad: Tensor, output: Tensor, input_dtype: torch.dtype) -> DType:
    require(Kind.FLOAT, same_dtype(grad, output))
    if input_dtype == grad.dtype:
        return grad.element
    if grad.device.type == "cpu" or (grad.element, input_dtype) != (F32, torch.float16):
        raise Unsupported("only float16 on GPUs may have a wider gradient")
    return F16


@lowers(aten._softmax_backward_data)
def softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    element = _gradient_element(grad, output, input_dtype)
    expected = reduction(reducers.DOT, wrap_dims(dim, grad.ndim), grad, output, keepdim=True)
    return _result(element, lambda g, y, e: y * (g - e), grad, output, expected)


@lowers(aten._log_softmax_backward_data)
def log_softmax_backward(
    grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor:
    element = _gradient_element(grad, output, input_dtype)
    total = reduction(reducers.SUM, wrap_dims(dim, grad.ndim), grad, keepdim=True)
    return _result(element, lambda g, y, s: g - apply(prims.EXP, y) * s, grad, output, total)
