"""Lowers factorisations and solves to tables, whose groups are whole matrices.

None is asked to `check_errors`, since tracing takes that out, in `checks.py`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.tables import Entries
from dynabackend.graph.values import Computed, Tensor
from dynabackend.ops.build import broadcast_at, define, tabulate, widen, zeros
from dynabackend.ops.linalg import algorithms
from dynabackend.ops.linalg.algorithms import (
    Matrix,
    Vector,
    diagonal,
    first_of,
    lu_solved,
    transposed,
)
from dynabackend.ops.movement import views
from dynabackend.ops.operands import require_dims, require_dtype, require_shape
from dynabackend.ops.promotion import Kind, require, same_dtype
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.layout import broadcast_shapes, is_contiguous, strides_in_order, wrap_dim
from dynabackend.torch_api.linalg import factorises_transpose
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import I32
from dynabackend_codegen.ir.expr import TRUE, Expr, Fault, apply, check, const, where
from dynabackend_codegen.ir.index import Index, as_index
from dynabackend_codegen.ir.sizes import Size, is_static

# The code for a matrix grows with the cube of its side, and its elements soon outnumber registers.
LARGEST_SIDE = 8

_BAD_PIVOT = Fault(RuntimeError, "pivots must be between 1 and LU.size(-2), as lu_factor's are")

At = list[Index]


def _sides(a: Tensor, is_square: bool = True) -> tuple[int, int]:
    require_dims(a, 2)
    require_dtype(a, torch.float32, torch.float64)
    if not all(a.env.at_most(n, LARGEST_SIDE) for n in a.shape[-2:]):
        raise Unsupported(f"only matrices of up to {LARGEST_SIDE} x {LARGEST_SIDE} get kernels")
    if is_square:
        a.env.unify(*a.shape[-2:])
    return a.env.constant(a.shape[-2]), a.env.constant(a.shape[-1])


def _matrix(a: Tensor, at: At) -> Matrix:
    rows, columns = (range(a.env.constant(n)) for n in a.shape[-2:])
    return [[broadcast_at(a, [*at, as_index(i), as_index(j)]) for j in columns] for i in rows]


def _strides(shape: Sequence[Size], by_columns: bool) -> tuple[Size, ...]:
    order = [*range(len(shape))]
    return strides_in_order(tuple(shape), order[:-2] + order[-2:][:: -1 if by_columns else 1])


def _matrices(
    like: Tensor, sides: tuple[int, int], formula: Callable[[At], Matrix], by_columns: bool = True
) -> Computed:
    """Build a matrix for each one of `like`. LAPACK lays its results out by columns."""
    shape, batch = (*like.shape[:-2], *sides), like.ndim - 2

    def entries(at: At) -> Entries:
        rows = enumerate(formula(at[:-2]))
        return {(*[0] * batch, i, j): x for i, row in rows for j, x in enumerate(row)}

    return tabulate(like, shape, (*[1] * batch, *sides), entries, _strides(shape, by_columns))


def _numbers(like: Tensor, formula: Callable[[At], Expr]) -> Computed:
    return define(like.env, like.device, like.shape[:-2], formula)


def _solutions(
    a: Tensor,
    b: Tensor,
    solver: Callable[[At], Callable[[Vector], Vector]],
    left: bool = True,
    by_columns: bool = True,
    is_vector: bool = False,
) -> Computed:
    """Solve for each column of `b`, or each row unless `left`. A few of them share one group."""
    size, _ = _sides(a)
    same_dtype(a, b)
    if b.ndim < 2 - is_vector or (is_vector and not left):
        raise Unsupported("the right side has the wrong rank")
    b = views.unsqueeze(b, -1) if is_vector else b if left else views.transpose(b, -1, -2)
    a.env.unify(b.shape[-2], size)
    batch, count = broadcast_shapes(a.env, a.shape[:-2], b.shape[:-2]), b.shape[-1]
    period = count if is_static(count) and 0 < count <= LARGEST_SIDE else 1

    def arranged(leading: Sequence[Any], row: Any, column: Any) -> tuple[Any, ...]:
        return (*leading, *([row] if is_vector else [row, column] if left else [column, row]))

    def entries(at: At) -> Entries:
        place, found = at[: len(batch)], Entries()
        solve, first = solver(place), at[-1 if left else -2] if period == 1 else as_index(0)
        for j in range(period):
            x = solve([broadcast_at(b, [*place, as_index(i), first + j]) for i in range(size)])
            found |= {arranged([0] * len(batch), i, j): value for i, value in enumerate(x)}
        return found

    shape, periods = arranged(batch, size, count), arranged([1] * len(batch), size, period)
    return tabulate(a, shape, periods, entries, _strides(shape, by_columns))


@lowers(aten.linalg_cholesky_ex)
def cholesky(a: Tensor, *, upper: bool = False) -> tuple[Tensor, ...]:
    turned: Callable[[Matrix], Matrix] = transposed if upper else list
    factor = _matrices(a, _sides(a), lambda at: turned(algorithms.cholesky(turned(_matrix(a, at)))))
    info = lambda at: first_of([~(x > 0) for x in diagonal(_matrix(factor, at))])
    return factor, _numbers(a, info)


@lowers(aten.linalg_solve_triangular)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    def solver(at: At) -> Callable[[Vector], Vector]:
        matrix = _matrix(a, at) if left else transposed(_matrix(a, at))
        return lambda column: algorithms.substituted(matrix, column, upper == left, unitriangular)

    return _solutions(a, b, solver, left)


@lowers(aten.cholesky_solve)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    def solver(at: At) -> Callable[[Vector], Vector]:
        low = transposed(_matrix(factor, at)) if upper else _matrix(factor, at)
        half = lambda column: algorithms.substituted(low, column, upper=False)
        return lambda column: algorithms.substituted(transposed(low), half(column), upper=True)

    return _solutions(factor, b, solver)


class _Factorisation:
    """The LU factors of each matrix, with its pivots as one more row, so that they share work."""

    def __init__(self, a: Tensor, is_square: bool = True, is_transposed: bool = False) -> None:
        self._a, self.is_transposed = a, is_transposed
        rows, columns = self.sides = _sides(a, is_square)

        def formula(at: At) -> Matrix:
            matrix = _matrix(a, at)
            factors, pivots = algorithms.lu(transposed(matrix) if is_transposed else matrix)
            return [*factors, [*pivots, *[pivots[-1]] * (columns - len(pivots))]]

        self._table = _matrices(a, (rows + 1, columns if rows else 0), formula, by_columns=False)

    @staticmethod
    def by(op: Any, a: Tensor) -> _Factorisation:
        """Factorise as `op` does, since its gradient takes up those factors."""
        return _Factorisation(a, True, factorises_transpose(op) and is_contiguous(a.env, a.type))

    def factors(self, at: At) -> Matrix:
        return _matrix(self._table, at)[:-1]

    def pivots(self, at: At) -> Vector:
        return _matrix(self._table, at)[-1][: min(self.sides)]

    def order(self, at: At) -> Matrix:
        return algorithms.permutation(self.pivots(at), self.sides[0])

    def info(self) -> Tensor:
        return _numbers(self._a, lambda at: first_of([x.eq(0) for x in diagonal(self.factors(at))]))

    def results(self) -> tuple[Tensor, Tensor]:
        """Return the factors and the pivots as LAPACK does."""
        a, batch, count = self._a, self._a.shape[:-2], min(self.sides)

        def pivots(at: At) -> Entries:
            numbered = enumerate(self.pivots(at[:-1]))
            return {(*[0] * len(batch), k): pivot.to(I32) + 1 for k, pivot in numbered}

        numbers = tabulate(a, (*batch, count), (*[1] * len(batch), count), pivots, dtype=I32)
        return _matrices(a, self.sides, self.factors), numbers

    def determinant(self, of: Callable[[Expr], Expr] = lambda x: x) -> Tensor:
        def formula(at: At) -> Expr:
            values = [*map(of, diagonal(self.factors(at)))]
            return algorithms.signed_product(values, self.pivots(at), self._a.element)

        return _numbers(self._a, formula)


@lowers(aten.linalg_lu_factor_ex)
def lu_factor(a: Tensor, *, pivot: bool = True) -> tuple[Tensor, ...]:
    if not pivot:
        raise Unsupported("it is asked not to pivot")
    found = _Factorisation(a, is_square=False)
    return *found.results(), found.info()


@lowers(aten.linalg_inv_ex)
def inv(a: Tensor) -> tuple[Tensor, ...]:
    found = _Factorisation(a)

    def formula(at: At) -> Matrix:
        factors = found.factors(at)
        columns = ([x.to(a.element) for x in column] for column in transposed(found.order(at)))
        return transposed([algorithms.through_factors(factors, column) for column in columns])

    return _matrices(a, found.sides, formula), found.info()


@lowers(aten._linalg_det)
def det(a: Tensor) -> tuple[Tensor, ...]:
    found = _Factorisation.by(aten._linalg_det, a)
    return found.determinant(), *found.results()


@lowers(aten._linalg_slogdet)
def slogdet(a: Tensor) -> tuple[Tensor, ...]:
    found = _Factorisation.by(aten._linalg_slogdet, a)

    def logarithm(at: At) -> Expr:
        terms = [apply(prims.LOG, abs(x)) for x in diagonal(found.factors(at))]
        return reduce(operator.add, terms or [const(0, a.element)])

    sign = found.determinant(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
    return sign, _numbers(a, logarithm), *found.results()


@lowers(aten._linalg_solve_ex)
def solve(a: Tensor, b: Tensor, *, left: bool = True) -> tuple[Tensor, ...]:
    found = _Factorisation.by(aten._linalg_solve_ex, a)
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and all(map(a.env.equal, a.shape, b.shape)))
    flips = found.is_transposed == left
    solver = lambda at: partial(lu_solved, found.factors(at), found.order(at), flips)
    return _solutions(a, b, solver, left, left, is_vector), *found.results(), found.info()


def _order(factors: Tensor, pivots: Tensor, at: At) -> Matrix:
    """Return the permutation of pivots that a caller gives, which count from 1."""
    rows, columns = _sides(factors, is_square=False)
    require_shape(pivots, (*factors.shape[:-2], min(rows, columns)))
    require_dtype(pivots, torch.int32)
    given = [broadcast_at(pivots, [*at, as_index(k)]) - 1 for k in range(min(rows, columns))]
    if given and not pivots.base.table:  # which at this point only our own pivots have
        is_valid = reduce(operator.and_, ((x >= 0) & (x < rows) for x in given), TRUE)
        given[0] = check(given[0], is_valid, _BAD_PIVOT)
    return algorithms.permutation(given, rows)


@lowers(aten.linalg_lu_solve)
def lu_solve(
    factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    flips = adjoint == left
    solver = lambda at: partial(lu_solved, _matrix(factors, at), _order(factors, pivots, at), flips)
    return _solutions(factors, b, solver, left, left)


@lowers(aten.lu_unpack)
def lu_unpack(
    factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Tensor, ...]:
    rows, columns = _sides(factors, is_square=False)
    inner, zero, one = min(rows, columns), const(0, factors.element), const(1, factors.element)

    def exchanges(at: At) -> Matrix:
        rows = transposed(_order(factors, pivots, at))
        return [[where(x, one, zero) for x in row] for row in rows]

    def lower(at: At) -> Matrix:
        numbered = enumerate(_matrix(factors, at))
        return [[*row[:i], one, *[zero] * inner][:inner] for i, row in numbered]

    def upper(at: At) -> Matrix:
        return [[*[zero] * i, *row[i:]] for i, row in enumerate(_matrix(factors, at)[:inner])]

    def part(is_wanted: bool, formula: Callable[[At], Matrix], *sides: Any) -> Tensor:
        return _matrices(factors, sides, formula, False) if is_wanted else zeros(factors, [0])

    triangles = part(unpack_data, lower, rows, inner), part(unpack_data, upper, inner, columns)
    return part(unpack_pivots, exchanges, rows, rows), *triangles


@lowers(aten.linalg_lu)
def lu(a: Tensor, *, pivot: bool = True) -> tuple[Tensor, ...]:
    factors, pivots, _ = lu_factor(a, pivot=pivot)
    return lu_unpack(factors, pivots)


@lowers(aten.linalg_cross)
def cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    require(Kind.NUMERIC, same_dtype(a, b))
    dim = wrap_dim(dim, a.ndim)
    if a.ndim != b.ndim or not a.ndim or not all(a.env.equal(x.shape[dim], 3) for x in (a, b)):
        raise Unsupported("it takes vectors of length 3 in tensors of equal rank")
    shape = views.replaced(broadcast_shapes(a.env, a.shape, b.shape), dim, 3)

    def entries(at: At) -> Entries:
        u, v = (
            [widen(broadcast_at(x, views.replaced(at, dim, as_index(n)))) for n in range(3)]
            for x in (a, b)
        )
        values = (u[n - 2] * v[n - 1] - u[n - 1] * v[n - 2] for n in range(3))
        places = (tuple(views.replaced([0] * a.ndim, dim, n)) for n in range(3))
        return {place: x.to(a.element) for place, x in zip(places, values, strict=True)}

    return tabulate(a, shape, tuple(views.replaced([1] * a.ndim, dim, 3)), entries)
