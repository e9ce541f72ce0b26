"""`sort` and the medians. `quantile`, `argsort` and `msort` arrive as sorts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Computed, Tensor
from dynabackend.ops.build import Formula, contiguous, define, elementwise, with_strides, zeros
from dynabackend.ops.movement import views
from dynabackend.ops.movement.permutations import Distinct, is_permutation, unpermuted
from dynabackend.ops.operands import like_strides, require_indexable
from dynabackend.ops.promotion import Kind, require
from dynabackend.ops.reduction.sort_keys import (
    ORDER_OF_NAN,
    Keys,
    PlacedKeys,
    SmallKeys,
    order_of,
    words,
)
from dynabackend.ops.registry import Context, aten, lowers
from dynabackend.shapes.env import floor_divide
from dynabackend.shapes.layout import wrap_dim
from dynabackend.shapes.types import Shape
from dynabackend_codegen.ir import Reducer, prims, reducers
from dynabackend_codegen.ir.arrangements import of_rank
from dynabackend_codegen.ir.dtypes import I32, I64
from dynabackend_codegen.ir.expr import Expr, Reduce, apply, position, where
from dynabackend_codegen.ir.index import Index, Var, as_index
from dynabackend_codegen.ir.sizes import Size

_GROUP = 1 << 30  # a row is shorter than this, so an int32 holds a position and its group
_FEW = 4  # values of 64 bits are selected before they are sorted, if so many times more are not


class Row(NamedTuple):
    """The keys of one row."""

    along: Var
    key: Expr
    least_nan: int | None

    def of_rank(self, rank: Index | Size) -> Expr:
        return of_rank(self.key, [self.along], as_index(rank))

    def reduced(self, reducer: Reducer, term: Expr) -> Expr:
        return Reduce(reducer, (self.along,) * (self.along.extent != 1), (term,), False)


Pick = Callable[[Row, Index], Expr]  # gives the key at each position of a result's row


def in_order(
    x: Tensor,
    dim: int,
    count: Size,
    pick: Pick = Row.of_rank,
    *,
    descending: bool = False,
    only_values: bool = False,
    strides: Shape | None = None,
) -> tuple[Computed, Computed]:
    """Return `count` elements that `pick` takes from each sorted row, and their positions."""
    env = x.env
    if x.ndim == 0:
        return with_strides(x), zeros(x, (), I64)
    if not env.less(x.shape[dim], _GROUP, False):
        raise Unsupported("its rows are too long, or their length depends on data")
    results = _Results(x, dim, count, pick, strides)
    if x.element.itemsize == 8:
        order = elementwise(lambda value: ~order_of(value) if descending else order_of(value), x)
        is_few = env.estimate(count) * _FEW <= env.estimate(x.shape[dim]) and env.less(0, count)
        indices = results.selected(order) if is_few else results.by_words(order)
        values = results.gathered(x, indices)
    else:
        keys: PlacedKeys = SmallKeys(x.element, descending)
        if x.element.is_float or x.element is I32 or not env.at_most(x.shape[dim], keys.longest):
            keys = PlacedKeys(x.element, descending)
        found = results.picked(x, keys, keys.least_nan)
        values, indices = results.each(keys.value, found), results.each(keys.place, found)
    narrow = Keys(x.element, descending)
    if only_values and env.at_most(x.shape[dim], narrow.longest):
        values = results.each(narrow.value, results.picked(x, narrow, narrow.least_nan))
    return values, Distinct(indices, dim, x.shape[dim])


@dataclass(frozen=True)
class _Results:
    """Builds tensors that have `count` elements for each row of `x`."""

    x: Tensor
    dim: int
    count: Size
    pick: Pick
    strides: Shape | None

    def new(self, formula: Formula) -> Computed:
        shape = views.replaced(self.x.shape, self.dim, self.count)
        return define(self.x.env, self.x.device, shape, formula, self.strides)

    def each(self, function: Callable[[Expr], Expr], source: Tensor) -> Computed:
        return self.new(lambda at: function(source.at(at)))

    def gathered(self, source: Tensor, places: Tensor) -> Computed:
        place = lambda at: places.at(at).as_index(source.shape[self.dim])
        return self.new(lambda at: source.at(views.replaced(at, self.dim, place(at))))

    def picked(self, source: Tensor, keys: Keys, least_nan: int | None) -> Computed:
        along = Var(source.shape[self.dim])

        def formula(at: list[Index]) -> Expr:
            element = source.at(views.replaced(at, self.dim, along.index))
            row = Row(along, keys.key(element, position(along.index).to(I32)), least_nan)
            return self.pick(row, at[self.dim])

        return self.new(formula)

    def by_words(self, order: Tensor) -> Computed:
        """Return the positions from a stable sort by the low words, and one by the high words."""
        whole, keys = replace(self, count=order.shape[self.dim], strides=None), PlacedKeys(I32)
        low, high = (
            elementwise(lambda v, n=n: words(v)[n] ^ I32.lowest * n, order) for n in (1, 0)
        )
        _, first = in_order(low, self.dim, whole.count)
        least_nan = ORDER_OF_NAN if self.x.element.is_float else None
        found = self.picked(whole.gathered(high, first), keys, least_nan)
        return self.gathered(first, self.each(keys.place, found))

    def selected(self, order: Tensor) -> Computed:
        """Find the last value that is wanted, and pick among positions grouped by that value."""
        dim, is_float = self.dim, self.x.element.is_float
        last = replace(self, count=1, pick=lambda row, _: self.pick(row, as_index(self.count - 1)))
        bound = last.picked(order, Keys(I64), ORDER_OF_NAN if is_float else None)

        def mark(at: list[Index]) -> Expr:
            own, limit = order.at(at), bound.at(views.replaced(at, dim, 0))
            place = position(at[dim]).to(I32)
            marked = where(own < limit, place - _GROUP, where(own.eq(limit), place, _GROUP - 1))
            return where(own.eq(ORDER_OF_NAN), place + _GROUP, marked) if is_float else marked

        marks = define(order.env, order.device, order.shape, mark)
        found = self.picked(marks, Keys(I32), _GROUP if is_float else None)
        places = self.each(lambda key: (key & _GROUP - 1).to(I64), found)
        if self.count == 1:
            return places
        candidates = self.gathered(order, places)
        return self.gathered(places, replace(self, x=candidates).by_words(candidates))


def one_of_each_row(
    context: Context, x: Tensor, dim: int, keepdim: bool, pick: Pick
) -> tuple[Tensor, ...]:
    require(Kind.NUMERIC, x.dtype)
    require_indexable(x, *x.shape[dim : dim + 1])
    results = in_order(x, dim, 1, pick, only_values=not context.is_wanted(1))
    return results if keepdim or x.ndim == 0 else without_dim(results, dim)


def without_dim(results: tuple[Tensor, ...], dim: int) -> tuple[Tensor, ...]:
    return tuple(with_strides(views.select(result, dim, 0)) for result in results)


@lowers(aten.sort.default, aten.sort.stable, context=True)
def sort(
    context: Context, x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = False
) -> tuple[Tensor, Tensor]:
    dim, strides = wrap_dim(dim, x.ndim), like_strides(x)
    length = x.shape[dim] if x.ndim else 1
    if is_permutation(x, dim) and not descending:  # a second `argsort` gives the ranks
        steps = define(x.env, x.device, x.shape, lambda at: position(at[dim]), strides)
        if ranks := unpermuted(x, dim, x, steps):
            return steps, Distinct(with_strides(ranks, strides), dim, length)
    only_values = not context.is_wanted(1) and not (stable and x.element.is_float)
    return in_order(x, dim, length, descending=descending, only_values=only_values, strides=strides)


def _middle(row: Row, _: Index) -> Expr:
    """Pick the lower of the middle elements, or the first NaN if there is one."""
    middle = row.of_rank(floor_divide(row.along.extent - 1, 2))
    if row.least_nan is None:
        return middle
    turn = row.key.dtype.lowest - row.least_nan  # after which NaNs have the least keys
    first = row.reduced(reducers.MIN, row.key + turn) - turn
    return where(first < row.least_nan, middle, first)


def _middle_number(row: Row, at: Index) -> Expr:
    if row.least_nan is None:
        return _middle(row, at)
    count = row.reduced(reducers.SUM, (row.key < row.least_nan).to(I32))
    rank = (apply(prims.MAX, count, 1) - 1) >> 1
    return row.of_rank(rank.to(I64).as_index(floor_divide(row.along.extent + 1, 2)))


def _median(
    pick: Pick, context: Context, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor | tuple[Tensor, ...]:
    if dim is not None:
        return one_of_each_row(context, x, wrap_dim(dim, x.ndim), keepdim, pick)
    row = views.reshape(contiguous(x), [x.type.numel])
    return one_of_each_row(replace(context, wanted=[0]), row, 0, False, pick)[0]


lowers(aten.median, context=True)(functools.partial(_median, _middle))
lowers(aten.nanmedian, context=True)(functools.partial(_median, _middle_number))
