"""Lowers reductions into the places that a tensor gives: `scatter_reduce` and `index_reduce`."""

from __future__ import annotations

from typing import Any

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import converted, define, elementwise, widen
from dynabackend.ops.movement import scatters
from dynabackend.ops.movement.gathers import out_of_range
from dynabackend.ops.movement.scatters import Updates, updated
from dynabackend.ops.operands import require_rank
from dynabackend.ops.pointwise.division import div
from dynabackend.ops.promotion import Kind, require, same_dtype
from dynabackend.ops.registry import Context, aten, lowers
from dynabackend_codegen.ir.dtypes import F32, I32, I64, DType
from dynabackend_codegen.ir.expr import Check, Expr, bitcast, check, const, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.kernel import StoreMode


@lowers(aten.scatter_reduce, context=True)
def scatter_reduce(context: Context, x: Tensor, *args: Any, include_self: bool = True) -> Tensor:
    dim, index, src, reduce = args
    if reduce == "sum" and (include_self or not x.element.is_half):
        start = x if include_self else scatters.scatter(x, dim, index, 0)
        return scatters.scatter(start, dim, index, src, reduce="add")
    return _reduced(context, x, scatters.scatter_updates(x, dim, index, src), reduce, include_self)


@lowers(aten.index_reduce, context=True)
def index_reduce(context: Context, x: Tensor, *args: Any, include_self: bool = True) -> Tensor:
    dim, index, source, reduce = args
    same_dtype(x, source)
    require_rank(source, x.ndim)
    if reduce == "sum":
        raise Unsupported("eager refuses a sum")
    fault = out_of_range(IndexError, "index_reduce")
    updates = scatters.slice_updates(x, dim, index, source, fault)
    return _reduced(context, x, updates, reduce, include_self)


def _reduced(context: Context, x: Tensor, updates: Updates, reduce: str, keeps: bool) -> Tensor:
    """With `keeps`, the old value of a place that is updated counts as a term."""
    require(Kind.NUMERIC, x.dtype)
    if reduce not in ("amax", "amin", "mean", "prod", "sum"):
        raise Unsupported(f"no kernels scatter by {reduce!r}")
    if reduce == "prod" and context.machine(x.device).writes_race:
        raise Unsupported("this device has no atomic product")
    are_few = updates.are_few(x)
    # This gives the outcome for each update if they are few, or else for each element of `x`.
    applied = scatters.outcomes if are_few else updated

    def combined(start: Tensor, neutral: int, updates: Updates, mode: StoreMode) -> Tensor:
        blank = const(neutral, start.element)
        if not keeps and are_few:
            start = elementwise(lambda _: blank, start)
        elif not keeps:
            start = updated(start, _writing(updates, blank), StoreMode.LAST_WINS)
        return applied(start, updates, mode)

    if reduce in ("amax", "amin"):
        own = define(x.env, x.device, x.shape, lambda at: _rank(x.at(at), reduce == "amin"))
        ranked = updates.writing(lambda at: _rank(updates.each(at)[1], reduce == "amin"))
        ranks = combined(own, int(own.element.lowest), ranked, StoreMode.MAX)
        result: Tensor = elementwise(lambda rank: _value(rank, x.element, reduce == "amin"), ranks)
    elif reduce == "prod":
        result = combined(x, 1, updates, StoreMode.MUL)
    else:
        result = combined(x, 0, updates, StoreMode.ADD)
    if reduce == "mean":
        start = define(x.env, x.device, x.shape, lambda at: const(keeps, I64))
        counts = applied(start, _writing(updates, const(1, I64)), StoreMode.ADD)
        # Eager counts in the tensor's dtype, so a narrow count may wrap around to 0.
        counts = elementwise(lambda n: where(widen(n).eq(0), 1, n), converted(counts, x.dtype))
        result = div(result, counts, rounding_mode=None if x.element.is_float else "floor")
    return updated(x, updates.writing(result.at), StoreMode.LAST_WINS) if are_few else result


def _writing(updates: Updates, constant: Expr) -> Updates:
    """Return updates of the same places, with the same check of their bounds."""

    def checked(at: list[Index]) -> Expr:
        _, value = updates.each(at)
        return check(constant, value.ok, value.fault) if isinstance(value, Check) else constant

    return updates.writing(checked)


def _rank(value: Expr, reverses: bool) -> Expr:
    """Return an integer that sorts as a value does, with NaN on top. Only those have atomics."""
    value = widen(value)
    integer = I64 if value.dtype.bits == 64 else I32
    rank = _ordered(bitcast(value, integer)) if value.dtype.is_float else value.to(integer)
    rank = ~rank if reverses else rank
    return where(value.eq(value), rank, integer.highest) if value.dtype.is_float else rank


def _value(rank: Expr, dtype: DType, reverses: bool) -> Expr:
    rank = ~rank if reverses else rank
    value = bitcast(_ordered(rank), F32 if dtype.is_half else dtype) if dtype.is_float else rank
    return value.to(dtype)


def _ordered(bits: Expr) -> Expr:
    """Turn a sign and a magnitude into two's complement order, or back."""
    return bits ^ ((bits >> (bits.dtype.bits - 1)) & bits.dtype.highest)
