"""A complex value as two real nodes of an FX graph, and the means to add such nodes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from dynabackend.ops.registry import aten, enters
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
    def of(parts: Iterable[Any], axis: Axis | None = None) -> Complex:
        real, imag = parts
        return Complex(real, imag, axis)

    @staticmethod
    def of_number(value: Any) -> Complex:
        """Its parts are still numbers, or a node that gives one."""
        real, imag = (value.real, value.imag) if isinstance(value, complex) else (value, 0.0)
        axis = Axis.REAL if imag == 0 else Axis.IMAGINARY if real == 0 else None
        return Complex.of((real, imag), axis)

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
        number, options = Complex.of_number(value), {"dtype": dtype, "device": self.result.device}
        parts = (x if isinstance(x, fx.Node) else rounded(x) for x in number.parts)
        tensors = (self.call(aten.scalar_tensor.default, part, **options) for part in parts)
        return Complex.of(tensors, number.axis)

    def converted(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        is_ready = node.meta["val"].dtype == dtype
        return node if is_ready else self.call(aten._to_copy.default, node, dtype=dtype)

    def each(self, op: Any, *args: Any, axis: Axis | None = None) -> Complex:
        """Apply a real op to the real parts of the complex arguments, and then to the others."""
        own = lambda n: (x.parts[n] if isinstance(x, Complex) else x for x in args)
        return Complex(self.call(op, *own(0)), self.call(op, *own(1)), axis)

    def both(self, op: Any, *args: Any, axis: Axis | None = None) -> Complex:
        """Ask one of the ops of `operators` for each part of its result."""
        return Complex(self.call(op, *args, 0), self.call(op, *args, 1), axis)

    def formula(self, op: Any, *operands: Complex, axis: Axis | None = None) -> Complex:
        return self.both(op, [part for operand in operands for part in operand.parts], axis=axis)


def is_tensor(value: Any) -> bool:
    return isinstance(value, fx.Node) and isinstance(value.meta.get("val"), torch.Tensor)


# A rule takes a `Rewrite` and the op's arguments, with a `Complex` for each complex tensor. It
# returns a `Complex`, a list of them, or a node for a real result, or else raises `Unsupported`.
RULES: dict[Any, Callable[..., Any]] = {}
splits = partial(enters, RULES)
