"""Comparisons, tests, logic and bits."""

from __future__ import annotations

import math
import operator

from dynabackend.ops.promotion import Kind, formula_of, lowers_to
from dynabackend.ops.registry import aten
from dynabackend_codegen.ir.dtypes import BOOL
from dynabackend_codegen.ir.expr import FALSE, Expr, where

lowers_to(aten.eq, Expr.eq)
lowers_to(aten.ne, Expr.ne)
lowers_to(aten.lt, operator.lt)
lowers_to(aten.le, operator.le)
lowers_to(aten.gt, operator.gt)
lowers_to(aten.ge, operator.ge)
lowers_to(aten.isposinf, lambda x: x.eq(math.inf) if x.dtype.is_float else FALSE)
lowers_to(aten.isneginf, lambda x: x.eq(-math.inf) if x.dtype.is_float else FALSE)
lowers_to(aten.logical_and, lambda a, b: a.to(BOOL) & b.to(BOOL))
lowers_to(aten.logical_or, lambda a, b: a.to(BOOL) | b.to(BOOL))
lowers_to(aten.logical_xor, lambda a, b: a.to(BOOL) ^ b.to(BOOL))
lowers_to(aten.logical_not, lambda x: ~x.to(BOOL))
lowers_to(aten.bitwise_not, operator.invert, takes=Kind.INTEGRAL)
lowers_to(aten.bitwise_and, operator.and_, takes=Kind.INTEGRAL)
lowers_to(aten.bitwise_or, operator.or_, takes=Kind.INTEGRAL)
lowers_to(aten.bitwise_xor, operator.xor, takes=Kind.INTEGRAL)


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
