"""A GPU schedule says which launches a kernel takes, and how each maps its loops to programs.

`staging` and `tiling` make these values; the emitter only translates them.
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from dynabackend_codegen.choices import Choices
from dynabackend_codegen.gpu.schedule.extents import SizeValues, evaluate, magnitude, value_range
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import F32
from dynabackend_codegen.ir.expr import Buffer, Check, Expr, Load, Reduce
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.kernel import Kernel, Nest
from dynabackend_codegen.ir.printing import format_kernel
from dynabackend_codegen.ir.sizes import Size

SMALLEST_DOT_BLOCK = 16

# Loop counters run past their extent by less than the margin.
_LARGEST_NARROW_INDEX = (1 << 31) - (1 << 24)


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

    @property
    def is_looped(self) -> bool:
        return self.kind in (MappingKind.LOOP, MappingKind.SPLIT)


@dataclass(frozen=True, eq=False)
class Stage:
    """One launch. `mappings` is in the order of loops and of tile axes, outermost first."""

    nest: Nest
    mappings: Mapping[Var, LoopMapping]
    warps: int
    scope: str  # what the names of the choices of its blocks, warps and parts start with

    @cached_property
    def grid(self) -> list[Var]:
        return [var for var, mapping in self.mappings.items() if mapping.kind is MappingKind.GRID]

    @cached_property
    def accesses(self) -> list[tuple[Buffer, Index]]:
        loads = [(node.buffer, node.index) for node in self.nest.nodes if isinstance(node, Load)]
        return loads + [(store.buffer, store.index) for store in self.nest.stores]

    @property
    def has_checks(self) -> bool:
        return any(isinstance(node, Check) for node in self.nest.nodes)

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
        if not may_be_matrix_product(node):
            return False
        left, right = (set(self.axes(arg.free)) for arg in node.args)
        return (
            len(left) == len(right) == 2
            and left & right == set(node.over)
            and all(self.mappings[var].block >= SMALLEST_DOT_BLOCK for var in left | right)
        )

    def needs_wide_indices(self, values: SizeValues) -> bool:
        indices = {index for node in self.nest.nodes for index in node.indices}
        indices.update(store.index for store in self.nest.stores)
        largest = [magnitude(index, values) for index in indices]
        largest += [evaluate(var.extent, values) for var in self.mappings]
        largest += [abs(value) for value in values.values()]
        return max(largest, default=0) > _LARGEST_NARROW_INDEX

    def bytes_moved(self, values: SizeValues, lengths: Mapping[Buffer, int]) -> int:
        """Return the bytes read plus the bytes written, counting each element once."""
        loads = {(node.buffer, node.index) for node in self.nest.nodes if isinstance(node, Load)}
        stores = {(store.buffer, store.index) for store in self.nest.stores}
        return _footprint(loads, values, lengths) + _footprint(stores, values, lengths)

    def programs(self, values: SizeValues) -> int:
        return math.prod(
            -(-evaluate(v.extent, values) // self.mappings[v].block) for v in self.grid
        )

    def __str__(self) -> str:
        lines = [
            f"{var} < {var.extent}: blocks of {mapping.block}, {mapping.kind.value}"
            for var, mapping in self.mappings.items()
        ]
        lines.append(f"{self.warps} warps; chosen by {self.scope}*")
        return "\n".join([format_kernel(Kernel((self.nest,), ())), *lines])


@dataclass(frozen=True, eq=False)
class Schedule:
    """Stages run one after another, and pass values on through `scratch`."""

    stages: tuple[Stage, ...]
    scratch: Mapping[Buffer, Size]
    choices: Choices  # `supply` makes the same schedule of `choices.printed`

    def __str__(self) -> str:
        scratch = [f"scratch {b.name}: {b.dtype}[{count}]" for b, count in self.scratch.items()]
        return "\n\n".join([*scratch, *map(str, self.stages)])


def labels(variables: Iterable[Var]) -> dict[Var, str]:
    """Give each variable a distinct name for use in choices, by adding primes to repeats."""
    seen: Counter[str] = Counter()
    found = {}
    for var in variables:
        found[var] = var.name + "'" * seen[var.name]
        seen[var.name] += 1
    return found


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
    """Return whether `node` must add its terms in order, so that tiling cannot change its bits."""
    is_fixed = isinstance(node, Reduce) and node.fixed_order and node.reducer.rounds
    return is_fixed and node.dtype.is_float


def may_be_matrix_product(node: Reduce) -> bool:
    multiplies = node.reducer in (reducers.DOT, reducers.EXP_SUM) and node.dtype is F32
    return multiplies and len(node.over) == 1 and not node.fixed_order
