"""Tensors pieced together from others: cat and stack, and writes into a view of a copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Assembled, Computed, Tensor, Write
from dynabackend.ops.build import indices_of, kernel_dtype, variables, whole_write, zeros
from dynabackend.ops.movement import views
from dynabackend.ops.movement.overlays import laid_over, overlaid
from dynabackend.ops.operands import between, image_order, require_dims, require_rank, require_shape
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.layout import strides_in_order, wrap_dim
from dynabackend.shapes.types import TensorType
from dynabackend_codegen.ir.expr import Expr, const, less, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.sizes import Size, normal

# A formula tries every piece for every element, but it fuses with its readers.
MOST_PIECES_IN_A_FORMULA = 4


class Joined(Computed):
    """The formula of a concatenation. Planning may have its pieces copied one by one instead."""

    as_writes: Callable[[], list[Write]]
    shortest_run: int  # of the adjacent elements that come from one piece


def _common_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, (x.dtype for x in tensors))


def are_byte_blocks(pieces: Sequence[Tensor], dim: int) -> bool:
    """Return whether two pieces are bytes in equal blocks of whole vectors, as nibbles are.

    A reader then splits its loop at their edge, and needs no masks, which are slow for bytes.
    """
    if len(pieces) != 2 or pieces[0].shape != pieces[1].shape or pieces[0].dtype.itemsize > 1:
        return False
    length = pieces[0].shape[dim]
    return type(length) is int and length > 0 and length % 16 == 0


def joined(pieces: Sequence[Tensor], dim: int, dtype: torch.dtype, order: Sequence[int]) -> Tensor:
    """Concatenate the pieces along `dim`, with dims laid out in memory in the given `order`."""
    first = pieces[0]
    env, element = first.env, kernel_dtype(dtype)
    for piece in pieces:
        require_rank(piece, first.ndim)
        require_shape(piece, views.replaced(first.shape, dim, piece.shape[dim]))
    pieces = [piece for piece in pieces if piece.shape[dim] != 0] or [first]
    edges = [normal(edge) for edge in accumulate((x.shape[dim] for x in pieces), initial=0)]
    spans = list(zip(pieces, edges, edges[1:], strict=False))
    shape = tuple(views.replaced(first.shape, dim, edges[-1]))
    strides = strides_in_order(shape, order)

    def formula(at: list[Index]) -> Expr:
        value: Expr = const(0, element)
        for piece, start, end in reversed(spans):
            own = views.replaced(at, dim, at[dim] - start)
            read = piece.at(own, between(at[dim], start, end)).to(element)
            value = where(less(at[dim], end), read, value)
        return value

    def in_blocks(at: list[Index]) -> Expr:
        own = views.replaced(at, dim, at[dim] % edges[1])
        return where(less(at[dim] // edges[1], 1), *(x.at(own).to(element) for x in pieces))

    def write(piece: Tensor, start: Size) -> Write:
        window = TensorType(piece.shape, strides, dtype, first.device)
        own = whole_write(window, env, lambda at: piece.at(at).to(element))
        return Write(own.over, tuple(views.replaced(own.at, dim, own.at[dim] + start)), own.value)

    layout = TensorType(shape, strides, dtype, first.device)
    writes = lambda: [write(piece, start) for piece, start, _ in spans]
    if len(pieces) > MOST_PIECES_IN_A_FORMULA and 0 not in shape:
        return Assembled(env, layout, writes())
    over, chosen = variables(shape), in_blocks if are_byte_blocks(pieces, dim) else formula
    result = Joined(env, layout, over, chosen(indices_of(over)))
    result.as_writes = writes
    result.shortest_run = min(env.estimate(x.shape[dim] * strides[dim]) for x in pieces)
    return result


@lowers(aten.cat)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not tensors or any(x.ndim == 0 for x in tensors):
        raise Unsupported("it takes tensors of at least one dim")
    # A tensor of shape [0] may stand beside tensors of any shape.
    pieces = [x for x in tensors if x.shape != (0,)]
    if not pieces:
        return joined(tensors, 0, _common_dtype(tensors), [0])
    rank = pieces[0].ndim
    order = image_order(*pieces) if len(pieces) == len(tensors) else range(rank)
    return joined(pieces, wrap_dim(dim, rank), _common_dtype(tensors), order)


@lowers(aten.stack)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not tensors:
        raise Unsupported("there is nothing to stack")
    rank = tensors[0].ndim
    dim = wrap_dim(dim, rank + 1)
    pieces = [views.unsqueeze(x, dim) for x in tensors]
    if dim == rank:
        return joined(pieces, dim, _common_dtype(tensors), image_order(*pieces))
    # Eager joins along an existing dim where it can, and then splits that dim.
    order = [d + (d >= dim) for d in image_order(*tensors)]
    order.insert(order.index(dim + 1), dim)
    return joined(pieces, dim, _common_dtype(tensors), order)


@lowers(aten.slice_scatter)
def slice_scatter(x: Tensor, source: Tensor, dim: int = 0, *bounds: Size | None) -> Tensor:
    window, dim = views.slice_(x, dim, *bounds), wrap_dim(dim, x.ndim)
    first, length, step = views.slice_range(x, dim, *bounds)

    def locate(at: list[Index]) -> tuple[list[Index], Expr]:
        shifted = at[dim] - first
        inside = between(shifted, 0, length * step) & less(shifted % step, 1)
        return views.replaced(at, dim, shifted // step), inside

    return overlaid(x, window, source, locate)


@lowers(aten.select_scatter)
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    window = views.select(x, dim, index)
    dim = wrap_dim(dim, x.ndim)
    index = views.wrap_position(x, dim, index)
    locate = lambda at: (views.replaced(at, dim), between(at[dim], index, index + 1))
    return overlaid(x, window, source, locate)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(
    x: Tensor, source: Tensor, offset: Size = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    window = views.diagonal(x, offset, dim1, dim2)
    row, column = wrap_dim(dim1, x.ndim), wrap_dim(dim2, x.ndim)
    along = row if x.env.at_most(0, offset) else column

    def locate(at: list[Index]) -> tuple[list[Index], Expr]:
        rest = [index for dim, index in enumerate(at) if dim not in (row, column)]
        return [*rest, at[along]], between(at[column] - at[row], offset, offset + 1)

    return overlaid(x, window, source, locate)


@lowers(aten.as_strided_scatter)
def as_strided_scatter(
    x: Tensor,
    source: Tensor,
    size: Sequence[Size],
    stride: Sequence[Size],
    offset: Size | None = None,
) -> Tensor:
    """Write into a strided view of a copy, which is how `fill_diagonal_` is traced."""
    # The copy of a tensor that we did not allocate keeps its offset, which we do not know.
    if not (x.ndim and isinstance(x, Computed | Assembled)) or 0 in size:
        raise Unsupported("its window is not some of a computed tensor")
    if not offset:
        window = tuple(size), tuple(stride)
        if window == (x.shape, x.strides):
            return slice_scatter(x, source, 0, 0, x.shape[0], 1)
        if x.ndim == 2 and window == ((diagonal := views.diagonal(x)).shape, diagonal.strides):
            return diagonal_scatter(x, source)
    reach: Size = 0
    for length, step in sorted(zip(size, stride, strict=True), key=lambda d: x.env.estimate(d[1])):
        if not (x.env.is_one(length) or x.env.less(reach, step)):
            raise Unsupported("its window may overlap itself")
        reach = normal(reach + (length - 1) * step)
    return laid_over(x, views.as_strided(x, size, stride, offset), source)


def _view_backward(scatter: Any, grad: Tensor, shape: Sequence[Size], *window: Any) -> Tensor:
    return scatter(zeros(grad, shape), grad, *window)


lowers(aten.slice_backward)(partial(_view_backward, slice_scatter))
lowers(aten.select_backward)(partial(_view_backward, select_scatter))
lowers(aten.diagonal_backward)(partial(_view_backward, diagonal_scatter))


@lowers(aten.diag_embed)
def diag_embed(x: Tensor, offset: Size = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    require_dims(x, 1)
    side = x.shape[-1] + (offset if x.env.at_most(0, offset) else -offset)
    shape = list(x.shape[:-1])
    for dim in sorted(wrap_dim(dim, x.ndim + 1) for dim in (dim1, dim2)):
        shape.insert(dim, side)
    return diagonal_scatter(zeros(x, shape), x, offset, dim1, dim2)
