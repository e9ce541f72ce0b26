"""Variance and standard deviation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from dynabackend.graph.values import Tensor
from dynabackend.ops.build import define, elementwise, reduction, scalar, widen, with_strides
from dynabackend.ops.movement import views
from dynabackend.ops.promotion import Kind, require
from dynabackend.ops.reduction.reductions import Dims, reduced_dims, term_count
from dynabackend.ops.registry import aten, lowers
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import F64
from dynabackend_codegen.ir.expr import Expr, apply, less, where
from dynabackend_codegen.ir.index import Index


def moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the mean over `dims` and the sum of squared deviations, in float64, with dims kept.

    Narrower types are read once: float64 sums absorb the cancellation around a first element.
    Float64 itself takes a first pass that moves the pivot to its mean.
    """
    pivot = _first_elements(x, dims)
    if x.element is F64:
        pivot = _moments_around(pivot, x, dims)[0]
    return _moments_around(pivot, x, dims)


def two_pass_moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the mean and the sum of squared deviations, in the type in which `x` is summed.

    The second pass corrects the first one's rounding, so a constant row is exactly its own mean.
    """
    pivot = reduction(reducers.DOT, dims, x, term=lambda v: _share(widen(v), x, dims), keepdim=True)
    return _moments_around(pivot, x, dims)


def _share(term: Expr, x: Tensor, dims: Sequence[int]) -> tuple[Expr, Expr]:
    """Return the factors of a term of a mean. Dividing afterwards would let the sum overflow."""
    return term, 1 / scalar(term_count(x, dims), term.dtype)


def _moments_around(pivot: Tensor, x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    wide = pivot.element
    deviation = lambda v, p: widen(v).to(wide) - p
    summed = lambda term: reduction(reducers.DOT, dims, x, pivot, term=term, keepdim=True)
    shift = summed(lambda v, p: _share(deviation(v, p), x, dims))
    squares = summed(lambda v, p: (deviation(v, p),) * 2)

    def centered(total: Expr, mean: Expr) -> Expr:
        spread = apply(prims.MAX, total - mean * (mean * scalar(term_count(x, dims), wide)), 0)
        has_overflowed = total.eq(wide.highest) & (abs(mean) < wide.highest)
        return where(has_overflowed, total, spread)

    mean = elementwise(lambda p, s: p + s, pivot, shift)
    return mean, elementwise(centered, squares, shift)


def _first_elements(x: Tensor, dims: Sequence[int]) -> Tensor:
    exists = less(0, term_count(x, dims))

    def formula(at: list[Index]) -> Expr:
        first = x.at([0 if dim in dims else index for dim, index in enumerate(at)], exists)
        return where(exists, widen(first).to(F64), math.nan)

    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return define(x.env, x.device, shape, formula)


def _spread_and_mean(
    takes_root: bool, x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    require(Kind.FLOAT, x.dtype)
    dims = reduced_dims(x, dim)
    mean, squares = moments(x, dims)
    lost = scalar(1 if correction is None else correction, F64)
    freedom = apply(prims.MAX, scalar(term_count(x, dims), F64) - lost, 0)

    def spread(s: Expr) -> Expr:
        variance = s / freedom
        return apply(prims.SQRT, variance) if takes_root else variance

    def finish(statistic: Tensor) -> Tensor:
        rounded = elementwise(lambda v: v.to(x.element), statistic)
        return rounded if keepdim else with_strides(views.squeeze(rounded, dims))

    return finish(elementwise(spread, squares)), finish(mean)


lowers(aten.var_mean.correction)(partial(_spread_and_mean, False))
lowers(aten.std_mean.correction)(partial(_spread_and_mean, True))
lowers(aten.var.correction)(lambda *args, **options: _spread_and_mean(False, *args, **options)[0])
lowers(aten.std.correction)(lambda *args, **options: _spread_and_mean(True, *args, **options)[0])
