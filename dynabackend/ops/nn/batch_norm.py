"""Batch normalization in its functional forms, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import converted, define, elementwise, scalar, widen
from dynabackend.ops.movement import views
from dynabackend.ops.nn.normalization import (
    Backward,
    Gradients,
    affine,
    centered,
    finished,
    multiplied,
    parameter_dtype,
    reciprocal_deviation,
    require_elements,
    shaped,
    statistics_dtype,
    wanted,
    wide_dtype,
)
from dynabackend.ops.operands import image_strides, like_strides
from dynabackend.ops.reduction.reductions import term_count
from dynabackend.ops.reduction.statistics import moments
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.layout import contiguous_strides, is_channels_last, is_contiguous
from dynabackend.shapes.types import Shape
from dynabackend_codegen.ir.dtypes import F64, U8
from dynabackend_codegen.ir.expr import Expr, const
from dynabackend_codegen.ir.sizes import Size


def _channel_layout(x: Tensor) -> tuple[Shape, list[int]]:
    """Return the shape in which a per-channel vector broadcasts, and the non-channel dims."""
    require_elements(x)
    if x.ndim < 2:
        raise Unsupported("the input has no channels")
    return (1, x.shape[1], *[1] * (x.ndim - 2)), [0, *range(2, x.ndim)]


def _batch_norm_strides(x: Tensor) -> Shape:
    if x.device.type == "cpu" and is_contiguous(x.env, x.type):
        return contiguous_strides(x.shape)
    if x.device.type != "cpu" or is_channels_last(x.env, x.type):
        return like_strides(x)
    return image_strides(x, x.shape)


def _in_eagers_range(squares: Tensor, x: Tensor) -> Tensor:
    """Round a dense batch's sum of squares to float32, so that it overflows as eager's does."""
    is_dense = is_contiguous(x.env, x.type) or is_channels_last(x.env, x.type)
    return converted(converted(squares, wide_dtype(x)), squares.dtype) if is_dense else squares


def _running_rstd(running_var: Tensor, eps: Any) -> Tensor:
    return reciprocal_deviation(converted(running_var, wide_dtype(running_var)), 1, eps)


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
    """Return the result, the saved mean and rstd, and the new running mean and variance."""
    per_channel, dims = _channel_layout(x)
    saved = statistics_dtype(x, weight, bias, running_mean, running_var)
    count = term_count(x, dims)
    if training:
        mean, squares = moments(x, dims)
        squares = _in_eagers_range(squares, x)
        if running_mean is not None and running_var is not None:
            running_mean = _blended(running_mean, mean, 1, momentum)
            running_var = _blended(running_var, squares, count - 1, momentum)
        rstd = reciprocal_deviation(squares, count, eps)
        mean, rstd = converted(mean, wide_dtype(x)), converted(rstd, wide_dtype(x))
    elif running_mean is None or running_var is None:
        raise Unsupported("evaluation needs running statistics")
    else:
        mean = shaped(running_mean, per_channel)
        rstd = _running_rstd(shaped(running_var, per_channel), eps)
    scale = multiplied(rstd, shaped(weight, per_channel))
    y = affine(centered(x, mean), scale, shaped(bias, per_channel))

    def save(statistic: Tensor) -> Tensor:
        if training or x.device.type != "cpu":
            return finished(statistic, saved, x.shape[1:2])
        return converted(define(x.env, x.device, [0], lambda at: const(0, F64)), saved)

    y = finished(y, x.dtype, x.shape, _batch_norm_strides(x))
    return y, save(mean), save(rstd), running_mean, running_var


@lowers(aten.native_batch_norm)
def batch_norm(*args: Any) -> tuple[Tensor, ...]:
    running_mean, running_var, training = args[3:6]
    if training and (running_mean is not None or running_var is not None):
        raise Unsupported("it updates its running statistics in place")
    return batch_norm_with_update(*args)[:3]


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(*args: Any) -> tuple[Tensor, ...]:
    *operands, training, momentum, eps = args
    return batch_norm(*operands, None, None, training, momentum, eps)


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm_in_evaluation(*args: Any) -> tuple[Tensor, ...]:
    *operands, momentum, eps = args
    return batch_norm(*operands, False, momentum, eps)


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
    rstd = shaped(spread if training else _running_rstd(spread, eps), per_channel)
    backward = Backward(grad, x, shaped(mean, per_channel), rstd, dims)
    # The weight is constant over the reduced dims, so its gradient's sums serve the input's too.
    normalized = backward.normalized()
    sums = backward.sums(grad, normalized, dims)
    projected = backward.projected(grad, normalized, *sums) if training else grad
    of_input = multiplied(projected, multiplied(rstd, shaped(weight, per_channel)))
    return wanted(
        output_mask,
        finished(of_input, x.dtype, x.shape, _batch_norm_strides(x)),
        *(finished(g, parameter_dtype(x, weight), x.shape[1:2]) for g in sums),
    )


def _reserve(x: Tensor) -> Tensor:
    """Build the workspace that cuDNN's forward leaves for its backward. On a CPU it is empty."""
    if x.device.type != "cpu":
        raise Unsupported("its backward may need cuDNN's workspace")
    return define(x.env, x.device, [0], lambda at: const(0, U8))


@lowers(aten._batch_norm_no_update)
def evaluate_with_reserve(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return *batch_norm_in_evaluation(x, *args), _reserve(x)


@lowers(aten._batch_norm_with_update_functional)
def train_with_reserve(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    weight, bias, mean, variance, momentum, eps = args
    results = batch_norm_with_update(x, weight, bias, mean, variance, True, momentum, eps)
    return *results[:3], _reserve(x), *results[3:]


@lowers(aten.batch_norm_backward)
def backward_with_reserve(*args: Any) -> Gradients:
    return batch_norm_backward(*args[:-1])
