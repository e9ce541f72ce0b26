"""Layer, RMS and group normalization, and the formula and the gradient that all norms share.

Each is `(x - mean) * rstd * weight + bias`, with statistics over some dims of `x` and parameters
along others.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import converted, elementwise, reduction, scalar, widen, with_strides
from dynabackend.ops.movement import views
from dynabackend.ops.operands import image_strides, reject_empty, require_shape
from dynabackend.ops.promotion import Kind, require, same_dtype
from dynabackend.ops.reduction.reductions import sum_of_squares, term_count
from dynabackend.ops.reduction.statistics import moments, two_pass_moments
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.env import floor_divide
from dynabackend.shapes.types import Shape
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.expr import apply, fma
from dynabackend_codegen.ir.sizes import Size

Gradients = tuple[Tensor | None, ...]


def shaped(x: Tensor | None, shape: Sequence[Size]) -> Any:
    return None if x is None else views.reshape(x, shape)


def finished(x: Tensor, dtype: torch.dtype, shape: Shape, strides: Shape | None = None) -> Tensor:
    return with_strides(views.reshape(converted(x, dtype), shape), strides)


def reciprocal_deviation(squares: Tensor, count: Size, eps: Any) -> Tensor:
    variance = lambda s: s / scalar(count, s.dtype) + scalar(eps, s.dtype)
    return elementwise(lambda s: 1 / apply(prims.SQRT, variance(s)), squares)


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


class Norm:
    """A normalization over `dims` of an input, which is first viewed in `shape` if there is one.

    The first of the `parameters` is the weight. They broadcast in the shape `per_feature`.
    """

    def __init__(
        self,
        x: Tensor,
        dims: Sequence[int],
        per_feature: Sequence[Size],
        *parameters: Tensor | None,
        shape: Shape | None = None,
        strides: Shape | None = None,
    ) -> None:
        require(Kind.FLOAT, x.dtype)
        reject_empty(x, x.type.numel)
        self.wide = torch.float32 if x.element.is_half else x.dtype
        self.parameter_dtype = same_dtype(*([p for p in parameters if p is not None] or [x]))
        if self.parameter_dtype not in (x.dtype, self.wide):
            raise Unsupported("the parameters' dtype does not go with the input's")
        self.statistics_dtype = self.parameter_dtype if x.device.type == "cpu" else self.wide
        self._input, self._strides = x, strides
        self.x, self.dims, self.per_feature = shaped(x, shape) if shape else x, dims, per_feature
        self.count, self._weight = term_count(self.x, dims), parameters[0]

    @property
    def weight(self) -> Tensor | None:
        return shaped(self._weight, self.per_feature)

    def result(self, y: Tensor) -> Tensor:
        """Round the output or the input's gradient, and lay it out as eager does."""
        return finished(y, self._input.dtype, self._input.shape, self._strides)

    def by_channels(self, mean: Tensor, rstd: Tensor, bias: Tensor | None) -> Tensor:
        """Return the output, where the weight joins `rstd` in one factor for many elements."""
        scale = multiplied(rstd, self.weight)
        return self.result(affine(centered(self.x, mean), scale, shaped(bias, self.per_feature)))

    def normalized(self, mean: Tensor | None, rstd: Tensor) -> Tensor:
        return multiplied(centered(self.x, mean), rstd)

    def projected(
        self, grad: Tensor, normalized: Tensor, along: Tensor, total: Tensor | None
    ) -> Tensor:
        """Subtract from `grad` the part that only moves the statistics, given its `sums`.

        RMS norm subtracts no mean, and so has no `total`.
        """
        slope = elementwise(lambda s: -s / scalar(self.count, s.dtype), along)
        if total is not None:
            grad = centered(grad, elementwise(lambda s: s / scalar(self.count, s.dtype), total))
        return elementwise(lambda g, n, k: fma(n, k, widen(g)), grad, normalized, slope)

    def gradients(
        self, mask: Sequence[bool], of_input: Tensor, of_parameters: Iterable[Tensor], shape: Shape
    ) -> Gradients:
        """Return those that `mask` asks for. The parameters have the given `shape`."""
        others = (finished(each, self.parameter_dtype, shape) for each in of_parameters)
        found = self.result(of_input), *others
        return tuple(each if flag else None for each, flag in zip(found, mask, strict=False))


def sums(grad: Tensor, normalized: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Sum `grad * normalized` and `grad`, which gives the gradients of weight and bias."""
    along = reduction(reducers.DOT, dims, grad, normalized, keepdim=True)
    return along, reduction(reducers.SUM, dims, grad, keepdim=True)


def _over_last_dims(x: Tensor, shape: Sequence[Size], *parameters: Tensor | None) -> Norm:
    if not 0 < len(shape) <= x.ndim:
        raise Unsupported("the normalized shape does not fit the input")
    require_shape(x, [*x.shape[: -len(shape)], *shape])
    for parameter in filter(None, parameters):
        require_shape(parameter, shape)
    return Norm(x, range(x.ndim - len(shape), x.ndim), x.shape[-len(shape) :], *parameters)


@lowers(aten.native_layer_norm)
def layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: Any
) -> tuple[Tensor, ...]:
    norm = _over_last_dims(x, shape, weight, bias)
    mean, squares = two_pass_moments(x, norm.dims)
    rstd = reciprocal_deviation(squares, norm.count, eps)
    y = norm.result(affine(norm.normalized(mean, rstd), weight, bias))
    return y, converted(mean, norm.statistics_dtype), converted(rstd, norm.statistics_dtype)


@lowers(aten.native_layer_norm_backward)
def layer_norm_backward(grad: Tensor, x: Tensor, shape: Sequence[Size], *rest: Any) -> Gradients:
    mean, rstd, weight, bias, output_mask = rest
    norm, first = _over_last_dims(x, shape, weight, bias), x.ndim - len(shape)
    per_row = (*x.shape[:first], *[1] * len(shape))
    mean, rstd = shaped(mean, per_row), shaped(rstd, per_row)
    normalized, weighted = norm.normalized(mean, rstd), multiplied(grad, weight)
    along, total = sums(weighted, normalized, norm.dims)
    of_input = multiplied(norm.projected(weighted, normalized, along, mean and total), rstd)
    of_parameters = sums(grad, normalized, range(first))
    return norm.gradients(output_mask, of_input, of_parameters, x.shape[first:])


@lowers(aten._fused_rms_norm)
def rms_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, eps: Any
) -> tuple[Tensor, Tensor]:
    norm = _over_last_dims(x, shape, weight)
    eps = torch.finfo(norm.wide).eps if eps is None else eps
    rstd = reciprocal_deviation(sum_of_squares(x, norm.dims, True), norm.count, eps)
    return norm.result(multiplied(norm.normalized(None, rstd), weight)), rstd


@lowers(aten._fused_rms_norm_backward)
def rms_norm_backward(grad: Tensor, x: Tensor, shape: Sequence[Size], *rest: Any) -> Gradients:
    rstd, weight, output_mask = rest
    return layer_norm_backward(grad, x, shape, None, rstd, weight, None, output_mask)


def _in_groups(x: Tensor, groups: int, *parameters: Tensor | None) -> Norm:
    if x.ndim < 2 or groups < 1:
        raise Unsupported("the input has no channels to group")
    batch, channels, *space = x.shape
    split = (groups, floor_divide(channels, groups))
    shape, per_channel = (batch, *split, *space), (1, *split, *[1] * len(space))
    strides = image_strides(x, x.shape) if x.device.type == "cpu" else None
    return Norm(x, range(2, x.ndim + 1), per_channel, *parameters, shape=shape, strides=strides)


@lowers(aten.native_group_norm)
def group_norm(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    weight, bias, *_sizes, groups, eps = rest
    norm = _in_groups(x, groups, weight, bias)
    mean, squares = moments(norm.x, norm.dims)
    rstd = reciprocal_deviation(squares, norm.count, eps)
    mean, rstd = converted(mean, norm.wide), converted(rstd, norm.wide)
    y = norm.by_channels(mean, rstd, bias)
    return y, *(finished(each, norm.parameter_dtype, norm.x.shape[:2]) for each in (mean, rstd))


@lowers(aten.native_group_norm_backward)
def group_norm_backward(grad: Tensor, x: Tensor, *rest: Any) -> Gradients:
    """All its sums are made from those of each channel."""
    mean, rstd, weight, *_sizes, groups, output_mask = rest
    norm = _in_groups(x, groups, weight)
    per_group, (channel, *plane) = (*norm.x.shape[:2], *[1] * len(norm.dims)), norm.dims
    mean, rstd, grad = shaped(mean, per_group), shaped(rstd, per_group), shaped(grad, norm.x.shape)
    normalized = norm.normalized(mean, rstd)
    of_channels = sums(grad, normalized, plane)
    of_groups = (
        reduction(reducers.SUM, [channel], multiplied(each, norm.weight), keepdim=True)
        for each in of_channels
    )
    projected = norm.projected(multiplied(grad, norm.weight), normalized, *of_groups)
    of_parameters = (reduction(reducers.SUM, [0], each) for each in of_channels)
    return norm.gradients(output_mask, multiplied(projected, rstd), of_parameters, x.shape[1:2])
