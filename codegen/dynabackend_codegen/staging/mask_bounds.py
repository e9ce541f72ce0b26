"""Finds the range of a reduced loop outside which a mask makes every term count for nothing.

A masked term is neutral only for some data: `0 * inf` is NaN, and a row that is masked throughout
has uniform weights. So the range comes with conditions, which take linear time to test. Those on
the inputs widen the range beforehand. Those on a row's own results ask for another run.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from dynabackend_codegen.cost.work import Estimator
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dots import NARROW_DOT
from dynabackend_codegen.ir.dtypes import BOOL, F64, I32, I64
from dynabackend_codegen.ir.expr import (
    FALSE,
    TRUE,
    Apply,
    Check,
    Const,
    Expr,
    IsNegative,
    Reduce,
    apply,
    loops_of,
    over_all,
    position,
    where,
)
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.kernel import Nest
from dynabackend_codegen.ir.sizes import product
from dynabackend_codegen.ir.traversal import Rewriter, postorder

SHORTEST_LOOP = 128
NEGLIGIBLE = 16  # finding the range and testing it may cost the loop's work over this
_HUGE = 1e4  # a fill of this size is meant to vanish under an exponential or an extremum
_PRODUCTS = (reducers.DOT, NARROW_DOT)


@dataclass(frozen=True)
class MaskBounds:
    var: Var
    start: Expr  # as int64, for each value of the mask's other variables
    stop: Expr
    premise: Expr  # it has no free variable
    conditions: dict[Reduce, Expr]  # each must hold wherever its reduction skips terms
    mask: Expr
    is_masked: bool  # the mask's value outside the range
    clear_stop: Expr  # no term from `start` up to this is masked


def find_mask_bounds(nest: Nest, variables: Sequence[Var], sizes: Estimator) -> MaskBounds | None:
    """Return bounds for one of `variables` that depend only on the nest's parallel axes."""
    if nest.updated_in_place or nest.ragged or nest.scans:
        return None
    for var in variables:
        reductions = [node for node in nest.reductions if var in node.over]
        is_stored = any(var in store.over for store in nest.stores)
        if sizes.extent(var) < SHORTEST_LOOP or is_stored or not reductions:
            continue
        maxima = [reducers.running_max_of(x) for x in reductions if x.reducer.rescaled_by]
        reductions = list(dict.fromkeys([*reductions, *maxima]))
        is_plain = all(node.over == (var,) for node in reductions)
        for mask, is_masked in _masks(nest, var).items() if is_plain else ():
            if found := _bounds(var, mask, is_masked, reductions, sizes):
                return found
    return None


def _masks(nest: Nest, var: Var) -> dict[Expr, bool]:
    """Return the conditions that select a fill, each with the value for which they do."""
    found = {}
    for node in nest.nodes:
        if node.applies(prims.SELECT) and node.dtype.is_float:
            mask, *sides = node.operands
            if var in mask.free and mask.free <= {var, *nest.parallel}:
                sizes = [abs(side.value) if isinstance(side, Const) else 1 for side in sides]
                fills = [size for size in sizes if not 0 < size < _HUGE]
                if fills:
                    found[mask] = sizes[0] == max(fills)
    return found


def _bounds(
    var: Var, mask: Expr, is_masked: bool, reductions: list[Reduce], sizes: Estimator
) -> MaskBounds | None:
    inside = postorder(arg for node in reductions for arg in node.args)
    has_checks = any(isinstance(node, Check) and var in node.free for node in inside)
    if has_checks or not set(reductions).isdisjoint(postorder([mask])):
        return None
    allowance = sizes.work(n for n in (*inside, *reductions) if var in loops_of(n)) / NEGLIGIBLE
    vanishing: list[Expr] = []

    def absorbed(node: Expr) -> Expr:
        """An additive mask leaves just its fill, if the rest of the sum is small beside that."""
        is_sum = node.applies(prims.ADD) and node.dtype.is_float
        for fill, rest in itertools.permutations(node.operands) if is_sum else ():
            if isinstance(fill, Const) and abs(fill.value) >= _HUGE and var in rest.free:
                size = min(abs(fill.value), node.dtype.largest_finite)
                negligible = size * 2.0 ** (-56 if node.dtype is F64 else -27)
                vanishing.append(_magnitude(rest) < negligible)
                return fill
        return node

    kept = {mask: TRUE if is_masked else FALSE} | {n: n for n in reductions}
    masked = Rewriter(replaced=kept, after=absorbed)
    premises, conditions = list[Expr](), dict[Reduce, Expr]()
    for node in reductions:
        tests = _neutrality(node, [masked.expr(arg) for arg in node.args])
        if tests is None or any(test is FALSE for test in tests):
            return None
        tests += vanishing
        vanishing.clear()
        for test in tests:
            parts = postorder([test], set(reductions).__contains__)
            allowance -= sizes.work(parts)
            if set(reductions).isdisjoint(postorder([test])):
                premises.append(over_all(reducers.MIN, test))
            elif test.free <= node.free and not any(_binds(x, node.free) for x in parts):
                conditions[node] = conditions.get(node, TRUE) & test
            else:
                return None
    is_live = ~mask if is_masked else mask
    start, stop, clear_stop = _closed_form(var, is_live) or _by_search(var, is_live)
    if sizes.work(postorder([start, stop])) > allowance:
        return None
    premise = functools.reduce(operator.and_, premises, TRUE)
    return MaskBounds(var, start, stop, premise, conditions, mask, is_masked, clear_stop)


def _binds(node: Expr, variables: frozenset[Var]) -> bool:
    return isinstance(node, Reduce) and not variables.isdisjoint(node.over)


def _neutrality(node: Reduce, args: list[Expr]) -> list[Expr] | None:
    """Return the tests under which a term with `args` leaves the result of `node` as it is."""
    row, first = node.reducer, args[0]
    if not first.dtype.is_float or tuple(args) == node.args:
        return None
    if row is reducers.SUM:
        return _is_zero(first)
    if row in _PRODUCTS:
        zero, other = args if first is not node.args[0] else args[::-1]
        return [*_is_zero(zero), _is_finite(other)]
    if row.rescaled_by:
        top = reducers.running_max_of(node)
        return [apply(prims.EXP, first - top).eq(0), _is_finite(args[1])]
    if row is reducers.MIN:
        return [~(first < node) & first.eq(first)]
    if row is reducers.MAX or row.is_running_max:
        return [~(node < first) & first.eq(first)]
    return None


def _is_zero(value: Expr) -> list[Expr]:
    if value.applies(prims.MUL):
        for zero, other in itertools.permutations(value.operands):
            if isinstance(zero, Const) and zero.value == 0:
                return [_is_finite(other)]
            if _has_product(other) and not _has_product(zero):
                is_scale = isinstance(zero, Const) and math.isfinite(zero.value)
                return _is_zero(other) if is_scale else [zero.eq(0), _is_finite(other)]
    if value.applies(prims.CAST) and _has_product(value):
        return _is_zero(value.operands[0])
    return [value.eq(0)]


def _has_product(value: Expr) -> bool:
    return any(isinstance(x, Reduce) and x.reducer in _PRODUCTS for x in postorder([value]))


def _is_finite(value: Expr) -> Expr:
    if _has_product(value):
        # The elements of a matrix product are too many to test, but its factors are not.
        return _magnitude(value) < value.dtype.largest_finite / 4
    return abs(value) < value.dtype.highest


def _magnitude(value: Expr) -> Expr:
    """Return a bound, but for rounding, on all of a value's magnitudes. It is NaN if any is."""
    match value:
        case Reduce(row, over, (a, b)) if row in _PRODUCTS:
            count = position(product(var.extent for var in over)).to(value.dtype)
            return _magnitude(a) * _magnitude(b) * count
        case Apply(prims.CAST, (Apply(prims.CAST, (a,)) as half,)) if (
            half.dtype.is_half and a.dtype is value.dtype
        ):  # rounded to a half type, in which the bound may overflow too
            return (_magnitude(a) * 1.01).to(half.dtype).to(value.dtype)
        case Apply(prims.MUL, (a, b)):
            return _magnitude(a) * _magnitude(b)
        case Apply(prims.DIV, (a, Const() as b)):
            return _magnitude(a) / abs(b)
        case Apply(prims.ADD | prims.SUB, (a, b)):
            return _magnitude(a) + _magnitude(b)
        case Apply(prims.FMA, (a, b, c)) if _has_product(value):
            return _magnitude(a) * _magnitude(b) + _magnitude(c)
        case Apply(prims.NEG | prims.ABS, (a,)) if _has_product(a):
            return _magnitude(a)
        case Apply(prims.TANH | prims.ROUGH_TANH, (a,)) if _has_product(a):
            return _magnitude(a) * 0 + 1
    return over_all(reducers.MAX, abs(value))


def _closed_form(var: Var, is_live: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Solve a conjunction of conditions on positions for `var`."""
    start, stop = position(0), position(var.extent)
    pending = [(is_live, True)]
    while pending:
        node, holds = pending.pop()
        if node.applies(prims.NOT):
            pending.append((node.operands[0], not holds))
        elif node.applies(prims.AND if holds else prims.OR):
            pending += [(arg, holds) for arg in node.operands]
        elif isinstance(node, IsNegative) and node.index.stride(var) in (1, -1):
            index: Index = node.index if holds else -1 - node.index
            if index.stride(var) == 1:
                stop = apply(prims.MIN, stop, position(var.index - index))
            else:
                start = apply(prims.MAX, start, position(index + var.index + 1))
        else:
            return None
    return start, stop, stop


def _by_search(var: Var, is_live: Expr) -> tuple[Expr, Expr, Expr]:
    """Find the first and the last term that a mask of any form lets through."""
    assert is_live.dtype is BOOL
    narrow = I32 if isinstance(var.extent, int) and var.extent < I32.highest else I64
    place = position(var.index).to(narrow)
    first = Reduce(reducers.MIN, (var,), (where(is_live, place, narrow.highest),), False)
    last = Reduce(reducers.MAX, (var,), (where(is_live, place, -1),), False)
    count = Reduce(reducers.SUM, (var,), (is_live.to(narrow),), False)
    start, stop = first.to(I64), last.to(I64) + 1
    return start, stop, where((stop - start).eq(count.to(I64)), stop, 0)
