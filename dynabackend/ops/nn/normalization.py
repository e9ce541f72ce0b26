"""The formula and the gradient that all norms share.

Each is `(x - mean) * rstd * weight + bias`, with statistics over some dims of `x` and parameters
along others.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import converted, elementwise, reduction, scalar, widen, with_strides
from dynabackend.ops.movement import views
from dynabackend.ops.promotion import Kind, require, same_dtype
from dynabackend.ops.reduction.reductions import term_count
from dynabackend.shapes.layout import contiguous_strides
from dynabackend.shapes.types import Shape
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.expr import Expr, apply, fma
from dynabackend_codegen.ir.sizes import Size

Gradients = tuple[Tensor | None, ...]


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.element.is_half else x.dtype


def parameter_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """Return the parameters' dtype: the input's, or float32 beside a half-precision input."""
    require(Kind.FLOAT, x.dtype)
    dtype = same_dtype(*([p for p in parameters if p is not None] or [x]))
    if dtype not in (x.dtype, wide_dtype(x)):
        raise Unsupported("the parameters' dtype does not go with the input's")
    return dtype


def statistics_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    dtype = parameter_dtype(x, *parameters)
    return dtype if x.device.type == "cpu" else wide_dtype(x)


def require_elements(x: Tensor) -> None:
    if x.env.is_empty(x.type.numel):
        raise Unsupported("the input is empty")


def shaped(x: Tensor | None, shape: Sequence[Size]) -> Any:
    return None if x is None else views.reshape(x, shape)


def finished(x: Tensor, dtype: torch.dtype, shape: Shape, strides: Shape | None = None) -> Tensor:
    reshaped = views.reshape(converted(x, dtype), shape)
    return with_strides(reshaped, contiguous_strides(shape) if strides is None else strides)


def reciprocal_deviation(squares: Tensor, count: Size, eps: Any) -> Tensor:
    def formula(s: Expr) -> Expr:
        return 1 / apply(prims.SQRT, s / scalar(count, s.dtype) + scalar(eps, s.dtype))

    return elementwise(formula, squares)


def multiplied(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else elementwise(lambda a, b: widen(a) * widen(b), x, factor)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is None:
        return x if bias is None else elementwise(lambda v, b: v + widen(b), x, bias)
    if bias is None:  # eager adds a bias of 0, and so never gives -0
        return elementwise(lambda v, w: fma(widen(v), widen(w), 0), x, weight)
    return elementwise(lambda v, w, b: fma(v, widen(w), widen(b)), x, weight, bias)


def centered(x: Tensor, mean: Tensor | None) -> Tensor:
    return x if mean is None else elementwise(lambda v, m: widen(v) - widen(m), x, mean)


@dataclass(frozen=True)
class Backward:
    """The gradients of a normalization over `dims`. All tensors have the rank of `x`."""

    grad: Tensor
    x: Tensor
    mean: Tensor | None  # RMS norm does not subtract one
    rstd: Tensor
    dims: Sequence[int]

    def normalized(self) -> Tensor:
        return multiplied(centered(self.x, self.mean), self.rstd)

    def sums(self, grad: Tensor, normalized: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Sum `grad * normalized` and `grad`, which gives the gradients of weight and bias."""
        return (
            reduction(reducers.DOT, dims, grad, normalized, keepdim=True),
            reduction(reducers.SUM, dims, grad, keepdim=True),
        )

    def projected(self, grad: Tensor, normalized: Tensor, along: Tensor, total: Tensor) -> Tensor:
        """Subtract from `grad` the part that only moves the statistics, given its `sums`."""
        count = term_count(self.x, self.dims)
        slope = elementwise(lambda s: -s / scalar(count, s.dtype), along)
        if self.mean is not None:
            grad = centered(grad, elementwise(lambda s: s / scalar(count, s.dtype), total))
        return elementwise(lambda g, n, k: fma(n, k, widen(g)), grad, normalized, slope)

    def gradients(self, weight: Tensor | None, shared: Sequence[int]) -> tuple[Tensor, ...]:
        """Return the gradients of the input, and of a weight and bias broadcast on `shared`."""
        normalized = self.normalized()
        weighted = multiplied(self.grad, weight)
        sums = self.sums(weighted, normalized, self.dims)
        of_input = multiplied(self.projected(weighted, normalized, *sums), self.rstd)
        return of_input, *self.sums(self.grad, normalized, shared)

    def by_channels(self, weight: Tensor | None) -> tuple[Tensor, ...]:
        """Return a group norm's `gradients`, with all sums made from those of each channel."""
        normalized, (channel, *plane) = self.normalized(), self.dims
        partial = self.sums(self.grad, normalized, plane)
        sums = (
            reduction(reducers.SUM, [channel], multiplied(each, weight), keepdim=True)
            for each in partial
        )
        projected = self.projected(multiplied(self.grad, weight), normalized, *sums)
        of_parameters = (reduction(reducers.SUM, [0], each) for each in partial)
        return multiplied(projected, self.rstd), *of_parameters


def wanted(mask: Sequence[bool], *gradients: Tensor) -> Gradients:
    return tuple(g if flag else None for g, flag in zip(gradients, mask, strict=True))
