"""Describes how pooling windows cover a dim, and reduces over the elements of a window."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Self

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import indices_of, variables, widen
from dynabackend.ops.operands import between
from dynabackend.shapes.env import SizeEnv, ceil_divide, floor_divide
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.expr import FALSE, TRUE, Expr, Reduce, apply, less, position, where
from dynabackend_codegen.ir.index import Index, as_index
from dynabackend_codegen.ir.sizes import Size, is_static, normal
from dynabackend_codegen.ir.state import Reducer, identity

LARGEST_UNROLLED_WINDOW = 16


@dataclass(frozen=True)
class Reach:
    """The elements that one result reads along one dim: at most `count`, each with a mask."""

    count: Size
    element: Callable[[Index], tuple[Index, Expr]]


@dataclass(frozen=True)
class Sliding:
    size: Size
    windows: Size
    kernel: Size
    stride: Size
    padding: Size = 0
    dilation: Size = 1
    counts_padding: bool = True
    ceil_mode: bool = False  # the last window may run past the padding

    @classmethod
    def along(cls, env: SizeEnv, size: Size, *window: Size, ceil_mode: bool = False) -> Self:
        """Fit in the windows of a kernel, a stride, a padding and a dilation."""
        kernel, stride, padding, dilation = map(env.constant, window)
        if min(kernel, stride, padding + 1, dilation) < 1:
            raise Unsupported("the window is invalid")
        room = normal(size + 2 * padding - dilation * (kernel - 1) - 1)
        last = (ceil_divide if ceil_mode else floor_divide)(room, stride)
        if ceil_mode and env.at_most(size + padding, last * stride):
            last -= 1
        if env.less(last if ceil_mode else room, 0):
            raise Unsupported("the window is larger than the input")
        return cls(size, normal(last + 1), kernel, stride, padding, dilation, True, ceil_mode)

    def members(self, window: Index) -> Reach:
        def element(step: Index) -> tuple[Index, Expr]:
            member = window * self.stride - self.padding + step * self.dilation
            # Bounds cannot show that the last window fits, since its place is a quotient.
            fits = less(step * self.dilation, (self.kernel - 1) * self.dilation + 1 - self.padding)
            is_inside = fits is TRUE and not self.ceil_mode
            return member, less(-1, member) if is_inside else between(member, 0, self.size)

        return Reach(self.kernel, element)

    def windows_around(self, member: Index) -> Reach:
        """Return the windows that contain `member`. Its places in them lie `period` apart."""
        padded, common, period = member + self.padding, 1, self.stride
        first = padded % period
        if self.dilation != 1:  # the first place solves `place * dilation = padded (mod stride)`
            common = math.gcd(self.stride, self.dilation)
            period = self.stride // common
            first = padded // common * pow(self.dilation // common, -1, period) % period
        last = (padded - first * self.dilation) // self.stride

        def element(step: Index) -> tuple[Index, Expr]:
            window = last - step * (self.dilation // common)
            covers = less(first + step * period, self.kernel)
            if less(step * period + period - 1, self.kernel) is TRUE:
                covers = TRUE  # whatever the remainder, whose bounds an index does not know
            return window, between(window, 0, self.windows) & covers & less(padded % common, 1)

        return Reach(ceil_divide(self.kernel, period), element)

    def divisor(self, window: Index) -> Expr:
        margin = self.padding if self.counts_padding else 0
        start = window * self.stride - self.padding
        low, high = as_index(-margin), as_index(self.size + margin)
        end, fits = start + self.kernel, margin == self.padding and not self.ceil_mode
        if less(start, low) is FALSE and (less(high, end) is FALSE or fits):
            return position(self.kernel)
        first = apply(prims.MAX, position(start), position(low))
        return apply(prims.MIN, position(end), position(high)) - first


@dataclass(frozen=True)
class Adaptive:
    """Window `i` holds the elements that overlap the `i`th of equal parts of the input."""

    size: Size
    windows: Size
    shrinks: bool  # there are no more windows than elements, which each lie in two at most

    @staticmethod
    def _span(part: Index, parts: Size, size: Size) -> tuple[Index, Index]:
        return part * size // parts, (part * size + size + parts - 1) // parts

    def _overlapping(self, part: Index, parts: Size, size: Size, most: Size = None) -> Reach:
        start, end = self._span(part, parts, size)
        longest = most or normal(ceil_divide(size, parts) + 1)
        return Reach(longest, lambda step: (start + step, less(start + step, end)))

    def members(self, window: Index) -> Reach:
        return self._overlapping(window, self.windows, self.size)

    def windows_around(self, member: Index) -> Reach:
        return self._overlapping(member, self.size, self.windows, 2 if self.shrinks else None)

    def divisor(self, window: Index) -> Expr:
        start, end = self._span(window, self.windows, self.size)
        return position(end - start)


Axis = Sliding | Adaptive


def is_unrolled(reaches: Sequence[Reach]) -> bool:
    counts = [reach.count for reach in reaches]
    return all(map(is_static, counts)) and 0 < math.prod(counts) <= LARGEST_UNROLLED_WINDOW


def reduce_window(
    reducer: Reducer, reaches: Sequence[Reach], term: Callable[[list[Index], Expr], Expr]
) -> Expr:
    """Take the sum or maximum of `term(indices, mask)` over the elements of a window."""

    def masked(steps: Sequence[Index]) -> Expr:
        elements = [reach.element(step) for reach, step in zip(reaches, steps, strict=True)]
        mask = reduce(lambda a, b: a & b, (inside for _, inside in elements))
        value = term([index for index, _ in elements], mask)
        return where(mask, value, identity(reducer, value.dtype))

    counts = [reach.count for reach in reaches]
    if is_unrolled(reaches):
        terms = (masked([as_index(n) for n in steps]) for steps in product(*map(range, counts)))
        if reducer is reducers.SUM:
            return reduce(operator.add, terms) + 0  # eager starts from 0, and so never gives -0
        return reduce(lambda a, b: apply(prims.MAX, a, b), terms)
    over = variables(counts)
    loops = tuple(var for var in over if var.extent != 1)
    return Reduce(reducer, loops, (masked(indices_of(over)),), False)


def over_window(reducer: Reducer, x: Tensor, at: list[Index], reaches: Sequence[Reach]) -> Expr:
    """Reduce a window in the last dims of `x`, at the first of the indices `at` in the others."""
    outer = at[: -len(reaches)]
    return reduce_window(reducer, reaches, lambda inner, mask: widen(x.at([*outer, *inner], mask)))
