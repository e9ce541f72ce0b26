"""Matrix products. Each takes one of three routes.

*Joined*: it is an ordinary reduction, free to fuse with what feeds and follows it. That is for a
product with a short side, or with an N x M operand or result that need never be stored.
*Tiled*: our own register-tiled kernel, which reads its operands from memory and takes elementwise
ops after it. *Library*: ATen.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Computed, Tensor
from dynabackend.ops.build import contiguous, converted, define, elementwise, scalar, widen
from dynabackend.ops.movement import views
from dynabackend.ops.products.routes import panel_columns, tiles_beat_library
from dynabackend.ops.promotion import Kind, Number, parameter, require, same_dtype
from dynabackend.ops.registry import Context, Form, aten, library, lowers
from dynabackend.shapes.layout import contiguous_strides, memory_order
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import Expr, Reduce, fma, where
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.sizes import Size, is_static

SHORT_SIDE = 8
# With up to this many terms in each result, computing it again costs little more than loading it.
FEW_FEATURES = 256
# A pairwise operand is not stored if the other operand has up to this many columns.
FEW_COLUMNS = 256
_EXPANSION = 4  # a result this many times its operands' size is worth not storing
_MANY_TERMS = 1024

library(aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.addbmm, aten.mv, aten.addmv, aten.dot)


def is_worth_not_storing(sizes: Sequence[Size], estimates: Sequence[int]) -> bool:
    """Of a product's result, given its rows, terms and columns: it is cheap for its size."""
    (rows, terms, columns), (m, k, n) = sizes, estimates
    is_unbounded = not is_static(rows) and not is_static(columns)
    is_large = is_unbounded or m * n >= _EXPANSION * (m + n) * k
    return (is_static(terms) and k <= SHORT_SIDE) or (k <= FEW_FEATURES and is_large)


def _joins(context: Context, a: Tensor, b: Tensor) -> bool:
    sizes = rows, _, columns = (*a.shape[-2:], b.shape[-1])
    estimates = m, k, n = [context.env.estimate(size) for size in sizes]

    def is_pairwise(x: Tensor, other_side: int) -> bool:
        is_narrow = other_side <= FEW_COLUMNS or context.options.reassociate
        return isinstance(x.base, Computed) and x.base.is_pairwise and is_narrow

    short = 1 if context.runs_on_gpu(a.device) else SHORT_SIDE
    return (
        context.replicated
        or any(is_static(side) and side <= short for side in (rows, columns))
        or is_pairwise(a, n)
        or is_pairwise(b, m)
        or is_worth_not_storing(sizes, estimates)
        # The small matrices of a batch, as in attention, stay in cache between products.
        or (a.ndim > 2 and k <= FEW_FEATURES and tiles_beat_library(context, a))
    )


def joined_product(a: Tensor, b: Tensor, fixed_order: bool = False) -> Computed:
    """Of matrices or of equal batches of them, not yet rounded to a half type."""
    env = a.env
    require(Kind.NUMERIC, same_dtype(a, b))
    batch = [
        env.unify(ours, theirs) for ours, theirs in zip(a.shape[:-2], b.shape[:-2], strict=True)
    ]
    term = Var(env.unify(a.shape[-1], b.shape[-2]))

    def formula(at: list[Index]) -> Expr:
        *place, row, column = at
        factors = widen(a.at([*place, row, term.index])), widen(b.at([*place, term.index, column]))
        if term.extent == 1:
            return factors[0] * factors[1]
        return Reduce(reducers.DOT, (term,), factors, fixed_order)

    return define(env, a.device, [*batch, a.shape[-2], b.shape[-1]], formula)


def in_runs(x: Tensor, dim: int, run: int, order: Sequence[int]) -> Tensor:
    """`x`, stored with its dims in `order`, and within those with `run` steps of `dim`.

    No strides describe that, so the result serves only as an index map.
    """

    def formula(at: list[Index]) -> Expr:
        place = dict(zip(order, at[:-1], strict=True))
        place[dim] = place[dim] * run + at[-1]
        return x.at([place[d] for d in range(x.ndim)])

    def locate(at: list[Index]) -> list[Index]:
        return [*(at[d] // run if d == dim else at[d] for d in order), at[dim] % run]

    runs = x.env.constant(x.shape[dim]) // run
    shape = [*(runs if d == dim else x.shape[d] for d in order), run]
    return views.view_of(define(x.env, x.device, shape, formula), x.shape, x.strides, locate)


def in_panels(weight: Tensor, dim: int) -> Tensor:
    """A frozen weight, stored with runs of `dim` innermost as the tiled kernel would pack it."""
    size = weight.shape[dim]
    if not weight.base.is_frozen or not is_static(weight.type.numel):
        return weight
    terms = weight.type.numel // size
    width = panel_columns(terms, weight.dtype.itemsize)
    others = [d for d in memory_order(weight.env, weight.type) if d != dim]
    return weight if size % width else in_runs(weight, dim, width, [dim, *others])


def _with_terms_adjacent(a: Tensor, b: Tensor) -> Tensor:
    """Read down its columns, a tall operand would miss the cache at each term."""
    terms, step, columns = map(a.env.estimate, (a.shape[-1], a.strides[-1], b.shape[-1]))
    if step == 1 or terms < _MANY_TERMS:
        return a
    if columns < _MANY_TERMS // 4:
        raise Unsupported("the library is the fastest route for its size")
    return contiguous(a)


def product(context: Context, a: Tensor, b: Tensor) -> Computed:
    is_dense = not _joins(context, a, b)
    if is_dense and not tiles_beat_library(context, a):
        raise Unsupported("the library is the fastest route for its size")
    if is_dense:
        a, b = _with_terms_adjacent(a, b), in_panels(b, b.ndim - 1)
    result = joined_product(a, b)
    result.dense_product = is_dense
    return result


def _require_ranks(a: Tensor, b: Tensor, *ranks: int) -> None:
    if (a.ndim, b.ndim) != ranks:
        raise Unsupported(f"it takes operands of ranks {ranks}")


def _matrix_vector(context: Context, a: Tensor, v: Tensor) -> Tensor:
    _require_ranks(a, v, 2, 1)
    return views.select(product(context, a, views.unsqueeze(v, 1)), 1, 0)


@lowers(aten.mm.default, context=True, form=Form.PRODUCT)
def mm(context: Context, a: Tensor, b: Tensor) -> Tensor:
    _require_ranks(a, b, 2, 2)
    return converted(product(context, a, b), a.dtype)


@lowers(aten.bmm.default, context=True, form=Form.PRODUCT)
def bmm(context: Context, a: Tensor, b: Tensor) -> Tensor:
    _require_ranks(a, b, 3, 3)
    return converted(product(context, a, b), a.dtype)


@lowers(aten.mv, context=True, form=Form.PRODUCT)
def mv(context: Context, a: Tensor, v: Tensor) -> Tensor:
    return elementwise(lambda total: total.to(a.element), _matrix_vector(context, a, v))


@lowers(aten.dot, aten.vdot, context=True, form=Form.PRODUCT)
def dot(context: Context, u: Tensor, v: Tensor) -> Tensor:
    total = views.select(_matrix_vector(context, views.unsqueeze(u, 0), v), 0, 0)
    return elementwise(lambda value: value.to(u.element), total)


def plus_scaled(x: Tensor, total: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """`beta * x + alpha * total`, contiguous. With `beta` 0, not even a NaN of `x` gets through."""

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


@lowers(aten.addmm.default, context=True, form=Form.PRODUCT)
def addmm(context: Context, x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    _require_ranks(a, b, 2, 2)
    same_dtype(x, a)
    return plus_scaled(x, product(context, a, b), **factors)


@lowers(aten.baddbmm.default, context=True, form=Form.PRODUCT)
def baddbmm(context: Context, x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    _require_ranks(a, b, 3, 3)
    same_dtype(x, a)
    return plus_scaled(x, product(context, a, b), **factors)


@lowers(aten.addmv, context=True, form=Form.PRODUCT)
def addmv(context: Context, x: Tensor, a: Tensor, v: Tensor, **factors: Any) -> Tensor:
    same_dtype(x, a)
    return plus_scaled(x, _matrix_vector(context, a, v), **factors)
