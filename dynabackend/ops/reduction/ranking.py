"""`topk` and `kthvalue` for a small k, as reductions, and their gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Computed, Tensor
from dynabackend.ops.build import define, widen
from dynabackend.ops.movement import views
from dynabackend.ops.operands import guarded
from dynabackend.ops.promotion import Kind, require
from dynabackend.ops.registry import Context, aten, lowers
from dynabackend.shapes.layout import wrap_dim
from dynabackend_codegen.ir.dtypes import I32, I64
from dynabackend_codegen.ir.expr import Expr, const, position, where
from dynabackend_codegen.ir.index import Index, Var, as_index
from dynabackend_codegen.ir.sizes import Size
from dynabackend_codegen.ir.state import reduced
from dynabackend_codegen.ir.top_k import ranked


def _of_ranks(
    context: Context, x: Tensor, dim: int, ranks: Sequence[int], largest: bool
) -> tuple[Tensor, Tensor]:
    """Return the values of some ranks along `dim`, and their positions."""
    require(Kind.NUMERIC, x.dtype)
    env, machine = x.env, context.machine(x.device)
    k = ranks[-1] + 1 if ranks else 0
    if x.ndim == 0 or not 0 < 2 * k <= machine.largest_state or not env.at_most(k, x.shape[dim]):
        raise Unsupported("k is too large for a reducer, or out of range")
    # What a training graph saves is chosen once, so it cannot count on its rows staying few.
    rows = views.replaced(x.shape, dim, 1)
    is_settled = not context.is_training or all(type(size) is int for size in rows)
    if is_settled and 2 * x.estimated_numel <= machine.fewest_tasks * env.estimate(x.shape[dim]):
        raise Unsupported("with so few rows to fill the lanes, sorting is quicker")
    along = Var(x.shape[dim])
    width = I32 if env.less(along.extent, I32.highest, if_unknown=False) else I64

    def result(side: int) -> Tensor:
        def formula(at: list[Index]) -> Expr:
            value = widen(x.at(views.replaced(at, dim, along.index)))
            term = (
                value if value.dtype.itemsize >= 4 else value.to(I32),
                position(along.index).to(width),
            )
            row = ranked(k, largest, term[0].dtype)
            best: Any = reduced(row, (along,) * (along.extent != 1), *term)[side]
            return best[at[dim] + ranks[0]].to(I64 if side else x.element)

        return define(env, x.device, views.replaced(x.shape, dim, len(ranks)), formula)

    return result(0), result(1)


@lowers(aten.topk, context=True)
def topk(
    context: Context, x: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    return _of_ranks(context, x, wrap_dim(dim, x.ndim), range(x.env.constant(k)), largest)


@lowers(aten.kthvalue.default, context=True)
def kthvalue(
    context: Context, x: Tensor, k: Size, dim: int = -1, keepdim: bool = False
) -> tuple[Tensor, ...]:
    dim = wrap_dim(dim, x.ndim)
    results = _of_ranks(context, x, dim, [x.env.constant(k) - 1], largest=False)
    kept = results if keepdim else (views.select(result, dim, 0) for result in results)
    return tuple(define(x.env, x.device, result.shape, result.at) for result in kept)


class Selected(Computed):
    """Zeros, but for `values` at the distinct positions along `dim` that `indices` holds."""

    def __init__(self, values: Tensor, dim: int, indices: Tensor, shape: Sequence[Size]) -> None:
        self.values, self.dim, self.indices = values, dim, indices
        self.count = values.env.constant(indices.shape[dim])
        width = I32 if values.env.less(shape[dim], I32.highest, if_unknown=False) else I64

        def formula(at: list[Index]) -> Expr:
            value: Expr = const(0, values.element)
            for rank in range(self.count):
                ranked_at = views.replaced(at, dim, as_index(rank))
                is_here = indices.at(ranked_at).to(width).eq(position(at[dim]).to(width))
                value = where(is_here, values.at(ranked_at), value)
            return value

        dense = define(values.env, values.device, shape, formula)
        super().__init__(dense.env, dense.type, dense.over, dense.body)

    def entry(self, at: Sequence[Index], rank: Index) -> tuple[Index, Expr]:
        """Return the position and the value of one rank in the row that `at` lies in."""
        ranked_at = views.replaced(at, self.dim, rank)
        place, _ = guarded(self.indices.at(ranked_at), self.shape[self.dim])
        return place, self.values.at(ranked_at)


@lowers(aten.value_selecting_reduction_backward)
def selection_backward(
    grad: Tensor, dim: int, indices: Tensor, shape: Sequence[Size], keepdim: bool
) -> Tensor:
    """The partitioner puts this op in place of the scatter that is the gradient of `topk`."""
    if not keepdim or grad.ndim == 0:
        raise Unsupported("the gradient lacks the reduced dim")
    return Selected(grad, wrap_dim(dim, grad.ndim), indices, shape)
