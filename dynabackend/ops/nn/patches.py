"""Lowers `unfold` and `fold` to index maps. A fold sums the windows around each of its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Assembled, Computed, Tensor, View, in_range
from dynabackend.ops.build import define, indices_of, variables, whole_write, widen, zeros
from dynabackend.ops.movement import views
from dynabackend.ops.nn.windows import Sliding, reduce_window
from dynabackend.ops.operands import padded_at, reject_empty, require_rank, require_shape
from dynabackend.ops.products.convolution import Padded
from dynabackend.ops.promotion import Kind, require
from dynabackend.ops.registry import aten, decomposes, lowers
from dynabackend.shapes.env import SizeEnv, ceil_divide, floor_divide
from dynabackend.shapes.layout import contiguous_strides, wrap_dim
from dynabackend.shapes.types import TensorType
from dynabackend.torch_api.symbols import identify
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import Expr, where
from dynabackend_codegen.ir.index import Index, Var, as_index, flatten
from dynabackend_codegen.ir.sizes import Size, exact_quotient, is_static, normal, product

# It takes a result's indices, those of a window and of the result's place in it, and a mask.
Patch = Callable[[list[Index], list[Index], list[Index], Expr], Expr]


def _axes(env: SizeEnv, sizes: Sequence[Size], *settings: Sequence[Size]) -> list[Sliding]:
    if any(len(pair) != 2 for pair in (sizes, *settings)):
        raise Unsupported("it takes two spatial dims")
    kernel, dilation, padding, stride = settings
    return [*map(partial(Sliding.along, env), sizes, kernel, stride, padding, dilation)]


def _reshaped(x: Tensor, shape: Sequence[Size]) -> View:
    result = views.reshape(x, shape)
    result.is_autograd_view = False
    return result


class Patches(Computed):
    """The elements of each window of an image, with the windows' two dims last."""

    def __init__(self, image: Tensor, axes: Sequence[Sliding]) -> None:
        self.image, self.axes = image, axes
        shape = (*image.shape[:-2], *(x.kernel for x in axes), *(x.windows for x in axes))
        kind = replace(image.type, shape=shape, strides=contiguous_strides(shape))
        over = variables(shape)
        super().__init__(image.env, kind, over, self._formula(over))

    def _formula(self, over: Sequence[Var]) -> Expr:
        at = indices_of(over)
        steps = zip(self.axes, at[-4:-2], at[-2:], strict=True)
        pixel = (axis.members(window).element(step)[0] for axis, step, window in steps)
        return padded_at(self.image, [*at[:-4], *pixel])

    def pad_in_memory(self, placed: Callable[[Tensor], Tensor]) -> None:
        """Read a stored copy of the image that has its border, so that no read needs a mask."""
        has_border = any(x.padding for x in self.axes)
        if has_border and self.image.ndim == 4 and is_static(self.image.shape[1]):
            padded = Padded(self.image, [(x.padding, x.padding) for x in self.axes], range(4))
            self.image = placed(Assembled(self.env, padded.type, padded.as_writes()))
            self.axes = [replace(x, size=x.size + 2 * x.padding, padding=0) for x in self.axes]
            self.define(self._formula(self.over))


@lowers(aten.im2col)
def im2col(x: Tensor, *settings: Sequence[Size]) -> Tensor:
    require_rank(x, 3, 4)
    reject_empty(x, *x.shape[-3:])
    require(Kind.FLOAT, x.dtype)
    patches = Patches(x, _axes(x.env, x.shape[-2:], *settings))
    return _reshaped(
        patches, (*x.shape[:-3], *map(product, (patches.shape[-5:-2], patches.shape[-2:])))
    )


def _folded(
    like: Tensor, shape: Sequence[Size], axes: Mapping[int, Sliding], patch: Patch
) -> Tensor:
    """Sum what the windows along some dims hold for each element.

    The last of those dims is taken a stride at a time. Elements that lie a stride apart then have
    adjacent windows and the same place in them, so that they make vectors without gathers.
    """
    env, last = like.env, max(axes)
    stride = axes[last].stride if is_static(axes[last].stride) else 1

    def formula(split: list[Index]) -> Expr:
        at = [*split[:last], split[last] * stride + split[last + 1], *split[last + 2 :]]

        def term(found: list[Index], mask: Expr) -> Expr:
            windows, places = [], []
            for (dim, axis), window in zip(axes.items(), found, strict=True):
                place = (at[dim] + axis.padding - window * axis.stride) // axis.dilation
                windows.append(in_range(window, axis.windows))
                places.append(in_range(place, axis.kernel))
            return widen(patch(at, windows, places, mask))

        reaches = [axis.windows_around(at[dim]) for dim, axis in axes.items()]
        return reduce_window(reducers.SUM, reaches, term).to(like.element)

    size, count = normal(shape[last]), ceil_divide(shape[last], stride)
    if exact_quotient(size, stride) is not None:
        split = views.replaced(shape, last, exact_quotient(size, stride), stride)
        return _reshaped(define(env, like.device, split, formula), shape)
    # It is stored with a whole last stride, since a reader could not split its loop that way.
    split = [*map(normal, views.replaced(shape, last, count, stride))]
    kind = TensorType(tuple(split), contiguous_strides(tuple(split)), like.dtype, like.device)
    padded = Assembled(env, kind, [whole_write(kind, env, formula)])
    located = lambda at: views.replaced(at, last, at[last] // stride, at[last] % stride)
    return define(env, like.device, shape, lambda at: padded.at(located(at)))


@decomposes(aten.col2im)
def _with_sizes_identified(x: torch.Tensor, sizes: Sequence[Any], *_: Any) -> Any:
    """A fold's indices cancel an unfold's only if the two name the image's sizes alike."""
    if isinstance(x.shape[-1], torch.SymInt):
        identify(x.shape[-1], sizes)
    return NotImplemented


@lowers(aten.col2im)
def col2im(x: Tensor, sizes: Sequence[Size], *settings: Sequence[Size]) -> Tensor:
    require_rank(x, 2, 3)
    reject_empty(x, *x.shape[-2:])
    require(Kind.FLOAT, x.dtype)
    rows, columns = _axes(x.env, sizes, *settings)
    kernel, windows = (rows.kernel, columns.kernel), (rows.windows, columns.windows)
    channels = floor_divide(x.shape[-2], kernel[0] * kernel[1])
    require_shape(x, (*x.shape[:-2], channels * kernel[0] * kernel[1], windows[0] * windows[1]))

    def patch(at: list[Index], window: list[Index], place: list[Index], mask: Expr) -> Expr:
        row = flatten([at[-3], *place], [channels, *kernel])
        return x.at([*at[:-3], row, flatten(window, windows)], mask)

    axes = {x.ndim - 1: rows, x.ndim: columns}
    return _folded(x, (*x.shape[:-2], channels, *sizes), axes, patch)


@lowers(aten.unfold_backward)
def unfold_backward(
    grad: Tensor, shape: Sequence[Size], dim: int, size: Size, step: Size
) -> Tensor:
    require(Kind.FLOAT, grad.dtype)
    require_shape(grad, views.unfold(zeros(grad, shape), dim, size, step).shape)
    dim = wrap_dim(dim, len(shape))
    axis = Sliding(shape[dim], grad.shape[dim], size, step)

    def patch(at: list[Index], window: list[Index], place: list[Index], mask: Expr) -> Expr:
        return grad.at([*views.replaced(at, dim, *window), *place], mask)

    def only_window(at: list[Index]) -> Expr:
        window, exists = axis.windows_around(at[dim]).element(as_index(0))
        return where(exists, patch(at, [window], [at[dim] - window * step], exists), 0)

    if ceil_divide(size, step) == 1:  # this is also how an update through `unfold` is traced
        return define(grad.env, grad.device, shape, only_window)
    return _folded(grad, shape, {dim: axis}, patch)
