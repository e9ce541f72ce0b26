"""Matrix products, as reductions. Planning decides which of them go to a library instead."""

from __future__ import annotations

from typing import Any

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Computed, Tensor
from dynabackend.ops.build import converted, define, elementwise, scalar, widen
from dynabackend.ops.movement import views
from dynabackend.ops.promotion import Kind, Number, parameter, require, same_dtype
from dynabackend.ops.registry import aten, library, lowers
from dynabackend.shapes.layout import contiguous_strides
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.expr import Expr, Reduce, fma, where
from dynabackend_codegen.ir.index import Index, Var

library(aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.addbmm, aten.mv, aten.addmv, aten.dot)


def product(
    a: Tensor, b: Tensor, fixed_order: bool = False, dtype: DType | None = None
) -> Computed:
    """Build `a @ b`, plain or batched, as a fusible reduction.

    The factors are converted to `dtype`. Without one, half types become float32.
    """
    env = a.env
    batch = [
        env.unify(ours, theirs) for ours, theirs in zip(a.shape[:-2], b.shape[:-2], strict=True)
    ]
    term = Var(env.unify(a.shape[-1], b.shape[-2]))

    def formula(at: list[Index]) -> Expr:
        *place, row, column = at
        elements = a.at([*place, row, term.index]), b.at([*place, term.index, column])
        factors = tuple(x.to(dtype) if dtype else widen(x) for x in elements)
        if term.extent == 1:
            return factors[0] * factors[1]
        return Reduce(reducers.DOT, (term,), factors, fixed_order)

    return define(env, a.device, [*batch, a.shape[-2], b.shape[-1]], formula)


def _check_operands(a: Tensor, b: Tensor, *ranks: int) -> None:
    require(Kind.NUMERIC, same_dtype(a, b))
    if (a.ndim, b.ndim) != ranks:
        raise Unsupported(f"it takes operands of ranks {ranks}")


def _matrix_vector(a: Tensor, v: Tensor) -> Tensor:
    _check_operands(a, v, 2, 1)
    return views.select(product(a, views.unsqueeze(v, 1)), 1, 0)


@lowers(aten.mm.default)
def mm(a: Tensor, b: Tensor) -> Tensor:
    _check_operands(a, b, 2, 2)
    return converted(product(a, b), a.dtype)


@lowers(aten.bmm.default)
def bmm(a: Tensor, b: Tensor) -> Tensor:
    _check_operands(a, b, 3, 3)
    return converted(product(a, b), a.dtype)


@lowers(aten.mv)
def mv(a: Tensor, v: Tensor) -> Tensor:
    return elementwise(lambda total: total.to(a.element), _matrix_vector(a, v))


@lowers(aten.dot, aten.vdot)
def dot(u: Tensor, v: Tensor) -> Tensor:
    total = views.select(_matrix_vector(views.unsqueeze(u, 0), v), 0, 0)
    return elementwise(lambda value: value.to(u.element), total)


def plus_scaled(x: Tensor, total: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """`beta * x + alpha * total`, contiguous. With `beta` 0, not even a NaN of `x` gets through."""
    if alpha == 0 or not isinstance(alpha, int | float):
        raise Unsupported("with an alpha of 0, only some of ATen's kernels skip the product")

    def formula(base: Expr, value: Expr) -> Expr:
        dtype, base = value.dtype, widen(base)
        value = value if alpha == 1 else value * parameter(alpha, dtype)
        if beta == 1:
            value = value + base
        elif beta != 0:
            weight = parameter(beta, dtype)
            both = fma(base, weight, value) if dtype.is_float else base * weight + value
            value = (
                both
                if isinstance(beta, int | float)
                else where(scalar(beta, dtype).eq(0), value, both)
            )
        return value.to(x.element)

    return elementwise(
        formula, views.expand(x, total.shape), total, strides=contiguous_strides(total.shape)
    )


@lowers(aten.addmm.default)
def addmm(x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    _check_operands(a, b, 2, 2)
    same_dtype(x, a)
    return plus_scaled(x, product(a, b), **factors)


@lowers(aten.baddbmm.default)
def baddbmm(x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    _check_operands(a, b, 3, 3)
    same_dtype(x, a)
    return plus_scaled(x, product(a, b), **factors)


@lowers(aten.addmv)
def addmv(x: Tensor, a: Tensor, v: Tensor, **factors: Any) -> Tensor:
    same_dtype(x, a)
    return plus_scaled(x, _matrix_vector(a, v), **factors)
