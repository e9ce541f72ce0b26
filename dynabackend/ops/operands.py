"""Helps lowerings with their operands' shapes, layouts and index bounds."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.shapes.layout import (
    channels_last_order,
    format_strides,
    strides_in_order,
    suggested_format,
)
from dynabackend.shapes.types import Shape
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import I64
from dynabackend_codegen.ir.expr import (
    TRUE,
    Check,
    Expr,
    Fault,
    apply,
    check,
    less,
    position,
    where,
)
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.sizes import Size, normal
from dynabackend_codegen.ir.traversal import Rewriter


def require_shape(x: Tensor, shape: Sequence[Size]) -> None:
    if x.ndim != len(shape):
        raise Unsupported(f"an operand has {x.ndim} dims instead of {len(shape)}")
    for have, want in zip(x.shape, shape, strict=True):
        x.env.unify(have, want)


def like_strides(x: Tensor) -> Shape:
    """Return the strides of `empty_like(x)`."""
    return format_strides(x.env, x.type, None)


def image_order(*images: Tensor) -> Sequence[int]:
    """Return the dims outermost first: channels last if all the images are, else in order."""
    for x in images:
        if suggested_format(x.env, x.type) == torch.contiguous_format or any(
            map(x.env.is_empty, x.shape)
        ):
            return range(images[0].ndim)
    return channels_last_order(images[0].ndim)


def image_strides(x: Tensor, shape: Sequence[Size]) -> Shape:
    """Return strides for a result of `shape` that keeps the memory format of `x`."""
    return strides_in_order(tuple(map(normal, shape)), image_order(x))


def between(index: Index, start: Size, end: Size) -> Expr:
    return less(start - 1, index) & less(index, end)


def clamped(index: Index, size: Size) -> Index:
    """Return the nearest index that lies in `range(size)`, which must not be empty."""
    if index.within(size):
        return index
    return apply(prims.MIN, apply(prims.MAX, position(index), 0), position(size - 1)).as_index(size)


def guarded(value: Expr, size: Size) -> tuple[Index, Expr]:
    """Return an int64 as an index that is 0 outside `range(size)`, and whether it is inside."""
    inside = (value >= 0) & (value < position(size))
    return where(inside, value, 0).as_index(size), inside


def require_indexable(x: Tensor, size: Size) -> None:
    if not x.env.at_most(1, size):
        raise Unsupported("the indexed dim is empty")


def without_checks(value: Expr) -> Expr:
    """Return a formula that reports no fault. Planning gives lost checks kernels of their own."""
    return Rewriter(after=lambda node: node.value if isinstance(node, Check) else node).expr(value)


class BoundsCheck:
    """Turns values into indices, and reports a fault for any that is out of range.

    The check is attached to the value that is read or written, because an index can be
    simplified away, as it is along a dim of size 1.
    """

    def __init__(self, error: type[Exception], op: str, wraps: bool = False) -> None:
        self._fault = Fault(error, f"{op}(): index out of range")
        self._wraps = wraps
        self._ok: Expr = TRUE

    def index(self, value: Expr, size: Size) -> Index:
        value = value.to(I64)
        if self._wraps:
            value = where(value < 0, value + position(size), value)
        index, inside = guarded(value, size)
        self._ok &= inside
        return index

    def passed(self, value: Expr) -> Expr:
        return check(value, self._ok, self._fault)
