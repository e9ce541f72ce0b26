"""Copies that move elements about: padding, flips, rolls, repeats and shuffles."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import broadcast_at, define, elementwise, reduction, widen, with_strides
from dynabackend.ops.movement import views
from dynabackend.ops.movement.joining import joined
from dynabackend.ops.operands import (
    between,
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
from dynabackend.shapes.types import Shape
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.expr import TRUE, Expr, apply, less, position, where
from dynabackend_codegen.ir.index import Index, as_index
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


def _bordered(reflects: bool, rank: int, x: Tensor, pad: Sequence[Size]) -> tuple[Margins, Shape]:
    require(Kind.NUMERIC, x.dtype)
    if len(pad) != 2 * rank or x.ndim - rank not in (1, 2):
        raise Unsupported("the padding does not fit the input's rank")
    margins, shape = _margins(x, pad)
    require_indexable(x, *x.shape[-rank - 1 :], *shape[-rank:])
    for size, both in zip(x.shape[-rank:], margins[-rank:], strict=True):
        if reflects and not all(x.env.less(n, size) for n in both):
            raise Unsupported("the padding is as wide as the input")
    return margins, shape


def _is_narrow(margin: tuple[Size, Size]) -> bool:
    """Selecting among so few elements of a row costs less than a reversed load with a mask."""
    return all(type(n) is int and n <= 4 for n in margin)


def _border_strides(x: Tensor, shape: Shape) -> Shape:
    return image_strides(x, shape) if x.device.type == "cpu" else contiguous_strides(shape)


def border_pad(reflects: bool, rank: int, x: Tensor, pad: Sequence[Size]) -> Tensor:
    margins, shape = _bordered(reflects, rank, x, pad)

    def source(index: Index, size: Size, margin: tuple[Size, Size]) -> Index:
        if (index := index - margin[0]).within(size) or margin == (0, 0):
            return index
        place, last = position(index), position(size - 1)
        clamped = apply(prims.MIN, apply(prims.MAX, place, 0), last)
        return (last - abs(last - abs(place)) if reflects else clamped).as_index(size)

    def formula(at: list[Index]) -> Expr:
        *outer, inner = map(source, at, x.shape, margins)
        if x.device.type != "cpu" or x.strides[-1] != 1 or not inner.values:
            return x.at([*outer, inner])
        # Three runs of adjacent elements are read far quicker than one gather.
        place, last = at[-1] - margins[-1][0], x.shape[-1] - 1
        is_early, is_late = less(place, 0), less(last, place)
        early, late = x.at([*outer, 0]), x.at([*outer, last])
        if reflects and _is_narrow(margins[-1]):
            for n in range(1, margins[-1][0] + 1):
                early = where(less(-n, place), early, x.at([*outer, n]))
            for n in range(1, margins[-1][1] + 1):
                late = where(less(place, last + n), late, x.at([*outer, last - n]))
        elif reflects:
            early = x.at([*outer, place * -1], is_early)
            late = x.at([*outer, 2 * last - place], is_late)
        middle = x.at([*outer, place], between(place, 0, last + 1))
        return where(is_early, early, where(is_late, late, middle))

    return define(x.env, x.device, shape, formula, _border_strides(x, shape))


def border_pad_backward(
    reflects: bool, rank: int, grad: Tensor, x: Tensor, pad: Sequence[Size]
) -> Tensor:
    margins, shape = _bordered(reflects, rank, x, pad)
    require_shape(grad, shape)
    for dim in reversed(range(x.ndim - rank, x.ndim)):
        if margins[dim] != (0, 0):
            grad = _folded(reflects, grad, dim, margins[dim], x)
    return elementwise(lambda v: v.to(x.element), grad, strides=_border_strides(x, x.shape))


def _folded(reflects: bool, grad: Tensor, dim: int, margin: tuple[Size, Size], x: Tensor) -> Tensor:
    """Add the two borders along `dim` to the elements of `x` that they were copied from."""
    env, last, shape = x.env, x.shape[dim] - 1, views.replaced(grad.shape, dim, x.shape[dim])

    before, after = margin

    def border(start: Size, end: Size) -> Tensor:
        part = views.slice_(grad, dim, env.maximum(start, 0), env.maximum(end, 0))
        return reduction(reducers.SUM, [dim], part, keepdim=True)

    sums = [] if reflects else [border(0, before), border(before + last + 1, grad.shape[dim])]

    def formula(at: list[Index]) -> Expr:
        def term(place: Index, counts: Expr = TRUE) -> Expr:
            counts &= between(place + before, 0, grad.shape[dim])
            return where(counts, widen(grad.at(views.replaced(at, dim, place + before), counts)), 0)

        i = at[dim]
        if reflects and x.strides[dim] == 1 and _is_narrow(margin):
            pairs = [(n, -n) for n in range(1, before + 1)]
            pairs += [(last - n, last + n) for n in range(1, after + 1)]
            mirrored = (where(between(i, n, n + 1), term(as_index(m)), 0) for n, m in pairs)
            return sum(mirrored, term(i))
        if reflects:
            return term(i) + term(i * -1, less(0, i)) + term(2 * last - i, less(i, last))
        early, late = (broadcast_at(each, at) for each in sums)
        return term(i) + where(less(i, 1), early, 0) + where(less(last - 1, i), late, 0)

    return define(env, x.device, shape, formula, _border_strides(x, tuple(shape)))


for _name, _rank in itertools.product(("reflection", "replication"), (1, 2, 3)):
    for _suffix, _lowering in (("", border_pad), ("_backward", border_pad_backward)):
        _op = getattr(aten, f"{_name}_pad{_rank}d{_suffix}")
        lowers(_op)(partial(_lowering, _name == "reflection", _rank))  # type: ignore[arg-type]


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
