"""Turns integer arithmetic on positions into indices, whose comparisons are cheap and known."""

from __future__ import annotations

from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import I64
from dynabackend_codegen.ir.expr import FALSE, TRUE, Apply, Const, Expr, Position, less, position
from dynabackend_codegen.ir.index import Index, as_index
from dynabackend_codegen.ir.kernel import Nest
from dynabackend_codegen.ir.sizes import Size, is_static
from dynabackend_codegen.ir.traversal import Rewriter

_LARGEST_FACTOR = 1 << 20  # with no larger ones, an index cannot wrap as an int64 value would


def with_index_conditions(nest: Nest) -> Nest:
    if not any(isinstance(node, Apply) and _simplified(node) is not node for node in nest.nodes):
        return nest
    return nest.rewritten(Rewriter(after=_simplified))


def _simplified(node: Expr) -> Expr:
    match node:
        case Apply(prims.SELECT, (condition, yes, no)) if {yes, no} == {TRUE, FALSE}:
            return condition if yes is TRUE else ~condition
        case Apply(prims.ADD | prims.SUB | prims.LT | prims.LE, (left, right)):
            a, b = _index(left), _index(right)
            if a is None or b is None:
                return node
            if node.prim.compares:
                return less(a, b + int(node.prim is prims.LE))
            return position(a + b if node.prim is prims.ADD else a - b)
    return node


def _index(node: Expr) -> Index | None:
    if isinstance(node, Const) and node.dtype is I64:
        index = as_index(int(node.value))
    elif isinstance(node, Position) and not node.index.values and _is_size(node.index.offset):
        index = node.index
    else:
        return None
    is_small = all(is_static(step) and abs(step) <= _LARGEST_FACTOR for _, step in index.terms)
    offset = index.offset if is_static(index.offset) else 0
    return index if is_small and abs(offset) <= _LARGEST_FACTOR**2 else None


def _is_size(offset: Size) -> bool:
    """Return whether an offset is made of tensors' sizes. Other integers may be huge."""
    return is_static(offset) or all(symbol.is_positive for symbol in offset.free_symbols)
