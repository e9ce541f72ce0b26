"""A scatter by the indices of a sort, which is a formula since each place is written just once."""

from __future__ import annotations

from dynabackend.graph.values import Computed, Tensor, original
from dynabackend.ops.build import define
from dynabackend.ops.movement import views
from dynabackend_codegen.ir.arrangements import placed
from dynabackend_codegen.ir.expr import Expr
from dynabackend_codegen.ir.index import Index, Var


class Permutation(Computed):
    """Indices that name each position along `dim` once in every row."""

    def __init__(self, indices: Computed, dim: int) -> None:
        super().__init__(indices.env, indices.type, indices.over, indices.body)
        self.dim = dim


def unpermuted(x: Tensor, dim: int, index: Tensor, source: object) -> Tensor | None:
    """Return `x.scatter(dim, index, source)`, if `index` is known to permute the rows of `x`."""
    order = original(index)
    is_known = isinstance(order, Permutation) and order.dim == dim and order.shape == x.shape
    if not (is_known and isinstance(source, Tensor)):
        return None
    along = Var(x.shape[dim])

    def formula(at: list[Index]) -> Expr:
        term = views.replaced(at, dim, along.index)
        return placed(source.at(term), order.at(term), along, at[dim], along.extent)

    return define(x.env, x.device, x.shape, formula)
