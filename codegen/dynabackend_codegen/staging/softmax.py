"""Rewrites the passes of a softmax as one, which keeps a running maximum and rescales its sums."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F16
from dynabackend_codegen.ir.expr import Apply, Const, Expr, Reduce, apply, const, position, where
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Nest
from dynabackend_codegen.ir.reducers import DOT, EXP_SUM, MAX, ROUNDED_EXP_SUM, SUM, running_max_of
from dynabackend_codegen.ir.sizes import Size, is_static, product
from dynabackend_codegen.ir.traversal import Rewriter, postorder

# An online sum takes new exponentials for each tile of its weights. So many fit in any tile.
_FEW_COLUMNS = 8


class Rules(NamedTuple):
    """A target's preferences. Any target takes a sum with a few columns of weights in one pass."""

    takes_row: Callable[[Reduce], bool] = lambda top: False  # a maximum, with its plain sum
    # For such a row: a sum of probabilities times weights that have these columns.
    takes_product: Callable[[Reduce, frozenset[Var]], bool] = lambda *_: False
    most_terms: Callable[[Var], Size] = lambda var: var.extent


def in_one_pass(nest: Nest, rules: Rules) -> Nest:
    while any(node.applies(prims.EXP) for node in nest.nodes):
        tops = (x for x in nest.reductions if x.reducer is MAX)
        forms = (_online_forms(top, nest, rules) for top in tops if top.dtype.is_float)
        if (found := next(filter(None, forms), None)) is None:
            break
        nest = nest.rewritten(Rewriter(replaced=found))
    return nest


def in_two_passes(node: Reduce) -> Reduce:
    """Rewrite an online sum as two passes, which is cheaper for terms in registers."""
    exponent, weight = node.args
    power = apply(prims.EXP, exponent - running_max_of(node))
    if weight is const(1, weight.dtype):
        return Reduce(SUM, node.over, (power,), node.fixed_order)
    if node.reducer.rounds_powers:
        half = unwidened(unshared_weight(node))
        power = (power * share(node)).to(half.dtype).to(node.dtype)
        weight = half.to(node.dtype)
    if node.fixed_order:
        return Reduce(SUM, node.over, (power * weight,), True)
    return Reduce(DOT, node.over, (power, weight), False)


def share(node: Reduce) -> float:
    """Return the power of two that keeps an online sum from overflowing, or else 1."""
    match node.args[1]:
        case Apply(prims.MUL, (_, Const(value=value))) if 0 < value < 1:
            return value if math.frexp(value)[0] == 0.5 else 1
    return 1


def unshared_weight(node: Reduce) -> Expr:
    return node.args[1].operands[0] if share(node) != 1 else node.args[1]


def unwidened(value: Expr) -> Expr:
    is_widened = value.applies(prims.CAST) and value.operands[0].dtype.is_half
    return value.operands[0] if is_widened else value


class _Softmax:
    """The values of a softmax whose logits are less `shift`, in two passes and in one."""

    def __init__(self, top: Reduce, shift: Expr, fixed_order: bool) -> None:
        (self.logit,), over = top.args, top.over
        self.power = apply(prims.EXP, self.logit - shift)
        self.totals = [Reduce(SUM, over, (self.power,), is_fixed) for is_fixed in (False, True)]
        self.online = Reduce(EXP_SUM, over, (self.logit, const(1, top.dtype)), fixed_order)
        running = running_max_of(self.online)
        # The running maximum is finite, but the sum tells whether the true one is.
        finite = where(self.online < math.inf, running, self.online)
        self.top = where(self.online.eq(0), -math.inf, finite)
        self._is_plain = shift is top
        new_shift = Rewriter(replaced={top: self.top}).expr(shift)
        self._correction = apply(prims.EXP, running - new_shift)
        self.total = self.online * self._correction

    def scale_of(self, probability: Expr) -> Expr | None:
        """Return `probability / power`, if that is 1 or comes from the row's total alone."""
        match probability:
            case _ if probability is self.power:
                return const(1, self.power.dtype)
            case Apply(prims.MUL | prims.DIV as prim, (first, other)) if first is self.power:
                leaves = postorder([other], self.totals.__contains__)
                is_plain = all(isinstance(x, Apply | Const) for x in leaves)
                if is_plain and other.free == self.totals[0].free:
                    return other if prim is prims.MUL else 1 / other
        return None

    def online_scale(self, scale: Expr) -> Expr:
        """Return what an online sum is multiplied by, where the powers were by `scale`."""
        if self._is_plain and any(scale is 1 / total for total in self.totals):
            return 1 / self.online  # where the corrections would not cancel, the result is NaN
        online = Rewriter(replaced=dict.fromkeys(self.totals, self.total))
        return self._correction * online.expr(scale)


def _online_forms(top: Reduce, nest: Nest, rules: Rules) -> dict[Expr, Expr]:
    """Return what replaces the maximum `top` and the sums of exponentials that it shifts."""
    takes_row, present = rules.takes_row(top), set(nest.nodes)
    is_stored = any(set(top.over) <= set(store.over) for store in nest.stores)
    sums = [x for x in nest.reductions if x.reducer in (SUM, DOT)]
    found: dict[Expr, Expr] = {}
    for shift in (top, where(top.eq(-math.inf), 0, top)):
        softmax = _Softmax(top, shift, False)
        for node in (x for x in sums if x.over == top.over and softmax.power in present):
            if node is softmax.totals[0] and takes_row:
                found |= {node: softmax.total, top: softmax.top}
            columns = node.free - softmax.logit.free
            count = product(var.extent for var in columns)
            is_product = takes_row and not node.fixed_order and rules.takes_product(node, columns)
            if is_product or (is_static(count) and count <= _FEW_COLUMNS and not is_stored):
                own = _Softmax(top, shift, node.fixed_order)
                if (online := _weighted_sum(node, own, is_product, rules)) is not None:
                    found |= {node: online} | ({top: softmax.top} if is_product else {})
    return found


def _weighted_sum(node: Reduce, softmax: _Softmax, may_round: bool, rules: Rules) -> Expr | None:
    """Return a sum of probabilities times weights as an online sum and a factor for each row."""
    # Further factors are not regrouped, since their product alone might overflow.
    factors: Sequence[Expr] = node.args[0].operands if node.args[0].applies(prims.MUL) else ()
    for probability, weight in itertools.permutations(node.args if node.args[1:] else factors, 2):
        half = unwidened(probability)
        is_rounded = half is not probability
        is_alike = half.applies(prims.CAST) and unwidened(weight).dtype is half.dtype
        if is_rounded and not (may_round and is_alike):
            continue
        scale = softmax.scale_of(half.operands[0] if is_rounded else probability)
        if scale is None or not set(softmax.totals).isdisjoint(postorder([weight])):
            continue
        # Exponentials add up to as much as their count, where probabilities add up to 1.
        count = 1 if half.dtype is F16 else product(map(rules.most_terms, node.over))
        bound: Expr = 2 * position(count).to(node.dtype)
        if is_static(count):
            bound = const(1 << (count - 1).bit_length(), node.dtype)
        if count != 1:
            weight = weight * (1 / bound.value if isinstance(bound, Const) else 1 / bound)
        row = ROUNDED_EXP_SUM if is_rounded else EXP_SUM
        online = Reduce(row, node.over, (softmax.logit, weight), node.fixed_order)
        return online * (softmax.online_scale(scale) * bound)
    return None
