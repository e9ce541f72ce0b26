"""A GPU schedule says which launches a kernel takes, and how each maps its loops to programs.

`staging` and `tiling` make these values; the emitter only translates them.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import sympy

from dynabackend_codegen.choices import Choices
from dynabackend_codegen.gpu.schedule.extents import (
    SizeValues,
    ceil_div,
    evaluate,
    magnitude,
    value_range,
)
from dynabackend_codegen.gpu.schedule.products import SMALLEST_DOT_BLOCK, may_be_product
from dynabackend_codegen.ir.expr import Buffer, Check, Expr, Load, Reduce
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.kernel import Kernel, Loop, Nest
from dynabackend_codegen.ir.printing import format_kernel, format_loop
from dynabackend_codegen.ir.sizes import Size, is_static, product
from dynabackend_codegen.ir.traversal import postorder
from dynabackend_codegen.staging.recurrences import Sweep
from dynabackend_codegen.staging.skipping import Skipping

# A sum of fixed order adds every 64th term in each of 64 lanes, and then the lanes in turn.
ORDERED_LANES = 64

# Loop counters run past their extent by less than the margin.
_LARGEST_NARROW_INDEX = (1 << 31) - (1 << 24)


# The number of the program that runs a task of a recurrence.
PROGRAM = sympy.Symbol("task", integer=True, nonnegative=True)


class Register(NamedTuple):
    """A tile of a recurrence's state, with the variables that a stage walks its axes by."""

    name: str
    axes: tuple[Var, ...]


class MappingKind(enum.Enum):
    """Says which blocks of a loop variable one program visits."""

    GRID = "one block per program"
    WHOLE = "held whole"
    LOOP = "looped"
    SPLIT = "looped, split among programs"


@dataclass(frozen=True)
class LoopMapping:
    """A variable is taken `block` values at a time. A block above 1 is an axis of the tiles.

    Program `part` of a SPLIT variable takes every `part.extent`-th block, and a reduction that
    binds the variable yields that program's partial result.
    """

    kind: MappingKind
    block: int
    part: Var | None = None
    by_lanes: bool = False  # single values are taken lane by lane, for a sum of fixed order

    @property
    def is_looped(self) -> bool:
        return self.kind in (MappingKind.LOOP, MappingKind.SPLIT)


@dataclass(frozen=True)
class Chunking:
    """Neighbouring stages run once for each `step` rows of `extent`, and reuse their scratch."""

    start: sympy.Symbol
    count: Size  # the rows of this chunk: a symbol, unless every chunk is full
    extent: Size
    step: int

    @property
    def symbols(self) -> list[sympy.Symbol]:
        return [self.start] if is_static(self.count) else [self.start, self.count]


@dataclass(frozen=True, eq=False)
class Interior:
    """The whole blocks of `var` in `range(start, stop)` get a loop of their own, without masks.

    It follows a loop over the blocks on both sides. In the other order, ptxas serialises products.
    """

    var: Var
    start: Expr
    stop: Expr
    decided: Mapping[Expr, bool]  # the conditions that have one value there


@dataclass(frozen=True, eq=False)
class Stage:
    """Work that programs do without meeting. `mappings` is in the order of loops and axes."""

    nest: Nest
    mappings: Mapping[Var, LoopMapping]
    warps: int
    scope: str  # what the names of the choices of its blocks, warps and parts start with
    pipelining: int | None = None  # for how many steps of a loop the factors of `tl.dot` are kept
    skipping: Skipping | None = None
    chunking: Chunking | None = None
    time: tuple[Loop, ...] = ()  # the loops of a recurrence that it runs in
    registers: Mapping[tuple[Buffer, Index], Register] = field(default_factory=dict)
    interior: Interior | None = None

    @cached_property
    def nodes(self) -> list[Expr]:
        others = [*self.skipping.ends, self.skipping.holds] if self.skipping else []
        others += [self.interior.start, self.interior.stop] if self.interior else []
        return postorder([*self.nest.nodes, *others]) if others else self.nest.nodes

    @cached_property
    def grid(self) -> list[Var]:
        return [var for var, mapping in self.mappings.items() if mapping.kind is MappingKind.GRID]

    @cached_property
    def accesses(self) -> list[tuple[Buffer, Index]]:
        loads = [(node.buffer, node.index) for node in self.nodes if isinstance(node, Load)]
        stores = [(store.buffer, store.index) for store in self.nest.stores]
        return [each for each in (*loads, *stores) if each not in self.registers]

    @property
    def has_checks(self) -> bool:
        return any(isinstance(node, Check) for node in self.nodes)

    def axes(self, variables: Iterable[Var]) -> tuple[Var, ...]:
        """Return the axes of a tile of values that depend on `variables`."""
        wanted = set(variables)
        return tuple(
            var for var, mapping in self.mappings.items() if var in wanted and mapping.block > 1
        )

    def loops(self, variables: Iterable[Var]) -> tuple[Var, ...]:
        wanted = set(variables)
        return tuple(
            var for var, mapping in self.mappings.items() if var in wanted and mapping.is_looped
        )

    def is_matrix_product(self, node: Reduce) -> bool:
        """Return whether the tiles of `node`'s factors are matrices that suit `tl.dot`."""
        if not may_be_product(node):
            return False
        left, right = (set(self.axes(arg.free)) for arg in node.args)
        return (
            len(left) == len(right) == 2
            and left & right == set(node.over)
            and all(self.mappings[var].block >= SMALLEST_DOT_BLOCK for var in left | right)
        )

    def needs_wide_indices(self, values: SizeValues) -> bool:
        indices = {index for node in self.nodes for index in node.indices}
        indices.update(store.index for store in self.nest.stores)
        largest = [magnitude(index, values) for index in indices]
        largest += [evaluate(var.extent, values) for var in self.mappings]
        largest += [abs(value) for value in values.values()]
        return max(largest, default=0) > _LARGEST_NARROW_INDEX

    def bytes_moved(self, values: SizeValues, lengths: Mapping[Buffer, int]) -> int:
        """Return the bytes read plus the bytes written, counting each element once."""
        loads = {(node.buffer, node.index) for node in self.nodes if isinstance(node, Load)}
        stores = {(store.buffer, store.index) for store in self.nest.stores}
        return sum(_footprint(x - self.registers.keys(), values, lengths) for x in (loads, stores))

    def runs(self, values: SizeValues) -> int:
        return (
            ceil_div(evaluate(self.chunking.extent, values), self.chunking.step)
            if self.chunking
            else 1
        )

    def programs(self, values: SizeValues) -> int:
        return math.prod(
            -(-evaluate(v.extent, values) // self.mappings[v].block) for v in self.grid
        )

    def __str__(self) -> str:
        lines = [
            f"{var} < {var.extent}: blocks of {mapping.block}, {mapping.kind.value}"
            for var, mapping in self.mappings.items()
        ]
        if self.skipping:
            lines.append(f"masked blocks of {self.skipping.var} are skipped")
        if self.interior:
            lines.append(f"the blocks of {self.interior.var} that need no mask have their own loop")
        lines += [f"within {format_loop(loop)[:-1]}" for loop in self.time]
        if self.chunking:
            lines.append(f"once for each {self.chunking.step} rows of {self.chunking.extent}")
        lines.append(f"{self.warps} warps; chosen by {self.scope}*")
        return "\n".join([format_kernel(Kernel((self.nest,), ())), *lines])


@dataclass(frozen=True, eq=False)
class Schedule:
    """Launches run one after another, and pass values on through `scratch`."""

    launches: tuple[tuple[Stage, ...], ...]  # the stages of one do not depend on each other
    scratch: Mapping[Buffer, Size]
    choices: Choices
    sweep: Sweep | None = None  # with one, the first launch runs its stages in turn

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(stage for launch in self.launches for stage in launch)

    def at_last_chunks(self, values: SizeValues) -> dict[str, int]:
        """Return `values` with upper bounds on the symbols that chunks and recurrences bind."""
        found = dict(values)
        for chunking in filter(None, (stage.chunking for stage in self.stages)):
            last = (evaluate(chunking.extent, values) - 1) // chunking.step * chunking.step
            found |= zip(map(str, chunking.symbols), (last, chunking.step), strict=False)
        if sweep := self.sweep:
            counts = {axis.counter: axis.count for axis in sweep.axes}
            counts[PROGRAM] = product(counts.values())
            loops = (loop for each in sweep.loops for loop in each)
            counts |= {loop.counter: loop.most or loop.count for loop in loops}
            found |= {str(x): max(evaluate(n, values) - 1, 0) for x, n in counts.items()}
            found |= {str(width): block for width, block in sweep.widths.items()}
        return found

    def __str__(self) -> str:
        scratch = [f"scratch {b.name}: {b.dtype}[{count}]" for b, count in self.scratch.items()]
        return "\n\n".join([*scratch, *map(str, self.stages)])


def _footprint(
    accesses: set[tuple[Buffer, Index]], values: SizeValues, lengths: Mapping[Buffer, int]
) -> int:
    total = 0
    for buffer in {buffer for buffer, _ in accesses}:
        indices = [index for accessed, index in accesses if accessed == buffer]
        points = sum(math.prod(evaluate(var.extent, values) for var in x.free) for x in indices)
        ends = [end for index in indices for end in value_range(index, values)]
        reach = min(points, max(ends) - min(ends) + 1, lengths.get(buffer, points))
        total += reach * buffer.dtype.itemsize
    return total


def has_fixed_order(node: Expr) -> bool:
    """Return whether `node` must add its terms in one order, whatever its tiles are."""
    is_fixed = isinstance(node, Reduce) and node.fixed_order and node.reducer.rounds
    return is_fixed and node.dtype.is_float
