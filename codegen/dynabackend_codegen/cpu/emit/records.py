"""Moves records between memory and lanes by transposing blocks, where fields would be gathered."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from dynabackend_codegen.cost.access import is_near
from dynabackend_codegen.cpu.emit.axes import Axis, integer
from dynabackend_codegen.cpu.emit.values import Values
from dynabackend_codegen.ir.expr import Expr
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.kernel import Store
from dynabackend_codegen.staging.records import Access, plain_loads, records

_SHORTEST_BLOCK = 4


def load_records(values: Values, nodes: Iterable[Expr]) -> None:
    """Define the loads among `nodes` that are fields of records."""
    axes, memory = values.axes, values.memory
    for run in records(plain_loads(nodes)):
        for block in _blocks(values, run):
            with _along(values, run, block) as (var, index):
                for point in axes.points(index.free - {var}):
                    vectors = memory.load_transposed(run[min(run)].buffer, index, point, var)
                    for field in run.keys() & block:
                        values.define(run[field], point, vectors[field - block.start])


def store_records(values: Values, stores: Sequence[Store]) -> list[Store]:
    """Emit the stores that are fields of records, and return the others."""
    axes, memory, left = values.axes, values.memory, dict.fromkeys(stores)
    for run in records(stores):
        first = run[min(run)]
        lane = axes.lane(first.index.free)
        is_dense = lane is not None and is_near(len(run)) and first.index.stride(lane) == len(run)
        write = memory.store_interleaved if is_dense else memory.store_transposed
        for block in [range(min(run), max(run) + 1)] if is_dense else _blocks(values, run):
            with _along(values, run, block) as (var, index):
                value = lambda at: values.at(run[block[at[var]]].value, at)
                whole = replace(first, index=index, over=(*first.over, var))
                for point in axes.points(first.over):
                    write(whole, point, var, value)
            for field in block:
                left.pop(run[field], None)
    return [*left]


def _blocks(values: Values, run: Mapping[int, Access]) -> Iterator[range]:
    """Cover the fields with blocks. The last may overlap another, so that it needs no mask."""
    index, start, stop = run[min(run)].index, min(run), max(run) + 1
    lane = values.axes.lane(index.free)
    stride = lane and index.stride(lane)
    if lane is None or stride is None or is_near(stride) or values.memory.transposable(index):
        return
    longest = min(values.axes.open[lane].lanes, 1 << (stop - start).bit_length() - 1)
    longest = 3 if stop - start == 3 and values.axes.open[lane].lanes > 3 else longest
    while longest > 2 and start < stop:
        length = min(longest, max(1 << (stop - start - 1).bit_length(), _SHORTEST_BLOCK))
        end = min(start + length, stop)
        yield range(end - length, end)
        start = min((field for field in run if field >= end), default=stop)


@contextmanager
def _along(values: Values, run: Mapping[int, Access], block: range) -> Iterator[tuple[Var, Index]]:
    """Open an unrolled loop over the fields of a block, and yield it with their index."""
    var, first = Var(len(block)), min(run)
    values.axes.open[var] = Axis(integer(0), len(block))
    yield var, run[first].index + (block.start - first) + var.index
    del values.axes.open[var]
