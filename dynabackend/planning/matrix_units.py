"""Prepares dot products of fixed order for hardware that multiplies matrices in its own order.

There, every kernel must take the same route for the same sum, whatever part of it it needs. So a
dot product of fixed order is left only for the elements of wide matrix products.
"""

from __future__ import annotations

from collections.abc import Mapping

from dynabackend.graph.values import Read
from dynabackend.planning.contraction import Contraction
from dynabackend.planning.costs import SHORT_EXTENT
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import BF16
from dynabackend_codegen.ir.expr import Apply, Const, Expr, Reduce, apply
from dynabackend_codegen.ir.sizes import is_static
from dynabackend_codegen.ir.traversal import Rewriter, postorder


def with_routes_fixed(definitions: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
    """Return a region's definitions with every other dot product of fixed order as a plain sum.

    A `tanh` whose own op rounds it to bfloat16 becomes the hardware's. That too is settled before
    inlining, so that every kernel gets the same bits.
    """
    found = dict(definitions)
    for read, body in definitions.items():
        match body:
            case Apply(prims.CAST, (Apply(prims.TANH, (x,)),)) if body.dtype is BF16:
                found[read] = apply(prims.ROUGH_TANH, x).to(BF16)
        if not any(map(_is_fixed_dot, postorder([body]))):
            continue
        assert isinstance(read, Read)
        contraction = Contraction.of(read.tensor)
        if not contraction or any(
            is_static(n) and n <= SHORT_EXTENT for n in contraction.sizes[1:]
        ):
            found[read] = Rewriter(after=_as_sum).expr(body)
        elif isinstance(body, Reduce) and not contraction.operands[0].dtype.is_half:
            # Inlining may show one kernel, and not another, that a factor was once a half float.
            found[read] = Reduce(body.reducer, body.over, tuple(x * 1 for x in body.args), True)
    return found


def without_needless_disguise(node: Expr) -> Expr:
    """Drop the factors of 1 that `with_routes_fixed` added, unless they do hide half floats."""
    if not (isinstance(node, Reduce) and _is_fixed_dot(node)):
        return node
    factors = tuple(map(_undisguised, node.args))
    is_half = all(any(operand.dtype.is_half for operand in x.operands) for x in factors)
    return node if is_half else Reduce(node.reducer, node.over, factors, True)


def _undisguised(factor: Expr) -> Expr:
    match factor:
        case Apply(prims.MUL, (value, Const(value=1))):
            return value
    return factor


def _is_fixed_dot(node: Expr) -> bool:
    is_dot = isinstance(node, Reduce) and node.reducer is reducers.DOT and node.fixed_order
    return is_dot and node.dtype.is_float


def _as_sum(node: Expr) -> Expr:
    if not (isinstance(node, Reduce) and _is_fixed_dot(node)):
        return node
    return Reduce(reducers.SUM, node.over, (node.args[0] * node.args[1],), True)
