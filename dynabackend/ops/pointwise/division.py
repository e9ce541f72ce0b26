"""Quotients and remainders."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import kernel_dtype, widen
from dynabackend.ops.pointwise.arithmetic import host_scalars, on_cpu, unrounded_factors
from dynabackend.ops.promotion import Kind, Operand, lowers_to, pointwise, result_dtype
from dynabackend.ops.registry import aten, lowers
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.expr import FALSE, Expr, Fault, apply, check, where

ZERO_DIVISION = Fault(RuntimeError, "ZeroDivisionError")

lowers_to(aten.reciprocal, lambda x: 1 / x, to_float=True)


@lowers(aten.div, aten.true_divide)
def div(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Tensor:
    unrounded = unrounded_factors(a, b)
    if rounding_mode is None:
        # On a GPU, eager multiplies by the reciprocal of a divisor that the host holds.
        inverts = 1 in host_scalars(a, b)
        quotient = lambda x, y: x * (1 / y) if inverts else x / y
        return pointwise(quotient, a, b, to_float=True, unrounded=unrounded)
    if rounding_mode not in ("floor", "trunc"):
        raise Unsupported(f"there is no rounding mode {rounding_mode!r}")
    floors = rounding_mode == "floor"
    dtype = kernel_dtype(result_dtype(a, b))

    def rounded(step: Expr) -> Expr:
        """Round a step to half precision as eager does, which can change the quotient."""
        return step if unrounded else widen(step.to(dtype))

    def formula(x: Expr, y: Expr) -> Expr:
        if dtype.is_float:
            return _floor_quotient(x, y, rounded) if floors else apply(prims.TRUNC, rounded(x / y))
        quotient, rest = _integer_division(x, y, raises=on_cpu(a, b))
        return quotient - _has_wrong_sign(rest, y).to(dtype) if floors else quotient

    return pointwise(formula, a, b, takes=Kind.NUMERIC, unrounded=unrounded)


def _remainder(floors: bool, a: Operand, b: Operand) -> Tensor:
    def formula(x: Expr, y: Expr) -> Expr:
        is_float = x.dtype.is_float
        rest = apply(prims.FMOD, x, y) if is_float else _integer_division(x, y, on_cpu(a, b))[1]
        return where(_has_wrong_sign(rest, y), rest + y, rest) if floors else rest

    return pointwise(formula, a, b, takes=Kind.NUMERIC)


lowers(aten.floor_divide)(partial(div, rounding_mode="floor"))
lowers(aten.remainder)(partial(_remainder, True))
lowers(aten.fmod)(partial(_remainder, False))


def _has_wrong_sign(rest: Expr, divisor: Expr) -> Expr:
    """Return whether truncating and flooring division give different results."""
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def _integer_division(x: Expr, y: Expr, raises: bool) -> tuple[Expr, Expr]:
    """Return the truncated quotient and its remainder, without ever dividing by 0 or -1."""
    negates = y.eq(-1) if y.dtype.is_signed_int else FALSE
    divisor = where(y.eq(0) | negates, 1, y)
    if raises:
        divisor = check(divisor, y.ne(0), ZERO_DIVISION)
    quotient = apply(prims.TRUNCDIV, x, divisor)
    return where(negates, -x, quotient), x - quotient * divisor


def _floor_quotient(x: Expr, y: Expr, rounded: Callable[[Expr], Expr]) -> Expr:
    """Floor-divide floats as Python does, since `floor(x / y)` can be one too high."""
    rest = apply(prims.FMOD, x, y)
    near = rounded(rounded(x - rest) / y)
    near = where(_has_wrong_sign(rest, y), rounded(near - 1), near)
    whole = apply(prims.FLOOR, near)
    whole = where(near - whole > 0.5, whole + 1, whole)
    plain = x / y
    return where(y.eq(0), plain, where(near.eq(0), apply(prims.COPYSIGN, 0, plain), whole))
