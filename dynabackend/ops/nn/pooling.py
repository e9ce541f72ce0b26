"""Pooling over the last two dims, forward and backward.

A large window is reduced down its columns first, and then along the row that is left. That takes
fewer terms, and the larger pass reads whole rows of adjacent elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import Formula, converted, define, elementwise, widen, zeros
from dynabackend.ops.movement.scatters import Updates, updated
from dynabackend.ops.nn import windows
from dynabackend.ops.nn.windows import Adaptive, Axis, Reach, Sliding, over_window, reduce_window
from dynabackend.ops.operands import (
    clamped,
    guarded,
    image_order,
    image_strides,
    require_indexable,
    require_rank,
    require_shape,
)
from dynabackend.ops.promotion import Kind, require, same_dtype
from dynabackend.ops.registry import aten, lowers
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import I32, I64, DType
from dynabackend_codegen.ir.expr import TRUE, Expr, const, position, where
from dynabackend_codegen.ir.index import Index, as_index, flatten, unflatten
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.sizes import Size, exact_quotient, normal

_FAR_APART = 8  # vector lanes do not run along a dim with a stride this long


def _pair(values: Sequence[Size]) -> Sequence[Size]:
    if len(values) not in (1, 2):
        raise Unsupported("a window takes one or two numbers")
    return values if len(values) == 2 else [values[0], values[0]]


def _require_image(x: Tensor) -> None:
    require_rank(x, 3, 4)
    require_indexable(x, *x.shape[-3:])


def _sliding_axes(
    x: Tensor,
    kernel_size: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Sequence[Size] = (0,),
    dilation: Sequence[Size] = (1,),
    ceil_mode: bool = False,
) -> list[Sliding]:
    """Return the windows that the arguments of a maximum pool describe."""
    _require_image(x)
    settings = map(_pair, (kernel_size, stride or kernel_size, padding, dilation))
    axes = [*map(partial(Sliding.along, x.env, ceil_mode=ceil_mode), x.shape[-2:], *settings)]
    if any(axis.padding > axis.kernel // 2 for axis in axes):
        raise Unsupported("the padding is wider than half a window")
    return axes


def _averaging(
    x: Tensor,
    kernel_size: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Sequence[Size] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Size | None = None,
) -> tuple[Sequence[Axis], Size | None]:
    """Return the windows that the arguments of an average pool describe, and any fixed divisor."""
    axes = _sliding_axes(x, kernel_size, stride, padding, [1], ceil_mode)
    return [replace(axis, counts_padding=count_include_pad) for axis in axes], divisor_override


def _pooled_shape(x: Tensor, axes: Sequence[Axis]) -> list[Size]:
    return [*x.shape[:-2], *(axis.windows for axis in axes)]


def _pooled(x: Tensor, axes: Sequence[Axis], formula: Formula) -> Tensor:
    shape = _pooled_shape(x, axes)
    return define(x.env, x.device, shape, formula, image_strides(x, shape))


def _members(axes: Sequence[Axis], at: Sequence[Index]) -> list[Reach]:
    return [axis.members(window) for axis, window in zip(axes, at[-2:], strict=True)]


def _windows_around(axes: Sequence[Axis], at: Sequence[Index]) -> list[Reach]:
    return [axis.windows_around(member) for axis, member in zip(axes, at[-2:], strict=True)]


def _passes(axes: Sequence[Axis], splits_small: bool = False) -> list[Sequence[Axis]]:
    (down, across), reaches = axes, _members(axes, [as_index(0)] * 2)
    if (windows.is_unrolled(reaches) and not splits_small) or any(
        reach.count == 1 for reach in reaches
    ):
        return [axes]
    unchanged = lambda size: Sliding(size, size, 1, 1)
    return [(down, unchanged(across.size)), (unchanged(down.windows), across)]


def _candidates(x: Tensor, axes: Sequence[Axis], at: Sequence[Index]) -> list[Reach]:
    """Return the members of a window for a maximum, to which a repeated member is harmless.

    Padding reads the edge instead of being masked, except along a dim that may be vectorised.
    """

    def repeating(reach: Reach, size: Size) -> Reach:
        return Reach(reach.count, lambda step: (clamped(reach.element(step)[0], size), TRUE))

    return [
        repeating(reach, axis.size)
        if isinstance(axis, Sliding) and axis.dilation == 1 and x.env.estimate(stride) >= _FAR_APART
        else reach
        for reach, axis, stride in zip(_members(axes, at), axes, x.strides[-2:], strict=True)
    ]


def _place_dtype(x: Tensor) -> DType:
    """Return the narrowest type that holds each position in one plane of `x`."""
    return I32 if x.env.less(x.shape[-2] * x.shape[-1], I32.highest, if_unknown=False) else I64


@lowers(aten.max_pool2d_with_indices)
def max_pool(x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    require(Kind.NUMERIC if x.device.type == "cpu" else Kind.FLOAT, x.dtype)
    return _maxima(x, _sliding_axes(x, *window))


def _maxima(x: Tensor, axes: Sequence[Axis]) -> tuple[Tensor, Tensor]:
    plane, width = x.shape[-2:], _place_dtype(x)

    def pooled(x: Tensor, keys: Tensor | None, axes: Sequence[Axis]) -> tuple[Tensor, Tensor]:
        largest = lambda at: over_window(reducers.MAX, x, at, _candidates(x, axes, at))
        values = _pooled(x, axes, lambda at: largest(at).to(x.element))

        def best_key(at: list[Index]) -> Expr:
            # The last NaN wins, and else the first maximum: the largest of `place` and `~place`.
            def key(member: list[Index], mask: Expr) -> Expr:
                value = widen(x.at([*at[:-2], *member], mask))
                place = position(flatten(member, plane)).to(width)
                first, last = [keys.at([*at[:-2], *member], mask)] * 2 if keys else (~place, place)
                found = where(value.eq(widen(values.at(at))), first, width.lowest)
                return where(value.ne(value), last, found)

            return reduce_window(reducers.MAX, _candidates(x, axes, at), key)

        return values, _pooled(x, axes, best_key)

    first, *others = _passes(axes)
    values, keys = pooled(x, None, first)
    for each in others:
        values, keys = pooled(values, keys, each)
    place = lambda at: where(keys.at(at) < 0, ~keys.at(at), keys.at(at)).to(I64)
    return values, _pooled(x, axes, place)


@lowers(aten.max_pool2d_with_indices_backward)
def max_pool_backward(grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    *window, indices = rest
    axes = _sliding_axes(x, *window)
    # Where few windows overlap, each element asks them, which fuses and needs no zeros first.
    asks = all(axis.dilation == 1 and axis.kernel <= 2 * axis.stride for axis in axes)
    return _at_maxima(grad, x, indices, axes, asks)


def _at_maxima(
    grad: Tensor, x: Tensor, indices: Tensor, axes: Sequence[Axis], asks: bool
) -> Tensor:
    require(Kind.FLOAT, same_dtype(grad, x))
    shape = _pooled_shape(x, axes)
    require_shape(grad, shape)
    require_shape(indices, shape)
    plane, strides = x.shape[-2:], image_strides(x, x.shape)

    def collected(at: list[Index]) -> Expr:
        width = _place_dtype(x)

        def term(window: list[Index], mask: Expr) -> Expr:
            # Masked loads are slow, so a window that does not exist reads its neighbour.
            near = [*at[:-2], *map(clamped, window, shape[-2:])]
            chosen = indices.at(near).to(width)
            is_chosen = chosen.eq(position(flatten(at[-2:], plane)).to(width))
            return where(is_chosen, widen(grad.at(near)), 0)

        return reduce_window(reducers.SUM, _windows_around(axes, at), term).to(x.element)

    if asks:
        return define(x.env, x.device, x.shape, collected, strides)

    def update(at: list[Index]) -> tuple[list[Index], Expr]:
        place, exists = guarded(indices.at(at), normal(plane[0] * plane[1]))
        return [*at[:-2], *unflatten(place, plane)], where(exists, grad.at(at), 0)

    updates = Updates(shape, update, image_order(x))
    return updated(zeros(x, x.shape), updates, StoreMode.ADD, strides)


def _divisors(x: Tensor, axes: Sequence[Axis], override: Size | None) -> Tensor:
    require(Kind.FLOAT, x.dtype)
    if override is not None and x.env.equal(override, 0):
        raise Unsupported("the divisor is zero")
    element = widen(const(0, x.element)).dtype

    def formula(at: list[Index]) -> Expr:
        if override is not None:
            return position(override).to(element)
        return axes[0].divisor(at[0]).to(element) * axes[1].divisor(at[1]).to(element)

    return define(x.env, x.device, [axis.windows for axis in axes], formula)


def _averaged(x: Tensor, axes: Sequence[Axis], override: Size | None = None) -> Tensor:
    def summed(x: Tensor, axes: Sequence[Axis]) -> Tensor:
        return _pooled(x, axes, lambda at: over_window(reducers.SUM, x, at, _members(axes, at)))

    divisors, sums = _divisors(x, axes, override), reduce(summed, _passes(axes), x)
    return _pooled(x, axes, lambda at: (sums.at(at) / divisors.at(at[-2:])).to(x.element))


def _spread(grad: Tensor, x: Tensor, axes: Sequence[Axis], override: Size | None = None) -> Tensor:
    """Build an average pool's gradient, in which each element sums its windows' shares."""
    same_dtype(grad, x)
    require_shape(grad, _pooled_shape(x, axes))

    def spread(shares: Tensor, axes: Sequence[Axis]) -> Tensor:
        total = lambda at: over_window(reducers.SUM, shares, at, _windows_around(axes, at))
        shape = [*x.shape[:-2], *(axis.size for axis in axes)]
        return define(x.env, x.device, shape, total, image_strides(x, shape))

    shares: Tensor = elementwise(lambda g, n: widen(g) / n, grad, _divisors(x, axes, override))
    # A row that is no whole number of strides gathers, so it had best have a pass of its own.
    row = axes[1]
    step = row.stride if isinstance(row, Sliding) and row.kernel > row.stride else 1
    passes = _passes(axes, splits_small=exact_quotient(row.size, step) is None)
    return converted(reduce(spread, reversed(passes), shares), x.dtype)


lowers(aten.avg_pool2d)(lambda x, *window: _averaged(x, *_averaging(x, *window)))
lowers(aten.avg_pool2d_backward)(lambda grad, x, *window: _spread(grad, x, *_averaging(x, *window)))


def _adaptive_axes(x: Tensor, output_size: Sequence[Size]) -> list[Axis]:
    def axis(size: Size, count: Size) -> Axis:
        if (kernel := exact_quotient(size, count)) is None:
            return Adaptive(size, count, x.env.at_most(count, size))
        return Sliding(size, count, kernel, kernel)

    _require_image(x)
    require_indexable(x, *output_size)
    return [*map(axis, x.shape[-2:], _pair(output_size))]


@lowers(aten._adaptive_avg_pool2d)
def adaptive_avg_pool(x: Tensor, output_size: Sequence[Size]) -> Tensor:
    return _averaged(x, _adaptive_axes(x, output_size))


@lowers(aten._adaptive_avg_pool2d_backward)
def adaptive_avg_pool_backward(grad: Tensor, x: Tensor) -> Tensor:
    return _spread(grad, x, _adaptive_axes(x, grad.shape[-2:]))


@lowers(aten.adaptive_max_pool2d)
def adaptive_max_pool(x: Tensor, output_size: Sequence[Size]) -> tuple[Tensor, Tensor]:
    require(Kind.FLOAT, x.dtype)
    return _maxima(x, _adaptive_axes(x, output_size))


@lowers(aten.adaptive_max_pool2d_backward)
def adaptive_max_pool_backward(grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return _at_maxima(grad, x, indices, _adaptive_axes(x, grad.shape[-2:]), asks=False)
