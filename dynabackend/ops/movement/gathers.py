"""Lowers reads at positions that a tensor gives. A bad position raises eager's exception type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Computed, Read, Tensor
from dynabackend.ops.build import Formula, broadcast_at, converted, define, indices_of, variables
from dynabackend.ops.movement import views
from dynabackend.ops.operands import guarded, require_dtype, require_indexable, require_rank
from dynabackend.ops.registry import aten, lowers
from dynabackend.shapes.layout import broadcast_shapes, elementwise_strides, wrap_dim
from dynabackend.shapes.types import Shape
from dynabackend_codegen.ir.expr import TRUE, Expr, Fault, check, position
from dynabackend_codegen.ir.index import Index, Var, as_index, unflatten
from dynabackend_codegen.ir.sizes import Size
from dynabackend_codegen.ir.traversal import Rewriter

POSITIONS = torch.int64, torch.int32


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else views.unsqueeze(x, 0)


def require_within(index: Tensor, x: Tensor, except_dim: int | None = None) -> None:
    """Require that `index` is no longer than `x` along any dim but `except_dim`."""
    if index.ndim != x.ndim or not all(
        dim == except_dim or x.env.at_most(index.shape[dim], x.shape[dim]) for dim in range(x.ndim)
    ):
        raise Unsupported("the index does not fit in the tensor")


def out_of_range(error: type[Exception], op: str) -> Fault:
    return Fault(error, f"{op}(): index out of range")


class Places(NamedTuple):
    """The elements of a tensor that positions pick, one for each element of `shape`.

    `locate` gives an element's indices in that tensor, and whether its positions are in range. A
    check of that goes on the value that is read or written, because an index can be simplified
    away, as it is along a dim of size 1. A 0-D tensor is indexed as a vector.
    """

    shape: Shape
    locate: Callable[[list[Index]], tuple[list[Index], Expr]]

    def read(self, x: Tensor, fault: Fault, strides: Shape | None = None) -> Tensor:
        def formula(at: list[Index]) -> Expr:
            place, is_valid = self.locate(at)
            return check(x.at(place[: x.ndim]), is_valid, fault)

        return define(x.env, x.device, self.shape, formula, strides)


def _along(x: Tensor, dim: int, shape: Shape, positions: Formula, wraps: bool = False) -> Places:
    require_indexable(x, x.shape[dim])

    def locate(at: list[Index]) -> tuple[list[Index], Expr]:
        at = at or [as_index(0)]
        chosen, is_valid = guarded(positions(at), x.shape[dim], wraps)
        return views.replaced(at, dim, chosen), is_valid

    return Places(shape, locate)


def elements_along(x: Tensor, dim: int, index: Tensor) -> Places:
    """Pick an element along `dim` for each one of `index`, as `gather` and `scatter` do."""
    require_dtype(index, *POSITIONS)
    x, index, dim = at_least_1d(x), at_least_1d(index), wrap_dim(dim, x.ndim)
    require_within(index, x, except_dim=dim)
    return _along(x, dim, index.shape, index.at)


def slices_along(x: Tensor, dim: int, index: Tensor, wraps: bool = False) -> Places:
    """Pick a whole slice along `dim` for each element of a vector."""
    require_dtype(index, *POSITIONS)
    x, index, dim = at_least_1d(x), at_least_1d(index), wrap_dim(dim, x.ndim)
    require_rank(index, 1)
    shape = tuple(views.replaced(x.shape, dim, index.shape[0]))
    return _along(x, dim, shape, lambda at: index.at([at[dim]]), wraps)


def in_row_major(x: Tensor, index: Tensor) -> Places:
    """Pick elements by their positions in the flattened tensor, as `take` and `put` do."""
    require_dtype(index, torch.int64)
    require_indexable(x, x.type.numel)

    def locate(at: list[Index]) -> tuple[list[Index], Expr]:
        chosen, is_valid = guarded(index.at(at), x.type.numel, wraps=True)
        return unflatten(chosen, x.shape or [1]), is_valid

    return Places(index.shape, locate)


@lowers(aten.embedding)
def embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """Its other arguments matter only to the gradient."""
    require_rank(weight, 2)
    require_dtype(indices, *POSITIONS)
    rows, width = weight.shape
    require_indexable(weight, rows)

    def locate(at: list[Index]) -> tuple[list[Index], Expr]:
        row, is_valid = guarded(indices.at(at[:-1]), rows)
        return [row, at[-1]], is_valid

    places = Places((*indices.shape, width), locate)
    return places.read(weight, out_of_range(IndexError, "embedding"))


@lowers(aten.index_select)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    places = slices_along(x, dim, index)
    if not (x.ndim or x.env.is_one(places.shape[0])):
        raise Unsupported("a 0-D tensor takes one position")
    error = RuntimeError if wrap_dim(dim, x.ndim) == 1 else IndexError
    places = Places(places.shape[: x.ndim], places.locate)
    return places.read(x, out_of_range(error, "index_select"))


@lowers(aten.gather)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    places = Places(index.shape, elements_along(x, dim, index).locate)
    return places.read(x, out_of_range(RuntimeError, "gather"))


@lowers(aten.take)
def take(x: Tensor, index: Tensor) -> Tensor:
    return in_row_major(x, index).read(x, out_of_range(IndexError, "take"))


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
            require_dtype(index, *POSITIONS)
            require_indexable(x, x.shape[dim])
        self._block = broadcast_shapes(x.env, *(index.shape for index in self._indices.values()))
        first, last = min(self._indices), max(self._indices)
        self._start = first if last - first < len(self._indices) else 0
        self._rest = [dim for dim in range(x.ndim) if dim not in self._indices]
        shape = self._around([x.shape[dim] for dim in self._rest], self._block)
        self.places, over = Places(shape, self._locate), variables(self._block)
        found = {dim: _counter(index, over, x.shape[dim]) for dim, index in self._indices.items()}
        # The dims that an `arange` runs through, each with its own dim of the block.
        self._counted = {dim: over.index(var) for dim, var in found.items() if var}
        self.is_invertible = len({*self._counted.values()}) == len(over) > 0

    def _around(self, rest: Sequence[Size], block: Sequence[Size]) -> Shape:
        return (*rest[: self._start], *block, *rest[self._start :])

    def _locate(self, at: list[Index]) -> tuple[list[Index], Expr]:
        end = self._start + len(self._block)
        located = dict(zip(self._rest, at[: self._start] + at[end:], strict=True))
        are_valid: Expr = TRUE
        located |= {dim: at[self._start + own] for dim, own in self._counted.items()}
        for dim in sorted(self._indices.keys() - located):
            value = broadcast_at(self._indices[dim], at[self._start : end])
            located[dim], is_valid = guarded(value, self._x.shape[dim], wraps=True)
            are_valid &= is_valid
        return [located[dim] for dim in range(self._x.ndim)], are_valid

    def inverse(self, at: list[Index]) -> list[Index]:
        """Return the only element of the result that may come from `x[at]`, if `is_invertible`."""
        block = {own: at[dim] for dim, own in self._counted.items()}
        return [*self._around([at[dim] for dim in self._rest], [*map(block.get, sorted(block))])]

    def strides(self) -> Shape:
        """Return the result's strides, which eager derives from both `x` and the indices."""
        x, shape, ones = self._x, self.places.shape, [1] * len(self._rest)
        still = self._around([x.strides[dim] for dim in self._rest], [0] * len(self._block))
        operands = [replace(x.type, shape=shape, strides=still)]
        for index in self._indices.values():
            spread = views.expand(converted(index, torch.int64), self._block)
            operands.append(views.reshape(spread, self._around(ones, self._block)).type)
        return elementwise_strides(x.env, shape, operands)


def _counter(index: Tensor, over: list[Var], size: Size) -> Var | None:
    """Return the variable that an index equals, if it runs through all of `range(size)`."""
    value, same = broadcast_at(index, indices_of(over)), index.env.representative
    if isinstance(value, Read) and isinstance(source := value.tensor, Computed):
        value = Rewriter(dict(zip(source.over, value.at, strict=True))).expr(source.body)
    found = (var for var in over if value is position(var.index) and same(var.extent) == same(size))
    return next(found, None)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    selection = Selection(x, indices)
    return selection.places.read(x, out_of_range(IndexError, "index"), selection.strides())
