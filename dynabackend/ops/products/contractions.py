"""Matrix products, as reductions. Planning decides which of them go to a library instead."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Computed, Tensor
from dynabackend.ops.build import converted, define, elementwise, scalar, widen
from dynabackend.ops.movement import views
from dynabackend.ops.pointwise.arithmetic import multiply_add, scaled
from dynabackend.ops.promotion import Kind, Number, parameter, require, same_dtype
from dynabackend.ops.registry import Context, aten, library, lowers
from dynabackend.shapes.layout import contiguous_strides
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.expr import Expr, Reduce, where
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


def _multiplied(ranks: tuple[int, int], a: Tensor, b: Tensor) -> Tensor:
    require(Kind.NUMERIC, same_dtype(a, b))
    if (a.ndim, b.ndim) != ranks:
        raise Unsupported(f"it takes operands of ranks {ranks}")
    return product(a, b) if b.ndim > 1 else views.select(product(a, views.unsqueeze(b, 1)), 1, 0)


def _plain(ranks: tuple[int, int], a: Tensor, b: Tensor) -> Tensor:
    total = _multiplied(ranks, a, b)
    if b.ndim > 1:
        return converted(total, a.dtype)
    return elementwise(lambda v: v.to(a.element), total)  # which copies the view


def _with_addend(ranks: tuple[int, int], x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    same_dtype(x, a)
    return plus_scaled(x, _multiplied(ranks, a, b), **factors)


for _op, _adding, _ranks in (
    (aten.mm, aten.addmm, (2, 2)),
    (aten.bmm, aten.baddbmm, (3, 3)),
    (aten.mv, aten.addmv, (2, 1)),
):
    lowers(_op.default)(partial(_plain, _ranks))
    lowers(_adding.default)(partial(_with_addend, _ranks))


@lowers(aten.bmm.dtype, context=True)
def widened_bmm(context: Context, a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
    """Keep the result of half floats in float32, as only GPUs can."""
    is_widened = a.element.is_half and a.dtype is b.dtype and out_dtype is torch.float32
    if not (is_widened and a.ndim == b.ndim == 3 and context.machine(a.device).matrix_units):
        raise Unsupported("only batches of half floats on GPUs may give a float32 product")
    return product(a, b)


@lowers(aten.dot, aten.vdot)
def dot(u: Tensor, v: Tensor) -> Tensor:
    total = views.select(_multiplied((2, 1), views.unsqueeze(u, 0), v), 0, 0)
    return elementwise(lambda value: value.to(u.element), total)


def plus_scaled(x: Tensor, total: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """`beta * x + alpha * total`, contiguous. With `beta` 0, not even a NaN of `x` gets through."""
    if alpha == 0 or not isinstance(alpha, int | float):
        raise Unsupported("with an alpha of 0, only some of ATen's kernels skip the product")

    def formula(base: Expr, value: Expr) -> Expr:
        dtype, base = value.dtype, widen(base)
        value = scaled(value, alpha)
        if beta == 1:
            value = value + base
        elif beta != 0:
            both = multiply_add(base, parameter(beta, dtype), value)
            is_known = isinstance(beta, int | float)
            value = both if is_known else where(scalar(beta, dtype).eq(0), value, both)
        return value.to(x.element)

    return elementwise(
        formula, views.expand(x, total.shape), total, strides=contiguous_strides(total.shape)
    )
