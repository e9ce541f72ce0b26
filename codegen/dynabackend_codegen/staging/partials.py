"""Splits a reduction in two: partial results over some of its terms, and their merger.

Threads, cache blocks and GPU programs all divide a reduction in this way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dynabackend_codegen.ir.expr import Expr, Reduce, load
from dynabackend_codegen.ir.index import Var, as_index
from dynabackend_codegen.ir.kernel import Store
from dynabackend_codegen.ir.reducers import merging
from dynabackend_codegen.ir.sizes import Size, block_count, is_static
from dynabackend_codegen.staging.names import label
from dynabackend_codegen.staging.scratch import Scratch, spanned


def merged_from_parts(
    node: Reduce, parts: Sequence[Var], partial: Callable[[Reduce], Expr]
) -> Reduce:
    """Return the value of `node` as a reduction over `parts`.

    `partial` takes the reduction that gives one value of the state, and returns it for one part.
    """
    reducer, before = node.reducer, node.reducer.state_before
    if reducer.merges_its_results:
        earlier = (Reduce(x, node.over, node.args[:1], node.fixed_order) for x in before)
        state, merger = [*earlier, node], reducer.merged_by or reducer
    else:
        state, merger = _state_of(node), merging(reducer, tuple(arg.dtype for arg in node.args))
    return Reduce(merger, tuple(parts), tuple(map(partial, state)), False, node.pick)


def save_partials(
    scratch: Scratch, nodes: Sequence[Reduce], parts: Sequence[Var], order: Sequence[Var]
) -> tuple[list[Store], dict[Expr, Expr]]:
    """Return the stores of each part's results for `nodes`, and the values that merge them."""
    stores: list[Store] = []
    finished: dict[Expr, Expr] = {}
    merged: dict[Reduce, list[Reduce]] = {}

    def partial(value: Reduce) -> Expr:
        return scratch.save(value, [*parts, *spanned(value, order)], stores, "partial")

    for node in nodes:
        if node.reducer.of_entries is None:
            finished[node] = merged_from_parts(node, parts, partial)
            continue
        if (first := node.picking(0)) not in merged:
            merged[first] = _merged_entries(scratch, first, parts, order, stores)
        finished[node] = node.flat.picks(*merged[first])[node.pick]
    return stores, finished


def _merged_entries(
    scratch: Scratch, node: Reduce, parts: Sequence[Var], order: Sequence[Var], stores: list[Store]
) -> list[Reduce]:
    """Store each part's entries side by side, and return the state of all of them."""
    assert node.reducer.of_entries is not None
    state, over = _state_of(node), (*spanned(node, order), *parts)
    rank = Var(len(state) // 2, "rank")
    terms = []
    for member in (state[: rank.extent], state[rank.extent :]):
        buffer, index = scratch.dense(f"partial_{label(node)}", member[0].dtype, (*over, rank))
        for number, value in enumerate(member):
            stores.append(Store(buffer, index.substitute({rank: as_index(number)}), value, over))
        terms.append(load(buffer, index))
    whole = Reduce(node.reducer.of_entries(), (*parts, rank), tuple(terms), False)
    return [whole.picking(n) for n in range(len(state))]


def _state_of(node: Reduce) -> list[Reduce]:
    return [node.picking(node.flat.result_count + n) for n in range(len(node.initial))]


def in_blocks(var: Var, block: Size) -> tuple[Var, Var]:
    """Return a variable that counts the blocks of `var`, and one that runs within a block."""
    is_even = is_static(var.extent) and not var.extent % block
    limit: Size = var.limit or (None if is_even else var.extent)
    outer_limit = var.limit and (var.limit + (block - 1)) // block
    outer = Var(block_count(var.extent, block), f"{var}o", outer_limit)
    return outer, Var(block, f"{var}i", limit and as_index(limit) - outer.index * block)
