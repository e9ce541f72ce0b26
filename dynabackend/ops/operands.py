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
from dynabackend_codegen.ir.expr import TRUE, Check, Expr, apply, less, position, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.sizes import Size, normal
from dynabackend_codegen.ir.traversal import Rewriter


def require_rank(x: Tensor, *ranks: int) -> None:
    if x.ndim not in ranks:
        raise Unsupported(f"an operand has {x.ndim} dims instead of {' or '.join(map(str, ranks))}")


def require_dims(x: Tensor, least: int) -> None:
    if x.ndim < least:
        raise Unsupported(f"an operand has {x.ndim} dims instead of at least {least}")


def require_shape(x: Tensor, shape: Sequence[Size]) -> None:
    require_rank(x, len(shape))
    for have, want in zip(x.shape, shape, strict=True):
        x.env.unify(have, want)


def require_dtype(x: Tensor, *dtypes: torch.dtype) -> None:
    if x.dtype not in dtypes:
        raise Unsupported(f"an operand is of {x.dtype} instead of {' or '.join(map(str, dtypes))}")


def require_indexable(x: Tensor, *sizes: Size) -> None:
    """Require sizes that are known not to be 0, so that index 0 is always safe to read."""
    if not all(x.env.at_most(1, size) for size in sizes):
        raise Unsupported("a dim is empty")


def reject_empty(x: Tensor, *sizes: Size) -> None:
    """Decline sizes that are known to be 0. One that depends on data passes."""
    if any(map(x.env.is_empty, sizes)):
        raise Unsupported("an operand is empty")


def like_strides(x: Tensor) -> Shape:
    """Return the strides of `empty_like(x)`."""
    return format_strides(x.env, x.type, None)


def image_order(*images: Tensor) -> Sequence[int]:
    """Return the dims outermost first: channels last if all the images are, else in order."""
    for x in images:
        is_plain = suggested_format(x.env, x.type) == torch.contiguous_format
        if is_plain or any(map(x.env.is_empty, x.shape)):
            return range(images[0].ndim)
    return channels_last_order(images[0].ndim)


def image_strides(x: Tensor, shape: Sequence[Size]) -> Shape:
    """Return strides for a result of `shape` that keeps the memory format of `x`."""
    return strides_in_order(tuple(map(normal, shape)), image_order(x))


def between(index: Index, start: Size, end: Size) -> Expr:
    return less(start - 1, index) & less(index, end)


def padded_at(x: Tensor, indices: Sequence[Index], fill: Expr | float = 0) -> Expr:
    """Return the element of `x` at `indices`, or `fill` where they lie outside it."""
    inside: Expr = TRUE
    for index, size in zip(indices, x.shape, strict=True):
        inside &= between(index, 0, size)
    return where(inside, x.at(indices, inside), fill)


def clamped(index: Index, size: Size) -> Index:
    """Return the nearest index that lies in `range(size)`, which must not be empty."""
    if index.within(size):
        return index
    return apply(prims.MIN, apply(prims.MAX, position(index), 0), position(size - 1)).as_index(size)


def guarded(value: Expr, size: Size, wraps: bool = False) -> tuple[Index, Expr]:
    """Return an integer as an index that is 0 outside `range(size)`, and whether it is inside.

    With `wraps`, a negative one counts from the end.
    """
    value = value.to(I64)
    if wraps:
        value = where(value < 0, value + position(size), value)
    inside = (value >= 0) & (value < position(size))
    return where(inside, value, 0).as_index(size), inside


def without_checks(value: Expr) -> Expr:
    """Return a formula that reports no fault. Planning gives lost checks kernels of their own."""
    return Rewriter(after=lambda node: node.value if isinstance(node, Check) else node).expr(value)
