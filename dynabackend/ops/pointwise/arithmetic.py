"""Sums, products, signs and rounding."""

from __future__ import annotations

import math
import operator
from functools import cache, partial

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Computed, Tensor
from dynabackend.ops.build import kernel_dtype, scalar, widen
from dynabackend.ops.movement import views
from dynabackend.ops.operands import require_rank
from dynabackend.ops.promotion import (
    Kind,
    Number,
    Operand,
    dtype_of,
    formula_of,
    kind_of,
    lowers_to,
    parameter,
    pointwise,
    result_dtype,
    same_dtype,
)
from dynabackend.ops.registry import aten, lowers
from dynabackend.torch_api.core import without_dispatch_modes
from dynabackend.torch_api.ops import inductor_fma
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import BOOL
from dynabackend_codegen.ir.expr import Expr, apply, const, fma, where


def times(a: Expr, b: Expr) -> Expr:
    return a & b if a.dtype is BOOL else a * b


def multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    if a.dtype is BOOL:
        return (a & b) | c
    return fma(a, b, c) if a.dtype.is_float else a * b + c


def scaled(x: Expr, factor: Number) -> Expr:
    return x if factor == 1 else times(x, parameter(factor, x.dtype))


def host_scalars(*operands: Operand) -> list[int]:
    """Return the positions of the operands that eager's GPU kernels take by value, unrounded."""
    if on_cpu(*operands):
        return []
    # The importer turns a 0-D CPU tensor into a formula that reads no memory.
    is_value = lambda x: on_cpu(x) or (isinstance(x, Computed) and not x.ndim and not x.reads)
    return [place for place, x in enumerate(operands) if is_value(x)]


def on_cpu(*operands: Operand) -> bool:
    return all(x.device.type == "cpu" for x in operands if isinstance(x, Tensor))


def unrounded_factors(a: Operand, b: Operand) -> list[int]:
    """Find the operands that a product or quotient in half precision keeps in float32."""
    if not on_cpu(a, b):
        return host_scalars(a, b)
    return [1] if not isinstance(b, Tensor) or b.type.numel == 1 else []


def _require_factor(factor: Number, dtype: torch.dtype) -> None:
    allowed = {Kind.BOOL: Kind.INTEGRAL, Kind.INT: Kind.INT, Kind.FLOAT: Kind.NUMERIC}
    if kind_of(dtype_of(factor)) not in allowed[kind_of(dtype)]:
        raise Unsupported(f"{factor} cannot scale a tensor of {dtype}")


def _sum(subtracts: bool, a: Operand, b: Operand, alpha: Number = 1) -> Tensor:
    if subtracts and torch.bool in (dtype_of(a), dtype_of(b)):
        raise Unsupported("bools cannot be subtracted")
    dtype = result_dtype(a, b)
    _require_factor(alpha, dtype)

    def formula(x: Expr, y: Expr) -> Expr:
        if alpha == 1:
            return x - y if subtracts else x | y if x.dtype is BOOL else x + y
        factor = widen(parameter(alpha, kernel_dtype(dtype) if on_cpu(a, b) else x.dtype))
        return multiply_add(y, -factor if subtracts else factor, x)

    return pointwise(formula, a, b, unrounded=host_scalars(a, b))


lowers(aten.add)(partial(_sum, False))
lowers(aten.sub)(partial(_sum, True))
lowers(aten.rsub)(lambda a, b, alpha=1: _sum(True, b, a, alpha))


@lowers(aten.mul)
def mul(a: Operand, b: Operand) -> Tensor:
    return pointwise(times, a, b, unrounded=unrounded_factors(a, b))


@formula_of(aten.addcmul, takes=Kind.NUMERIC)
def addcmul(x: Expr, a: Expr, b: Expr, /, value: Number = 1) -> Expr:
    return multiply_add(scaled(a, value), b, x)


@lowers(aten.addcdiv)
def addcdiv(x: Tensor, tensor1: Tensor, tensor2: Tensor, value: Number = 1) -> Tensor:
    if not (tensor1.dtype.is_floating_point or tensor2.dtype.is_floating_point):
        raise Unsupported("addcdiv does not divide integers")
    return pointwise(lambda base, a, b: base + scaled(a, value) / b, x, tensor1, tensor2)


@lowers(aten.addr)
def addr(x: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    require_rank(vec1, 1)
    require_rank(vec2, 1)
    operands = views.expand(x, vec1.shape + vec2.shape), views.unsqueeze(vec1, 1), vec2
    for factor in (alpha, beta):
        _require_factor(factor, result_dtype(*operands))

    def formula(base: Expr, u: Expr, v: Expr) -> Expr:
        u = scaled(u, alpha)
        if beta == 0:
            return times(u, v)
        total = multiply_add(u, v, scaled(base, beta))
        is_known = isinstance(beta, int | float)
        return total if is_known else where(scalar(beta, u.dtype).eq(0), times(u, v), total)

    return pointwise(formula, *operands)


@lowers(aten.lerp)
def lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    def formula(a: Expr, b: Expr, w: Expr) -> Expr:
        # Stepping from the nearer end makes weights 0 and 1 exact.
        near_start = abs(w) < 0.5
        return fma(where(near_start, w, w - 1), b - a, where(near_start, a, b))

    same_dtype(start, end)
    if not isinstance(weight, Tensor):
        return pointwise(
            lambda a, b: formula(a, b, parameter(weight, a.dtype)), start, end, takes=Kind.FLOAT
        )
    if weight.ndim:
        same_dtype(start, weight)
    return pointwise(
        formula, start, end, weight, takes=Kind.FLOAT, unrounded=host_scalars(start, end, weight)
    )


lowers_to(aten.neg, operator.neg, takes=Kind.NUMERIC)
lowers_to(aten.copysign, prims.COPYSIGN, to_float=True)
lowers_to(aten.frac, lambda x: x - apply(prims.TRUNC, x), takes=Kind.FLOAT)
# Dynamo writes `add_(alpha=)`, `addcmul_` and `addcdiv_` in terms of this op.
lowers_to(inductor_fma, multiply_add, takes=Kind.NUMERIC)


@formula_of(aten.abs, takes=Kind.NUMERIC)
def abs_(x: Expr, /) -> Expr:
    return abs(x) if x.dtype.is_float or x.dtype.is_signed_int else x


@formula_of(aten.sign, aten.sgn)
def sign(x: Expr, /) -> Expr:
    return x if x.dtype is BOOL else where(x < 0, -1, where(x > 0, const(1, x.dtype), 0))


@formula_of(aten.signbit)
def signbit(x: Expr, /) -> Expr:
    return (apply(prims.COPYSIGN, 1, x) if x.dtype.is_float else x) < 0


@formula_of(aten.angle, to_float=True)
def angle(x: Expr, /) -> Expr:
    is_negative = signbit(x) if _turns_negative_zero() else x < 0
    return where(x.eq(x), where(is_negative, const(math.pi, x.dtype), 0), x)


@cache
def _turns_negative_zero() -> bool:
    """Return whether the angle of -0.0 is pi, as it is in the newer versions of torch."""
    with without_dispatch_modes():
        return bool(torch.tensor(-0.0, device="cpu").angle())


def _whole(rounding: prims.Prim, x: Expr) -> Expr:
    return apply(rounding, x) if x.dtype.is_float else x


for _prim in (prims.FLOOR, prims.CEIL, prims.TRUNC, prims.ROUND):
    lowers_to(getattr(aten, _prim.name).default, partial(_whole, _prim), takes=Kind.NUMERIC)


@formula_of(aten.round.decimals, takes=Kind.FLOAT)
def round_decimals(x: Expr, /, *, decimals: int) -> Expr:
    if type(decimals) is not int or abs(decimals) > 308:
        raise Unsupported("the power of ten is not a finite constant")
    unit = 10.0 ** abs(decimals)
    if decimals < 0:
        return apply(prims.ROUND, x / unit) * unit
    return apply(prims.ROUND, x * unit) / unit
