"""Lowers writes at positions that a tensor gives, as a copy of the input and then the writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Assembled, Computed, Tensor, Write
from dynabackend.ops.build import (
    Formula,
    define,
    elementwise,
    indices_of,
    variables,
    widen,
    with_strides,
    zeros,
)
from dynabackend.ops.movement import gathers, views
from dynabackend.ops.movement.gathers import POSITIONS, Places, at_least_1d, out_of_range
from dynabackend.ops.movement.overlays import after_write
from dynabackend.ops.movement.permutations import unpermuted
from dynabackend.ops.operands import (
    guarded,
    like_strides,
    require_dtype,
    require_indexable,
    require_rank,
    require_shape,
)
from dynabackend.ops.promotion import Kind, parameter, require, same_dtype
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.layout import contiguous_strides, wrap_dim
from dynabackend.shapes.types import TORCH_DTYPES, Shape
from dynabackend_codegen.ir.dtypes import BOOL, F32, I64, DType
from dynabackend_codegen.ir.expr import TRUE, Expr, Fault, check, position, where
from dynabackend_codegen.ir.index import Index, as_index
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.sizes import Size

_COST_OF_REVISITING = 16  # three more scattered accesses, in elements of a plain pass


@dataclass(frozen=True)
class Updates:
    """One update for each element of `shape`, whose dims nest in `order`.

    `each` gives the place and the value. A 0-D tensor is indexed as a vector.
    """

    shape: Sequence[Size]
    each: Callable[[list[Index]], tuple[Sequence[Index], Expr]]
    order: Sequence[int] | None = None

    @staticmethod
    def of(places: Places, source: Tensor, fault: Fault) -> Updates:
        def each(at: list[Index]) -> tuple[Sequence[Index], Expr]:
            place, is_valid = places.locate(at)
            return place, check(source.at(at), is_valid, fault)

        return Updates(places.shape, each)

    def writing(self, value: Formula) -> Updates:
        """Return updates of the same places with other values."""
        return replace(self, each=lambda at: (self.each(at)[0], value(at)))

    def are_few(self, x: Tensor) -> bool:
        """Return whether further passes over the updates cost less than one over all of `x`."""
        count = math.prod(map(x.env.estimate, self.shape))
        return 0 < count * _COST_OF_REVISITING <= x.estimated_numel

    def write(self, mode: StoreMode, element: DType) -> Write:
        over = variables(self.shape)
        at, value = self.each(indices_of(over))
        loops = tuple(over if self.order is None else (over[dim] for dim in self.order))
        return Write(loops, tuple(at), value.to(element), mode)


def updated(x: Tensor, updates: Updates, mode: StoreMode, strides: Shape | None = None) -> Tensor:
    """Copy `x`, and make the updates."""
    strides = contiguous_strides(x.shape) if strides is None else strides
    if 0 in updates.shape:
        return with_strides(x, strides)
    if x.ndim == 0:
        return with_strides(views.squeeze(updated(at_least_1d(x), updates, mode)))
    element = _accumulator(x.element, mode)
    if element is not x.element and updates.are_few(x):
        totals = outcomes(x, updates, mode)
        return updated(x, updates.writing(totals.at), StoreMode.LAST_WINS, strides)
    result = after_write(x, updates.write(mode, element), strides)
    if element is x.element:
        return result
    return elementwise(lambda v: v.to(x.element), result, strides=strides)


def _accumulator(element: DType, mode: StoreMode) -> DType:
    if not mode.combiner:
        return element
    return F32 if element.is_half else I64 if element is BOOL else element


def outcomes(x: Tensor, updates: Updates, mode: StoreMode) -> Tensor:
    """Return, for each update, what its place in `x` would hold after all of them.

    They meet in a tensor as large as `x`, of which only their places are ever written or read.
    """
    element, place = _accumulator(x.element, mode), lambda at: updates.each(at)[0]
    layout = replace(x.type, strides=contiguous_strides(x.shape), dtype=TORCH_DTYPES[element])
    start = updates.writing(lambda at: x.at(place(at))).write(StoreMode.LAST_WINS, element)
    totals = Assembled(x.env, layout, [start, updates.write(mode, element)])
    return define(x.env, x.device, updates.shape, lambda at: totals.at(place(at)).to(x.element))


def _mode(accumulate: bool) -> StoreMode:
    return StoreMode.ADD if accumulate else StoreMode.LAST_WINS


def _constant(value: Any, like: Tensor, shape: Sequence[Size]) -> Tensor:
    return define(like.env, like.device, shape, lambda at: parameter(value, like.element))


def scatter_updates(x: Tensor, dim: int, index: Tensor, src: Any) -> Updates:
    """Build the updates that send each element of `src` along `dim` to where `index` says."""
    places = gathers.elements_along(x, dim, index)
    source = at_least_1d(src) if isinstance(src, Tensor) else _constant(src, x, places.shape)
    same_dtype(x, source)
    gathers.require_within(at_least_1d(index), source)
    return Updates.of(places, source, out_of_range(RuntimeError, "scatter"))


@lowers(aten.scatter)
def scatter(x: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str | None = None) -> Tensor:
    if reduce not in (None, "add"):
        raise Unsupported(f"no kernels scatter by {reduce!r}")
    updates, dim = scatter_updates(x, dim, index, src), wrap_dim(dim, x.ndim)
    if moved := unpermuted(x, dim, index, src):
        return elementwise(_added, x, moved, strides=moved.strides) if reduce else moved
    has_one_in_each_row = x.ndim > 0 and list(updates.shape) == views.replaced(x.shape, dim, 1)
    if not (isinstance(x, Computed) and has_one_in_each_row):
        return updated(x, updates, _mode(reduce is not None))
    only = lambda at: views.replaced(at, dim, as_index(0))
    return define(x.env, x.device, x.shape, partial(_after_one, x, updates, only, bool(reduce)))


def _after_one(x: Tensor, updates: Updates, only: Any, adds: bool, at: list[Index]) -> Expr:
    """Return an element that `only` one update can reach. Fusion need not store such a formula."""
    (place, new), old = updates.each(only(at)), x.at(at)
    is_chosen: Expr = TRUE
    for written, own in zip(place, at, strict=True):
        is_chosen &= TRUE if written is own else position(written).eq(position(own))
    return where(is_chosen, _added(old, new) if adds else new, old)


lowers(aten.scatter_add)(partial(scatter, reduce="add"))


def _added(old: Expr, new: Expr) -> Expr:
    return old | new if old.dtype is BOOL else (widen(old) + widen(new)).to(old.dtype)


def slice_updates(x: Tensor, dim: int, index: Tensor, source: Tensor, fault: Fault) -> Updates:
    """Build the updates that send slice `i` of `source` along `dim` to `x`'s slice `index[i]`."""
    places, source = gathers.slices_along(x, dim, index), at_least_1d(source)
    require_shape(source, places.shape)
    return Updates.of(Places(source.shape, places.locate), source, fault)


@lowers(aten.index_add)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    same_dtype(x, source)
    require_rank(source, x.ndim)
    dim = wrap_dim(dim, x.ndim)
    if alpha != 1:
        require(Kind.NUMERIC, x.dtype)
        source = elementwise(lambda v: widen(v) * widen(parameter(alpha, v.dtype)), source)
    # Eager hands these cases to scatter_add, whose error is of another type.
    as_scatter = x.ndim > 1 and dim in (0, x.ndim - 1) and alpha == 1 and index.element is I64
    fault = out_of_range(RuntimeError if as_scatter else IndexError, "index_add")
    return updated(x, slice_updates(x, dim, index, source, fault), StoreMode.ADD)


@lowers(aten.index_copy)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    require_dtype(index, torch.int64)
    same_dtype(x, source)
    updates = slice_updates(x, dim, index, source, out_of_range(IndexError, "index_copy"))
    return updated(x, updates, StoreMode.LAST_WINS)


@lowers(aten.index_fill)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    require_dtype(index, torch.int64)
    value = value if isinstance(value, Tensor) else _constant(value, x, [])
    require_rank(value, 0)
    places = gathers.slices_along(x, dim, index, wraps=True)
    return _put("index_fill", x, places, views.expand(value, places.shape), accumulate=False)


def _put(op: str, x: Tensor, places: Places, values: Tensor, accumulate: bool) -> Tensor:
    same_dtype(x, values)
    updates = Updates.of(places, values, out_of_range(IndexError, op))
    return updated(x, updates, _mode(accumulate), like_strides(x))


@lowers(aten.put)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    places = gathers.in_row_major(x, index)
    return _put("put", x, places, views.reshape(source, index.shape), accumulate)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].element is BOOL:
        if len(indices) + given[0][1].ndim - 1 > x.ndim:
            raise Unsupported("there are too many indices")
        return _masked_put(x, *given[0], values, accumulate)
    selection = gathers.Selection(x, indices)
    places, values = selection.places, views.expand(values, selection.places.shape)
    if isinstance(x.base, Computed) and selection.is_invertible and not x.base.update:
        same_dtype(x, values)
        updates = Updates.of(places, values, out_of_range(IndexError, "index_put"))
        formula = partial(_after_one, x, updates, selection.inverse, accumulate)
        return define(x.env, x.device, x.shape, formula, like_strides(x))
    return _put("index_put", x, places, values, accumulate)


def _masked_put(x: Tensor, dim: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """Lower `x[:, mask] = values` to a select, if all selected slices get the same values."""
    end = dim + mask.ndim
    same_dtype(x, values)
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
    require_dtype(indices, *POSITIONS)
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
        tally = updated(zeros(grad, [rows], I64), Updates(indices.shape, count), StoreMode.ADD)

    def update(at: list[Index]) -> tuple[list[Index], Expr]:
        row, counts = row_of(at[:-1])
        value = widen(grad.at(at))
        if scale_grad_by_freq:
            value /= tally.at([row]).to(value.dtype)
        return [row, at[-1]], where(counts, value, 0)

    return updated(zeros(grad, [rows, grad.shape[-1]]), Updates(grad.shape, update), StoreMode.ADD)
