"""Copies that move elements about: padding, flips, rolls, repeats and shuffles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Assembled, Tensor, Write
from dynabackend.ops.build import converted, define, variables, whole_write, widen, with_strides
from dynabackend.ops.movement import views
from dynabackend.ops.movement.joining import joined
from dynabackend.ops.operands import (
    image_order,
    image_strides,
    like_strides,
    padded_at,
    require_indexable,
    require_shape,
)
from dynabackend.ops.promotion import Kind, parameter, require
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.env import floor_divide
from dynabackend.shapes.layout import contiguous_strides, format_strides, wrap_dim, wrap_dims
from dynabackend.shapes.types import TORCH_DTYPES, Shape
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.expr import Expr, apply, const, position
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.sizes import Size, normal

Margins = list[tuple[Size, Size]]


def _margins(x: Tensor, pad: Sequence[Size]) -> tuple[Margins, Shape]:
    """Return the padding before and after each dim, and the resulting shape."""
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise Unsupported("the padding does not fit the input's rank")
    last_first = list(zip(pad[::2], pad[1::2], strict=True))
    margins = [(0, 0)] * (x.ndim - len(last_first)) + last_first[::-1]
    return margins, tuple(normal(n + sum(both)) for n, both in zip(x.shape, margins, strict=True))


@lowers(aten.constant_pad_nd)
def constant_pad(x: Tensor, pad: Sequence[Size], value: Any = 0) -> Tensor:
    env = x.env
    margins, shape = _margins(x, pad)
    for size, both in zip(x.shape, margins, strict=True):
        if env.less(size + sum(n for n in both if env.less(n, 0)), 0, if_unknown=False):
            raise Unsupported("it crops more than there is")
    fill = parameter(value, x.element)

    def formula(at: list[Index]) -> Expr:
        own = [index - before for index, (before, _) in zip(at, margins, strict=True)]
        return padded_at(x, own, fill)

    if all(env.at_most(n, 0) for n in pad):
        strides = format_strides(env, replace(x.type, shape=shape), None)
    else:
        strides = image_strides(x, shape)
    return define(env, x.device, shape, formula, strides)


def _reflected(place: Expr, last: Expr) -> Expr:
    return last - abs(last - abs(place))


def _replicated(place: Expr, last: Expr) -> Expr:
    return apply(prims.MIN, apply(prims.MAX, place, 0), last)


Border = Callable[[Expr, Expr], Expr]


def _bordered(
    border: Border, rank: int, x: Tensor, pad: Sequence[Size]
) -> tuple[Shape, Callable[[list[Index]], list[Index]]]:
    """Return the padded shape, and the map from its indices to those of `x`."""
    env = x.env
    require(Kind.NUMERIC, x.dtype)
    if len(pad) != 2 * rank or x.ndim - rank not in (1, 2):
        raise Unsupported("the padding does not fit the input's rank")
    margins, shape = _margins(x, pad)
    require_indexable(x, *x.shape[-rank - 1 :], *shape[-rank:])
    for size, both in zip(x.shape[-rank:], margins[-rank:], strict=True):
        if border is _reflected and not all(env.less(n, size) for n in both):
            raise Unsupported("the padding is as wide as the input")

    def locate(at: list[Index]) -> list[Index]:
        return [
            index - before
            if (index - before).within(size) or (before, after) == (0, 0)
            else border(position(index - before), position(size - 1)).as_index(size)
            for index, size, (before, after) in zip(at, x.shape, margins, strict=True)
        ]

    return shape, locate


def _border_strides(x: Tensor, shape: Shape) -> Shape:
    return image_strides(x, shape) if x.device.type == "cpu" else contiguous_strides(shape)


def border_pad(border: Border, rank: int, x: Tensor, pad: Sequence[Size]) -> Tensor:
    shape, locate = _bordered(border, rank, x, pad)
    strides = _border_strides(x, shape)
    return define(x.env, x.device, shape, lambda at: x.at(locate(at)), strides)


def border_pad_backward(
    border: Border, rank: int, grad: Tensor, x: Tensor, pad: Sequence[Size]
) -> Tensor:
    shape, locate = _bordered(border, rank, x, pad)
    require_shape(grad, shape)
    env, order, (margins, _) = x.env, image_order(x), _margins(x, pad)
    strides, wide = _border_strides(x, x.shape), widen(const(0, x.element)).dtype
    layout = replace(x.type, strides=strides, dtype=TORCH_DTYPES[wide])

    def added(spans: Sequence[tuple[Size, Size]]) -> Write:
        over = variables([length for _, length in spans])
        at = [var.index + start for var, (start, _) in zip(over, spans, strict=True)]
        loops = tuple(over[dim] for dim in order)
        return Write(loops, tuple(locate(at)), widen(grad.at(at)), StoreMode.ADD)

    spans = [(0, size) for size in shape]
    if any(env.less(n, 0) for n in pad):
        writes = [whole_write(layout, env, lambda at: const(0, wide)), added(spans)]
    else:  # the middle is copied, and only the borders are added to it
        inner = [(before, size) for (before, _), size in zip(margins, x.shape, strict=True)]
        middle = lambda at: widen(grad.at([i + n for i, (n, _) in zip(at, inner, strict=True)]))
        writes = [whole_write(layout, env, middle)]
        for dim, (before, after) in enumerate(margins):
            sides = (0, before), (before + x.shape[dim], after)
            writes += [
                added([*spans[:dim], side, *inner[dim + 1 :]]) for side in sides if side[1] != 0
            ]
    return converted(Assembled(env, layout, writes), x.dtype)


for _name, _border in (("reflection", _reflected), ("replication", _replicated)):
    for _rank in (1, 2, 3):
        _op = f"{_name}_pad{_rank}d"
        lowers(getattr(aten, _op))(partial(border_pad, _border, _rank))
        lowers(getattr(aten, f"{_op}_backward"))(partial(border_pad_backward, _border, _rank))


@lowers(aten.flip)
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = wrap_dims(dims, x.ndim)

    def formula(at: list[Index]) -> Expr:
        return x.at([i * -1 + x.shape[d] - 1 if d in flipped else i for d, i in enumerate(at)])

    return define(x.env, x.device, x.shape, formula, like_strides(x))


@lowers(aten.rot90)
def rot90(x: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    if len(dims) != 2 or x.ndim < 2:
        raise Unsupported("it takes two dims")
    a, b = wrap_dims(dims, x.ndim)
    match k % 4:
        case 0:
            return with_strides(x)
        case 2:
            return flip(x, [a, b])
    return views.transpose(flip(x, [b if k % 4 == 1 else a]), a, b)


@lowers(aten.roll)
def roll(x: Tensor, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Tensor:
    env = x.env
    if not dims and len(shifts) == 1:
        rolled = roll(views.reshape(x, [x.type.numel]), shifts, [0])
        return with_strides(views.reshape(rolled, x.shape))
    if not shifts or len(shifts) != len(dims) or x.ndim == 0:
        raise Unsupported("each shift needs a dim")
    if env.is_empty(x.type.numel):
        return with_strides(x, like_strides(x))
    for shift, dim in zip(shifts, (wrap_dim(dim, x.ndim) for dim in dims), strict=True):
        size = x.shape[dim]
        turns = env.constant(floor_divide(-shift, size))
        start = normal(-shift - turns * size)
        halves = views.narrow(x, dim, start, size - start), views.narrow(x, dim, 0, start)
        order = image_order(*halves) if x.device.type == "cpu" else range(x.ndim)
        x = joined(halves, dim, x.dtype, order)
    return x


@lowers(aten.repeat)
def repeat(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    added = len(repeats) - x.ndim
    if added < 0 or any(x.env.less(n, 0) for n in repeats):
        raise Unsupported("each dim needs a count that is not negative")
    shape = [n * size for n, size in zip(repeats, (1,) * added + x.shape, strict=True)]

    def formula(at: list[Index]) -> Expr:
        return x.at([index % size for index, size in zip(at[added:], x.shape, strict=True)])

    return define(x.env, x.device, shape, formula)


def _shuffled(x: Tensor, split: Sequence[Size], order: Sequence[int], merged: Shape) -> Tensor:
    """Split the last three dims of `x`, permute the pieces, and merge them again."""
    batch = x.shape[:-3]
    parts = views.reshape(x, [*batch, *split])
    moved = views.permute(parts, [*range(len(batch)), *(len(batch) + dim for dim in order)])
    shape = (*batch, *map(normal, merged))
    return with_strides(views.reshape(moved, shape), image_strides(x, shape))


def _image_sizes(x: Tensor, factor: int) -> Shape:
    if x.ndim < 3 or factor < 1 or x.env.is_empty(x.type.numel):
        raise Unsupported("it takes an image and a positive factor")
    return x.shape[-3:]


@lowers(aten.pixel_shuffle)
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    channels, height, width = _image_sizes(x, factor)
    channels = floor_divide(channels, factor * factor)
    split = channels, factor, factor, height, width
    return _shuffled(x, split, (0, 3, 1, 4, 2), (channels, height * factor, width * factor))


@lowers(aten.pixel_unshuffle)
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    channels, height, width = _image_sizes(x, factor)
    height, width = floor_divide(height, factor), floor_divide(width, factor)
    split = channels, height, factor, width, factor
    return _shuffled(x, split, (0, 2, 4, 1, 3), (channels * factor * factor, height, width))
