"""Lowers reads at positions that a tensor gives. A bad position raises eager's exception type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import broadcast_at, converted, define
from dynabackend.ops.movement import views
from dynabackend.ops.operands import BoundsCheck, require_indexable
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.layout import broadcast_shapes, elementwise_strides, wrap_dim
from dynabackend.shapes.types import Shape
from dynabackend_codegen.ir.expr import Expr
from dynabackend_codegen.ir.index import Index, as_index, unflatten
from dynabackend_codegen.ir.sizes import Size


def require_positions(index: Tensor, takes_int32: bool = True) -> None:
    if index.dtype != torch.int64 and not (takes_int32 and index.dtype == torch.int32):
        raise Unsupported(f"it is indexed by {index.dtype}")


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else views.unsqueeze(x, 0)


def require_within(index: Tensor, x: Tensor, except_dim: int | None = None) -> None:
    """Require that `index` is no longer than `x` along any dim but `except_dim`."""
    if index.ndim != x.ndim or not all(
        dim == except_dim or x.env.at_most(index.shape[dim], x.shape[dim]) for dim in range(x.ndim)
    ):
        raise Unsupported("the index does not fit in the tensor")


@lowers(aten.embedding)
def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: Size = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if weight.ndim != 2:
        raise Unsupported("the weight is not a matrix")
    require_positions(indices)
    rows, width = weight.shape
    require_indexable(weight, rows)

    def formula(at: list[Index]) -> Expr:
        bounds = BoundsCheck(IndexError, "embedding")
        return bounds.passed(weight.at([bounds.index(indices.at(at[:-1]), rows), at[-1]]))

    return define(weight.env, weight.device, [*indices.shape, width], formula)


@lowers(aten.index_select)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    require_positions(index)
    source, index, dim = at_least_1d(x), at_least_1d(index), wrap_dim(dim, x.ndim)
    if index.ndim != 1 or not (x.ndim or x.env.is_one(index.shape[0])):
        raise Unsupported("the index is not a vector that fits")
    require_indexable(x, source.shape[dim])

    def formula(at: list[Index]) -> Expr:
        at = at or [as_index(0)]
        bounds = BoundsCheck(RuntimeError if dim == 1 else IndexError, "index_select")
        chosen = bounds.index(index.at([at[dim]]), source.shape[dim])
        return bounds.passed(source.at(views.replaced(at, dim, chosen)))

    shape = views.replaced(x.shape, dim, index.shape[0]) if x.ndim else []
    return define(x.env, x.device, shape, formula)


@lowers(aten.gather)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    require_positions(index)
    source, positions, dim = at_least_1d(x), at_least_1d(index), wrap_dim(dim, x.ndim)
    require_within(positions, source, except_dim=dim)
    require_indexable(x, source.shape[dim])

    def formula(at: list[Index]) -> Expr:
        at = at or [as_index(0)]
        bounds = BoundsCheck(RuntimeError, "gather")
        chosen = bounds.index(positions.at(at), source.shape[dim])
        return bounds.passed(source.at(views.replaced(at, dim, chosen)))

    return define(x.env, x.device, index.shape, formula)


@lowers(aten.take)
def take(x: Tensor, index: Tensor) -> Tensor:
    require_positions(index, takes_int32=False)
    require_indexable(x, x.type.numel)

    def formula(at: list[Index]) -> Expr:
        bounds = BoundsCheck(IndexError, "take", wraps=True)
        return bounds.passed(x.at(unflatten(bounds.index(index.at(at), x.type.numel), x.shape)))

    return define(x.env, x.device, index.shape, formula)


class Selection:
    """Describes the result of `x[indices]`, where each index is an integer tensor or None.

    The indices broadcast to one block of dims. It takes their place if they are neighbours, and
    otherwise goes first.
    """

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self._x = x
        self._indices = {dim: index for dim, index in enumerate(indices) if index is not None}
        if len(indices) > x.ndim or not self._indices:
            raise Unsupported("the number of indices does not fit")
        for dim, index in self._indices.items():
            if index.dtype in (torch.bool, torch.uint8):
                raise Unsupported("how much a mask selects depends on data")
            require_positions(index)
            require_indexable(x, x.shape[dim])
        self._block = broadcast_shapes(x.env, *(index.shape for index in self._indices.values()))
        first, last = min(self._indices), max(self._indices)
        self._start = first if last - first < len(self._indices) else 0
        self._rest = [dim for dim in range(x.ndim) if dim not in self._indices]
        self.shape = self._around([x.shape[dim] for dim in self._rest], self._block)

    def _around(self, rest: Sequence[Size], block: Sequence[Size]) -> Shape:
        return (*rest[: self._start], *block, *rest[self._start :])

    def locate(self, at: list[Index], bounds: BoundsCheck) -> list[Index]:
        """Map indices `at` of the result to the indices of that element in `x`."""
        end = self._start + len(self._block)
        located = dict(zip(self._rest, at[: self._start] + at[end:], strict=True))
        for dim, index in self._indices.items():
            value = broadcast_at(index, at[self._start : end])
            located[dim] = bounds.index(value, self._x.shape[dim])
        return [located[dim] for dim in range(self._x.ndim)]

    def strides(self) -> Shape:
        """Return the result's strides, which eager derives from both `x` and the indices."""
        x, ones = self._x, [1] * len(self._rest)
        still = self._around([x.strides[dim] for dim in self._rest], [0] * len(self._block))
        operands = [replace(x.type, shape=self.shape, strides=still)]
        for index in self._indices.values():
            spread = views.expand(converted(index, torch.int64), self._block)
            operands.append(views.reshape(spread, self._around(ones, self._block)).type)
        return elementwise_strides(x.env, self.shape, operands)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    selection = Selection(x, indices)

    def formula(at: list[Index]) -> Expr:
        bounds = BoundsCheck(IndexError, "index", wraps=True)
        return bounds.passed(x.at(selection.locate(at, bounds)))

    return define(x.env, x.device, selection.shape, formula, selection.strides())
