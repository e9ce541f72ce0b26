"""Emits the sort of rows that a program holds whole, along the last axis of a tile."""

from __future__ import annotations

from dynabackend_codegen.gpu.emit.values import Value, call, constant, infix, typed
from dynabackend_codegen.gpu.emit.writer import Writer
from dynabackend_codegen.ir.arrangements import MERGED, of_rank
from dynabackend_codegen.ir.expr import Arranged


def arranged(writer: Writer, node: Arranged) -> Value:
    """Return the keys at the node's ranks, which run along one variable of the tile."""
    (along,), (key,), stage = node.over, node.args, writer.stage
    whole, axes = (
        of_rank(key, node.over, along.index, node.reducer),
        stage.axes({*node.rows, along}),
    )
    if whole not in writer.values:
        last = constant(key.dtype.highest, key.dtype)
        keys = writer.where(writer.mask([along]), typed(writer.values[key], key.dtype), last)
        function = "tl.bitonic_merge" if node.reducer is MERGED else "tl.sort"
        writer.values[whole] = writer.assign(
            "ordered", call(function, writer.broadcast(keys, axes))
        )
    ordered, axes = writer.values[whole], stage.axes(node.free)
    block = stage.mappings[along].block
    if node.at is axes[-1].index and stage.mappings[axes[-1]].block == block:
        return Value(ordered.text, axes)
    # A lane past the last rank must still pick a key of its own row.
    ranks = infix(writer.index(node.at), "&", Value(str(block - 1)))
    picks = f"tl.gather({ordered}, {writer.broadcast(ranks, axes)}, {len(axes) - 1})"
    return writer.assign("ranked", Value(picks, axes))
