"""Algebraic rewrites of a nest: of its sums, and of the squares in them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.expr import Expr, Reduce, const, position
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Nest
from dynabackend_codegen.ir.sizes import product
from dynabackend_codegen.ir.traversal import Rewriter

_MOST_FACTORS = 16
_SUMS = (reducers.SUM, reducers.DOT)


def _factors(terms: Iterable[Expr]) -> list[Expr]:
    factors, pending = list[Expr](), list(terms)[::-1]
    while pending:
        node = pending.pop()
        if node.applies(prims.MUL) and len(factors) + len(pending) < _MOST_FACTORS:
            pending += reversed(node.operands)
        else:
            factors.append(node)
    return factors


def _product(factors: Sequence[Expr], like: Expr) -> Expr:
    return functools.reduce(operator.mul, factors) if factors else const(1, like.dtype)


def with_shared_squares(nest: Nest) -> Nest:
    """Compute `(a - b)**2` and `(b - a)**2` only once, since they have the same bits.

    The gradient of a set of points that interacts with itself has both.
    """
    differences = {node.operands: node for node in nest.nodes if node.applies(prims.SUB)}
    if not any(a is not b and (b, a) in differences for a, b in differences):
        return nest
    squares: dict[frozenset[Expr], Expr] = {}

    def rewrite(node: Expr) -> Expr:
        if not node.applies(prims.MUL) or node.operands[0] is not node.operands[1]:
            return node
        base = node.operands[0]
        return (
            squares.setdefault(frozenset(base.operands), node) if base.applies(prims.SUB) else node
        )

    return nest.rewritten(Rewriter(after=rewrite))


def reassociated(nest: Nest) -> Nest:
    """Sums products of separate factors separately: `sum(u[i] * v[j])` is `sum(u) * sum(v)`."""

    def rewrite(node: Expr) -> Expr:
        if not (isinstance(node, Reduce) and node.reducer in _SUMS and node.dtype.is_float):
            return node
        separated = _separated(_factors(node.args), node, depth=4)
        return node if separated is None else separated

    return nest.rewritten(Rewriter(after=rewrite))


def _separated(factors: list[Expr], node: Reduce, depth: int) -> Expr | None:
    """Rewrite a sum of products with fewer nested loops, or return None if there is no way."""
    loops = node.free.union(node.over)
    groups: list[tuple[set[Var], list[Expr]]] = [({var}, []) for var in node.over]
    outside = [factor for factor in factors if factor.free.isdisjoint(node.over)]
    for factor in (factor for factor in factors if factor not in outside):
        touched = [group for group in groups if not factor.free.isdisjoint(group[0])]
        groups = [group for group in groups if group not in touched]
        members = [member for group in touched for member in group[1]]
        groups.append((set().union(*(group[0] for group in touched)), [*members, factor]))
    if all(bound.union(*(factor.free for factor in members)) != loops for bound, members in groups):
        sums = (_summed(members, bound, node) for bound, members in groups)
        return _product([*outside, *sums], node)
    for place, factor in enumerate(factors):
        if depth and factor.free == loops and factor.applies(prims.ADD, prims.SUB):
            others = factors[:place] + factors[place + 1 :]
            sides = [[*_factors([side]), *others] for side in factor.operands]
            separate = [_separated(side, node, depth - 1) for side in sides]
            if separate != [None, None]:
                left, right = (
                    _summed(side, set(node.over), node) if found is None else found
                    for side, found in zip(sides, separate, strict=True)
                )
                return left + right if factor.applies(prims.ADD) else left - right
    return None


def _summed(factors: list[Expr], bound: set[Var], like: Reduce) -> Expr:
    over = tuple(var for var in like.over if var in bound)
    if not factors:
        return position(product(var.extent for var in over)).to(like.dtype)
    if len(factors) == 1:
        return Reduce(reducers.SUM, over, (factors[0],), like.fixed_order)
    return Reduce(reducers.DOT, over, (_product(factors[:-1], like), factors[-1]), like.fixed_order)
