"""Describes how pooling windows cover a dim, and reduces over the elements of a window."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Protocol

from dynabackend.ops.build import indices_of, variables
from dynabackend.ops.operands import between
from dynabackend.shapes.env import ceil_divide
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


class Axis(Protocol):
    """Describes how the windows along one dim cover the input."""

    @property
    def windows(self) -> Size: ...
    def members(self, window: Index) -> Reach: ...
    def windows_around(self, member: Index) -> Reach: ...
    def divisor(self, window: Index) -> Expr: ...


@dataclass(frozen=True)
class Sliding:
    size: Size
    windows: Size
    kernel: Size
    stride: Size
    padding: Size = 0
    dilation: Size = 1
    counts_padding: bool = True

    def members(self, window: Index) -> Reach:
        def element(step: Index) -> tuple[Index, Expr]:
            member = window * self.stride - self.padding + step * self.dilation
            return member, between(member, 0, self.size)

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
        end = start + self.kernel
        if less(start, low) is FALSE and less(high, end) is FALSE:
            return position(self.kernel)
        first = apply(prims.MAX, position(start), position(low))
        return apply(prims.MIN, position(end), position(high)) - first


@dataclass(frozen=True)
class Adaptive:
    """Window `i` holds the elements that overlap the `i`th of equal parts of the input."""

    size: Size
    windows: Size

    @staticmethod
    def _span(part: Index, parts: Size, size: Size) -> tuple[Index, Index]:
        return part * size // parts, (part * size + size + parts - 1) // parts

    def _overlapping(self, part: Index, parts: Size, size: Size) -> Reach:
        start, end = self._span(part, parts, size)
        longest = normal(ceil_divide(size, parts) + 1)
        return Reach(longest, lambda step: (start + step, less(start + step, end)))

    def members(self, window: Index) -> Reach:
        return self._overlapping(window, self.windows, self.size)

    def windows_around(self, member: Index) -> Reach:
        return self._overlapping(member, self.size, self.windows)

    def divisor(self, window: Index) -> Expr:
        start, end = self._span(window, self.windows, self.size)
        return position(end - start)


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
    if all(map(is_static, counts)) and 0 < math.prod(counts) <= LARGEST_UNROLLED_WINDOW:
        terms = (masked([as_index(n) for n in steps]) for steps in product(*map(range, counts)))
        if reducer is reducers.SUM:
            return reduce(operator.add, terms) + 0  # eager starts from 0, and so never gives -0
        return reduce(lambda a, b: apply(prims.MAX, a, b), terms)
    over = variables(counts)
    loops = tuple(var for var in over if var.extent != 1)
    return Reduce(reducer, loops, (masked(indices_of(over)),), False)
