"""The hottest math functions use AVX-512's in-register tables and exponent instructions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dynabackend_codegen.cpu.emit.builder import (
    Builder,
    Value,
    constant,
    constant_vector,
    llvm_type,
)
from dynabackend_codegen.cpu.emit.math import coefficients as fitted
from dynabackend_codegen.cpu.emit.math import ranges
from dynabackend_codegen.cpu.emit.math.portable import EXP2_REACH
from dynabackend_codegen.cpu.emit.math.steps import (
    FRACTION_BITS,
    at_least,
    at_most,
    bits_of,
    horner,
    mad,
    rounder,
    with_sign_of,
)
from dynabackend_codegen.ir.dtypes import F32, I8, I16, I32, DType
from dynabackend_codegen.ir.expr import Apply, Expr, where
from dynabackend_codegen.ir.prims import Prim

_CURRENT_ROUNDING = constant(4, I32)


@dataclass(frozen=True, eq=False, kw_only=True)
class Intrinsic(Prim):
    """This instruction takes whole registers. Other lane counts are padded or split to fit it."""

    arguments: Callable[..., Sequence[Value]]  # those of LLVM's intrinsic, given the operands

    def emit(self, builder: Builder, dtype: DType, args: Sequence[Value]) -> Value:
        name = f"llvm.x86.avx512.{self.name}.{'ps' if dtype is F32 else 'pd'}.512"
        full = 512 // dtype.bits
        padded = lambda own: self.arguments(*(_padded(builder, x, full) for x in own))
        call = lambda *own: builder.call(name, dtype, full, *padded(own))
        return builder.by_register(args, full, call)


def _padded(builder: Builder, value: Value, lanes: int) -> Value:
    if value.lanes == lanes:
        return value
    if value.lanes == 1:
        text = f"insertelement {llvm_type(value.dtype, lanes)} undef, {value}, i32 0"
        return builder.pure(text, value.dtype, lanes, (value,))
    undefined = Value("undef", value.dtype, value.lanes)
    return builder.shuffle(value, undefined, [min(lane, value.lanes) for lane in range(lanes)])


def _unmasked(name: str, *operands: Expr, control: int | None = None) -> Expr:
    def arguments(*args: Value) -> Sequence[Value]:
        immediate = [] if control is None else [constant(control, I32)]
        all_lanes = constant(-1, I16 if args[0].lanes == 16 else I8)
        return [*args, *immediate, args[0], all_lanes, _CURRENT_ROUNDING]

    prim = Intrinsic(f"mask.{name}", len(operands), arguments=arguments)
    return Apply(prim, operands, operands[0].dtype)


def _scale(x: Expr, exponent: Expr) -> Expr:
    """Return `x * 2**floor(exponent)`. An exponent of inf gives inf even where `x` is NaN."""
    return _unmasked("scalef", x, exponent)


def _remainder(x: Expr, kept_bits: int) -> Expr:
    """Return `x` less the nearest multiple of `2 ** -kept_bits`, or zero if `x` is infinite."""
    return _unmasked("reduce", x, control=kept_bits << 4)


def _lookup(table: Sequence[float], index: Expr, dtype: DType = F32) -> Expr:
    """Return `table[index % len(table)]`."""
    middle = len(table) // 2
    low, high = constant_vector(table[:middle], dtype), constant_vector(table[middle:], dtype)
    prim = Intrinsic("vpermi2var", 1, arguments=lambda picks: (low, picks, high))
    return Apply(prim, (index,), dtype)


def _table_exponential(rounded: Expr, n: Expr, r: Expr, slope: Sequence[float]) -> Expr:
    """Return `2**n * (1 + r * slope(r))`. The low bits of `rounded` hold the fraction of `n`."""
    entry = _lookup(fitted.EXP2_TABLE[r.dtype], bits_of(rounded), r.dtype)
    return _scale(mad(entry * r, horner(r, slope), entry), n)


def exp(x: Expr) -> Expr:
    """Huge arguments need no clamp: an even degree keeps the polynomial positive for any `r`."""
    dtype = x.dtype
    high, low = fitted.LN_2[dtype]
    x = at_least(x, -EXP2_REACH[dtype] * math.log(2))
    shift = rounder(dtype, ranges.TABLE_BITS[dtype])
    rounded = mad(x, math.log2(math.e), shift)
    n = rounded - shift
    r = mad(n, -low, mad(n, -high, x))
    return _table_exponential(rounded, n, r, fitted.EXP_NEAR_TABLE[dtype])


def exp2(x: Expr) -> Expr:
    kept_bits = ranges.TABLE_BITS[x.dtype]
    r = _remainder(x, kept_bits)
    rounded = x + rounder(x.dtype, kept_bits)
    return _table_exponential(rounded, x - r, r, fitted.EXP2_NEAR_TABLE[x.dtype])


def _table_logarithm(
    reciprocals: Sequence[float], logs: Sequence[float], slope: Sequence[float], x: Expr
) -> Expr:
    """Zero and infinity come out right by their exponents, and negatives by a NaN mantissa."""
    mantissa = _unmasked("getmant", x, control=0b1100)
    index = bits_of(mantissa) >> (FRACTION_BITS[F32] - ranges.TABLE_BITS[F32])
    r = mad(mantissa, _lookup(reciprocals, index), -1)
    log_two = logs[-1]
    return mad(r, horner(r, slope), mad(_unmasked("getexp", x), log_two, _lookup(logs, index)))


log = functools.partial(
    _table_logarithm, fitted.LOG_RECIPROCALS, fitted.LOG_TABLE, fitted.LOG_NEAR_TABLE
)
log2 = functools.partial(
    _table_logarithm, fitted.LOG2_RECIPROCALS, fitted.LOG2_TABLE, fitted.LOG2_NEAR_TABLE
)


def tanh(x: Expr) -> Expr:
    size = at_most(abs(x), ranges.TANH_LAST)
    piece = bits_of(size + ranges.TANH_OFFSET) >> 20
    y = size - _lookup(fitted.TANH_CENTRES, piece)
    return with_sign_of(x, horner(y, [_lookup(table, piece) for table in fitted.TANH_PIECES]))


def erf(x: Expr) -> Expr:
    size = at_most(abs(x), ranges.ERF_LAST)
    piece = bits_of(size + rounder(F32, ranges.ERF_STEP_BITS))
    y = _remainder(size, ranges.ERF_STEP_BITS)
    first, *rest = (_lookup(table, piece) for table in fitted.ERF_PIECES)
    # The slope at zero lies midway between two floats, so the first piece is y + y * (slope - 1).
    # Only there is y the larger of the two.
    return with_sign_of(x, horner(y, [where(y < first, first, y), *rest]))
