"""Sorts short rows by networks of minima and maxima, which are plain arithmetic to a target."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dynabackend_codegen.choices import Choices
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.arrangements import PLACED
from dynabackend_codegen.ir.expr import Arranged, Expr, Reduce, apply, const, position, where
from dynabackend_codegen.ir.index import Var, as_index, unflatten
from dynabackend_codegen.ir.kernel import Kernel, Nest
from dynabackend_codegen.ir.sizes import is_static, product
from dynabackend_codegen.ir.state import Indexed, folded
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.staging.recurrences import Unsuited

# A loop over ranks chooses among all of a network's results at each step, so its rows are shorter.
_LONGEST_LOOPED = 8
_MOST_COPIED_NODES = 2000


def is_arranging(nest: Nest) -> bool:
    return any(isinstance(node, Arranged) for node in nest.nodes)


def with_networks(kernel: Kernel, longest: int, choices: Choices) -> Kernel:
    """Write out the sorts of rows that have up to `longest` terms."""
    if not any(map(is_arranging, kernel.nests)):
        return kernel
    is_allowed = lambda: kernel.recurrence is not None or choices.flag("network", True)
    nests = tuple(_in_registers(nest, longest if is_allowed() else 0) for nest in kernel.nests)
    if kernel.recurrence and any(map(is_arranging, nests)):
        raise Unsuited("a step sorts rows that are too long for registers")
    return replace(kernel, nests=nests)


def _in_registers(nest: Nest, longest: int) -> Nest:
    unrolled: set[tuple[Var, ...]] = set()

    def arranged(node: Expr) -> Expr:
        if not isinstance(node, Arranged):
            return node
        is_looped = not node.at.free <= node.rows
        terms = _terms(node, min(longest, _LONGEST_LOOPED) if is_looped else longest)
        if not terms:
            return node
        unrolled.add(node.over)
        if node.reducer is PLACED:
            found: Expr = const(0, node.dtype)
            for value, place in terms:
                found = where(place.eq(position(node.at)), value, found)
            return found
        keys = [key for (key,) in terms]
        for low, high in _comparators(len(keys)):
            pair = keys[low], keys[high]
            keys[low], keys[high] = apply(prims.MIN, *pair), apply(prims.MAX, *pair)
        return Indexed.of(keys)[node.at]

    def sibling(node: Expr) -> Expr:
        """An exact reduction of the same row shares the network's loads and keys."""
        if not (isinstance(node, Reduce) and node.over in unrolled and node.reducer.prim):
            return node
        is_exact = len(node.args) == 1 and not (node.reducer.rounds and node.dtype.is_float)
        terms = [term for (term,) in _terms(node, longest)] if is_exact else []
        return folded(node.reducer, terms) if terms else node

    nest = nest.rewritten(Rewriter(after=arranged)).rewritten(Rewriter(after=sibling))
    looped = set(Nest(nest.stores, ()).variables)
    return Nest(nest.stores, tuple(var for var in nest.parallel if var in looped))


def _terms(node: Reduce, longest: int) -> list[Sequence[Expr]]:
    """Return the arguments of each term, or nothing if they are too many or too large."""
    extents = [var.extent for var in node.over]
    count, inside = product(extents), postorder(node.args)
    same = {x: x for x in inside if x.free.isdisjoint(node.over)}
    copied = [x for x in inside if x not in same]
    is_small = is_static(count) and count <= longest and count * len(copied) <= _MOST_COPIED_NODES
    if not is_small or any(isinstance(x, Reduce) for x in copied):
        return []
    steps = (zip(node.over, unflatten(as_index(n), extents), strict=True) for n in range(count))
    copies = (Rewriter(dict(step), replaced=same) for step in steps)
    return [[copy.expr(arg) for arg in node.args] for copy in copies]


def _comparators(count: int) -> Iterator[tuple[int, int]]:
    """Yield the pairs of places that Batcher's odd-even merge sort puts in order."""
    for level in range((count - 1).bit_length()):
        run = 1 << level
        for gap in (run >> n for n in range(level + 1)):
            for low in range(count - gap):
                is_inside = low // (2 * run) == (low + gap) // (2 * run)
                if is_inside and bool(low & gap) == (gap < run):
                    yield low, low + gap
