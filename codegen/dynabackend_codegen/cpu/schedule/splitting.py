"""Splits loops into blocks, so that what one block touches stays in a cache."""

from __future__ import annotations

from dataclasses import replace

from dynabackend_codegen.cpu.schedule.setting import Setting
from dynabackend_codegen.cpu.schedule.stage import MANY_TASKS, Stage
from dynabackend_codegen.ir.dots import is_dot
from dynabackend_codegen.ir.expr import Expr, Load, Reduce
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Nest
from dynabackend_codegen.ir.sizes import Size, is_static
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.staging.partials import in_blocks, merged_from_parts

_BLOCKS = (0, *(factor << shift for shift in range(1, 13) for factor in (2, 3)))
COLUMN_BLOCK = 1024  # a page of float32, which is as far as the hardware prefetches


def with_column_tasks(stage: Stage, setting: Setting) -> Stage:
    """Have threads also share out blocks of the columns that a reduction runs down."""
    nest, sizes = stage.nest, setting.sizes
    if stage.outer_axis is None or sizes.points(nest.parallel) >= MANY_TASKS:
        return stage
    results = [set(store.over) for store in nest.stores]
    results += [set(node.free) for node in nest.reductions]
    for var in splittable(stage):
        is_column = var not in nest.parallel and all(var in loops for loops in results)
        if is_column and sizes.extent(var) >= 2 * COLUMN_BLOCK:
            split, _ = split_loop(stage, var, COLUMN_BLOCK)
            batch = [axis for axis in nest.parallel if axis is not stage.part]
            parallel = (*batch, *split.blocks, *nest.parallel[len(batch) :])
            return replace(split, nest=Nest(split.nest.stores, parallel))
    return stage


def _cache_blocks(stage: Stage, setting: Setting) -> dict[Var, int]:
    """Return a block for the terms of a product whose tiles would each walk down a tall matrix."""
    nest, sizes = stage.nest, setting.sizes
    for node in nest.nodes if stage.outer_axis is None else ():
        if not (is_dot(node) and len(node.over) == 1):
            continue
        (term,), columns = node.over, node.free.difference(nest.parallel)
        is_fused = any(isinstance(x, Reduce) and term in x.free for x in postorder(node.args))
        for factor in node.args if is_fused else ():
            if isinstance(factor, Load) and columns and columns <= factor.free:
                row = sizes.points(columns) * factor.dtype.itemsize
                if row * sizes.extent(term) > setting.host.l2_bytes * 2:
                    fitting = setting.host.l2_bytes // 2 // row
                    return {term: max((n for n in _BLOCKS if n <= fitting), default=0)}
    return {}


def with_splits(stage: Stage, setting: Setting) -> Stage:
    """Split each loop that the policy gives a block size. A block can itself be split again."""
    pending, preferred = splittable(stage), _cache_blocks(stage, setting)
    while pending:
        var = pending.pop(0)

        def legal(var: Var = var) -> list[int]:
            blocks = [n for n in _BLOCKS if not is_static(var.extent) or n < var.extent]
            return [n for n in blocks if not (n and var.limit and var.extent % n)]

        if block := setting.choices.take(f"split.{var}", preferred.get(var, 0), legal):
            stage, inner = split_loop(stage, var, block)
            pending.append(inner)
    return stage


def splittable(stage: Stage) -> list[Var]:
    """Return the variables whose steps may be regrouped."""
    nest = stage.nest
    if stage.skipping or stage.product_lane or nest.is_ordered:
        return []
    # A reduction along the outer axis has its loops placed already.
    placed = (x for x in nest.reductions if x.fixed_order or stage.outer_axis in x.over)
    fixed = {var for node in placed for var in node.over}
    taken = {*fixed, *nest.ragged, *stage.blocks, stage.outer_axis, stage.part}
    return [var for var in nest.variables if var not in taken]


def split_loop(stage: Stage, var: Var, block: Size) -> tuple[Stage, Var]:
    """Return the stage with `var` in blocks, and the variable that runs within a block."""
    outer, inner = in_blocks(var, block)
    is_reduced = False

    def nested(node: Expr) -> Expr:
        nonlocal is_reduced
        if not (isinstance(node, Reduce) and outer in node.over):
            return node
        is_reduced = True
        over = tuple(v for v in node.over if v is not outer)
        within = Reduce(node.reducer, over, node.args, False, node.pick)
        return merged_from_parts(within, [outer], lambda partial: partial)

    nest = stage.nest.rewritten(Rewriter({var: outer.index * block + inner.index}, nested))
    parallel = tuple(axis for axis in nest.parallel if axis is not inner)
    outer_axis = stage.outer_axis or (outer if is_reduced else None)
    nest = Nest(nest.stores, parallel)
    return replace(stage, nest=nest, outer_axis=outer_axis, blocks=stage.blocks | {outer}), inner
