"""Lowers reductions into the places that a tensor gives: `scatter_reduce` and `index_reduce`."""

from __future__ import annotations

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import define, elementwise, widen
from dynabackend.ops.movement import scatters
from dynabackend.ops.movement.gathers import require_positions
from dynabackend.ops.movement.scatters import Update, updated
from dynabackend.ops.operands import BoundsCheck
from dynabackend.ops.pointwise.division import div
from dynabackend.ops.promotion import Kind, require, same_dtype
from dynabackend.ops.registry import Context, aten, lowers
from dynabackend.shapes.layout import wrap_dim
from dynabackend.shapes.types import Shape
from dynabackend_codegen.ir.dtypes import F32, I32, I64, DType
from dynabackend_codegen.ir.expr import Check, Expr, bitcast, check, const, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.kernel import StoreMode


@lowers(aten.scatter_reduce, context=True)
def scatter_reduce(
    context: Context,
    x: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    if reduce == "sum" and (include_self or not x.element.is_half):
        start = x if include_self else scatters.scatter(x, dim, index, 0)
        return scatters.scatter_add(start, dim, index, src)
    updates = scatters.scatter_updates(x, dim, index, src)
    return _reduced(context, x, *updates, reduce, include_self)


@lowers(aten.index_reduce, context=True)
def index_reduce(
    context: Context,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    require_positions(index)
    same_dtype(x, source)
    if reduce == "sum":
        raise Unsupported("eager refuses a sum")
    if x.ndim != source.ndim:
        raise Unsupported("the source has another rank")
    bounds = BoundsCheck(IndexError, "index_reduce")
    updates = scatters.slice_updates(x, wrap_dim(dim, x.ndim), index, source, bounds)
    return _reduced(context, x, *updates, reduce, include_self)


def _reduced(
    context: Context, x: Tensor, shape: Shape, update: Update, reduce: str, include_self: bool
) -> Tensor:
    require(Kind.NUMERIC, x.dtype)
    if reduce not in ("amax", "amin", "mean", "prod", "sum"):
        raise Unsupported(f"no kernels scatter by {reduce!r}")
    if reduce == "prod" and context.machine(x.device).writes_race:
        raise Unsupported("this device has no atomic product")

    is_small = scatters.is_small(x, shape)

    def combined(start: Tensor, neutral: int, update: Update, mode: StoreMode) -> Tensor:
        """Return the outcome for each update if they are few, or else for each element of `x`."""
        blank = const(neutral, start.element)
        if is_small:
            start = start if include_self else elementwise(lambda _: blank, start)
            return scatters.outcomes(start, shape, update, mode)
        if not include_self:
            start = updated(start, shape, _writing(update, blank), StoreMode.LAST_WINS)
        return updated(start, shape, update, mode)

    def update_rank(at: list[Index]) -> tuple[list[Index], Expr]:
        place, value = update(at)
        return list(place), _rank(value, reduce == "amin")

    if reduce == "prod":
        result = combined(x, 1, update, StoreMode.MUL)
    elif reduce == "sum":
        result = combined(x, 0, update, StoreMode.ADD)
    elif reduce == "mean":
        totals = combined(x, 0, update, StoreMode.ADD)
        none = define(x.env, x.device, x.shape, lambda at: const(include_self, I64))
        count = scatters.outcomes if is_small else updated
        counts = count(none, shape, _writing(update, const(1, I64)), StoreMode.ADD)
        counts = elementwise(lambda n: where(n.eq(0), 1, n).to(x.element), counts)
        result = div(totals, counts, rounding_mode=None if x.element.is_float else "floor")
    else:
        own = define(x.env, x.device, x.shape, lambda at: _rank(x.at(at), reduce == "amin"))
        ranks = combined(own, int(own.element.lowest), update_rank, StoreMode.MAX)
        result = elementwise(lambda rank: _value(rank, x.element, reduce == "amin"), ranks)
    return scatters.written_back(x, result, update) if is_small else result


def _writing(update: Update, constant: Expr) -> Update:
    """Return an update of the same places, with the same check of their bounds."""

    def replaced(at: list[Index]) -> tuple[list[Index], Expr]:
        place, value = update(at)
        if isinstance(value, Check):
            return list(place), check(constant, value.ok, value.fault)
        return list(place), constant

    return replaced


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
