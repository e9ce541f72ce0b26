"""Rows in groups, and loops over each group's rows whose bounds are read from small tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from dynabackend.graph.values import Assembled, Tensor, Write
from dynabackend.ops.build import Formula, indices_of, variables
from dynabackend.ops.operands import clamped
from dynabackend.shapes.env import SizeEnv, ceil_divide, floor_divide
from dynabackend.shapes.layout import contiguous_strides
from dynabackend.shapes.types import TORCH_DTYPES, TensorType
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import I32, I64
from dynabackend_codegen.ir.expr import (
    Expr,
    Fault,
    Reduce,
    Scan,
    apply,
    check,
    less,
    position,
    where,
)
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.sizes import Size, is_static, normal, product
from dynabackend_codegen.ir.state import Reducer

_SHORTEST_CHUNK = 64  # a row finds its place by comparing its key with those of its chunk
_FEWEST_TILE_ROWS = 16
_MOST_TILE_ROWS, _MOST_ROWS_ON_MATRIX_UNITS = 256, 128
_FEWEST_PARTIAL_ROWS = 256  # beside so many terms, storing a partial sum costs little
_TASK_RESULTS = 128 * 128
_TASKS = 64
_FALLING = Fault(RuntimeError, "the offsets of groups must not be negative or decrease")


class FromMemory(Assembled):
    """The result of one write, which computes none of the tensors that it reads."""

    @staticmethod
    def of(env: SizeEnv, device: torch.device, shape: Sequence[Size], write: Write) -> FromMemory:
        sizes, dtype = tuple(map(normal, shape)), TORCH_DTYPES[write.value.dtype]
        return FromMemory(env, TensorType(sizes, contiguous_strides(sizes), dtype, device), [write])


class Tiles(NamedTuple):
    """Loops over all rows. Each step of `tile` takes some rows of one group, by `step`."""

    tile: Var
    step: Var
    group: Index
    row: Index


class Groups:
    """`count` groups of at most `rows` rows in all. Some rows may be in none."""

    def __init__(self, count: Size, rows: Size, edges: Tensor, stride: Size, order: Tensor | None):
        """Group `n` starts at place `edges[n * stride]`, and `order` has the row at each place."""
        self.count, self.rows = count, rows
        self._edges, self._stride, self._order = edges, stride, order
        self._tables: dict[int, tuple[Tensor, Tensor]] = {}

    @staticmethod
    def ending_at(ends: Tensor, rows: Size) -> Groups:
        """Return the runs of rows that end before each of `ends`, or at the last row."""
        (count,) = ends.shape

        def edge(at: list[Index]) -> Expr:
            start, end = (
                where(less(at[0], n), 0, ends.at([clamped(at[0] - n, count)]).to(I64))
                for n in (2, 1)
            )
            end = check(apply(prims.MIN, end, position(rows)), start <= end, _FALLING)
            return _running(reducers.MAX, at, end)  # which is safe even if the check fails

        return Groups(count, rows, _table(ends, [count + 1], edge), 1, None)

    @staticmethod
    def by_key(keys: Tensor, count: Size) -> Groups:
        """Sort rows by counting, and keep their order. A key of `count` stands for no group."""
        (rows,), length = keys.shape, chunk_length(keys.env.estimate(count))
        chunks = ceil_divide(rows, length) if is_static(rows) else floor_divide(rows, length) + 1

        def matches(key: Expr, chunk: Index, stop: Index | Size) -> Expr:
            row = chunk * length + (step := Var(length)).index
            is_counted = less(row, stop)
            return _count(step, is_counted & keys.at([row], is_counted).eq(key))

        def start(at: list[Index]) -> Expr:
            own = counts.at([at[0] // chunks, at[0] % chunks]).to(I64)
            return _running(reducers.SUM, at, own) - own

        in_chunk = lambda at: matches(position(at[0]).to(I32), at[1], rows)
        counts = _table(keys, [count + 1, chunks], in_chunk)
        starts = _table(keys, [(count + 1) * chunks], start)
        row = (each := Var(rows)).index
        key, chunk = keys.at([row]), row // length
        first = starts.at([key.to(I64).as_index(count + 1) * chunks + chunk])
        place = (first + matches(key, chunk, row).to(I64)).as_index(rows)
        order = FromMemory.of(
            keys.env, keys.device, [rows], Write((each,), (place,), position(row))
        )
        return Groups(count, rows, starts, chunks, order)

    def tiles(self, machine: Machine) -> Tiles:
        """Return loops whose tiles mostly hold a whole group, unless groups are large."""
        size = self._edges.env.estimate
        most = _MOST_ROWS_ON_MATRIX_UNITS if machine.matrix_units else _MOST_TILE_ROWS
        usual = 1 << (3 * size(self.rows) // (2 * size(self.count))).bit_length()
        return self._tiles(min(max(usual, _FEWEST_TILE_ROWS), most))

    def summed(
        self,
        group: Index,
        over: Sequence[Var],
        total: Callable[[Var, Index], Expr],
        machine: Machine,
    ) -> Expr:
        """Return a sum over a group's rows, with `over` as its other variables.

        `total` builds such a sum from a loop over some rows, and the row that it is at.
        """
        env, shape = self._edges.env, [var.extent for var in over]
        tasks = -(-env.estimate(product(shape)) // _TASK_RESULTS)
        wanted = max(_TASKS, 4 * machine.processors) // tasks
        share = env.estimate(self.rows) // max(wanted, 1)
        height = max(1 << share.bit_length(), _FEWEST_PARTIAL_ROWS)
        if env.estimate(self.count) >= wanted or env.estimate(self.rows) < 4 * height:
            step, row = self._steps(self.rows, self._edge(group), self._edge(group + 1))
            return total(step, row)
        # The results are too few to share out, so each tile of rows has its own.
        tile, step, _, row = self._tiles(height)
        loops = (tile, *over)
        write = Write(loops, tuple(indices_of(loops)), total(step, row))
        partials = FromMemory.of(env, self._edges.device, [tile.extent, *shape], write)
        first, stop = (self._tables[height][0].at([n]) for n in (group, group + 1))
        own, number = _span(tile.extent, first, stop)
        return Reduce(reducers.SUM, (own,), (partials.at([number, *indices_of(over)]),), False)

    def _edge(self, group: Index) -> Expr:
        return self._edges.at([group * self._stride])

    def _steps(self, most: Size, start: Expr, stop: Expr) -> tuple[Var, Index]:
        step, place = _span(most, start, stop, self.rows)
        return step, self._order.at([place]).as_index(self.rows) if self._order else place

    def _tiles(self, height: int) -> Tiles:
        env, count = self._edges.env, self.count
        most = env.minimum(self.rows, floor_divide(self.rows + count * (height - 1), height))
        most = 2 if most == 1 else most

        def first_tile(at: list[Index]) -> Expr:
            rows = self._edge(at[0]) - self._edge(clamped(at[0] - 1, count))
            return _running(reducers.SUM, at, (rows + (height - 1)) >> height.bit_length() - 1)

        def group_of(at: list[Index]) -> Expr:
            each = Var(count)
            return _count(each, firsts.at([each.index]) <= position(at[0])).to(I64) - 1

        if height not in self._tables:
            firsts = _table(self._edges, [count + 1], first_tile)
            self._tables[height] = firsts, _table(firsts, [most], group_of)
        first, groups = self._tables[height]
        tile = Var(most, limit=first.at([count]).as_index(most + 1))
        group = groups.at([tile.index]).as_index(count)
        start = self._edge(group) + (position(tile.index) - first.at([group])) * height
        step, row = self._steps(height, start, self._edge(group + 1))
        return Tiles(tile, step, group, row)


def chunk_length(groups: int) -> int:
    """Return the rows in a chunk, such that the table of counts is no larger than a few keys'."""
    return max(1 << (groups // 4).bit_length(), _SHORTEST_CHUNK)


def _span(most: Size, start: Expr, stop: Expr, end: Size | None = None) -> tuple[Var, Index]:
    """Return a loop of at most `most` steps from `start` to `stop`, and the place that it is at."""
    end = most if end is None else end
    # A variable of one step would be taken for the constant 0, whatever its limit.
    step = Var(2 if most == 1 else most, limit=(stop - start).as_index(end + 1))
    return step, start.as_index(end + 1) + step.index


def _running(reducer: Reducer, at: list[Index], value: Expr) -> Expr:
    (along,) = at[0].free
    return Scan(reducer, along, value)


def _count(over: Var, condition: Expr) -> Expr:
    return Reduce(reducers.SUM, (over,) * (over.extent != 1), (condition.to(I32),), False)


def _table(like: Tensor, shape: Sequence[Size], formula: Formula) -> FromMemory:
    at = indices_of(over := variables(shape))
    return FromMemory.of(like.env, like.device, shape, Write(tuple(over), tuple(at), formula(at)))
