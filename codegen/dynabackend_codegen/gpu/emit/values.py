"""Builds Triton expressions as text, spelling each primitive to mean what the IR says."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import BOOL, F32, I32, I64, U8, DType, Number
from dynabackend_codegen.ir.expr import Apply
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.prims import Prim

# As torch and, but for bool, Triton name them.
TYPE_NAMES = {
    dtype: dtype.label.replace("f", "float").replace("i", "int").replace("u", "uint")
    for dtype in DType
}

# Python's precedences, loosest first.
COMPARISON, OR, XOR, AND, SHIFT, SUM, PRODUCT, UNARY, ATOM = range(9)

_PRECEDENCE = {
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), COMPARISON),
    **dict.fromkeys(("<<", ">>"), SHIFT),
    **dict.fromkeys(("+", "-"), SUM),
    **dict.fromkeys(("*", "/", "//", "%"), PRODUCT),
    "|": OR,
    "^": XOR,
    "&": AND,
}
# Triton's integer division truncates.
_OPERATORS = {prims.TRUNCDIV: "//", prims.SHL: "<<", prims.SHR: ">>"}
_FUNCTIONS = {
    prims.ABS: "tl.abs",
    prims.MIN: "tl.minimum",
    prims.MAX: "tl.maximum",
    prims.SQRT: "tl.sqrt",
    prims.FMA: "tl.fma",
    prims.FLOOR: "tl.floor",
    prims.CEIL: "tl.ceil",
    prims.SELECT: "tl.where",
    prims.ROUND: "libdevice.rint",
}
_CORRECTLY_ROUNDED_F32 = {prims.DIV: "tl.div_rn", prims.SQRT: "tl.sqrt_rn"}
_PASSING_NAN = {prims.MIN: "minimum", prims.MAX: "maximum"}
_ON_BOOLS = {prims.MIN: prims.AND, prims.MAX: prims.OR}


@dataclass(frozen=True)
class Value:
    """A scalar, or a tile with `axes`. A literal is a Python number, without a type of its own."""

    text: str
    axes: tuple[Var, ...] = ()
    precedence: int = ATOM
    is_literal: bool = False

    def __str__(self) -> str:
        return self.text

    def binding(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"

    def along(self, axes: tuple[Var, ...]) -> Value:
        """Return the value in a form that broadcasts against tiles with `axes`."""
        if not self.axes or self.axes == axes:
            return self
        subscript = ", ".join(":" if var in self.axes else "None" for var in axes)
        return Value(f"{self.binding(ATOM)}[{subscript}]", axes)


def triton_type(dtype: DType) -> str:
    return "tl.int1" if dtype is BOOL else f"tl.{TYPE_NAMES[dtype]}"


def infix(left: Value, operator: str, right: Value) -> Value:
    """Apply a binary operator to operands that have the same axes, or none."""
    precedence = _PRECEDENCE[operator]
    # Python chains comparisons, and few readers know how its bitwise operators bind.
    is_plain = precedence >= SUM or precedence == COMPARISON
    left_needs = max(precedence, SUM) if is_plain else UNARY
    right_needs = max(precedence + 1, SUM) if is_plain else UNARY
    if not is_plain and left.precedence == precedence:
        left_needs = precedence
    text = f"{left.binding(left_needs)} {operator} {right.binding(right_needs)}"
    return Value(text, left.axes or right.axes, precedence)


def call(function: str, *args: Value | str) -> Value:
    """Apply an elementwise function to operands that have the same axes, or none."""
    axes = max((arg.axes for arg in args if isinstance(arg, Value)), key=len, default=())
    return Value(f"{function}({', '.join(map(str, args))})", axes)


def number(value: Number, dtype: DType) -> str:
    if not dtype.is_float:
        return str(int(value))
    if not math.isfinite(value):
        return f'float("{value}")'
    shortest = float(str(np.float32(value))) if dtype is F32 else value
    # Triton takes a literal outside the normal range of float32 for a float64.
    return repr(shortest if 2**-126 <= abs(shortest) <= F32.largest_finite else float(value))


def constant(value: Number, dtype: DType) -> Value:
    """Return a literal where Triton would read it exactly, and a typed scalar elsewhere."""
    if dtype.is_half:
        return convert(typed(constant(value, F32), F32), F32, dtype)
    if dtype.is_float and value == 0 and math.copysign(1, value) < 0:
        bits = I32 if dtype is F32 else I64  # Triton reads the literal -0.0 as 0.0
        return reinterpret(typed(Value(str(bits.lowest), is_literal=True), bits), dtype)
    if dtype.is_float:
        is_single = F32.convert(value) == value and not 0 < abs(value) < 2**-126
        is_literal = math.isnan(value) or is_single
    else:
        is_literal = dtype.itemsize >= 4 and abs(value) < 1 << 31
    text = number(value, dtype)
    literal = Value(text, (), UNARY if text.startswith("-") else ATOM, is_literal=True)
    return literal if is_literal else typed(literal, dtype)


def typed(value: Value, dtype: DType) -> Value:
    return Value(f"tl.full([], {value}, {triton_type(dtype)})") if value.is_literal else value


def reinterpret(value: Value, dtype: DType) -> Value:
    return Value(f"{value.binding(ATOM)}.to({triton_type(dtype)}, bitcast=True)", value.axes)


def convert(value: Value, source: DType, target: DType) -> Value:
    if (source.is_half and target is not F32) or (target.is_half and source is not F32):
        return convert(convert(value, source, F32), F32, target)
    if source.is_float and target.is_int and target.itemsize < 4:
        return convert(convert(value, source, I32), I32, target)  # wraps, as eager does
    value = typed(value, source)
    if target is BOOL:
        return infix(value, "!=", Value("0"))
    return Value(f"{value.binding(ATOM)}.to({triton_type(target)})", value.axes)


def applied(node: Apply, args: Sequence[Value]) -> Value:
    """Return the value of `node`, given those of its operands."""
    source = node.args[-1].dtype
    if node.prim is prims.CAST:
        return convert(args[0], source, node.dtype)
    if node.prim is prims.BITCAST:
        return reinterpret(typed(args[0], source), node.dtype)
    return primitive(node.prim, args, source)


def primitive(prim: Prim, args: Sequence[Value], dtype: DType) -> Value:
    """Apply `prim` to operands of type `dtype` that have the same axes, or none."""
    args = list(args)
    first = int(prim is prims.SELECT)
    if all(arg.is_literal for arg in args[first:]) and not (first and dtype is F32):
        args[first] = typed(args[first], dtype)
    if dtype is BOOL:
        prim = _ON_BOOLS.get(prim, prim)
    if dtype is F32 and prim in _CORRECTLY_ROUNDED_F32:
        return call(_CORRECTLY_ROUNDED_F32[prim], *args)
    if dtype.is_float and prim in _PASSING_NAN:
        return call(_PASSING_NAN[prim], *args)
    if prim is prims.NEG and dtype.is_float:
        return infix(Value("-1.0", (), UNARY), "*", args[0])  # Triton 3.6 makes -x from 0 - x
    if prim is prims.NOT and dtype is U8:
        return infix(args[0], "^", Value("255"))  # the interpreter cannot invert these
    if prim in (prims.NEG, prims.NOT):
        sign = "-" if prim is prims.NEG else "~"
        return replace(args[0], text=sign + args[0].binding(ATOM), precedence=UNARY)
    if operator := _OPERATORS.get(prim, prim.symbol):
        if prim in (prims.SHL, prims.SHR):
            args[0] = typed(args[0], dtype)
        return infix(args[0], operator, args[1])
    if prim in _FUNCTIONS:
        return call(_FUNCTIONS[prim], *args)
    return call(f"libdevice.{prim.name}", *(a if dtype is F32 else typed(a, dtype) for a in args))
