"""Lowers writes at positions that a tensor gives, as a copy of the input and then the writes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Assembled, Computed, Tensor, Write
from dynabackend.ops.build import define, elementwise, indices_of, variables, widen, with_strides
from dynabackend.ops.movement import views
from dynabackend.ops.movement.gathers import (
    Selection,
    at_least_1d,
    require_positions,
    require_within,
)
from dynabackend.ops.movement.joining import zeros
from dynabackend.ops.movement.overlays import after_write
from dynabackend.ops.movement.permutations import unpermuted
from dynabackend.ops.operands import (
    BoundsCheck,
    guarded,
    like_strides,
    require_indexable,
    require_shape,
)
from dynabackend.ops.promotion import Kind, parameter, require, same_dtype
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.layout import contiguous_strides, wrap_dim
from dynabackend.shapes.types import TORCH_DTYPES, Shape
from dynabackend_codegen.ir.dtypes import BOOL, F32, I64, DType
from dynabackend_codegen.ir.expr import Expr, const, position, where
from dynabackend_codegen.ir.index import Index, as_index, unflatten
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.sizes import Size

Update = Callable[[list[Index]], tuple[Sequence[Index], Expr]]

_COST_OF_REVISITING = 16  # three more scattered accesses, in elements of a plain pass


def scattered(
    x: Tensor,
    shape: Sequence[Size],
    update: Update,
    *,
    accumulate: bool,
    strides: Shape | None = None,
    order: Sequence[int] | None = None,
) -> Tensor:
    """Like `updated`, for updates that either replace elements or add to them."""
    mode = StoreMode.ADD if accumulate else StoreMode.LAST_WINS
    return updated(x, shape, update, mode, strides, order)


def updated(
    x: Tensor,
    shape: Sequence[Size],
    update: Update,
    mode: StoreMode,
    strides: Shape | None = None,
    order: Sequence[int] | None = None,
) -> Tensor:
    """Copy `x`, and update it once for each element of `shape`, whose dims nest in `order`.

    `update` gives the place and the value. A 0-D `x` is indexed as a vector.
    """
    strides = contiguous_strides(x.shape) if strides is None else strides
    if 0 in shape:
        return with_strides(x, strides)
    if x.ndim == 0:
        vector = updated(at_least_1d(x), shape, update, mode, order=order)
        return with_strides(views.squeeze(vector), ())
    element = _accumulator(x.element, mode)
    if element is not x.element and is_small(x, shape):
        return written_back(x, outcomes(x, shape, update, mode, order), update, strides, order)
    result = after_write(x, _write(shape, update, mode, element, order), strides)
    if element is x.element:
        return result
    return elementwise(lambda v: v.to(x.element), result, strides=strides)


def _accumulator(element: DType, mode: StoreMode) -> DType:
    if not mode.combiner:
        return element
    return F32 if element.is_half else I64 if element is BOOL else element


def _write(
    shape: Sequence[Size],
    update: Update,
    mode: StoreMode,
    element: DType,
    order: Sequence[int] | None,
) -> Write:
    over = variables(shape)
    at, value = update(indices_of(over))
    loops = tuple(over if order is None else (over[dim] for dim in order))
    return Write(loops, tuple(at), value.to(element), mode)


def is_small(x: Tensor, shape: Sequence[Size]) -> bool:
    """Return whether further passes over the updates cost less than one over all of `x`."""
    return 0 < math.prod(map(x.env.estimate, shape)) * _COST_OF_REVISITING <= x.estimated_numel


def outcomes(
    x: Tensor,
    shape: Sequence[Size],
    update: Update,
    mode: StoreMode,
    order: Sequence[int] | None = None,
) -> Tensor:
    """Return, for each update, what its place in `x` would hold after all of them.

    They meet in a tensor as large as `x`, of which only their places are ever written or read.
    """

    def start(at: list[Index]) -> tuple[Sequence[Index], Expr]:
        place, _ = update(at)
        return place, x.at(place)

    element = _accumulator(x.element, mode)
    layout = replace(x.type, strides=contiguous_strides(x.shape), dtype=TORCH_DTYPES[element])
    steps = (start, StoreMode.LAST_WINS), (update, mode)
    totals = Assembled(x.env, layout, [_write(shape, *step, element, order) for step in steps])
    return define(x.env, x.device, shape, lambda at: totals.at(update(at)[0]).to(x.element))


def written_back(
    x: Tensor,
    values: Tensor,
    update: Update,
    strides: Shape | None = None,
    order: Sequence[int] | None = None,
) -> Tensor:
    """Return `x` with `values` in the places of an update."""

    def replacing(at: list[Index]) -> tuple[Sequence[Index], Expr]:
        return update(at)[0], values.at(at)

    return updated(x, values.shape, replacing, StoreMode.LAST_WINS, strides, order)


def _constant(value: Any, like: Tensor, shape: Sequence[Size]) -> Tensor:
    return define(like.env, like.device, shape, lambda at: parameter(value, like.element))


def scatter_updates(x: Tensor, dim: int, index: Tensor, src: Any) -> tuple[Shape, Update]:
    """Build the updates that send each element of `src` along `dim` to where `index` says."""
    require_positions(index)
    target, index, dim = at_least_1d(x), at_least_1d(index), wrap_dim(dim, x.ndim)
    source = at_least_1d(src) if isinstance(src, Tensor) else _constant(src, x, index.shape)
    same_dtype(x, source)
    require_within(index, target, except_dim=dim)
    require_within(index, source)
    require_indexable(x, target.shape[dim])

    def update(at: list[Index]) -> tuple[list[Index], Expr]:
        bounds = BoundsCheck(RuntimeError, "scatter")
        chosen = bounds.index(index.at(at), target.shape[dim])
        return views.replaced(at, dim, chosen), bounds.passed(source.at(at))

    return index.shape, update


@lowers(aten.scatter)
def scatter(x: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str | None = None) -> Tensor:
    if reduce not in (None, "add"):
        raise Unsupported(f"no kernels scatter by {reduce!r}")
    (shape, update), dim = scatter_updates(x, dim, index, src), wrap_dim(dim, x.ndim)
    if moved := unpermuted(x, dim, index, src):
        return elementwise(_added, x, moved, strides=moved.strides) if reduce else moved
    has_one_in_each_row = x.ndim > 0 and list(shape) == views.replaced(x.shape, dim, 1)
    if isinstance(x, Computed) and has_one_in_each_row:
        return _one_in_each_row(x, dim, update, accumulate=reduce is not None)
    return scattered(x, shape, update, accumulate=reduce is not None)


def _one_in_each_row(x: Tensor, dim: int, update: Update, *, accumulate: bool) -> Tensor:
    """Lower a scatter with one update in each row to a formula, which fusion need not store."""

    def formula(at: list[Index]) -> Expr:
        place, new = update(views.replaced(at, dim, as_index(0)))
        old = x.at(at)
        is_chosen = position(place[dim]).eq(position(at[dim]))
        return where(is_chosen, _added(old, new) if accumulate else new, old)

    return define(x.env, x.device, x.shape, formula)


def _added(old: Expr, new: Expr) -> Expr:
    return old | new if old.dtype is BOOL else (widen(old) + widen(new)).to(old.dtype)


@lowers(aten.scatter_add)
def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter(x, dim, index, src, reduce="add")


def slice_updates(
    x: Tensor, dim: int, index: Tensor, source: Tensor, bounds: BoundsCheck
) -> tuple[Shape, Update]:
    """Build the updates that send slice `i` of `source` along `dim` to `x`'s slice `index[i]`."""
    target, index, source = at_least_1d(x), at_least_1d(index), at_least_1d(source)
    if index.ndim != 1:
        raise Unsupported("the index is not a vector")
    require_shape(source, views.replaced(target.shape, dim, index.shape[0]))
    require_indexable(x, target.shape[dim])

    def update(at: list[Index]) -> tuple[list[Index], Expr]:
        own = copy.copy(bounds)  # the update may be made in several writes
        chosen = own.index(index.at([at[dim]]), target.shape[dim])
        return views.replaced(at, dim, chosen), own.passed(source.at(at))

    return source.shape, update


@lowers(aten.index_add)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    require_positions(index)
    same_dtype(x, source)
    if x.ndim != source.ndim:
        raise Unsupported("the source has another rank")
    dim = wrap_dim(dim, x.ndim)
    if alpha != 1:
        require(Kind.NUMERIC, x.dtype)
        source = elementwise(lambda v: widen(v) * widen(parameter(alpha, v.dtype)), source)
    # Eager hands these cases to scatter_add, whose error is of another type.
    as_scatter = x.ndim > 1 and dim in (0, x.ndim - 1) and alpha == 1 and index.element is I64
    bounds = BoundsCheck(RuntimeError if as_scatter else IndexError, "index_add")
    return scattered(x, *slice_updates(x, dim, index, source, bounds), accumulate=True)


@lowers(aten.index_copy)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    require_positions(index, takes_int32=False)
    same_dtype(x, source)
    bounds = BoundsCheck(IndexError, "index_copy")
    return scattered(
        x, *slice_updates(x, wrap_dim(dim, x.ndim), index, source, bounds), accumulate=False
    )


@lowers(aten.index_fill)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    require_positions(index, takes_int32=False)
    dim = wrap_dim(dim, x.ndim)
    if not isinstance(value, Tensor):
        value = _constant(value, x, [])
    require_shape(value, [])
    same_dtype(x, value)
    source = views.expand(value, views.replaced(at_least_1d(x).shape, dim, index.type.numel))
    updates = slice_updates(
        x, dim, index, source, BoundsCheck(IndexError, "index_fill", wraps=True)
    )
    return scattered(x, *updates, accumulate=False, strides=like_strides(x))


@lowers(aten.put)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    require_positions(index, takes_int32=False)
    require_indexable(x, x.type.numel)
    same_dtype(x, source)
    source = views.reshape(source, index.shape)

    def update(at: list[Index]) -> tuple[list[Index], Expr]:
        bounds = BoundsCheck(IndexError, "put", wraps=True)
        chosen = bounds.index(index.at(at), x.type.numel)
        return unflatten(chosen, x.shape or [1]), bounds.passed(source.at(at))

    return scattered(x, index.shape, update, accumulate=accumulate, strides=like_strides(x))


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    same_dtype(x, values)
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].element is BOOL:
        if len(indices) + given[0][1].ndim - 1 > x.ndim:
            raise Unsupported("there are too many indices")
        return _masked_put(x, *given[0], values, accumulate)
    selection = Selection(x, indices)
    values = views.expand(values, selection.shape)

    def update(at: list[Index]) -> tuple[list[Index], Expr]:
        bounds = BoundsCheck(IndexError, "index_put", wraps=True)
        return selection.locate(at, bounds), bounds.passed(values.at(at))

    return scattered(x, selection.shape, update, accumulate=accumulate, strides=like_strides(x))


def _masked_put(x: Tensor, dim: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """Lower `x[:, mask] = values` to a select, if all selected slices get the same values."""
    end = dim + mask.ndim
    require_shape(mask, x.shape[dim:end])
    try:
        values = views.expand(values, [*x.shape[:dim], 1, *x.shape[end:]])
    except Unsupported:
        raise Unsupported("how much a mask selects depends on data") from None

    def formula(at: list[Index]) -> Expr:
        old, new = x.at(at), values.at([*at[:dim], 0, *at[end:]])
        return where(mask.at(at[dim:end]), _added(old, new) if accumulate else new, old)

    return define(x.env, x.device, x.shape, formula, like_strides(x))


@lowers(aten.embedding_dense_backward)
def embedding_backward(
    grad: Tensor, indices: Tensor, rows: Size, padding_idx: Size, scale_grad_by_freq: bool
) -> Tensor:
    require(Kind.FLOAT, grad.dtype)
    require_positions(indices)
    require_indexable(grad, rows)
    require_shape(grad, [*indices.shape, *grad.shape[-1:]])

    def row_of(at: list[Index]) -> tuple[Index, Expr]:
        value = indices.at(at).to(I64)
        row, exists = guarded(value, rows)
        return row, exists if padding_idx == -1 else exists & value.ne(position(padding_idx))

    def count(at: list[Index]) -> tuple[list[Index], Expr]:
        row, counts = row_of(at)
        return [row], counts.to(I64)

    if scale_grad_by_freq:
        none = define(grad.env, grad.device, [rows], lambda at: const(0, I64))
        frequencies = scattered(none, indices.shape, count, accumulate=True)

    def update(at: list[Index]) -> tuple[list[Index], Expr]:
        row, counts = row_of(at[:-1])
        value = widen(grad.at(at))
        if scale_grad_by_freq:
            value /= frequencies.at([row]).to(value.dtype)
        return [row, at[-1]], where(counts, value, 0)

    return scattered(zeros(grad, [rows, grad.shape[-1]]), grad.shape, update, accumulate=True)
