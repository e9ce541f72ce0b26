"""Pairwise distances, as norms of broadcast differences.

Fusion keeps these in linear memory. Differences are also more accurate than the expansion into a
matrix product that eager uses for large inputs, which cancels for nearby points. We follow eager
in that only where there are many features.
"""

from __future__ import annotations

import math
from typing import Any

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import converted, define, elementwise, reduction, widen
from dynabackend.ops.movement import views
from dynabackend.ops.operands import guarded, reject_empty, require_dims, require_shape
from dynabackend.ops.products.contractions import product
from dynabackend.ops.promotion import Kind, pointwise, require, same_dtype
from dynabackend.ops.reduction.reductions import norm_order, p_norm, sum_of_squares, vector_norm
from dynabackend.ops.registry import aten, library, lowers
from dynabackend.shapes.env import floor_divide
from dynabackend.shapes.layout import broadcast_shapes, contiguous_strides
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import F64, I64
from dynabackend_codegen.ir.expr import Expr, apply, const, fma, position, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.sizes import Size

# Differences take twice the arithmetic of a matrix product, which wins on longer rows.
MOST_SUBTRACTED_FEATURES = 32


library(aten._euclidean_dist)


def _differences(x1: Tensor, x2: Tensor) -> Tensor:
    """Build the tensor that holds `x1[..., i, k] - x2[..., j, k]` at `[..., i, j, k]`."""
    require(Kind.FLOAT, same_dtype(x1, x2))
    require_dims(x1, 2)
    require_dims(x2, 2)
    x1.env.unify(x1.shape[-1], x2.shape[-1])
    rows, columns = views.unsqueeze(x1, -2), views.unsqueeze(x2, -3)
    strides = contiguous_strides(broadcast_shapes(x1.env, rows.shape, columns.shape))
    return elementwise(lambda a, b: widen(a) - widen(b), rows, columns, strides=strides)


def _order(x: Tensor, p: Any) -> float:
    order = norm_order(x, p)
    if not order >= 0 or x.element.is_half or x.env.is_empty(x.shape[-1]):
        raise Unsupported("it takes an order of at least 0, full precision and some features")
    return order


@lowers(aten._cdist_forward)
def cdist(x1: Tensor, x2: Tensor, p: Any, compute_mode: int | None) -> Tensor:
    differences = _differences(x1, x2)
    order, dims = _order(x1, p), [differences.ndim - 1]
    if order == 0:  # unlike a norm, it counts a NaN as NaN
        return reduction(
            reducers.SUM, dims, differences, term=lambda v: where(v.eq(v), v.ne(0).to(v.dtype), v)
        )
    if order == math.inf:  # and here it passes over a NaN
        return reduction(reducers.MAX, dims, differences, term=lambda v: where(v.eq(v), abs(v), 0))
    return p_norm(differences, order, dims)


@lowers(aten._euclidean_dist)
def euclidean_distances(x1: Tensor, x2: Tensor) -> Tensor:
    differences = _differences(x1, x2)
    if x1.env.estimate(x1.shape[-1]) <= MOST_SUBTRACTED_FEATURES:
        return converted(p_norm(differences, 2, [differences.ndim - 1]), x1.dtype)
    x1, x2 = (views.expand(x, [*differences.shape[:-3], *x.shape[-2:]]) for x in (x1, x2))
    products = product(x1, views.transpose(x2, -1, -2))
    squares1, squares2 = (sum_of_squares(x, [x.ndim - 1], keepdim=True) for x in (x1, x2))

    def formula(ab: Expr, aa: Expr, bb: Expr) -> Expr:
        square = fma(ab, const(-2, ab.dtype), aa + bb)
        return apply(prims.SQRT, where(square < 0, 0, square)).to(x1.element)

    operands = products, squares1, views.transpose(squares2, -1, -2)
    return elementwise(formula, *operands, strides=products.strides)


@lowers(aten._cdist_backward)
def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: Any, distances: Tensor) -> Tensor:
    """Build the gradient from one factor for each pair and one for each feature of a pair."""
    differences, order = _differences(x1, x2), _order(x1, p)
    same_dtype(grad, x1, distances)
    reject_empty(grad, grad.type.numel)

    def power(base: Expr) -> Expr:
        return base if order == 2 else apply(prims.POW, base, order - 1)

    def term(difference: Expr, factor: Expr, distance: Expr) -> tuple[Expr, Expr]:
        if order == 2:
            return difference, factor
        sign = where(abs(difference) > 0, apply(prims.COPYSIGN, 1, difference), difference)
        if order == 0:
            return const(0, sign.dtype), const(0, sign.dtype)
        if order == 1:
            return sign, factor
        if order == math.inf:
            return where(abs(difference).eq(distance), sign, 0), factor
        return where(difference.eq(0), 0, sign * power(abs(difference))), factor

    if order not in (0, 1, math.inf):
        grad = elementwise(lambda g, d: where(d.eq(0), 0, g / power(d)), grad, distances)
    per_pair = views.unsqueeze(grad, -1), views.unsqueeze(distances, -1)
    return reduction(reducers.DOT, [differences.ndim - 2], differences, *per_pair, term=term)


def _pair_count(x: Tensor) -> Size:
    if x.ndim != 2 or x.env.less(x.shape[0], 2):
        raise Unsupported("it takes a matrix of at least two points")
    return floor_divide(x.shape[0] * (x.shape[0] - 1), 2)


def _first_pair(row: Expr, count: Size) -> Expr:
    """Return where a row starts in the list of the pairs above the diagonal."""
    return (row * (position(2 * count - 1) - row)) >> 1


@lowers(aten._pdist_forward)
def pdist(x: Tensor, p: Any = 2) -> Tensor:
    pairs, count, distances = _pair_count(x), x.shape[0], cdist(x, x, p, None)

    def formula(at: list[Index]) -> Expr:
        # Counted from the end, the rows have 1, 2, 3, ... pairs.
        root = apply(prims.SQRT, position(at[0] * -8 + (8 * pairs - 7)).to(F64))
        row = position(count - 2) - ((root - 1) * 0.5).to(I64)
        column = position(at[0]) - _first_pair(row, count) + row + 1
        return distances.at([guarded(index, count)[0] for index in (row, column)])

    return define(x.env, x.device, [pairs], formula)


@lowers(aten._pdist_backward)
def pdist_backward(grad: Tensor, x: Tensor, p: Any, distances: Tensor) -> Tensor:
    pairs, count = _pair_count(x), x.shape[0]
    require_shape(grad, [pairs])

    def formula(at: list[Index]) -> Expr:
        row, column = (apply(prim, *map(position, at)) for prim in (prims.MIN, prims.MAX))
        pair, _ = guarded(_first_pair(row, count) + column - row - 1, pairs)
        return where(row.eq(column), 0, grad.at([pair]))

    square = define(x.env, x.device, [count, count], formula)
    return cdist_backward(square, x, x, p, cdist(x, x, p, None))


@lowers(aten.dist)
def dist(x: Tensor, other: Tensor, p: Any = 2) -> Tensor:
    return vector_norm(pointwise(lambda a, b: a - b, x, other, takes=Kind.FLOAT), p)
