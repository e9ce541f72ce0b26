"""`topk` and `kthvalue`, as reductions for a small k and as partial sorts, and their gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Computed, Tensor
from dynabackend.ops.build import define, widen
from dynabackend.ops.movement import views
from dynabackend.ops.operands import guarded
from dynabackend.ops.promotion import Kind, require
from dynabackend.ops.reduction.sorting import in_order, one_of_each_row, without_dim
from dynabackend.ops.registry import Context, aten, lowers
from dynabackend.shapes.layout import wrap_dim
from dynabackend_codegen.ir.arrangements import placed
from dynabackend_codegen.ir.dtypes import I32, I64
from dynabackend_codegen.ir.expr import Expr, const, position, where
from dynabackend_codegen.ir.index import Index, Var, as_index
from dynabackend_codegen.ir.sizes import Size
from dynabackend_codegen.ir.state import reduced
from dynabackend_codegen.ir.top_k import ranked

_SHORT_STATE = 4
_MOST_COMPARED = 32  # a gradient compares each position with up to so many chosen ones


def _reducer_size(context: Context, x: Tensor, dim: int, k: Size, least: int) -> int:
    """Return `k` if a reducer suits it, or 0 if a sort does."""
    require(Kind.NUMERIC, x.dtype)
    env, machine = x.env, context.machine(x.device)
    if not (env.at_most(least if x.ndim else 1, k) and env.at_most(k, (x.shape or [1])[dim])):
        raise Unsupported("k is out of range")
    if x.ndim == 0:
        return 0
    # What a training graph saves is chosen once, so it cannot count on its rows staying few.
    rows = views.replaced(x.shape, dim, 1)
    is_settled = not context.is_training or all(type(size) is int for size in rows)
    is_few = 2 * x.estimated_numel <= machine.fewest_tasks * env.estimate(x.shape[dim])
    is_known = type(k) is int or env.pins_sizes
    is_small = is_known and env.at_most(2 * k, machine.largest_state, False)
    count = env.constant(k) if is_small and not (is_settled and is_few) else 0
    # A short row changes a long state at most of its terms, and a CPU then rewrites all of it.
    is_busy = count > _SHORT_STATE and env.estimate(x.shape[dim]) < _SHORT_STATE * count**2
    return 0 if is_busy and not machine.matrix_units else count


def _of_ranks(x: Tensor, dim: int, ranks: Sequence[int], largest: bool) -> tuple[Tensor, Tensor]:
    """Return the values of some ranks along `dim`, and their positions."""
    env, k = x.env, ranks[-1] + 1
    along = Var(x.shape[dim])
    width = I32 if env.less(along.extent, I32.highest, if_unknown=False) else I64

    def result(side: int) -> Tensor:
        def formula(at: list[Index]) -> Expr:
            value = widen(x.at(views.replaced(at, dim, along.index)))
            value = value if value.dtype.itemsize >= 4 else value.to(I32)
            row, place = ranked(k, largest, value.dtype), position(along.index).to(width)
            best: Any = reduced(row, (along,) * (along.extent != 1), value, place)[side]
            return best[at[dim] + ranks[0]].to(I64 if side else x.element)

        return define(env, x.device, views.replaced(x.shape, dim, len(ranks)), formula)

    return result(0), result(1)


@lowers(aten.topk, context=True)
def topk(
    context: Context, x: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    dim = wrap_dim(dim, x.ndim)
    if count := _reducer_size(context, x, dim, k, least=0):
        return _of_ranks(x, dim, range(count), largest)
    return in_order(x, dim, k, descending=largest, only_values=not context.is_wanted(1))


@lowers(aten.kthvalue.default, context=True)
def kthvalue(
    context: Context, x: Tensor, k: Size, dim: int = -1, keepdim: bool = False
) -> tuple[Tensor, ...]:
    dim = wrap_dim(dim, x.ndim)
    if not (count := _reducer_size(context, x, dim, k, least=1)):
        return one_of_each_row(context, x, dim, keepdim, lambda row, _: row.of_rank(k - 1))
    results = _of_ranks(x, dim, [count - 1], largest=False)
    return results if keepdim else without_dim(results, dim)


class Selected(Computed):
    """Zeros, but for `values` at the distinct positions along `dim` that `indices` holds."""

    def __init__(self, values: Tensor, dim: int, indices: Tensor, shape: Sequence[Size]) -> None:
        self.values, self.dim, self.indices, self._length = values, dim, indices, shape[dim]
        self.count = count = indices.shape[dim]
        self.is_compared = type(count) is int and count <= _MOST_COMPARED
        width = I32 if values.env.less(shape[dim], I32.highest, if_unknown=False) else I64

        def formula(at: list[Index]) -> Expr:
            if not self.is_compared:
                place, value = self.entry(at, (each := Var(count)).index)
                return placed(value, position(place), each, at[dim], shape[dim])
            value = const(0, values.element)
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
        place, _ = guarded(self.indices.at(ranked_at), self._length)
        return place, self.values.at(ranked_at)


@lowers(aten.value_selecting_reduction_backward)
def selection_backward(
    grad: Tensor, dim: int, indices: Tensor, shape: Sequence[Size], keepdim: bool
) -> Tensor:
    """The partitioner puts this op in place of the scatter that is the gradient of `topk`."""
    if not keepdim or grad.ndim == 0:
        raise Unsupported("the gradient lacks the reduced dim")
    return Selected(grad, wrap_dim(dim, grad.ndim), indices, shape)
