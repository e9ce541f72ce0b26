"""Layer, RMS, group and batch normalization, forward and backward.

Each is `(x - mean) * rstd * weight + bias` with statistics over some dims of `x` and parameters
along others, so they share one formula and one gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops import views
from dynabackend.ops.build import (
    converted,
    define,
    elementwise,
    reduction,
    scalar,
    widen,
    with_strides,
)
from dynabackend.ops.operands import image_strides, like_strides, require_shape
from dynabackend.ops.promotion import Kind, require, same_dtype
from dynabackend.ops.reductions import (
    average,
    sum_of_squares,
    term_count,
)
from dynabackend.ops.registry import aten, lowers
from dynabackend.ops.statistics import moments
from dynabackend.shapes.env import floor_divide
from dynabackend.shapes.layout import (
    contiguous_strides,
    is_contiguous,
)
from dynabackend.shapes.types import Shape
from dynabackend_codegen import prims
from dynabackend_codegen.dtypes import F64
from dynabackend_codegen.ir import Expr, Fold, apply, const, fma
from dynabackend_codegen.sizes import Size

Gradients = tuple[Tensor | None, ...]


def _wide_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.element.is_half else x.dtype


def _parameter_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """Parameters have the input's dtype, or float32 beside a half-precision input."""
    require(Kind.FLOAT, x.dtype)
    dtype = same_dtype(*([p for p in parameters if p is not None] or [x]))
    if dtype not in (x.dtype, _wide_dtype(x)):
        raise Unsupported("the parameters' dtype does not go with the input's")
    return dtype


def _statistics_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    dtype = _parameter_dtype(x, *parameters)
    return dtype if x.device.type == "cpu" else _wide_dtype(x)


def _require_elements(x: Tensor) -> None:
    if x.env.is_empty(x.type.numel):
        raise Unsupported("the input is empty")


def _shaped(x: Tensor | None, shape: Sequence[Size]) -> Any:
    return None if x is None else views.reshape(x, shape)


def _result(x: Tensor, dtype: torch.dtype, shape: Shape, strides: Shape | None = None) -> Tensor:
    reshaped = views.reshape(converted(x, dtype), shape)
    return with_strides(reshaped, contiguous_strides(shape) if strides is None else strides)


def _reciprocal_deviation(squares: Tensor, count: Size, eps: Any) -> Tensor:
    def formula(s: Expr) -> Expr:
        return 1 / apply(prims.SQRT, s / scalar(count, s.dtype) + scalar(eps, s.dtype))

    return elementwise(formula, squares)


def _multiplied(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else elementwise(lambda a, b: widen(a) * widen(b), x, factor)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if bias is None:
        return _multiplied(x, weight)
    if weight is None:
        return elementwise(lambda v, b: v + widen(b), x, bias)
    return elementwise(lambda v, w, b: fma(v, widen(w), widen(b)), x, weight, bias)


def _centered(x: Tensor, mean: Tensor | None) -> Tensor:
    return x if mean is None else elementwise(lambda v, m: widen(v) - widen(m), x, mean)


@dataclass(frozen=True)
class _Backward:
    """The gradients of a normalization over `dims`. All tensors have the rank of `x`."""

    grad: Tensor
    x: Tensor
    mean: Tensor | None  # RMS norm does not subtract one
    rstd: Tensor
    dims: Sequence[int]

    def normalized(self) -> Tensor:
        return _multiplied(_centered(self.x, self.mean), self.rstd)

    def sums(self, grad: Tensor, normalized: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The sums of `grad * normalized` and of `grad`: over a parameter's dims, its gradients."""
        return (
            reduction(Fold.DOT, dims, grad, normalized, keepdim=True),
            reduction(Fold.SUM, dims, grad, keepdim=True),
        )

    def projected(self, grad: Tensor, normalized: Tensor, along: Tensor, total: Tensor) -> Tensor:
        """`grad` less the part of it that only moves the statistics, given its `sums`."""
        count = term_count(self.x, self.dims)
        slope = elementwise(lambda s: -s / scalar(count, s.dtype), along)
        if self.mean is not None:
            grad = _centered(grad, elementwise(lambda s: s / scalar(count, s.dtype), total))
        return elementwise(lambda g, n, k: fma(n, k, widen(g)), grad, normalized, slope)

    def gradients(self, weight: Tensor | None, shared: Sequence[int]) -> tuple[Tensor, ...]:
        """For the input, and for a weight and a bias that are broadcast along `shared`."""
        normalized = self.normalized()
        weighted = _multiplied(self.grad, weight)
        sums = self.sums(weighted, normalized, self.dims)
        of_input = _multiplied(self.projected(weighted, normalized, *sums), self.rstd)
        return of_input, *self.sums(self.grad, normalized, shared)


def _wanted(mask: Sequence[bool], *gradients: Tensor) -> Gradients:
    return tuple(g if wanted else None for g, wanted in zip(gradients, mask, strict=True))


def _trailing_dims(x: Tensor, shape: Sequence[Size], *parameters: Tensor | None) -> list[int]:
    _require_elements(x)
    if not 0 < len(shape) <= x.ndim:
        raise Unsupported("the normalized shape does not fit the input")
    require_shape(x, [*x.shape[: -len(shape)], *shape])
    for parameter in parameters:
        if parameter is not None:
            require_shape(parameter, shape)
    return list(range(x.ndim - len(shape), x.ndim))


def _row_shape(x: Tensor, dims: Sequence[int]) -> Shape:
    return (*x.shape[: dims[0]], *[1] * len(dims))


@lowers(aten.native_layer_norm)
def layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: Any
) -> tuple[Tensor, Tensor, Tensor]:
    dims = _trailing_dims(x, shape, weight, bias)
    saved = _statistics_dtype(x, weight, bias)
    mean = average(x, dims, keepdim=True)
    centered = _centered(x, mean)
    rstd = _reciprocal_deviation(sum_of_squares(centered, dims, True), term_count(x, dims), eps)
    y = _affine(_multiplied(centered, rstd), weight, bias)
    return _result(y, x.dtype, x.shape), converted(mean, saved), converted(rstd, saved)


@lowers(aten.native_layer_norm_backward)
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[Size],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> Gradients:
    dims = _trailing_dims(x, shape, weight, bias)
    dtype, rows = _parameter_dtype(x, weight, bias), _row_shape(x, dims)
    backward = _Backward(grad, x, _shaped(mean, rows), _shaped(rstd, rows), dims)
    of_input, *of_parameters = backward.gradients(weight, range(dims[0]))
    return _wanted(
        output_mask,
        _result(of_input, x.dtype, x.shape),
        *(_result(g, dtype, x.shape[dims[0] :]) for g in of_parameters),
    )


@lowers(aten._fused_rms_norm)
def rms_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, eps: Any
) -> tuple[Tensor, Tensor]:
    dims = _trailing_dims(x, shape, weight)
    _parameter_dtype(x, weight)
    eps = torch.finfo(_wide_dtype(x)).eps if eps is None else eps
    rstd = _reciprocal_deviation(sum_of_squares(x, dims, True), term_count(x, dims), eps)
    return _result(_multiplied(_multiplied(x, rstd), weight), x.dtype, x.shape), rstd


@lowers(aten._fused_rms_norm_backward)
def rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[Size],
    rstd: Tensor,
    weight: Tensor | None,
    output_mask: Sequence[bool],
) -> Gradients:
    dims = _trailing_dims(x, shape, weight)
    backward = _Backward(grad, x, None, _shaped(rstd, _row_shape(x, dims)), dims)
    of_input, of_weight, _ = backward.gradients(weight, range(dims[0]))
    return _wanted(
        output_mask,
        _result(of_input, x.dtype, x.shape),
        _result(of_weight, _parameter_dtype(x, weight), x.shape[dims[0] :]),
    )


def _grouped(x: Tensor, groups: int) -> tuple[Shape, Shape, list[int]]:
    """With channels split into groups: the input's shape, a parameter's, and a group's dims."""
    _require_elements(x)
    if x.ndim < 2 or groups < 1:
        raise Unsupported("the input has no channels to group")
    batch, channels, *space = x.shape
    split = (groups, floor_divide(channels, groups))
    return (batch, *split, *space), (1, *split, *[1] * len(space)), list(range(2, x.ndim + 1))


def _group_norm_strides(x: Tensor) -> Shape:
    return image_strides(x, x.shape) if x.device.type == "cpu" else contiguous_strides(x.shape)


@lowers(aten.native_group_norm)
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Size,
    channels: Size,
    plane: Size,
    groups: int,
    eps: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    shape, per_channel, dims = _grouped(x, groups)
    saved = _parameter_dtype(x, weight, bias)
    grouped = views.reshape(x, shape)
    mean, squares = moments(grouped, dims)
    rstd = _reciprocal_deviation(squares, term_count(grouped, dims), eps)
    mean, rstd = converted(mean, _wide_dtype(x)), converted(rstd, _wide_dtype(x))
    scale = _multiplied(rstd, _shaped(weight, per_channel))
    y = _affine(_centered(grouped, mean), scale, _shaped(bias, per_channel))
    return (
        _result(y, x.dtype, x.shape, _group_norm_strides(x)),
        _result(mean, saved, shape[:2]),
        _result(rstd, saved, shape[:2]),
    )


@lowers(aten.native_group_norm_backward)
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: Size,
    channels: Size,
    plane: Size,
    groups: int,
    output_mask: Sequence[bool],
) -> Gradients:
    shape, per_channel, dims = _grouped(x, groups)
    per_group = (*shape[:2], *[1] * len(dims))
    statistics = _shaped(mean, per_group), _shaped(rstd, per_group)
    backward = _Backward(_shaped(grad, shape), _shaped(x, shape), *statistics, dims)
    of_input, *of_parameters = backward.gradients(_shaped(weight, per_channel), [0, *dims[1:]])
    return _wanted(
        output_mask,
        _result(of_input, x.dtype, x.shape, _group_norm_strides(x)),
        *(_result(g, _parameter_dtype(x, weight), x.shape[1:2]) for g in of_parameters),
    )


def _channel_layout(x: Tensor) -> tuple[Shape, list[int]]:
    """The shape in which a vector over the channels broadcasts, and the other dims."""
    _require_elements(x)
    if x.ndim < 2:
        raise Unsupported("the input has no channels")
    return (1, x.shape[1], *[1] * (x.ndim - 2)), [0, *range(2, x.ndim)]


def _batch_norm_strides(x: Tensor) -> Shape:
    if x.device.type != "cpu":
        return like_strides(x)
    if is_contiguous(x.env, x.type):
        return contiguous_strides(x.shape)
    return image_strides(x, x.shape)


def _running_rstd(running_var: Tensor, eps: Any) -> Tensor:
    return _reciprocal_deviation(converted(running_var, _wide_dtype(running_var)), 1, eps)


def _blended(running: Tensor, batch: Tensor, divisor: Size, momentum: Any) -> Tensor:
    weight = scalar(momentum, F64)

    def formula(old: Expr, new: Expr) -> Expr:
        blend = weight * (new / scalar(divisor, F64)) + (1 - weight) * widen(old).to(F64)
        return blend.to(old.dtype)

    return elementwise(formula, running, views.reshape(batch, running.shape))


@lowers(aten._native_batch_norm_legit_functional)
def batch_norm_with_update(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: Any,
    eps: Any,
) -> tuple[Any, ...]:
    """The result, the saved mean and rstd, and the new running mean and variance."""
    per_channel, dims = _channel_layout(x)
    saved = _statistics_dtype(x, weight, bias, running_mean, running_var)
    count = term_count(x, dims)
    if training:
        mean, squares = moments(x, dims)
        if running_mean is not None and running_var is not None:
            running_mean = _blended(running_mean, mean, 1, momentum)
            running_var = _blended(running_var, squares, count - 1, momentum)
        rstd = _reciprocal_deviation(squares, count, eps)
        mean, rstd = converted(mean, _wide_dtype(x)), converted(rstd, _wide_dtype(x))
    elif running_mean is None or running_var is None:
        raise Unsupported("evaluation needs running statistics")
    else:
        mean = _shaped(running_mean, per_channel)
        rstd = _running_rstd(_shaped(running_var, per_channel), eps)
    scale = _multiplied(rstd, _shaped(weight, per_channel))
    y = _affine(_centered(x, mean), scale, _shaped(bias, per_channel))

    def save(statistic: Tensor) -> Tensor:
        if training or x.device.type != "cpu":
            return _result(statistic, saved, x.shape[1:2])
        return converted(define(x.env, x.device, [0], lambda at: const(0, F64)), saved)

    y = _result(y, x.dtype, x.shape, _batch_norm_strides(x))
    return y, save(mean), save(rstd), running_mean, running_var


@lowers(aten.native_batch_norm)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: Any,
    eps: Any,
) -> tuple[Tensor, ...]:
    if training and (running_mean is not None or running_var is not None):
        raise Unsupported("it updates its running statistics in place")
    statistics = running_mean, running_var
    return batch_norm_with_update(x, weight, bias, *statistics, training, momentum, eps)[:3]


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: Any, eps: Any
) -> tuple[Tensor, ...]:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps)


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm_in_evaluation(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: Any,
    eps: Any,
) -> tuple[Tensor, ...]:
    return batch_norm(x, weight, bias, running_mean, running_var, False, momentum, eps)


@lowers(aten.native_batch_norm_backward)
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    saved_mean: Tensor | None,
    saved_rstd: Tensor | None,
    training: bool,
    eps: Any,
    output_mask: Sequence[bool],
) -> Gradients:
    per_channel, dims = _channel_layout(x)
    mean, spread = (saved_mean, saved_rstd) if training else (running_mean, running_var)
    if mean is None or spread is None:
        raise Unsupported("the statistics are missing")
    rstd = _shaped(spread if training else _running_rstd(spread, eps), per_channel)
    backward = _Backward(grad, x, _shaped(mean, per_channel), rstd, dims)
    # The weight is constant over the reduced dims, so its gradient's sums serve the input's too.
    normalized = backward.normalized()
    sums = backward.sums(grad, normalized, dims)
    projected = backward.projected(grad, normalized, *sums) if training else grad
    of_input = _multiplied(projected, _multiplied(rstd, _shaped(weight, per_channel)))
    return _wanted(
        output_mask,
        _result(of_input, x.dtype, x.shape, _batch_norm_strides(x)),
        *(_result(g, _parameter_dtype(x, weight), x.shape[1:2]) for g in sums),
    )
