"""Searches of a list: by bisection if it is sorted, and else by comparing with all of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import define, elementwise, kernel_dtype, reduction, scalar, widen
from dynabackend.ops.movement import views
from dynabackend.ops.movement.gathers import gather
from dynabackend.ops.operands import require_dtype, require_rank, require_shape
from dynabackend.ops.promotion import Kind, require, result_dtype, same_dtype
from dynabackend.ops.registry import aten, lowers
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import I32, I64
from dynabackend_codegen.ir.expr import Expr, apply, const, position, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.sizes import Size

# Beyond this many, ATen gains by sorting.
_MOST_CANDIDATES = 64
_MOST_UNGATHERED = 32  # comparing with all of so many takes less time than gathering a few
_LONGEST_SEARCHED = 1 << 30  # the sum of two positions fits in an int32


@lowers(aten.isin.Tensor_Tensor)
def isin(
    x: Tensor, candidates: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    require(Kind.NUMERIC, same_dtype(x, candidates))
    count = candidates.type.numel
    if count == 0 or not x.env.at_most(count, _MOST_CANDIDATES, False):
        raise Unsupported("ATen is faster with that many candidates")
    pairs = views.unsqueeze(x, x.ndim), views.reshape(candidates, [count])
    found = reduction(reducers.MAX, [x.ndim], *pairs, term=lambda a, b: widen(a).eq(widen(b)))
    return elementwise(lambda value: ~value, found) if invert else found


@lowers(aten.searchsorted)
def searchsorted(
    ordered: Tensor,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """It probes the places that eager does, so they agree even where NaN upsets the order."""
    env, shape = ordered.env, x.shape if isinstance(x, Tensor) else ()
    if side not in (None, "right", None if right else "left") or not ordered.ndim:
        raise Unsupported("its arguments are invalid")
    if sorter:
        require_dtype(sorter, torch.int64)
        require_shape(sorter, ordered.shape)
        ordered = gather(ordered, -1, sorter)
    *batch, length = ordered.shape
    if batch and not (len(shape) == ordered.ndim and all(map(env.equal, batch, shape))):
        raise Unsupported("the leading dims of its operands differ")
    require(Kind.NUMERIC, dtype := result_dtype(ordered, x))
    element, is_right = kernel_dtype(dtype), right or side == "right"
    if not env.less(length, _LONGEST_SEARCHED):
        raise Unsupported("the list is too long")
    # One plan serves a list that grows to twice its length, for the price of one more step.
    steps = (env.hint(length) or 0).bit_length() + (type(length) is not int)
    if not env.less(length, 1 << steps):
        raise Unsupported("the length of the list depends on data")

    def formula(at: list[Index]) -> Expr:
        value = widen(x.at(at).to(element) if isinstance(x, Tensor) else scalar(x, element))

        def is_before(place: Index | Size) -> Expr:
            probed = widen(ordered.at([*at[: len(batch)], place]).to(element))
            return ~(value < probed if is_right else value <= probed)

        is_short = type(length) is int and length <= _MOST_UNGATHERED
        found = _by_tree(is_before, 0, length) if is_short else _bisected(is_before, length, steps)
        return found.to(I32 if out_int32 else I64)

    return define(env, ordered.device, shape, formula)


def _by_tree(is_before: Callable[[int], Expr], start: int, stop: int) -> Expr:
    if start == stop:
        return const(start, I32)
    middle = (start + stop) // 2
    halves = _by_tree(is_before, middle + 1, stop), _by_tree(is_before, start, middle)
    return where(is_before(middle), *halves)


def _bisected(is_before: Callable[[Index], Expr], length: Size, steps: int) -> Expr:
    start: Expr = const(0, I32)
    stop = end = position(length).to(I32)
    for step in range(steps):
        middle = (start + stop) >> 1
        may_be_done = type(length) is not int or length < (2 << step) - 1
        place = apply(prims.MIN, middle, end - 1) if may_be_done else middle
        rises = is_before(place.to(I64).as_index(length))
        later = apply(prims.MIN, middle + 1, stop) if may_be_done else middle + 1
        start, stop = where(rises, later, start), where(rises, stop, middle)
    return start


@lowers(aten.bucketize)
def bucketize(x: Any, boundaries: Tensor, **options: Any) -> Tensor:
    require_rank(boundaries, 1)
    return searchsorted(boundaries, x, **options)
