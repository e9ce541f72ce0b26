"""Rewrites the passes of a softmax over pairwise values as one, so that each is computed once."""

from __future__ import annotations

import math

from dynabackend_codegen.gpu.schedule import products
from dynabackend_codegen.gpu.schedule.extents import SizeClass, power_of_two_above
from dynabackend_codegen.gpu.schedule.products import ROUNDED_EXP_SUM, WIDEST_HELD, unwidened
from dynabackend_codegen.ir import expr as ir
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import F16
from dynabackend_codegen.ir.expr import Apply, Expr, Reduce
from dynabackend_codegen.ir.kernel import Nest
from dynabackend_codegen.ir.traversal import Rewriter, postorder

_LONGEST_HELD = 64  # the passes over a shorter row run in registers


def in_one_pass(nest: Nest, sizes: SizeClass) -> Nest:
    while True:
        tops = (node for node in nest.nodes if _is_top(node, sizes))
        found = next(filter(None, (_online_forms(top, nest, sizes) for top in tops)), None)
        if found is None:
            return nest
        nest = nest.rewritten(Rewriter(replaced=found))


def running_max_of(node: Reduce) -> Reduce:
    return Reduce(reducers.RUNNING_MAX, node.over, node.args[:1], node.fixed_order)


def in_two_passes(node: Reduce) -> Reduce:
    """Rewrite an online softmax sum as two passes, which is cheaper for terms in registers."""
    exponent, weight = node.args
    power = ir.apply(prims.EXP, exponent - running_max_of(node))
    if weight is ir.const(1, weight.dtype):
        return Reduce(reducers.SUM, node.over, (power,), node.fixed_order)
    if node.reducer is ROUNDED_EXP_SUM:
        half = products.factors(node)[1]
        power = (power * products.share(node)).to(half.dtype).to(node.dtype)
        weight = half.to(node.dtype)
    if node.fixed_order:
        return Reduce(reducers.SUM, node.over, (power * weight,), True)
    return Reduce(reducers.DOT, node.over, (power, weight), False)


def _is_top(node: Expr, sizes: SizeClass) -> bool:
    return (
        isinstance(node, Reduce)
        and node.reducer is reducers.MAX
        and node.dtype.is_float
        and len(node.over) == 1
        and sizes.points(node.over) > _LONGEST_HELD
        and products.is_pairwise(node.args[0], node.over[0])
    )


def _online_forms(top: Expr, nest: Nest, sizes: SizeClass) -> dict[Expr, Expr]:
    """Return what replaces the maximum `top` and the sums of exponentials that it shifts."""
    assert isinstance(top, Reduce)
    (logit,), over = top.args, top.over
    running = Reduce(reducers.RUNNING_MAX, over, (logit,), False)
    total = Reduce(reducers.EXP_SUM, over, (logit, ir.const(1, top.dtype)), False)
    # The running maximum is finite, but the sum tells whether the true one is.
    exact = ir.where(total.eq(0), -math.inf, ir.where(total < math.inf, running, total))
    found: dict[Expr, Expr] = {}
    for shift in (top, ir.where(top.eq(-math.inf), 0, top)):
        power = ir.apply(prims.EXP, logit - shift)
        correction = ir.apply(prims.EXP, running - Rewriter(replaced={top: exact}).expr(shift))
        plain = [Reduce(reducers.SUM, over, (power,), is_fixed) for is_fixed in (False, True)]
        online = Rewriter(replaced={top: exact} | dict.fromkeys(plain, total * correction))
        for node in nest.nodes:
            if node is plain[0]:
                found[node] = total * correction
            elif parts := _as_weighted_sum(node, power, plain, sizes):
                weighted, scale = parts
                found[node] = weighted * (correction * online.expr(scale))
    return found and found | {top: exact}


def _as_weighted_sum(
    node: Expr, power: Expr, totals: list[Reduce], sizes: SizeClass
) -> tuple[Expr, Expr] | None:
    """Split a product of probabilities into an online sum and a factor for each row."""
    product = products.product_axes(node, sizes)
    if not (product and isinstance(node, Reduce) and node.reducer is reducers.DOT):
        return None
    if node.fixed_order or node.over != totals[0].over:
        return None
    for probability, weight in (node.args, node.args[::-1]):
        half = unwidened(probability)
        is_rounded = half is not probability
        if is_rounded and not (isinstance(half, Apply) and half.prim is prims.CAST):
            continue
        scale = _scale(half.operands[0] if is_rounded else probability, power, totals)
        if (
            scale is None
            or (is_rounded and unwidened(weight).dtype is not half.dtype)
            or not set(totals).isdisjoint(postorder([weight]))
            or any(sizes.ceiling(v) > WIDEST_HELD for v in product.sides if v not in power.free)
        ):
            continue
        # Exponentials add up to as much as their count, where probabilities add up to 1.
        count = 1 if half.dtype is F16 else power_of_two_above(sizes.points(node.over))
        terms = power.operands[0].operands[0], weight * (1 / count) if count > 1 else weight
        reducer = ROUNDED_EXP_SUM if is_rounded else reducers.EXP_SUM
        return Reduce(reducer, node.over, terms, False), scale * count
    return None


def _scale(probability: Expr, power: Expr, totals: list[Reduce]) -> Expr | None:
    """Return `probability / power`, if that is 1 or comes from the row's total alone."""
    match probability:
        case _ if probability is power:
            return ir.const(1, power.dtype)
        case Apply(prims.MUL | prims.DIV as prim, (first, other)) if first is power:
            leaves = postorder([other], totals.__contains__)
            if other.free == totals[0].free and all(
                isinstance(x, Apply | ir.Const) for x in leaves
            ):
                return other if prim is prims.MUL else 1 / other
    return None
