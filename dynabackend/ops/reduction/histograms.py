"""Lowers `histc` and `bincount`. Parts of the values are counted side by side, and then summed."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import converted, elementwise, reduction, scalar, zeros
from dynabackend.ops.movement import views
from dynabackend.ops.movement.scatters import Updates, updated
from dynabackend.ops.operands import require_shape
from dynabackend.ops.promotion import Kind, Number, require
from dynabackend.ops.reduction.reductions import amax, amin
from dynabackend.ops.registry import Context, aten, lowers
from dynabackend.shapes.env import ceil_divide, floor_divide
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import F32, F64, I64, DType
from dynabackend_codegen.ir.expr import Expr, Fault, apply, check, const, less, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.sizes import Size

_MOST_PARTS = 64
_FEWEST_VALUES_FOR_A_BIN = 16  # in each part, so that summing the parts costs little

# Takes the elements of the operands, and gives a bin and what to add to it.
Vote = Callable[..., tuple[Expr, Expr]]


def _counted(operands: list[Tensor], bins: Size, dtype: DType, vote: Vote) -> Tensor:
    """Add up the votes of all elements. One for a bin that does not exist is dropped."""
    x = operands[0]
    env, numel = x.env, x.type.numel
    # The order does not matter, and a flattened matrix is quicker to walk by its rows.
    shape = x.base.shape if x.base.type.numel == numel and x.base.ndim else [numel]
    operands = [views.reshape(operand, shape) for operand in operands]
    dim = max(range(len(shape)), key=lambda d: min(env.estimate(shape[d]), _MOST_PARTS))
    parts = floor_divide(numel, _FEWEST_VALUES_FOR_A_BIN * env.maximum(bins, 1))
    parts = env.maximum(env.minimum(env.minimum(parts, _MOST_PARTS), shape[dim]), 1)
    length = ceil_divide(shape[dim], parts)

    def update(at: list[Index]) -> tuple[list[Index], Expr]:
        part, *place = at
        place[dim] += part * length
        exists = less(place[dim], shape[dim])
        chosen, weight = vote(*(operand.at(place, exists) for operand in operands))
        spare = scalar(bins, I64)
        chosen = where(chosen < 0, spare, apply(prims.MIN, chosen, spare))
        return [part, chosen.as_index(bins + 1)], where(exists, weight, 0)

    # With the spare bin no row is empty, so it can be proved that the parts write apart.
    votes = Updates([parts, *views.replaced(shape, dim, length)], update)
    counts = updated(zeros(x, [parts, bins + 1], dtype), votes, StoreMode.ADD)
    return reduction(reducers.SUM, [0], views.narrow(counts, 1, 0, bins))


@lowers(aten.histc.default)
def histc(x: Tensor, bins: Size = 100, min: Number = 0, max: Number = 0) -> Tensor:
    env, element = x.env, x.element
    if element not in (F32, F64) or env.less(bins, 1) or env.less(x.type.numel, 1):
        raise Unsupported("it takes some bins, and some values in float32 or float64")
    if not all(isinstance(n, int | float) and abs(n) <= element.largest_finite for n in (min, max)):
        raise Unsupported("its range is not a finite constant")
    if min == max:
        low, high = _range_of(x)
    elif element.convert(min) < element.convert(max):
        low, high = const(min, element), const(max, element)
    else:
        raise Unsupported("its range is empty")

    def vote(value: Expr) -> tuple[Expr, Expr]:
        # Eager counts nothing in a range whose width overflows.
        is_inside = (value >= low) & (value <= high) & (high - low < math.inf)
        place = where(is_inside, (value - low) * scalar(bins, element) / (high - low), 0).to(I64)
        last = scalar(bins - 1, I64)
        return where(place > last, last, place), is_inside.to(I64)

    return converted(_counted([x], bins, I64, vote), x.dtype)


def _range_of(x: Tensor) -> tuple[Expr, Expr]:
    """Return the least and the greatest value, moved apart if they are equal."""

    def end(step: int, low: Expr, high: Expr) -> Expr:
        value = check(low if step < 0 else high, (low > -math.inf) & (high < math.inf), _NO_RANGE)
        # Adding 1 does not change a large value, so that moves to the next float instead.
        neighbour = apply(prims.NEXTAFTER, value, step * x.element.largest_finite)
        moved = apply(prims.MIN if step < 0 else prims.MAX, value + step, neighbour)
        return where(low.eq(high), moved, value)

    extrema = amin(x), amax(x)
    low, high = (elementwise(partial(end, step), *extrema).at([]) for step in (-1, 1))
    return low, high


_NO_RANGE = Fault(RuntimeError, "torch.histc: the range of the values is not finite")
_NEGATIVE = Fault(RuntimeError, "bincount only supports 1-d non-negative integral inputs.")


@lowers(aten.bincount.default, context=True)
def bincount(
    context: Context, x: Tensor, weights: Tensor | None = None, minlength: Size = 0
) -> Tensor:
    require(Kind.INT, x.dtype)
    env = x.env
    if x.ndim != 1 or env.less(minlength, 0) or env.less(x.shape[0], 1):
        raise Unsupported("it takes a vector that is not empty, and no negative length")
    if weights is not None:
        require_shape(weights, x.shape)

    def length(low: Expr, high: Expr) -> Expr:
        least, needed = scalar(minlength, I64), high.to(I64) + 1
        return check(where(needed > least, needed, least), low.to(I64) >= 0, _NEGATIVE)

    bins = context.read_size(elementwise(length, amin(x), amax(x)))
    if weights is None:
        return _counted([x], bins, I64, lambda value: (value.to(I64), const(1, I64)))
    dtype = F32 if weights.dtype == torch.float32 else F64
    return _counted([x, weights], bins, dtype, lambda value, w: (value.to(I64), w.to(dtype)))
