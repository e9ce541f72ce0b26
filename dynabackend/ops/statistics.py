"""Variance and standard deviation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dynabackend.graph.values import Tensor
from dynabackend.ops import views
from dynabackend.ops.build import define, elementwise, reduction, scalar, widen, with_strides
from dynabackend.ops.promotion import Kind, require
from dynabackend.ops.reductions import Dims, average, reduced_dims, term_count
from dynabackend.ops.registry import Form, aten, lowers
from dynabackend.shapes.layout import contiguous_strides
from dynabackend_codegen import prims
from dynabackend_codegen.dtypes import F64
from dynabackend_codegen.index import Index
from dynabackend_codegen.ir import Expr, Fold, apply, less, where


def moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean over `dims` and the sum of squared deviations from it, in float64, dims kept.

    Both come from the sums of `x - pivot` and of its square. Narrower types are read once: the
    pivot is the first element, and float64 sums absorb the cancellation. Float64 itself takes a
    first pass that makes the pivot its mean.
    """
    two_passes = x.element is F64
    pivot = average(x, dims, keepdim=True) if two_passes else _first_elements(x, dims)
    count = scalar(term_count(x, dims), F64)

    def deviation(v: Expr, p: Expr) -> Expr:
        return widen(v).to(F64) - p

    total = reduction(Fold.SUM, dims, x, pivot, term=deviation, keepdim=True)
    squares = reduction(
        Fold.DOT, dims, x, pivot, term=lambda v, p: (deviation(v, p),) * 2, keepdim=True
    )

    def centered(s2: Expr, s1: Expr) -> Expr:
        spread = apply(prims.MAX, s2 - s1 * (s1 / count), 0)
        return where(s2.eq(F64.highest), s2, spread) if two_passes else spread  # it overflowed

    mean = pivot if two_passes else elementwise(lambda p, s1: p + s1 / count, pivot, total)
    return mean, elementwise(centered, squares, total)


def _first_elements(x: Tensor, dims: Sequence[int]) -> Tensor:
    exists = less(0, term_count(x, dims))

    def formula(at: list[Index]) -> Expr:
        first = x.at([0 if dim in dims else index for dim, index in enumerate(at)], exists)
        return where(exists, widen(first).to(F64), 0)

    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return define(x.env, x.device, shape, formula)


def _spread_and_mean(
    x: Tensor, dim: Dims, correction: Any, keepdim: bool, takes_root: bool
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
        if keepdim:
            return rounded
        squeezed = views.squeeze(rounded, dims)
        return with_strides(squeezed, contiguous_strides(squeezed.shape))

    return finish(elementwise(spread, squares)), finish(mean)


@lowers(aten.var_mean.correction, form=Form.REDUCTION)
def var_mean(
    x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return _spread_and_mean(x, dim, correction, keepdim, takes_root=False)


@lowers(aten.std_mean.correction, form=Form.REDUCTION)
def std_mean(
    x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return _spread_and_mean(x, dim, correction, keepdim, takes_root=True)


@lowers(aten.var.correction, form=Form.REDUCTION)
def var(x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    return var_mean(x, dim, correction=correction, keepdim=keepdim)[0]


@lowers(aten.std.correction, form=Form.REDUCTION)
def std(x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    return std_mean(x, dim, correction=correction, keepdim=keepdim)[0]
