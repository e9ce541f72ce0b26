"""Finds the blocks of a loop that a mask lets a program skip, and those that need no mask."""

from __future__ import annotations

import math
from dataclasses import replace

from dynabackend_codegen.gpu.schedule.extents import SizeClass
from dynabackend_codegen.gpu.schedule.stages import Interior, Stage, has_fixed_order
from dynabackend_codegen.ir import expr as ir
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import I32
from dynabackend_codegen.ir.expr import FALSE, TRUE, Apply, Const, Expr, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Nest, StoreMode
from dynabackend_codegen.ir.sizes import is_static
from dynabackend_codegen.ir.state import Reducer
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.staging.mask_bounds import MaskBounds, find_mask_bounds
from dynabackend_codegen.staging.skipping import Skipping


def find_bounds(stage: Stage, sizes: SizeClass) -> MaskBounds | None:
    """Return bounds on one of the stage's loops, with conditions that each program can test."""
    held = tuple(var for var, mapping in stage.mappings.items() if not mapping.is_looped)
    looped = [var for var in stage.axes(stage.mappings) if var not in held]
    nest = Nest(stage.nest.stores, held)
    bounds = find_mask_bounds(nest, looped, sizes.estimator)
    if bounds is None:
        return None
    decided = Rewriter(after=_decided, replaced={n: n for n in bounds.conditions})
    tests = {node: decided.expr(test) for node, test in bounds.conditions.items()}
    tests = {node: test for node, test in tests.items() if test is not TRUE}
    can_repeat = not stage.has_checks and all(s.mode is StoreMode.ONCE for s in nest.stores)
    needed = {node for node in postorder(tests.values()) if isinstance(node, Reduce)}
    maxima = (reducers.running_max_of(x) for x in nest.reductions if x.reducer.rescaled_by)
    present = {*stage.nodes, *maxima}
    if tests and not (
        can_repeat
        and all(test.free.issubset(held) for test in tests.values())
        and all(node in present or bounds.var not in node.over for node in needed)
    ):
        return None
    return replace(bounds, conditions=tests)


def by_tiles(skipping: Skipping) -> Skipping:
    """Return the range that covers all rows of a program, and the test of all of them.

    A reduction over variables that are not looped takes the program's own blocks alone.
    """
    end = ir.position(skipping.var.extent)
    start = ir.apply(prims.MIN, ir.over_all(reducers.MIN, skipping.start), end)
    stop = ir.apply(prims.MAX, ir.over_all(reducers.MAX, skipping.stop), 0)
    tests = skipping.holds
    holds = TRUE if tests is TRUE else ir.over_all(reducers.MIN, tests.to(I32)).ne(0)
    return replace(skipping, start=start, stop=stop, holds=holds)


def can_reorder(stage: Stage, var: Var) -> bool:
    """Return whether a program may visit the blocks of `var` in any order."""
    return not var.limit and not any(
        isinstance(node, Scan) or (has_fixed_order(node) and var in loops_of(node) - node.free)
        for node in stage.nodes
    )


def clear_of_mask(bounds: MaskBounds, start: Expr, stop: Expr) -> Interior:
    """Return the terms that the mask leaves in all rows of a program, given those of each row."""
    end = ir.position(bounds.var.extent)
    start = ir.apply(prims.MIN, ir.over_all(reducers.MAX, start), end)
    stop = ir.apply(prims.MAX, ir.over_all(reducers.MIN, stop), 0)
    return Interior(bounds.var, start, stop, {bounds.mask: not bounds.is_masked})


def before_last_block(stage: Stage, sizes: SizeClass) -> Interior | None:
    """Return the full blocks of a stage's longest loop over tiles, if its last may be partial."""
    var = max(stage.loops(stage.axes(stage.mappings)), key=sizes.ceiling, default=None)
    if var is None or (is_static(var.extent) and not var.extent % stage.mappings[var].block):
        return None
    return Interior(var, ir.position(0), ir.position(var.extent), {})


def _decided(node: Expr) -> Expr:
    """Fold the tests that a fill of minus infinity always passes."""
    match node:
        case Apply(prims.LT, (_, Const(value=value))) if value == -math.inf:
            return FALSE
        case Apply(prims.SUB, (Const(value=value) as fill, Reduce(Reducer(is_running_max=True)))):
            return fill if value == -math.inf else node
        case Apply(prims.EXP, (Const(value=value),)) if value == -math.inf:
            return ir.const(0, node.dtype)
    return node
