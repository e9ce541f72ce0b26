"""Batch normalization in its functional forms, forward and backward."""

from __future__ import annotations

from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import converted, elementwise, scalar, widen, zeros
from dynabackend.ops.movement import views
from dynabackend.ops.nn import norms
from dynabackend.ops.nn.norms import Gradients, Norm, multiplied, reciprocal_deviation, shaped
from dynabackend.ops.operands import image_strides, like_strides, require_dims
from dynabackend.ops.reduction.statistics import moments
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.layout import contiguous_strides, is_channels_last, is_contiguous
from dynabackend.shapes.types import Shape
from dynabackend_codegen.ir.dtypes import F64, U8
from dynabackend_codegen.ir.expr import Expr
from dynabackend_codegen.ir.sizes import Size


def _over_batch(x: Tensor, *parameters: Tensor | None) -> Norm:
    require_dims(x, 2)
    per_channel, dims = (1, x.shape[1], *[1] * (x.ndim - 2)), [0, *range(2, x.ndim)]
    return Norm(x, dims, per_channel, *parameters, strides=_batch_norm_strides(x))


def _batch_norm_strides(x: Tensor) -> Shape:
    if x.device.type == "cpu" and is_contiguous(x.env, x.type):
        return contiguous_strides(x.shape)
    if x.device.type != "cpu" or is_channels_last(x.env, x.type):
        return like_strides(x)
    return image_strides(x, x.shape)


def _running_rstd(running_var: Tensor, eps: Any) -> Tensor:
    wide = torch.promote_types(running_var.dtype, torch.float32)
    return reciprocal_deviation(converted(running_var, wide), 1, eps)


def _blended(running: Tensor, batch: Tensor, divisor: Size, momentum: Any) -> Tensor:
    weight = scalar(momentum, F64)

    def formula(old: Expr, new: Expr) -> Expr:
        blend = weight * (new / scalar(divisor, F64)) + (1 - weight) * widen(old).to(F64)
        return blend.to(old.dtype)

    return elementwise(formula, running, views.reshape(batch, running.shape))


@lowers(aten._native_batch_norm_legit_functional)
def batch_norm_with_update(x: Tensor, *rest: Any) -> tuple[Any, ...]:
    """Return the result, the saved mean and rstd, and the new running mean and variance."""
    weight, bias, running_mean, running_var, training, momentum, eps = rest
    norm = _over_batch(x, weight, bias, running_mean, running_var)
    has_statistics = running_mean is not None and running_var is not None
    if training:
        mean, squares = moments(x, norm.dims)
        if is_contiguous(x.env, x.type) or is_channels_last(x.env, x.type):
            # A dense batch's squares are rounded to float32, so that they overflow as eager's do.
            squares = converted(converted(squares, norm.wide), squares.dtype)
        if has_statistics:
            running_mean = _blended(running_mean, mean, 1, momentum)
            running_var = _blended(running_var, squares, norm.count - 1, momentum)
        rstd = reciprocal_deviation(squares, norm.count, eps)
        mean, rstd = converted(mean, norm.wide), converted(rstd, norm.wide)
    elif not has_statistics:
        raise Unsupported("evaluation needs running statistics")
    else:
        mean = shaped(running_mean, norm.per_feature)
        rstd = _running_rstd(shaped(running_var, norm.per_feature), eps)

    def save(statistic: Tensor) -> Tensor:
        if training or x.device.type != "cpu":
            return norms.finished(statistic, norm.statistics_dtype, x.shape[1:2])
        return converted(zeros(x, [0], F64), norm.statistics_dtype)

    return norm.by_channels(mean, rstd, bias), save(mean), save(rstd), running_mean, running_var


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


@lowers(aten.native_batch_norm_backward, aten.batch_norm_backward)
def batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Gradients:
    """The second op takes cuDNN's workspace too, which is of no use here."""
    running_mean, running_var, saved_mean, saved_rstd, training, eps, output_mask, *_ = rest
    norm = _over_batch(x, weight)
    mean, spread = (saved_mean, saved_rstd) if training else (running_mean, running_var)
    if mean is None or spread is None:
        raise Unsupported("the statistics are missing")
    rstd = shaped(spread if training else _running_rstd(spread, eps), norm.per_feature)
    normalized = norm.normalized(shaped(mean, norm.per_feature), rstd)
    # The weight is constant over the reduced dims, so its gradient's sums serve the input's too.
    sums = norms.sums(grad, normalized, norm.dims)
    projected = norm.projected(grad, normalized, *sums) if training else grad
    of_input = multiplied(projected, multiplied(rstd, norm.weight))
    return norm.gradients(output_mask, of_input, sums, x.shape[1:2])


def _reserve(x: Tensor) -> Tensor:
    """Build the workspace that cuDNN's forward leaves for its backward. On a CPU it is empty."""
    if x.device.type != "cpu":
        raise Unsupported("its backward may need cuDNN's workspace")
    return zeros(x, [0], U8)


@lowers(aten._batch_norm_no_update)
def evaluate_with_reserve(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return *batch_norm_in_evaluation(x, *args), _reserve(x)


@lowers(aten._batch_norm_with_update_functional)
def train_with_reserve(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    weight, bias, mean, variance, momentum, eps = args
    results = batch_norm_with_update(x, weight, bias, mean, variance, True, momentum, eps)
    return *results[:3], _reserve(x), *results[3:]
