"""Layer, RMS and group normalization, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import converted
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
from dynabackend.ops.operands import image_strides, require_shape
from dynabackend.ops.reduction.reductions import sum_of_squares, term_count
from dynabackend.ops.reduction.statistics import moments, two_pass_moments
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.env import floor_divide
from dynabackend.shapes.layout import contiguous_strides
from dynabackend.shapes.types import Shape
from dynabackend_codegen.ir.sizes import Size


def _trailing_dims(x: Tensor, shape: Sequence[Size], *parameters: Tensor | None) -> list[int]:
    require_elements(x)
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
    saved = statistics_dtype(x, weight, bias)
    mean, squares = two_pass_moments(x, dims)
    rstd = reciprocal_deviation(squares, term_count(x, dims), eps)
    y = affine(multiplied(centered(x, mean), rstd), weight, bias)
    return finished(y, x.dtype, x.shape), converted(mean, saved), converted(rstd, saved)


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
    dtype, rows = parameter_dtype(x, weight, bias), _row_shape(x, dims)
    backward = Backward(grad, x, shaped(mean, rows), shaped(rstd, rows), dims)
    of_input, *of_parameters = backward.gradients(weight, range(dims[0]))
    return wanted(
        output_mask,
        finished(of_input, x.dtype, x.shape),
        *(finished(g, dtype, x.shape[dims[0] :]) for g in of_parameters),
    )


@lowers(aten._fused_rms_norm)
def rms_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, eps: Any
) -> tuple[Tensor, Tensor]:
    dims = _trailing_dims(x, shape, weight)
    parameter_dtype(x, weight)
    eps = torch.finfo(wide_dtype(x)).eps if eps is None else eps
    rstd = reciprocal_deviation(sum_of_squares(x, dims, True), term_count(x, dims), eps)
    return finished(multiplied(multiplied(x, rstd), weight), x.dtype, x.shape), rstd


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
    backward = Backward(grad, x, None, shaped(rstd, _row_shape(x, dims)), dims)
    of_input, of_weight, _ = backward.gradients(weight, range(dims[0]))
    return wanted(
        output_mask,
        finished(of_input, x.dtype, x.shape),
        finished(of_weight, parameter_dtype(x, weight), x.shape[dims[0] :]),
    )


def _grouped(x: Tensor, groups: int) -> tuple[Shape, Shape, list[int]]:
    """Return the input's and a parameter's shape with channels in groups, and a group's dims."""
    require_elements(x)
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
    saved = parameter_dtype(x, weight, bias)
    grouped = views.reshape(x, shape)
    mean, squares = moments(grouped, dims)
    rstd = reciprocal_deviation(squares, term_count(grouped, dims), eps)
    mean, rstd = converted(mean, wide_dtype(x)), converted(rstd, wide_dtype(x))
    scale = multiplied(rstd, shaped(weight, per_channel))
    y = affine(centered(grouped, mean), scale, shaped(bias, per_channel))
    return (
        finished(y, x.dtype, x.shape, _group_norm_strides(x)),
        finished(mean, saved, shape[:2]),
        finished(rstd, saved, shape[:2]),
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
    statistics = shaped(mean, per_group), shaped(rstd, per_group)
    backward = Backward(shaped(grad, shape), shaped(x, shape), *statistics, dims)
    of_input, *of_parameters = backward.by_channels(shaped(weight, per_channel))
    return wanted(
        output_mask,
        finished(of_input, x.dtype, x.shape, _group_norm_strides(x)),
        *(finished(g, parameter_dtype(x, weight), x.shape[1:2]) for g in of_parameters),
    )
