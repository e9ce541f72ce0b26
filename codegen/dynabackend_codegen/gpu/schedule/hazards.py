"""Finds the updates in place that a schedule would make before it has read the old values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from dynabackend_codegen.gpu.schedule.stages import MappingKind, Stage
from dynabackend_codegen.ir.expr import Buffer, Expr, Load, Reduce
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.traversal import postorder


def may_load_after_store(buffer: Buffer, stages: Sequence[Stage]) -> bool:
    """Return whether an element of `buffer` might be loaded after it has been overwritten."""
    is_written = False
    for stage in stages:
        loaded = _loads(buffer, stage.nest.nodes)
        if loaded and is_written:
            return True
        stores = [store for store in stage.nest.stores if store.buffer == buffer]
        is_written = is_written or bool(stores)
        if not (loaded and stores):
            continue
        parts = {mapping.part for mapping in stage.mappings.values()}
        divided = {
            v for v, w in stage.mappings.items() if w.kind in (MappingKind.GRID, MappingKind.SPLIT)
        } - parts
        if any(s.mode is not StoreMode.ONCE or not divided.issubset(s.over) for s in stores):
            return True
        if not {load.index for load in loaded} <= {store.index for store in stores}:
            return True
        if repeats_pass(stage):
            return True
    return False


def repeats_pass(stage: Stage) -> bool:
    """Return whether a loop may reduce some elements again after it has overwritten a part."""
    return any(
        isinstance(node, Reduce)
        and any(stage.mappings[var].kind is MappingKind.LOOP for var in node.free)
        and stage.loops(set(node.over).intersection(store.over))
        and _loads(store.buffer, postorder(node.args))
        for store in stage.nest.stores
        if store.buffer in stage.nest.updated_in_place
        for node in stage.nest.nodes
    )


def _loads(buffer: Buffer, nodes: Iterable[Expr]) -> list[Load]:
    return [node for node in nodes if isinstance(node, Load) and node.buffer == buffer]
