"""Convolutions, transposed convolutions and their gradients, as reductions.

All of them are made of three sums: `_correlated` slides a window over an image, `_spread` is its
adjoint for the image, and `_window_sums` is its adjoint for the weight.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Assembled, Computed, Tensor, Write
from dynabackend.ops.build import (
    Formula,
    converted,
    define,
    indices_of,
    reduction,
    variables,
    widen,
    with_strides,
)
from dynabackend.ops.movement import views
from dynabackend.ops.nn.windows import Sliding
from dynabackend.ops.operands import padded_at, require_shape
from dynabackend.ops.promotion import Kind, require, same_dtype
from dynabackend.ops.registry import aten, library, lowers
from dynabackend.shapes.env import floor_divide
from dynabackend.shapes.layout import (
    channels_last_order,
    memory_order,
    strides_in_order,
    suggested_format,
)
from dynabackend.shapes.types import TensorType
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import Expr, Reduce, const
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.sizes import Size, is_static, normal

library(aten.convolution, aten.convolution_backward, kind="convolution_library")

_MOST_PHASES = 16


class Padded(Computed):
    """An image with a border of zeros. Planning may have its producer write straight into it."""

    def __init__(self, x: Tensor, borders: Sequence[tuple[int, int]], order: Sequence[int]) -> None:
        x = views.narrow(x, 1, 0, x.env.constant(x.shape[1]))  # as the weight's sizes are
        self.image, self.borders = x, borders
        sides = list(zip(x.shape[2:], borders, strict=True))
        shape = (*x.shape[:2], *(normal(size + sum(border)) for size, border in sides))
        over = variables(shape)
        at = indices_of(over)
        inner = [index - low for index, (low, _) in zip(at[2:], borders, strict=True)]
        kind = TensorType(shape, strides_in_order(shape, order), x.dtype, x.device)
        super().__init__(x.env, kind, over, padded_at(x, [*at[:2], *inner]))

    def as_writes(self) -> list[Write]:
        """Return writes that have no masks: the two borders of each dim, and then the image."""
        order, writes = memory_order(self.env, self.type), []
        for dim, border in enumerate(self.borders, 2):
            if width := max(border):
                over, side = variables(views.replaced(self.shape, dim, width)), Var(2)
                place = over[dim].index + side.index * normal(self.shape[dim] - width)
                loops = [var for n in order for var in ((side, over[n]) if n == dim else [over[n]])]
                at = views.replaced(indices_of(over), dim, place)
                writes.append(Write(tuple(loops), tuple(at), const(0, self.element)))
        over = variables(self.image.shape)
        shifts = [0, 0, *(low for low, _ in self.borders)]
        at = [var.index + shift for var, shift in zip(over, shifts, strict=True)]
        image = self.image.at(indices_of(over))
        return [*writes, Write(tuple(over[dim] for dim in order), tuple(at), image)]


class _Slide(Sliding):
    """The places that a window takes along a dim of an image, which are its positions."""

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation

    def pixel(self, position: Index, tap: Index) -> Index:
        """Return the place of a tap in the padded image."""
        return position * self.stride + tap * self.dilation

    def taps_at(self, phase: int) -> range:
        """Return the taps that fall on the pixels `phase`, `phase + stride` and so on."""
        meeting = range(self.kernel)
        first = (t for t in meeting if not (phase + self.padding - t * self.dilation) % self.stride)
        step = self.stride // math.gcd(self.stride, self.dilation)
        return range(next(first, self.kernel), self.kernel, step)

    @property
    def missing_positions(self) -> tuple[int, int]:
        """How many places before the first and after the last a pixel may ask for."""
        after = normal(floor_divide(self.size - 1 + self.padding, self.stride) - self.windows + 1)
        if not is_static(after):
            after = (self.reach - self.padding + max(self.stride, self.dilation) - 1) // self.stride
        return max((self.reach - self.padding) // self.stride, 0), max(after, 0)


class _Convolution:
    """The sizes and the layout that a convolution shares with its gradients."""

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        stride: Sequence[Size],
        padding: Sequence[Size],
        dilation: Sequence[Size],
        transposed: bool,
        output_padding: Sequence[Size],
        groups: Size,
    ) -> None:
        env = self.env = x.env
        require(Kind.FLOAT, same_dtype(x, weight))
        if x.ndim not in (3, 4) or weight.ndim != x.ndim:
            raise Unsupported("the library is the only route for it")
        self.weight, self.device = weight, x.device
        # A filter is a slice of the weight along dim 0. It reads `features` channels of an image.
        self.filters, self.features, *window = map(env.constant, weight.shape)
        self.groups, self.sizes = env.constant(groups), (self.filters, self.features, *window)
        if 0 in (*x.shape, *weight.shape) or self.groups < 1 or self.filters % self.groups:
            raise Unsupported("it is empty or invalid")
        env.unify(x.shape[1], self.filters if transposed else self.features * self.groups)
        settings = [
            [*map(env.constant, setting)] * (len(window) // len(setting))
            for setting in (stride, padding, dilation, output_padding or [0])
        ]
        per_dim = zip(x.shape[2:], window, *settings, strict=True)
        self.slides = [self._slide(transposed, *each) for each in per_dim]
        self.order = self._memory_order(x)

    def _slide(
        self, transposed: bool, size: Size, window: int, stride: int, pad: int, gap: int, more: int
    ) -> _Slide:
        if not transposed:
            return _Slide.along(self.env, size, window, stride, pad, gap)
        if min(stride, gap) < 1 or pad < 0 or not 0 <= more < max(stride, gap):
            raise Unsupported("a setting is out of range")
        last = normal((size - 1) * stride + (window - 1) * gap - 2 * pad + more)
        if self.env.less(last, 0):
            raise Unsupported("the window does not fit")
        return _Slide(normal(last + 1), size, window, stride, pad, gap)

    def _memory_order(self, x: Tensor) -> list[int]:
        # Eager runs a 1-D convolution as a 2-D one, of a contiguous input and the weight as it is.
        images = (x, self.weight) if x.ndim == 4 else (views.unsqueeze(self.weight, 2),)
        if all(suggested_format(self.env, t.type) != torch.channels_last for t in images):
            return list(range(x.ndim))
        if not (x.dtype is torch.float32 or x.element.is_half):
            raise Unsupported("its layout is the library's choice")
        return channels_last_order(x.ndim)

    def _padded(self, x: Tensor, borders: Sequence[tuple[int, int]]) -> Tensor:
        return Padded(x, borders, self.order) if any(map(any, borders)) else x

    def padded_image(self, image: Tensor) -> Tensor:
        return self._padded(image, [(slide.padding, slide.padding) for slide in self.slides])

    def padded_responses(self, responses: Tensor) -> Tensor:
        return self._padded(responses, [slide.missing_positions for slide in self.slides])

    def _define(self, shape: Sequence[Size], formula: Formula) -> Computed:
        return define(
            self.env, self.device, shape, formula, strides_in_order((*shape,), self.order)
        )

    def _under_window(self, image: Tensor, place: Sequence[Index], tap: Sequence[Index]) -> Expr:
        """Return the pixel that a filter's element `tap` meets at `place`, which has no channel."""
        (filter_, feature, *taps), (example, *positions) = tap, place
        channel = filter_ // (self.filters // self.groups) * self.features + feature
        pixels = map(_Slide.pixel, self.slides, positions, taps)
        return image.at([example, channel, *pixels])

    def correlated(self, image: Tensor) -> Tensor:
        """Return each filter's response at each position of a padded image."""
        terms = variables(self.sizes)
        over = [terms[dim] for dim in memory_order(self.env, self.weight.type) if dim]

        def total(at: list[Index]) -> Expr:
            tap = [at[1], *indices_of(terms[1:])]
            return _dot(over, self._under_window(image, [at[0], *at[2:]], tap), self.weight.at(tap))

        positions = (slide.windows for slide in self.slides)
        return self._define((image.shape[0], self.filters, *positions), total)

    def window_sums(self, image: Tensor, responses: Tensor) -> Tensor:
        """Return the gradient of the weight, given a padded image."""
        over = variables([image.shape[0], *(slide.windows for slide in self.slides)])
        place, shifts = indices_of(over), self._shifts(responses)

        def total(at: list[Index]) -> Expr:
            response = responses.at([place[0], at[0], *map(operator.add, place[1:], shifts)])
            return _dot(over, self._under_window(image, place, at), response)

        return self._define(self.sizes, total)

    def _shifts(self, responses: Tensor) -> list[int]:
        if isinstance(responses, Padded):
            return [low for low, _ in responses.borders]
        return [0] * len(self.slides)

    def spread(self, responses: Tensor, bias: Tensor | None) -> Tensor:
        """Return the image in which each padded response is added to the pixels of its window.

        With a stride, a pixel's phase decides which taps fall on it, so each phase is its own sum.
        """
        phases = list(itertools.product(*(range(slide.stride) for slide in self.slides)))
        if len(phases) > _MOST_PHASES:
            raise Unsupported("the library is the fastest route for so long a stride")
        weight = self.weight
        if len(phases) > 1 and weight.strides[1] != 1:  # a phase would pick its taps one by one
            order = channels_last_order(weight.ndim)
            weight = with_strides(weight, strides_in_order(weight.shape, order))
        parts = {each: self.finished(self._phase(responses, weight, each), bias) for each in phases}
        if len(parts) == 1:
            return parts[phases[0]]
        writes = []
        for phase, part in parts.items():
            over = variables(part.shape)
            at = indices_of(over)
            pixels = (i * s.stride + n for i, s, n in zip(at[2:], self.slides, phase, strict=True))
            loops = tuple(over[dim] for dim in self.order)
            writes.append(Write(loops, (*at[:2], *pixels), part.at(at)))
        shape = (*part.shape[:2], *(slide.size for slide in self.slides))
        kind = TensorType(shape, strides_in_order(shape, self.order), part.dtype, self.device)
        return Assembled(self.env, kind, writes)

    def _phase(self, responses: Tensor, weight: Tensor, phase: Sequence[int]) -> Tensor:
        per_dim = [(s, n, s.taps_at(n)) for s, n in zip(self.slides, phase, strict=True)]
        member, *steps = over = variables(
            [self.filters // self.groups, *(len(t) for *_, t in per_dim)]
        )
        taps = [var.index * t.step + t.start for var, (*_, t) in zip(steps, per_dim, strict=True)]
        # The division is exact, since these are the taps that fall on this phase.
        offsets = [
            (n + s.padding - tap * s.dilation) // s.stride + shift
            for (s, n, _), tap, shift in zip(per_dim, taps, self._shifts(responses), strict=True)
        ]

        def total(at: list[Index]) -> Expr:
            if not all(t for *_, t in per_dim):
                return widen(const(0, self.weight.element))
            filter_ = at[1] // self.features * member.extent + member.index
            response = responses.at([at[0], filter_, *map(operator.add, at[2:], offsets)])
            return _dot(over, response, weight.at([filter_, at[1] % self.features, *taps]))

        counts = (normal(floor_divide(s.size - n + s.stride - 1, s.stride)) for s, n, _ in per_dim)
        return self._define((responses.shape[0], self.features * self.groups, *counts), total)

    def finished(self, totals: Tensor, bias: Tensor | None = None) -> Tensor:
        """Add the bias, and round to the weight's type."""

        def formula(at: list[Index]) -> Expr:
            value = totals.at(at) if bias is None else totals.at(at) + widen(bias.at(at[1:2]))
            return value.to(self.weight.element)

        return self._define(totals.shape, formula)


def _dot(over: Sequence[Var], a: Expr, b: Expr) -> Expr:
    loops = tuple(var for var in over if var.extent != 1)
    a, b = widen(a), widen(b)
    return Reduce(reducers.DOT, loops, (a, b), False) if loops else a * b


@lowers(aten.convolution)
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    it, is_transposed = _Convolution(x, weight, *settings), settings[3]
    if bias is not None:
        same_dtype(x, bias)
        require_shape(bias, [it.features * it.groups if is_transposed else it.filters])
    if is_transposed:
        return it.spread(it.padded_responses(x), bias)
    return it.finished(it.correlated(it.padded_image(x)), bias)


@lowers(aten.convolution_backward)
def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any
) -> tuple[Tensor | None, ...]:
    *settings, (wants_input, wants_weight, wants_bias) = rest
    it, is_transposed = _Convolution(x, weight, *settings), settings[3]
    same_dtype(x, grad)
    sides = (slide.size if is_transposed else slide.windows for slide in it.slides)
    channels = it.features * it.groups if is_transposed else it.filters
    require_shape(grad, [x.shape[0], channels, *sides])
    for_input = for_weight = for_bias = None
    image, responses = it.padded_image(grad if is_transposed else x), x if is_transposed else grad
    if wants_input and is_transposed:
        for_input = it.finished(it.correlated(image))
    elif wants_input:
        responses = it.padded_responses(responses)
        for_input = it.spread(responses, None)
    if wants_weight:
        for_weight = it.finished(it.window_sums(image, responses))
    if wants_bias:
        for_bias = converted(reduction(reducers.SUM, [0, *range(2, x.ndim)], grad), x.dtype)
    return for_input, for_weight, for_bias
