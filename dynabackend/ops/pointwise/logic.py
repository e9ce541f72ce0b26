"""Comparisons, tests, logic and bits."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from dynabackend.ops.promotion import Kind, formula_of
from dynabackend.ops.registry import aten
from dynabackend_codegen.ir.dtypes import BOOL
from dynabackend_codegen.ir.expr import FALSE, Expr, where


def _binary(op: Any, function: Callable[[Expr, Expr], Expr], takes: Kind = Kind.ANY) -> None:
    formula_of(op, takes=takes)(lambda a, b, /: function(a, b))


_binary(aten.eq, Expr.eq)
_binary(aten.ne, Expr.ne)
_binary(aten.lt, operator.lt)
_binary(aten.le, operator.le)
_binary(aten.gt, operator.gt)
_binary(aten.ge, operator.ge)
_binary(aten.logical_and, lambda a, b: a.to(BOOL) & b.to(BOOL))
_binary(aten.logical_or, lambda a, b: a.to(BOOL) | b.to(BOOL))
_binary(aten.logical_xor, lambda a, b: a.to(BOOL) ^ b.to(BOOL))
_binary(aten.bitwise_and, operator.and_, Kind.INTEGRAL)
_binary(aten.bitwise_or, operator.or_, Kind.INTEGRAL)
_binary(aten.bitwise_xor, operator.xor, Kind.INTEGRAL)


@formula_of(aten.logical_not)
def logical_not(x: Expr, /) -> Expr:
    return ~x.to(BOOL)


@formula_of(aten.bitwise_not, takes=Kind.INTEGRAL)
def bitwise_not(x: Expr, /) -> Expr:
    return ~x


@formula_of(aten.bitwise_left_shift, aten.__lshift__, takes=Kind.INT)
def shift_left(x: Expr, count: Expr, /) -> Expr:
    fits = (count >= 0) & (count < x.dtype.bits)
    return where(fits, x << where(fits, count, 0), 0)


@formula_of(aten.bitwise_right_shift, aten.__rshift__, takes=Kind.INT)
def shift_right(x: Expr, count: Expr, /) -> Expr:
    fits = (count >= 0) & (count < x.dtype.bits)
    shifted = x >> where(fits, count, x.dtype.bits - 1)
    return shifted if x.dtype.is_signed_int else where(fits, shifted, 0)


@formula_of(aten.isnan)
def isnan(x: Expr, /) -> Expr:
    return x.ne(x) if x.dtype.is_float else FALSE


@formula_of(aten.isinf)
def isinf(x: Expr, /) -> Expr:
    return abs(x).eq(math.inf) if x.dtype.is_float else FALSE


@formula_of(aten.isposinf)
def isposinf(x: Expr, /) -> Expr:
    return x.eq(math.inf) if x.dtype.is_float else FALSE


@formula_of(aten.isneginf)
def isneginf(x: Expr, /) -> Expr:
    return x.eq(-math.inf) if x.dtype.is_float else FALSE
