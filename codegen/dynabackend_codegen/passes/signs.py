"""Proves the sign of a float expression from its form. NaN always remains possible."""

from __future__ import annotations

from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.expr import Apply, Const, Expr, Reduce

_DEEPEST = 8
_UNKNOWN = 0


def is_never_positive(node: Expr) -> bool:
    return _sign(node, _DEEPEST) == -1


def _sign(node: Expr, depth: int) -> int:
    """Return 1 if the expression is never below zero, and -1 if it is never above."""
    if not depth or not node.dtype.is_float:
        return _UNKNOWN

    def sign(operand: Expr) -> int:
        return _sign(operand, depth - 1)

    match node:
        case Const(value=value):
            return 1 if value >= 0 else -1
        case Apply(prims.MUL, (a, b)) | Reduce(reducers.DOT, _, (a, b)) if a is b:
            return 1
        case Apply(prims.DIV, (a, Const() as b)) if b.value:
            return sign(a) * sign(b)
        case Apply(prims.MUL, (a, b)):
            return sign(a) * sign(b)
        case Apply(prims.ABS | prims.SQRT | prims.EXP):
            return 1
        case Apply(prims.NEG, (a,)):
            return -sign(a)
        case Apply(prims.CAST, (a,)) | Reduce(reducers.SUM, _, (a,)):
            return sign(a)
        case Apply(prims.ADD, (a, b)):
            return first if (first := sign(a)) == sign(b) else _UNKNOWN
        case Apply(prims.MAX, (a, b)) if 1 in (sign(a), sign(b)):
            return 1
        case Apply(prims.SELECT, (Apply(prims.LT, (a, bound)), low, b)) if a is b:  # a clamp
            return 1 if sign(bound) == sign(low) == 1 and isinstance(bound, Const) else _UNKNOWN
        case Apply(prims.SUB, (a, Reduce(reducers.MAX, _, (term,)))) if a is term:
            return -1
    return _UNKNOWN
