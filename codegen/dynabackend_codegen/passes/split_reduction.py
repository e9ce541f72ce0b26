"""Splits a reduction in two: partial results over some of its terms, and their merger.

Threads, cache blocks and GPU programs all divide a reduction in this way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dynabackend_codegen.ir.expr import Expr, Reduce
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.reducers import merging, part_of


def merged_from_parts(
    node: Reduce, parts: Sequence[Var], partial: Callable[[Reduce], Expr]
) -> Reduce:
    """Return the value of `node` as a reduction over `parts`.

    `partial` takes the reduction that gives one value of the state, and returns it for one part.
    """
    reducer = node.reducer
    if reducer.merges_its_results:
        states = [(each, node.args[:1]) for each in reducer.state_before] + [(reducer, node.args)]
        merger = reducer.merged_by or reducer
    else:
        states = [(part_of(reducer, n), node.args) for n in range(len(node.initial))]
        merger = merging(reducer, tuple(arg.dtype for arg in node.args))
    partials = (partial(Reduce(each, node.over, args, node.fixed_order)) for each, args in states)
    return Reduce(merger, tuple(parts), tuple(partials), False)
