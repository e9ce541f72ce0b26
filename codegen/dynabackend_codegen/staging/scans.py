"""Cuts a long scan into chunks that run side by side: their totals first, and then each scan."""

from __future__ import annotations

from dataclasses import replace

from dynabackend_codegen.ir.expr import Expr, Reduce, Scan, less, where
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Nest, Store
from dynabackend_codegen.ir.reducers import SUM
from dynabackend_codegen.ir.state import identity
from dynabackend_codegen.ir.traversal import Rewriter
from dynabackend_codegen.staging.partials import in_blocks
from dynabackend_codegen.staging.scratch import Scratch, spanned


def scanned_variable(nest: Nest) -> Var | None:
    """Return the one variable along which a nest scans, if it does nothing else that loops."""
    if len(nest.scanned) != 1 or nest.reductions or nest.updated_in_place:
        return None
    (var,) = nest.scanned
    return var if all(var in store.over for store in nest.stores) else None


def can_regroup(nest: Nest) -> bool:
    """Return whether regrouping the terms of its scans would not show, as an overflow might."""
    stored = nest.stores[0].buffer.dtype.itemsize
    inexact = (x for x in nest.scans if x.reducer.rounds and x.dtype.is_float)
    return all(x.reducer is SUM and x.dtype.itemsize > stored for x in inexact)


def in_chunks(nest: Nest, along: Var, length: int, scratch: Scratch) -> tuple[Nest, Nest]:
    """Return the two nests. The last of their parallel axes counts the chunks.

    Each chunk adds up the totals before it for itself, so chunks should be fewer than `length`.
    """
    chunk, within = in_blocks(along, length)
    earlier = Var(chunk.extent, f"{along}e")
    variables = {along: chunk.index * length + within.index}
    others = [var for var in nest.stores[0].over if var is not along]
    totals: list[Store] = []
    replaced: dict[Expr, Expr] = {}
    for node in nest.scans:
        row, term = node.reducer, Rewriter(variables).expr(node.arg)
        total = Reduce(row, (within,), (term,), False)
        saved = scratch.save(total, [*spanned(total, others), chunk], totals, "partial")
        counted = Rewriter({chunk: earlier.index}).expr(saved)
        counted = where(less(earlier.index, chunk.index), counted, identity(row, node.dtype))
        before = Reduce(row, (earlier,), (counted,), False)
        (replaced[node],) = row.flat((node.dtype,)).combine(before, Scan(row, within, term))
    parallel = (*(var for var in nest.parallel if var is not along), chunk)
    scans = nest.rewritten(Rewriter(variables, replaced=replaced))
    return Nest(tuple(totals), parallel), replace(scans, parallel=parallel)
