"""A scatter by the indices of a sort, which is a formula since no place is written twice."""

from __future__ import annotations

from dynabackend.graph.values import Computed, Tensor, original
from dynabackend.ops.build import define
from dynabackend.ops.movement import views
from dynabackend_codegen.ir.arrangements import placed
from dynabackend_codegen.ir.expr import Expr, const
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.sizes import Size

_SPARSE = 8  # where the places are this many times more than the values, plain writes are quicker


class Distinct(Computed):
    """Indices that differ within each row along `dim`, and lie below `length`."""

    def __init__(self, indices: Computed, dim: int, length: Size) -> None:
        super().__init__(indices.env, indices.type, indices.over, indices.body)
        self.dim, self.length = dim, length


def is_permutation(index: Tensor, dim: int) -> bool:
    order = original(index)
    return isinstance(order, Distinct) and (order.dim, order.length) == (dim, order.shape[dim])


def unpermuted(x: Tensor, dim: int, index: Tensor, source: object) -> Tensor | None:
    """Return `x.scatter(dim, index, source)`, if `index` leaves nothing of `x` but zeros."""
    order = original(index)
    if not (isinstance(order, Distinct) and order.dim == dim and isinstance(source, Tensor)):
        return None
    is_zero = isinstance(x, Computed) and x.body is const(0, x.element)
    is_dense = is_zero and order.estimated_numel * _SPARSE > x.estimated_numel
    fits = views.replaced(order.shape, dim, order.length) == list(x.shape)
    if not (fits and (is_dense or is_permutation(order, dim))):
        return None
    along = Var(order.shape[dim])

    def formula(at: list[Index]) -> Expr:
        term = views.replaced(at, dim, along.index)
        return placed(source.at(term), order.at(term), along, at[dim], x.shape[dim])

    return define(x.env, x.device, x.shape, formula)
