"""Finds the blocks of a loop that a mask lets a program skip."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import replace

from dynabackend_codegen.cost.work import Estimator
from dynabackend_codegen.gpu.schedule.extents import SizeClass
from dynabackend_codegen.gpu.schedule.products import ROUNDED_EXP_SUM
from dynabackend_codegen.gpu.schedule.stages import Skipping, Stage
from dynabackend_codegen.ir import expr as ir
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import I32
from dynabackend_codegen.ir.expr import FALSE, TRUE, Apply, Const, Expr, Reduce, Reducer
from dynabackend_codegen.ir.index import Var, in_order
from dynabackend_codegen.ir.kernel import Nest, StoreMode
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.passes.mask_bounds import MaskBounds, find_mask_bounds


class _AtCeilings(Estimator):
    def __init__(self, sizes: SizeClass) -> None:
        super().__init__({})
        self._sizes = sizes

    def extent(self, var: Var) -> int:
        return self._sizes.ceiling(var)


def find_bounds(stage: Stage, sizes: SizeClass) -> MaskBounds | None:
    """Return bounds on one of the stage's loops, with conditions that each program can test."""
    held = tuple(var for var, mapping in stage.mappings.items() if not mapping.is_looped)
    looped = [var for var in stage.axes(stage.mappings) if var not in held]
    nest = Nest(stage.nest.stores, held).rewritten(Rewriter(after=_unrounded))
    bounds = find_mask_bounds(nest, looped, _AtCeilings(sizes))
    if bounds is None:
        return None
    decided = Rewriter(after=_decided, replaced={n: n for n in bounds.conditions})
    tests = {node: decided.expr(test) for node, test in bounds.conditions.items()}
    tests = {node: test for node, test in tests.items() if test is not TRUE}
    can_repeat = not stage.has_checks and all(s.mode is StoreMode.ONCE for s in nest.stores)
    needed = {node for node in postorder(tests.values()) if isinstance(node, Reduce)}
    if tests and not (
        can_repeat
        and all(test.free.issubset(held) for test in tests.values())
        and all(node in stage.nodes or bounds.var not in node.over for node in needed)
    ):
        return None
    return replace(bounds, conditions=tests)


def skipping_within(bounds: MaskBounds, saved: Mapping[Expr, Expr]) -> Skipping:
    """Return each program's range. `saved` has loads of the values that earlier stages store."""
    premise, start, stop = (saved.get(x, x) for x in (bounds.premise, bounds.start, bounds.stop))
    end = ir.position(bounds.var.extent)
    start = ir.apply(prims.MIN, _over_tile(reducers.MIN, start), end)
    stop = ir.apply(prims.MAX, _over_tile(reducers.MAX, stop), 0)
    tests = functools.reduce(operator.and_, bounds.conditions.values(), TRUE)
    holds = TRUE if tests is TRUE else _over_tile(reducers.MIN, tests.to(I32)).ne(0)
    return Skipping(bounds.var, ir.where(premise, start, 0), ir.where(premise, stop, end), holds)


def _over_tile(reducer: Reducer, value: Expr) -> Expr:
    """Reduce over variables that are not looped, and so over the program's own blocks alone."""
    return Reduce(reducer, tuple(in_order(value.free)), (value,), False) if value.free else value


def _unrounded(node: Expr) -> Expr:
    is_rounded = isinstance(node, Reduce) and node.reducer is ROUNDED_EXP_SUM
    return Reduce(reducers.EXP_SUM, node.over, node.args, False) if is_rounded else node  # type: ignore[attr-defined]


def _decided(node: Expr) -> Expr:
    """Fold the tests that a fill of minus infinity always passes."""
    match node:
        case Apply(prims.LT, (_, Const(value=value))) if value == -math.inf:
            return FALSE
        case Apply(prims.SUB, (Const(value=value) as fill, Reduce(reducers.RUNNING_MAX))):
            return fill if value == -math.inf else node
        case Apply(prims.EXP, (Const(value=value),)) if value == -math.inf:
            return ir.const(0, node.dtype)
    return node
