"""Forward convolutions as reductions.

Its kernel reads and writes whatever layout eager would, transposing tiles in registers, so nothing
is reordered between layers, and batch norm, activations and residuals join it as for any product.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import define, indices_of
from dynabackend.ops.movement import views
from dynabackend.ops.promotion import same_dtype
from dynabackend.ops.registry import aten, library, lowers
from dynabackend.shapes.env import floor_divide
from dynabackend.shapes.layout import memory_order, strides_in_order, suggested_format
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import TRUE, Expr, Reduce, less, where
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.sizes import Size, normal

library(aten.convolution, aten.convolution_backward, kind="convolution_library")


@dataclass(frozen=True)
class _Slide:
    """How the window moves along one spatial dim."""

    size: Size
    window: int
    stride: int
    padding: int
    dilation: int

    @property
    def room(self) -> Size:
        return normal(self.size + 2 * self.padding - (self.window - 1) * self.dilation - 1)

    @property
    def positions(self) -> Size:
        return normal(floor_divide(self.room, self.stride) + 1)


def _slides(x: Tensor, weight: Tensor, *settings: Sequence[Size]) -> list[_Slide]:
    env, rank = x.env, x.ndim - 2
    per_dim = [weight.shape[2:], *(list(setting) * (rank // len(setting)) for setting in settings)]
    slides = [
        _Slide(size, *map(env.constant, rest))
        for size, *rest in zip(x.shape[2:], *per_dim, strict=True)
    ]
    if any(min(s.stride, s.dilation) < 1 or s.padding < 0 or env.less(s.room, 0) for s in slides):
        raise Unsupported("the window does not fit")
    return slides


def _zero_padded(x: Tensor, slides: Sequence[_Slide], order: Sequence[int]) -> Tensor:
    """A copy costs less than masks in the tiled loop would."""

    def formula(at: list[Index]) -> Expr:
        inner = [index - slide.padding for index, slide in zip(at[2:], slides, strict=True)]
        inside: Expr = TRUE
        for index, slide in zip(inner, slides, strict=True):
            inside = inside & less(-1, index) & less(index, slide.size)
        return where(inside, x.at([*at[:2], *inner], inside), 0)

    shape = (*x.shape[:2], *(normal(slide.size + 2 * slide.padding) for slide in slides))
    return (
        x
        if shape == x.shape
        else define(x.env, x.device, shape, formula, strides_in_order(shape, order))
    )


@lowers(aten.convolution)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
) -> Tensor:
    env = x.env
    same_dtype(x, weight, *([bias] if bias else []))
    if transposed or x.ndim not in (3, 4) or x.dtype is not torch.float32:
        raise Unsupported("the library is the fastest route for it")
    if x.ndim == 3 and x.strides[1] == 1 and x.shape[1] != 1:
        raise Unsupported("its layout is the library's choice")
    groups, (outputs, inputs, *window) = env.constant(groups), map(env.constant, weight.shape)
    env.unify(x.shape[1], inputs * groups)
    env.unify(bias.type.numel if bias else outputs, outputs)
    if 0 in (*x.shape, *weight.shape) or outputs % groups:
        raise Unsupported("it is empty or invalid")
    if groups > 1 and inputs == 1:
        raise Unsupported("the library is the fastest route for a depthwise convolution")
    slides = _slides(x, weight, stride, padding, dilation)
    # Eager runs a 1-D convolution as a 2-D one, of a contiguous input and of the weight as it is.
    images = (x, weight) if x.ndim == 4 else (views.unsqueeze(weight, 2),)
    is_channels_last = any(suggested_format(env, t.type) == torch.channels_last for t in images)
    order = [0, *range(2, x.ndim), 1] if is_channels_last else list(range(x.ndim))

    source = _zero_padded(x, slides, order)
    terms = [Var(size) for size in (inputs, *window)]
    walk = (terms[dim - 1] for dim in memory_order(env, weight.type) if dim)
    over = tuple(term for term in walk if term.extent != 1)

    def total(at: list[Index]) -> Expr:
        (image, channel, *place), (feature, *taps) = at, indices_of(terms)
        first = channel // (outputs // groups) * inputs
        places = [
            p * s.stride + tap * s.dilation for p, tap, s in zip(place, taps, slides, strict=True)
        ]
        factors = (
            source.at([image, first + feature, *places]),
            weight.at([channel, feature, *taps]),
        )
        return Reduce(reducers.DOT, over, factors, False)

    shape = (x.shape[0], outputs, *(slide.positions for slide in slides))
    strides = strides_in_order(shape, order)
    result = define(env, x.device, shape, total, strides)
    if bias is None:
        return result
    return define(env, x.device, shape, lambda at: result.at(at) + bias.at(at[1:2]), strides)
