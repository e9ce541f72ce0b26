"""Expansions are made of these steps, besides the primitives that every target has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F32, F64, I32, I64, DType
from dynabackend_codegen.ir.expr import Apply, Expr, Operand, apply, bitcast, const
from dynabackend_codegen.ir.prims import Prim

FRACTION_BITS = {F32: 23, F64: 52}
EXPONENT_BIAS = {F32: 127, F64: 1023}

# An FMA where the host has one. Elsewhere float32 goes through float64, which is as good, and
# float64 rounds twice, which is good enough only on the way to a float32 result.
MULTIPLY_ADD = Prim("multiply_add", 3)
# An FMA where the host has one, and elsewhere a product and a sum, which a polynomial can bear.
HORNER_STEP = Prim("horner_step", 3)


@dataclass(frozen=True, eq=False, kw_only=True)
class SlowPath(Prim):
    """This step takes `usual`, `is_rare` and the operands of `function`."""

    function: Callable[..., Expr]


@dataclass(frozen=True, eq=False, kw_only=True)
class LibraryCall(Prim):
    """This step calls SLEEF if it is `by_vector` and the host has that, or else the C library."""

    function: Prim
    by_vector: bool


def unless_rare(usual: Expr, is_rare: Expr, function: Callable[..., Expr], *args: Expr) -> Expr:
    """Return `function(*args)` in the rare lanes. It runs only for vectors that have one."""
    prim = SlowPath(function.__name__, 2 + len(args), function=function)
    return Apply(prim, (usual, is_rare, *args), usual.dtype)


def from_sleef(function: Prim, *args: Expr) -> Expr:
    return apply(LibraryCall("sleef", len(args), function=function, by_vector=True), *args)


def from_libm(function: Prim, *args: Expr) -> Expr:
    return apply(LibraryCall("libm", len(args), function=function, by_vector=False), *args)


def mad(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply(MULTIPLY_ADD, a, b, c)


def horner(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    """Evaluate a polynomial of degree one or more, whose lowest coefficient comes first."""
    total = apply(HORNER_STEP, coefficients[-1], x, coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = apply(HORNER_STEP, total, x, coefficient)
    return total


def long_horner(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    """Evaluate the higher terms as two chains, which halves the wait for each step's result."""
    even, odd = (horner(x * x, coefficients[first::2]) for first in (2, 3))
    return horner(x, (*coefficients[:2], even, odd))


def at_least(x: Expr, bound: Operand) -> Expr:
    return apply(prims.MAX, x, bound)


def at_most(x: Expr, bound: Operand) -> Expr:
    return apply(prims.MIN, x, bound)


def square_root(x: Expr) -> Expr:
    return apply(prims.SQRT, x)


def with_sign_of(sign: Expr, size: Expr) -> Expr:
    return apply(prims.COPYSIGN, size, sign)


def bits_of(x: Expr) -> Expr:
    return bitcast(x, I32 if x.dtype is F32 else I64)


def from_bits(bits: Expr) -> Expr:
    return bitcast(bits, F32 if bits.dtype is I32 else F64)


def rounder(dtype: DType, kept_bits: int = 0, offset: int = 0) -> Expr:
    """Adding this rounds a small number to a multiple of `2 ** -kept_bits`.

    The low bits of the sum then hold that multiple plus `offset`, as a two's complement integer.
    """
    return const(1.5 * 2.0 ** (FRACTION_BITS[dtype] - kept_bits) + offset, dtype)


def power_of_two(exponent: Expr) -> Expr:
    """Return a normal `2 ** n`, for the `n` in the low bits of the integer `exponent`."""
    dtype = F32 if exponent.dtype is I32 else F64
    return from_bits((exponent + EXPONENT_BIAS[dtype]) << FRACTION_BITS[dtype])
