"""A complex value as two real nodes of an FX graph, and the means to add such nodes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from dynabackend.graph.traced import likely  # noqa: F401
from dynabackend.ops.registry import Function, aten, overloads
from dynabackend.shapes.types import KERNEL_DTYPES


class Axis(enum.Enum):
    """Names the part of a value beside which the other is zero, wherever that part is finite.

    The other part is still computed as in eager, since it may be NaN and its zeros have signs.
    """

    REAL = enum.auto()
    IMAGINARY = enum.auto()


@dataclass(frozen=True)
class Complex:
    """Both parts have the shape of the whole."""

    real: fx.Node
    imag: fx.Node
    axis: Axis | None = None

    @staticmethod
    def of(parts: Iterable[fx.Node], axis: Axis | None = None) -> Complex:
        real, imag = parts
        return Complex(real, imag, axis)

    @property
    def parts(self) -> tuple[fx.Node, fx.Node]:
        return self.real, self.imag

    @property
    def example(self) -> torch.Tensor:
        return self.real.meta["val"]


@dataclass(frozen=True)
class Rewrite:
    """What a rule gets beside the arguments of the op that it replaces."""

    call: Callable[..., fx.Node]  # adds a node, given an op and its arguments
    examples: Any  # the fake arguments of the op
    result: Any  # its fake result
    largest_input: int  # the number of elements in the graph's largest input

    def operand(self, value: Any, dtype: torch.dtype | None = None) -> Complex:
        """Convert a tensor or a number to a complex dtype, by default that of the result."""
        dtype = (dtype or self.result.dtype).to_real()
        if isinstance(value, Complex):
            return Complex.of((self.converted(part, dtype) for part in value.parts), value.axis)
        if is_tensor(value):
            real = self.converted(value, dtype)
            return Complex(real, self.call(aten.zeros_like.default, real), Axis.REAL)
        rounded = KERNEL_DTYPES[dtype].convert  # as in eager, one that is too large is infinite
        parts = (x if isinstance(x, fx.Node) else rounded(x) for x in number_parts(value))
        options = {"dtype": dtype, "device": self.result.device}
        tensors = (self.call(aten.scalar_tensor.default, part, **options) for part in parts)
        return Complex.of(tensors, number_axis(value))

    def converted(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        is_ready = node.meta["val"].dtype == dtype
        return node if is_ready else self.call(aten._to_copy.default, node, dtype=dtype)

    def formula(self, op: Any, *operands: Complex, axis: Axis | None = None) -> Complex:
        """Apply one of the elementwise ops of `operators`."""
        parts = [part for operand in operands for part in operand.parts]
        return Complex(self.call(op, parts, 0), self.call(op, parts, 1), axis)


def is_tensor(value: Any) -> bool:
    return isinstance(value, fx.Node) and isinstance(value.meta.get("val"), torch.Tensor)


def number_parts(value: Any) -> tuple[Any, Any]:
    return (value.real, value.imag) if isinstance(value, complex) else (value, 0.0)


def number_axis(value: Any) -> Axis | None:
    real, imag = number_parts(value)
    return Axis.REAL if imag == 0 else Axis.IMAGINARY if real == 0 else None


# A rule takes a `Rewrite` and the op's arguments, with a `Complex` for each complex tensor. It
# returns a `Complex`, a list of them, or a node for a real result, or else raises `Unsupported`.
RULES: dict[Any, Callable[..., Any]] = {}


def splits(*ops: Any) -> Callable[[Function], Function]:
    def register(rule: Function) -> Function:
        RULES.update(dict.fromkeys(overloads(*ops), rule))
        return rule

    return register
