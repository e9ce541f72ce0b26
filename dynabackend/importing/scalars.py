"""Imports Python arithmetic: that on sizes becomes sympy, and that on floats runs per call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.graph import Node
from dynabackend.graph.values import Opaque, Tensor
from dynabackend.shapes.env import Derived, Scalar, SizeEnv, floor_divide, is_size
from dynabackend.torch_api.ops import OperatorBase
from dynabackend_codegen.ir.dtypes import I64
from dynabackend_codegen.ir.sizes import Size, normal

aten = torch.ops.aten

_QUERIES: dict[Any, Callable[..., Size]] = {
    aten.sym_size.int: lambda x, dim: x.shape[dim],
    aten.sym_stride.int: lambda x, dim: x.strides[dim],
    aten.sym_numel.default: lambda x: x.type.numel,
}


def fold_integers(env: SizeEnv, node: Node) -> Size | None:
    """Return a node's value as an expression in the symbolic sizes, or None if it has none."""
    op = node.op
    args: Any = node.args
    if op in _QUERIES and isinstance(args[0], Tensor):
        return _QUERIES[op](*args)
    if op is torch.sym_sum:
        op, args = lambda *terms: sum(terms), args[0] if isinstance(args[0], list | tuple) else args
    elif op not in (operator.add, operator.sub, operator.mul, operator.neg):
        return _fold_nonlinear(env, op, *args) if len(args) == 2 else None
    return normal(op(*args)) if all(map(is_size, args)) else None


def _fold_nonlinear(env: SizeEnv, op: Any, a: Any, b: Any) -> Size | None:
    if not (is_size(a) and is_size(b)):
        return None
    if op in (torch.sym_max, torch.sym_min):
        return env.maximum(a, b) if op is torch.sym_max else env.minimum(a, b)
    if op is operator.pow and type(b) is int and b >= 0:
        return normal(a**b)
    if op in (operator.floordiv, operator.mod) and env.less(0, b, if_unknown=False):
        quotient = floor_divide(a, b)
        return quotient if op is operator.floordiv else normal(a - quotient * b)
    return None


def require_int64(env: SizeEnv, node: Node) -> None:
    """Leave an op to ATen for the calls in which an integer operand is too large for a kernel."""
    for value in (*node.args, *node.kwargs.values()):
        # A multiple of one of a tensor's sizes is far from the limit. Only sizes are positive.
        if isinstance(value, sympy.Expr) and (
            len(value.free_symbols) > 1
            or value.has(sympy.Pow)
            or not all(symbol.is_positive for symbol in value.free_symbols)
        ):
            limits = ((I64.lowest, value), (value, I64.highest))
            if not all(env.at_most(a, b, if_unknown=True) for a, b in limits):
                raise Unsupported(f"{value} does not fit in int64")


def is_python_arithmetic(node: Node) -> bool:
    is_torch_op = isinstance(node.op, OperatorBase)
    numbers = Scalar | sympy.Expr | int | float
    return not is_torch_op and not node.kwargs and all(isinstance(a, numbers) for a in node.args)


def derive(env: SizeEnv, node: Node) -> Any | None:
    """Return the result of arithmetic that needs only the input sizes, or None if it needs more."""
    hints = [_hint(env, arg) for arg in node.args]
    if None in hints:
        return None
    try:
        value = node.op(*hints)
    except (ArithmeticError, ValueError):
        return None
    if not any(isinstance(arg, Scalar | sympy.Expr) for arg in node.args):
        return value
    is_int = type(value) is int
    result = env.input_symbol(value, is_size=False) if is_int else env.scalar(type(value), value)
    env.derived.append(Derived(result, node.op, node.args))
    return result


def run_time_result(env: SizeEnv, node: Node) -> Any:
    """Return a new symbol for the result of arithmetic, of the type that Python would give it."""
    samples = [
        arg.kind(1) if isinstance(arg, Scalar) else 1 if is_size(arg) else arg for arg in node.args
    ]
    try:
        return unknown(env, node, type(node.op(*samples)))
    except Exception:
        return Opaque()


def unknown(env: SizeEnv, node: Node, kind: type, is_nonnegative: bool = False) -> Any:
    if kind not in (int, float, bool):
        return Opaque()
    node.binds.append(env.data_symbol(is_nonnegative) if kind is int else env.scalar(kind))
    return node.binds[-1]


def python_type(dtype: torch.dtype) -> type:
    if dtype.is_complex:
        return complex
    return bool if dtype == torch.bool else float if dtype.is_floating_point else int


def _hint(env: SizeEnv, value: Any) -> Any:
    if isinstance(value, Scalar):
        return value.hint
    return env.hint(value) if isinstance(value, sympy.Expr) else value
