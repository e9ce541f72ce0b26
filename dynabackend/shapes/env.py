"""The symbols of one compilation, and what has been assumed about them.

A question about sizes is answered by proof where possible. Otherwise it is answered for the sizes
of the current call and recorded as a guard of our own: a call that breaks it compiles another
variant of the graph, and Dynamo never hears of it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy

from dynabackend.errors import Unsupported
from dynabackend.torch_api.symbols import FloorDiv, Max, Min
from dynabackend_codegen.ir.sizes import Size, estimate, exact_quotient, is_nonnegative, normal


@dataclass(frozen=True, eq=False)
class Scalar:
    """A Python float or bool that is known only at run time. Integers are sizes instead."""

    name: str
    kind: type
    hint: float | bool | None = None


@dataclass(frozen=True)
class Derived:
    """A scalar computed by Python from the graph's input sizes, before the guards are checked."""

    result: Scalar | sympy.Symbol
    function: Callable[..., Any]
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Range:
    """The values of a size that a plan suits. It is still correct for others."""

    size: Size
    least: int
    most: int
    room: Size | None  # while this is not negative, too little work depends on the size to matter


# A sympy boolean over sizes.
Condition = Any
_RELATIONS = {"==": sympy.Eq, "!=": sympy.Ne, ">=": sympy.Ge}


def _compare_with_zero(size: Size, relation: str) -> Condition:
    # Left to itself, sympy would call `n >= 0` true because of the very sign that it guards.
    return _RELATIONS[relation](sympy.sympify(normal(size)), sympy.S.Zero, evaluate=False)


class SizeEnv:
    def __init__(self) -> None:
        self.hints: dict[sympy.Symbol, int] = {}
        self.estimates: dict[sympy.Symbol, int] = {}  # the sizes that cost models plan for
        self.derived: list[Derived] = []
        self.guards: dict[Condition, None] = {}
        # Conditions on data-dependent sizes, which raise an error when they fail.
        self.requirements: dict[Condition, None] = {}
        self.data_dependent: list[sympy.Symbol] = []
        self.ranges: list[Range] = []
        self.pins_sizes = True  # a symbol may be held to a range, or by `constant` to one value
        self.is_general = False  # no pairwise value is stored by choice, since any size may come
        self._at_least_two: dict[sympy.Symbol, Size] = {}
        self._equals: dict[Size, Size] = {}
        self._proofs: dict[Size, bool] = {}
        self._scalar_count = 0

    def input_symbol(self, hint: int, is_size: bool) -> Size:
        """Create a symbol for an integer input. The caller makes sizes 0 and 1 constants."""
        name = f"s{len(self.hints)}"
        if is_size and hint >= 2:
            symbol = sympy.Symbol(name, integer=True, positive=True)
            self._at_least_two[symbol] = symbol + 1
            self.assume(symbol - 2, ">=")
        elif hint >= 0:
            symbol = sympy.Symbol(name, integer=True, nonnegative=True)
            self.assume(symbol, ">=")
        else:
            symbol = sympy.Symbol(name, integer=True)
        self.hints[symbol] = self.estimates[symbol] = hint
        return symbol

    def data_symbol(self, is_size: bool) -> Size:
        """Create a symbol for an integer that an op's result determines."""
        sign = {"nonnegative": True} if is_size else {}
        symbol = sympy.Symbol(f"u{len(self.data_dependent)}", integer=True, **sign)
        self.data_dependent.append(symbol)
        return symbol

    def scalar(self, kind: type, hint: float | bool | None = None) -> Scalar:
        self._scalar_count += 1
        return Scalar(f"f{self._scalar_count - 1}", kind, hint)

    def assume(self, size: Size, relation: str) -> None:
        """Add the guard `size <relation> 0`."""
        self.assume_true(_compare_with_zero(size, relation))

    def assume_true(self, condition: Condition) -> None:
        self.guards[condition] = None

    def require(self, size: Size, relation: str) -> None:
        self.requirements[_compare_with_zero(size, relation)] = None

    def hint(self, size: Size) -> int | None:
        """Return the value of `size` in the current call, or None if it depends on data."""
        if type(size) is int:
            return size
        return estimate(size, self.hints) if size.free_symbols <= self.hints.keys() else None

    def estimate(self, size: Size) -> int:
        return estimate(size, self.estimates)

    def proves_nonnegative(self, size: Size) -> bool:
        if type(size) is int:
            return size >= 0
        if size not in self._proofs:
            self._proofs[size] = is_nonnegative(size) or is_nonnegative(
                size.xreplace(self._at_least_two)
            )
        return self._proofs[size]

    def at_most(self, a: Size, b: Size, if_unknown: bool | None = None) -> bool:
        """Decide `a <= b`. If that depends on data, return `if_unknown` or decline the op."""
        slack = normal(b - a)
        if self.proves_nonnegative(slack):
            return True
        if self.proves_nonnegative(-slack - 1):
            return False
        hint = self.hint(slack)
        if hint is None:
            return self._unknown(f"{a} <= {b}", if_unknown)
        self.assume(slack if hint >= 0 else -slack - 1, ">=")
        return hint >= 0

    def less(self, a: Size, b: Size, if_unknown: bool | None = None) -> bool:
        return self.at_most(a + 1, b, if_unknown)

    def equal(self, a: Size, b: Size, if_unknown: bool | None = None) -> bool:
        gap = normal(a - b)
        if type(gap) is int:
            return gap == 0
        if self.proves_nonnegative(gap - 1) or self.proves_nonnegative(-gap - 1):
            return False
        hint = self.hint(gap)
        if hint is None:
            return self._unknown(f"{a} == {b}", if_unknown)
        self.assume(gap, "==" if hint == 0 else "!=")
        if hint == 0:
            self._record_equal(a, b)
        return hint == 0

    def _record_equal(self, a: Size, b: Size) -> None:
        a, b = self.representative(a), self.representative(b)
        if a != b:
            self._equals[a] = b

    def representative(self, size: Size) -> Size:
        """Return one size for all that the guards so far make equal, without adding a guard."""
        size = normal(size)
        while size in self._equals:
            size = self._equals[size]
        return size

    def is_one(self, size: Size) -> bool:
        """Return whether a dimension broadcasts. A data-dependent one never does."""
        return self.equal(size, 1, if_unknown=False)

    def is_empty(self, size: Size) -> bool:
        """Return whether a size is known to be 0. A data-dependent one may still be 0."""
        return self.equal(size, 0, if_unknown=False)

    def unify(self, a: Size, b: Size) -> Size:
        """Require two sizes to be equal, and return the simpler one."""
        gap = normal(a - b)
        if self.hint(gap) is None:
            self.require(gap, "==")
            self._record_equal(a, b)
        elif not self.equal(a, b):
            raise Unsupported(f"sizes {a} and {b} do not match")
        return b if type(b) is int else a

    def constant(self, size: Size) -> int:
        """Return the value of an integer that must be known when compiling, such as a `dim`."""
        hint = self.hint(size)
        if hint is None:
            raise Unsupported(f"{size} depends on data")
        if not (self.pins_sizes or type(size) is int):
            raise Unsupported(f"it needs {size} as a constant, and that has taken many values")
        self.equal(size, hint)
        return hint

    def minimum(self, a: Size, b: Size) -> Size:
        if self.proves_nonnegative(normal(b - a)):
            return a
        return b if self.proves_nonnegative(normal(a - b)) else normal(Min(a, b))

    def maximum(self, a: Size, b: Size) -> Size:
        if self.proves_nonnegative(normal(b - a)):
            return b
        return a if self.proves_nonnegative(normal(a - b)) else normal(Max(a, b))

    @staticmethod
    def _unknown(question: str, answer: bool | None) -> bool:
        if answer is None:
            raise Unsupported(f"whether {question} depends on data")
        return answer


def floor_divide(size: Size, divisor: Size) -> Size:
    if type(size) is int and type(divisor) is int:
        return size // divisor
    exact = exact_quotient(normal(size), normal(divisor))
    return normal(FloorDiv(sympy.sympify(size), sympy.sympify(divisor))) if exact is None else exact


def ceil_divide(size: Size, divisor: Size) -> Size:
    return floor_divide(size + divisor - 1, divisor)


def is_size(value: object) -> bool:
    return type(value) is int or isinstance(value, sympy.Expr)
