"""LAPACK's algorithms for one small matrix, written out without loops or branches."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import I32, DType
from dynabackend_codegen.ir.expr import Expr, apply, const, fma, where

Vector = list[Expr]
Matrix = list[Vector]


def transposed(a: Matrix) -> Matrix:
    return [list(column) for column in zip(*a, strict=True)]


def diagonal(a: Matrix) -> Vector:
    return [row[k] for k, row in enumerate(a) if k < len(row)]


def first_of(failures: Sequence[Expr]) -> Expr:
    """Return LAPACK's `info`: which is the first that holds, counting from 1, or else 0."""
    info: Expr = const(0, I32)
    for number, fails in reversed(list(enumerate(failures, 1))):
        info = where(fails, number, info)
    return info


def _minus_products(total: Expr, pairs: Iterable[tuple[Expr, Expr]]) -> Expr:
    for a, b in pairs:
        total = fma(-a, b, total)
    return total


def cholesky(a: Matrix) -> Matrix:
    """Return the lower factor. Where a minor is not positive, neither is its diagonal element."""
    low: Matrix = [[const(0, x.dtype) for x in row] for row in a]
    for j, own in enumerate(low):
        square, *rest = (
            _minus_products(a[i][j], zip(low[i][:j], own, strict=False)) for i in range(j, len(a))
        )
        root = apply(prims.SQRT, square)
        own[j] = where(square > 0, root, square)
        for row, value in zip(low[j + 1 :], rest, strict=True):
            row[j] = value / where(square > 0, root, 1)  # eager's failed factor is finite too
    return low


def substituted(a: Matrix, b: Vector, upper: bool, is_unit: bool = False) -> Vector:
    """Solve a triangular system. The other triangle is not read, nor is a unit diagonal."""
    x: dict[int, Expr] = {}
    for i in reversed(range(len(b))) if upper else range(len(b)):
        rest = _minus_products(b[i], ((a[i][j], known) for j, known in x.items()))
        x[i] = rest if is_unit else rest / a[i][i]
    return [x[i] for i in range(len(b))]


def _exchange(rows: Matrix, k: int, pivot: Expr, candidates: Iterable[int]) -> None:
    """Exchange row `k` with row `pivot`, which is `k` itself or one of `candidates`."""
    own = rows[k]
    for i in candidates:
        is_pivot = pivot.eq(i)
        rows[k] = [where(is_pivot, *pair) for pair in zip(rows[i], rows[k], strict=True)]
        rows[i] = [where(is_pivot, *pair) for pair in zip(own, rows[i], strict=True)]


def lu(a: Matrix) -> tuple[Matrix, Vector]:
    """Return both factors in one matrix, and the row that each step took as its pivot."""
    a, pivots = [list(row) for row in a], list[Expr]()
    for k in range(min(len(a), len(a[0]))):
        later = range(k + 1, len(a))
        largest: Expr = abs(a[k][k])
        pivot: Expr = const(k, largest.dtype)
        for i in later:
            wins = abs(a[i][k]) > largest
            largest, pivot = where(wins, abs(a[i][k]), largest), where(wins, i, pivot)
        pivots.append(pivot)
        _exchange(a, k, pivot, later)
        # With a reciprocal or an FMA, a row would often fail to cancel a multiple of itself, and
        # a singular matrix would raise no error.
        for row in a[k + 1 :]:
            row[k] /= where(a[k][k].eq(0), 1, a[k][k])
            for j in range(k + 1, len(row)):
                row[j] -= row[k] * a[k][j]
    return a, pivots


def permutation(pivots: Vector, size: int) -> Matrix:
    """Return the matrix of bools that says which row ends up in each place."""
    rows: Matrix = [[const(i, pivots[0].dtype if pivots else I32)] for i in range(size)]
    for k, pivot in enumerate(pivots):
        _exchange(rows, k, pivot, (i for i in range(size) if i != k))
    return [[row.eq(j) for j in range(size)] for (row,) in rows]


def _permuted(is_taken: Matrix, b: Vector) -> Vector:
    result = []
    for row in is_taken:
        value = b[0]
        for takes, other in zip(row[1:], b[1:], strict=True):
            value = where(takes, other, value)
        result.append(value)
    return result


def through_factors(factors: Matrix, b: Vector) -> Vector:
    """Solve by `lu`'s factors, for a right side whose rows have been exchanged already."""
    return substituted(factors, substituted(factors, b, upper=False, is_unit=True), upper=True)


def lu_solved(factors: Matrix, order: Matrix, is_transposed: bool, b: Vector) -> Vector:
    """Solve a system, or its transpose, by its factors and their `permutation`."""
    if not is_transposed:
        return through_factors(factors, _permuted(order, b))
    factors = transposed(factors)
    x = substituted(factors, substituted(factors, b, upper=False), upper=True, is_unit=True)
    return _permuted(transposed(order), x)


def signed_product(values: Vector, pivots: Vector, dtype: DType) -> Expr:
    """Return the product of `values`, negated if the pivots make an odd permutation."""
    total = functools.reduce(operator.mul, values or [const(1, dtype)])
    for k, pivot in enumerate(pivots):
        total = where(pivot.ne(k), -total, total)
    return total
