"""Sizes are Python ints where they are known, and expanded sympy polynomials elsewhere."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import sympy

# `int | sympy.Expr`. Sympy ships no types, so the union would collapse to Any in any case.
Size: TypeAlias = Any
Hints: TypeAlias = Mapping[sympy.Symbol, int]

UNKNOWN_SIZE_ESTIMATE = 1024


def normal(size: Size) -> Size:
    """Return the canonical form of a size, in which equal polynomials compare equal."""
    return size if type(size) is int else _expanded(size)


@lru_cache(maxsize=1 << 14)
def _expanded(size: Size) -> Size:
    size = sympy.sympify(size)
    if size.is_Add or size.is_Mul or size.is_Pow:
        opaque = {atom: sympy.Dummy() for atom in atoms(size) if not atom.is_Symbol}
        size = sympy.expand(size.xreplace(opaque)).xreplace({d: a for a, d in opaque.items()})
    return int(size) if size.is_Integer else size


def is_static(size: Size) -> bool:
    return type(size) is int


def product(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


class BlockCount(sympy.Function):
    """The number of blocks of a positive size that cover a size."""

    is_integer = is_nonnegative = True

    @classmethod
    def eval(cls, size: sympy.Expr, block: sympy.Expr) -> sympy.Integer | None:
        return (size + block - 1) // block if size.is_Integer and block.is_Integer else None

    def _sympystr(self, _: Any) -> str:
        """Print as Python, as every other size does."""
        size, block = self.args
        return f"(({size + block - 1}) // {block if block.is_Atom else f'({block})'})"


def block_count(size: Size, block: Size) -> Size:
    return -(-size // block) if type(size) is type(block) is int else BlockCount(size, block)


def atoms(size: Size) -> list[sympy.Expr]:
    """Return the polynomial's unknowns: symbols, and functions of them such as `n // 2`."""
    if type(size) is int or size.is_Number:
        return []
    if size.is_Add or size.is_Mul:
        return [atom for part in size.args for atom in atoms(part)]
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return atoms(size.base)
    return [size]


def is_nonnegative(size: Size) -> bool:
    """Return whether `size >= 0` follows from the signs of its symbols. False means unproven."""
    return size >= 0 if type(size) is int else _proves_nonnegative(normal(size))


@lru_cache(maxsize=1 << 14)
def _proves_nonnegative(size: Size) -> bool:
    if type(size) is int:
        return size >= 0
    shifted = {}
    for atom in atoms(size):
        if not atom.is_nonnegative:
            return False
        shifted[atom] = sympy.Dummy() + int(bool(atom.is_positive))
    terms = sympy.Add.make_args(sympy.expand(size.xreplace(shifted)))
    return all(term.as_coeff_Mul()[0] >= 0 for term in terms)


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """Return `size / divisor` if it is an integer for all values of the symbols, else None."""
    if type(size) is int and type(divisor) is int:
        return size // divisor if divisor and size % divisor == 0 else None
    if size == 0:
        return 0
    return None if type(size) is int or divisor == 0 else _polynomial_quotient(size, divisor)


@lru_cache(maxsize=1 << 14)
def _polynomial_quotient(size: Size, divisor: Size) -> Size | None:
    names = {atom: sympy.Dummy() for atom in atoms(size) + atoms(divisor)}
    divisor = sympy.sympify(divisor).xreplace(names)
    ratio = size.xreplace(names) / divisor
    ratio = sympy.expand(sympy.cancel(ratio) if divisor.is_Add else ratio)
    for term in sympy.Add.make_args(ratio):
        if not term.as_coeff_Mul()[0].is_Integer or not all(a.is_Symbol for a in atoms(term)):
            return None
    return normal(ratio.xreplace({dummy: atom for atom, dummy in names.items()}))


def estimate(size: Size, hints: Hints) -> int:
    """Return a likely value of `size`, for cost models. Correctness never depends on it."""
    if type(size) is int:
        return size
    if size in hints:
        return hints[size]
    values = {s: sympy.Integer(hints.get(s, UNKNOWN_SIZE_ESTIMATE)) for s in size.free_symbols}
    try:
        return int(size.xreplace(values))
    except (TypeError, ZeroDivisionError):
        return UNKNOWN_SIZE_ESTIMATE
