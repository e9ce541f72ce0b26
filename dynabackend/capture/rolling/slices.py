"""Recognises the nodes of Dynamo's graph that read or write one position along a dim."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from dynabackend.capture.nodes import name_of, value_of

_ALL = slice(None)


class Slice(NamedTuple):
    """A node as `source[entries]`. The entries are integers, full slices, None and `t:t + 1`."""

    source: fx.Node
    entries: tuple[Any, ...]

    @property
    def form(self) -> tuple[Any, ...]:
        """What the slices of one loop have in common, whatever their positions."""
        kinds = (
            "at" if type(x) is int else x if x in (None, _ALL) else "one" for x in self.entries
        )
        return self.source, *map(str, kinds)

    @property
    def positions(self) -> list[int | None]:
        return [x if type(x) is int else getattr(x, "start", None) for x in self.entries]

    def dim_of(self, entry: int) -> int:
        return sum(x is not None for x in self.entries[:entry])


def slice_of(node: fx.Node) -> Slice | None:
    if node.op not in ("call_function", "call_method") or node.kwargs or not node.args:
        return None
    source, *rest = node.args
    if node.target is operator.getitem and isinstance(value_of(source), tuple | list):
        if not (isinstance(source, fx.Node) and name_of(source) == "unbind"):
            return None
        return _along(source.args[0], (*source.args[1:], source.kwargs.get("dim", 0))[0], rest[0])
    if node.target in (operator.getitem, operator.setitem):
        return _indexed(source, rest[0] if isinstance(rest[0], tuple) else (rest[0],))
    return _along(source, *rest) if name_of(node) == "select" and len(rest) == 2 else None


def _along(source: Any, dim: Any, position: Any) -> Slice | None:
    tensor = value_of(source)
    if not isinstance(tensor, torch.Tensor) or type(dim) is not int:
        return None
    return _indexed(source, (*[_ALL] * (dim % tensor.ndim), position))


def _indexed(source: Any, index: tuple[Any, ...]) -> Slice | None:
    tensor = value_of(source)
    if not isinstance(tensor, torch.Tensor) or not all(map(_is_plain, index)):
        return None
    skipped = [_ALL] * (tensor.ndim - sum(x is not None and x is not ... for x in index))
    return Slice(source, tuple(y for x in index for y in (skipped if x is ... else [x])))


def _is_plain(entry: Any) -> bool:
    if isinstance(entry, slice):
        is_one = type(entry.start) is int and entry.start >= 0 and entry.step is None
        return entry == _ALL or (is_one and entry.stop == entry.start + 1)
    return entry is None or entry is ... or (type(entry) is int and entry >= 0)


class Walk(NamedTuple):
    """The slices that the steps of a loop take of one tensor, at evenly spaced positions."""

    first: Slice
    entry: int  # of the index
    positions: range

    @staticmethod
    def of(slices: list[Slice | None]) -> Walk | None:
        first = slices[0]
        if first is None or any(x is None or x.form != first.form for x in slices):
            return None
        columns = [*zip(*(x.positions for x in slices if x), strict=True)]
        varying = [n for n, column in enumerate(columns) if len(set(column)) > 1]
        if len(varying) != 1 or (taken := columns[varying[0]])[0] == taken[1]:
            return None
        step = taken[1] - taken[0]
        walk = Walk(first, varying[0], range(taken[0], taken[-1] + step, step))
        length = value_of(first.source).shape[walk.dim]
        is_inside = type(first.entries[walk.entry]) is int or (
            type(length) is int and max(taken) < length
        )
        return walk if is_inside and tuple(walk.positions) == taken else None

    @property
    def dim(self) -> int:
        return self.first.dim_of(self.entry)

    @property
    def rising(self) -> slice:
        """The slice that takes all of the positions, in rising order."""
        return slice(min(self.positions), max(self.positions) + 1, abs(self.positions.step))

    def index_with(self, position: int | slice) -> tuple[Any, ...]:
        return *self.first.entries[: self.entry], position, *self.first.entries[self.entry + 1 :]
