"""Lowers `_grouped_mm`, in which offsets cut one dim into runs that each have their own product."""

from __future__ import annotations

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor, Write
from dynabackend.ops.build import converted, indices_of, variables, widen
from dynabackend.ops.movement import views
from dynabackend.ops.movement.groups import FromMemory, Groups
from dynabackend.ops.operands import require_shape
from dynabackend.ops.products.contractions import product
from dynabackend.ops.promotion import Kind, require, same_dtype
from dynabackend.ops.registry import Context, aten, lowers
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dots import NARROW_DOT
from dynabackend_codegen.ir.dtypes import BF16
from dynabackend_codegen.ir.expr import Apply, Expr, Reduce
from dynabackend_codegen.ir.index import Index, Var

_ROW_ALIGNMENT = 16  # in bytes


def library_dot(over: tuple[Var, ...], factors: tuple[Expr, ...], machine: Machine) -> Reduce:
    """Return a sum of products that may drop subnormal bfloat16 values, as eager's library does."""
    is_narrow = all(isinstance(x, Apply) and x.operands[0].dtype is BF16 for x in factors)
    is_narrow &= len(over) == 1 and bool(machine.products(BF16).dots)
    return Reduce(NARROW_DOT if is_narrow else reducers.DOT, over, factors, False)


@lowers(aten._grouped_mm.default, context=True)
def grouped_mm(
    context: Context,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Rows or columns past the last offset are left unwritten, as they are in eager."""
    require(Kind.FLOAT, same_dtype(a, b))
    env, ranks = a.env, (a.ndim, b.ndim)
    if bias is not None or out_dtype not in (None, a.dtype) or (offs is None) != (ranks == (3, 3)):
        raise Unsupported("eager refuses these arguments")
    if not env.equal(b.shape[-1] % (_ROW_ALIGNMENT // a.dtype.itemsize), 0, if_unknown=False):
        raise Unsupported("eager pads the rows of its result")
    if offs is None:
        return converted(product(a, b), a.dtype)
    if 0 in (*a.shape, *b.shape, *offs.shape):
        raise Unsupported("an operand is empty")
    for matrices in (x for x in (a, b) if x.ndim == 3):
        require_shape(offs, matrices.shape[:1])
    machine, length = context.machine(a.device), env.unify(a.shape[-1], b.shape[-2])

    def factors(row: Index, term: Index, column: Index, *group: Index) -> tuple[Expr, ...]:
        left, right = ([*group, *at] for at in ((row, term), (term, column)))
        return widen(a.at(left[-a.ndim :])), widen(b.at(right[-b.ndim :]))

    if ranks == (2, 2):
        shape = [offs.shape[0], a.shape[0], b.shape[1]]
        group, row, column = at = indices_of(loops := variables(shape))
        terms = lambda step, term: library_dot((step,), factors(row, term, column), machine)
        total = Groups.ending_at(offs, length).summed(group, loops[1:], terms, machine)
    else:
        shape, side = [a.shape[-2], b.shape[-1]], ranks.index(2)
        tile, step, group, place = Groups.ending_at(offs, shape[side]).tiles(machine)
        term, other = Var(length), Var(shape[1 - side])
        loops = [tile, *views.replaced([other, other], side, step)]
        row, column = at = views.replaced([other.index] * 2, side, place)
        over = (term,) * (length != 1)
        total = library_dot(over, factors(row, term.index, column, group), machine)
    return FromMemory.of(env, a.device, shape, Write(tuple(loops), tuple(at), total.to(a.element)))
