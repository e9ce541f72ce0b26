"""Emits values more cheaply where they are rounded to a half type."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dynabackend_codegen.gpu.emit import values
from dynabackend_codegen.gpu.emit.values import Value, call, constant, infix
from dynabackend_codegen.gpu.emit.writer import Writer
from dynabackend_codegen.gpu.schedule.stages import Stage
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import BF16, F32
from dynabackend_codegen.ir.expr import Apply, Const, Expr, Reduce


def sources_of_rounding(writer: Writer, node: Expr) -> Sequence[Expr]:
    """Return what `node` is made from, if it widens a bfloat16 value that need never be narrow."""
    match node:
        case Apply(prims.CAST, (half,)) if half.dtype is BF16 and node.dtype is F32:
            sources = _sources(half)
            if writer.arch.packs_bfloat16 and any(x.dtype is F32 for x in sources):
                return sources
    return ()


def _sources(half: Expr) -> list[Expr]:
    match half:
        case Apply(prims.CAST, (value,)) if value.dtype is F32:
            return [value]
        case Apply(prims.SELECT, (condition, yes, no)):
            return [condition, *_sources(yes), *_sources(no)]
    return [half]


def widened(writer: Writer, half: Expr) -> Value:
    """Return a bfloat16 value as a float32, from its sources."""
    match half:
        case Const():
            return constant(half.value, F32)
        case Apply(prims.CAST, (value,)) if value.dtype is F32:
            return call("round_to_bfloat16", values.typed(writer.values[value], F32))
        case Apply(prims.SELECT, (condition, *sides)):
            args = writer.aligned(writer.values[condition], *(widened(writer, x) for x in sides))
            return values.primitive(prims.SELECT, args, F32)
    return values.convert(writer.values[half], BF16, F32)


def hardware_exp(writer: Writer, x: Value, scale: float = 1) -> Value:
    """Return `exp(scale * x)`. Its error is about `2 + abs(x)` ULP, and it is never subnormal."""
    scaled = infix(x, "*", constant(F32.convert(scale * math.log2(math.e)), F32))
    return call("flushing_exp2" if writer.arch.backend == "cuda" else "tl.exp2", scaled)


def coarse_exponentials(stage: Stage) -> set[Expr]:
    """Find the exponentials whose last bits cannot matter.

    They are only multiplied before they are rounded to a half type. And they end only in matrix
    products and sums beside those, each computed once, so no other kernel must have the same bits.
    """
    stored = {operand for store in stage.nest.stores for operand in store.operands}
    seen, exact = set(stored), set(stored)
    for node in reversed(stage.nodes):
        if isinstance(node, Reduce):
            is_summed = node.reducer is reducers.DOT and stage.is_matrix_product(node)
            is_summed |= node.reducer is reducers.SUM and stage.pipelining is not None
            seen.update(() if is_summed and not node.fixed_order else node.operands)
        elif node in seen or not node.dtype.is_float:
            seen.update(node.operands)
        prim = node.prim if isinstance(node, Apply) else None
        is_rounding = prim is prims.CAST and node.dtype.is_half
        if not is_rounding and (node in exact or prim is not prims.MUL):
            exact.update(node.operands)
    powers = (x for x in stage.nest.nodes if isinstance(x, Apply) and x.prim is prims.EXP)
    return {x for x in powers if x.dtype is F32 and x not in seen and x not in exact}
