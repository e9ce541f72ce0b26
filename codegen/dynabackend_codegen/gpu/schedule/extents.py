"""Bounds symbolic sizes for scheduling, and evaluates them at a launch.

A schedule is made for a size class: every symbolic extent is known to be zero, or to lie below a
power of two. So rows of symbolic length stay in registers too, and no stage is ever empty.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

from dynabackend_codegen.cost.work import Estimator
from dynabackend_codegen.ir.expr import Expr, Reduce, loops_of
from dynabackend_codegen.ir.index import Index, Indirect, Var
from dynabackend_codegen.ir.sizes import BlockCount, Size, estimate, is_static, normal

SizeValues = Mapping[str, int]


@dataclass(frozen=True)
class SizeClass:
    ceilings: Mapping[Size, int]

    def ceiling(self, var: Var) -> int:
        """Return an upper bound on the extent of `var` that is less than twice the extent."""
        return self._ceiling(var.extent)

    def _ceiling(self, size: Size) -> int:
        if isinstance(size, BlockCount):
            return ceil_div(*map(self._ceiling, map(normal, size.args)))
        return estimate(size, self.ceilings)  # a size that staging made is bounded by its symbols

    @property
    def estimator(self) -> Estimator:
        """Sizes as the code that both targets share takes them."""
        return Estimator(self.ceilings)

    def points(self, variables: Iterable[Var]) -> int:
        return math.prod(self.ceiling(var) for var in variables)

    def work(self, nodes: Iterable[Expr]) -> int:
        """Return the total number of terms of the reductions among `nodes`."""
        states = {node.picking(0) for node in nodes if isinstance(node, Reduce)}
        return sum(self.points(loops_of(node)) for node in states)


def power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length() if count > 0 else 0


def power_of_two_below(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)


def powers_of_two(least: int, most: int) -> list[int]:
    return [1 << n for n in range(most.bit_length()) if 1 << n >= least]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def evaluate(size: Size, values: SizeValues) -> int:
    return size if is_static(size) else eval(_compiled(size), {}, values)


@lru_cache(maxsize=1 << 12)
def _compiled(size: Size) -> CodeType:
    return compile(str(size), "<size>", "eval")  # a polynomial prints as Python


def value_range(index: Index, values: SizeValues) -> tuple[int, int]:
    """Return inclusive bounds on `index`."""
    low = high = evaluate(index.offset, values)
    for first, last in _term_ranges(index, values):
        low, high = low + min(first, last), high + max(first, last)
    return low, high


def magnitude(index: Index, values: SizeValues) -> int:
    """Return a bound on the absolute value of every intermediate sum in `index`."""
    return max(
        abs(evaluate(part.offset, values))
        + sum(max(abs(first), abs(last)) for first, last in _term_ranges(part, values))
        for part in (index, *(quotient.dividend for quotient in index.quotients()))
    )


def _term_ranges(index: Index, values: SizeValues) -> Iterable[tuple[int, int]]:
    for atom, coefficient in index.terms:
        if isinstance(atom, Var | Indirect):
            limit = atom.extent if isinstance(atom, Var) else atom.limit
            first, last = 0, max(evaluate(limit, values) - 1, 0)
        else:
            divisor = max(evaluate(atom.divisor, values), 1)
            first, last = (end // divisor for end in value_range(atom.dividend, values))
        factor = evaluate(coefficient, values)
        yield first * factor, last * factor
