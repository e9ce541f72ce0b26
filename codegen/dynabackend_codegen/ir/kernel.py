"""A kernel says what is stored where. How its loops run is left to a schedule."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import sympy

from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.expr import Argument, Buffer, Check, Expr, Fault, Load, Reduce, Scan
from dynabackend_codegen.ir.index import Index, Indirect, Var, linear
from dynabackend_codegen.ir.sizes import Size, is_nonnegative, normal
from dynabackend_codegen.ir.traversal import Rewriter, postorder

# A status is below `1 << FAULT_BITS`.
FAULT_BITS = 16
OUT_OF_MEMORY = (1 << FAULT_BITS) - 1


class StoreMode(enum.Enum):
    ONCE = "="  # every point of the loops writes an element of its own
    LAST_WINS = ":="  # points may collide; on a CPU the last in the order of `over` wins
    ADD = "+="  # points may collide, and each adds to what is there
    MAX = "max="  # likewise for the larger of two I32 or I64 values
    MUL = "*="  # likewise for products, on a target whose writes do not race

    @property
    def combiner(self) -> prims.Prim | None:
        """The primitive that merges a value with what is there, if the mode has one."""
        return {"+=": prims.ADD, "max=": prims.MAX, "*=": prims.MUL}.get(self.value)


@dataclass(frozen=True)
class Store:
    """Sets `buffer[index] = value` for all values of `over`, which is listed outermost first."""

    buffer: Buffer
    index: Index
    value: Expr
    over: tuple[Var, ...]
    mode: StoreMode = StoreMode.ONCE

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value, *self.index.values)

    @property
    def colliding(self) -> tuple[Var, ...]:
        """The variables along which two points may write the same element."""
        if self.mode is StoreMode.ONCE:
            return ()
        direct = {atom for atom, _ in self.index.terms}
        return tuple(
            var for var in self.over if var not in direct or self.index.stride(var) is None
        )

    def is_partitioned_by(self, atom: Var | Indirect) -> bool:
        """Return whether the index gives `atom` back, so that its values write apart."""
        step = dict(self.index.terms).get(atom)
        count = atom.extent if isinstance(atom, Var) else atom.limit
        is_rising = step is not None and is_nonnegative(step - 1)
        return is_rising and (self.index // step) % count is linear([(atom, 1)])

    def rewritten(self, new: Rewriter) -> Store:
        index, value, over = new.index(self.index), new.expr(self.value), new.bound(self.over)
        return replace(self, index=index, value=value, over=over)


@dataclass(frozen=True)
class Nest:
    """Stores that share loops and values. All loads see memory as it was before the nest.

    A buffer that is both loaded and stored is loaded only at the store's own index, and all such
    stores have the same variables. So writing an element after its last load is enough.

    `parallel` is advice from fusion: variables, outermost first, on which nearly all costly values
    depend, so that splitting work along them repeats little. A store may lack them, and a
    reduction may bind them, as column sums beside row sums do.
    """

    stores: tuple[Store, ...]
    parallel: tuple[Var, ...]

    @cached_property
    def nodes(self) -> list[Expr]:
        return postorder(operand for store in self.stores for operand in store.operands)

    @cached_property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @cached_property
    def reductions(self) -> list[Reduce]:
        return [node for node in self.nodes if isinstance(node, Reduce)]

    @cached_property
    def scans(self) -> list[Scan]:
        return [node for node in self.nodes if isinstance(node, Scan)]

    @property
    def scanned(self) -> set[Var]:
        return {node.along for node in self.scans}

    @property
    def is_ordered(self) -> bool:
        """Whether some loop must run in order, for a scan or for writes that may collide."""
        return bool(self.scans) or any(store.colliding for store in self.stores)

    @cached_property
    def variables(self) -> list[Var]:
        bound = [var for node in self.reductions for var in node.over]
        stored = [var for store in self.stores for var in store.over]
        return list(dict.fromkeys([*self.parallel, *stored, *bound]))

    @cached_property
    def ragged(self) -> set[Var]:
        """The variables whose limits are read from memory, and those that the limits depend on."""
        return {each for var in self.variables if var.values for each in var.free}

    @cached_property
    def counters(self) -> frozenset[Var]:
        """The variables that those limits depend on, whose loops must therefore be outermost."""
        return frozenset(each for var in self.ragged for each in var.free - {var})

    @cached_property
    def accesses(self) -> list[tuple[Buffer, Index]]:
        return [(x.buffer, x.index) for group in (self.loads, self.stores) for x in group]

    @cached_property
    def updated_in_place(self) -> set[Buffer]:
        return {node.buffer for node in self.loads} & {store.buffer for store in self.stores}

    def rewritten(self, new: Rewriter) -> Nest:
        return Nest(tuple(store.rewritten(new) for store in self.stores), new.bound(self.parallel))


def by_loops(stores: Iterable[Store]) -> list[list[Store]]:
    """Group the stores that have the same variables."""
    groups: dict[frozenset[Var], list[Store]] = {}
    for store in stores:
        groups.setdefault(frozenset(store.over), []).append(store)
    return [*groups.values()]


class Loop(NamedTuple):
    """A loop over time. Its counter is a symbol in the offsets of the nests within it."""

    counter: sympy.Symbol
    count: Size  # it may depend on the counters of outer loops
    most: int | None = None  # it ends after so many rounds, if that is sooner
    is_reversed: bool = False  # the counter falls to 0
    # A schedule's loop over chunks of rows has these. The last chunk may be shorter than the step.
    step: int = 1
    width: sympy.Symbol | None = None

    def rounds(self, size: Callable[[Size], int]) -> int:
        return max(min(size(self.count), self.most or size(self.count)), 0)


class Held(NamedTuple):
    """The size of a buffer of state. A loop's counter may choose among its rows."""

    length: Size
    rows: Size = 1


@dataclass(frozen=True, eq=False)
class Recurrence:
    """Says which loops a kernel's nests run in, and what they carry from round to round.

    The state is the kernel's own, so a target may divide it, lay it out anew or keep it in
    registers. Outputs are dense, and are written once and never read.
    """

    loops: tuple[tuple[Loop, ...], ...]  # those around each nest, outermost first
    state: Mapping[Buffer, Held]
    outputs: Mapping[Buffer, Size]  # with their lengths


Item = TypeVar("Item")


@dataclass(frozen=True)
class Repeat(Generic[Item]):
    loop: Loop
    body: list[Item | Repeat[Item]]


def nested(items: Iterable[tuple[Item, Sequence[Loop]]]) -> list[Item | Repeat[Item]]:
    """Arrange items as a tree, given the loops around each."""
    tree: list[Item | Repeat[Item]] = []
    for loop, group in itertools.groupby(items, lambda each: each[1][0] if each[1] else None):
        if loop is None:
            tree += [item for item, _ in group]
        else:
            tree.append(Repeat(loop, nested((item, loops[1:]) for item, loops in group)))
    return tree


@dataclass(frozen=True, eq=False)
class Kernel:
    """Nests that run one after another. It is launched with `buffers`, `sizes`, `arguments`.

    Every size in it is a polynomial in `sizes`. Any extent may be zero at run time, unless its
    symbols are positive. `hints` holds likely values of the sizes, for schedules to go by.
    """

    nests: tuple[Nest, ...]
    buffers: tuple[Buffer, ...]
    sizes: tuple[sympy.Symbol, ...] = ()
    arguments: tuple[Argument, ...] = ()
    hints: dict[sympy.Symbol, int] = field(default_factory=dict)
    recurrence: Recurrence | None = None

    @property
    def loops(self) -> tuple[tuple[Loop, ...], ...]:
        """The time loops around each nest."""
        return self.recurrence.loops if self.recurrence else ((),) * len(self.nests)

    def rounds(self, size: Callable[[Size], int]) -> list[int]:
        """Return about how often each nest runs."""
        start = {loop.counter: 0 for loops in self.loops for loop in loops}
        first = lambda count: size(normal(sympy.sympify(count).xreplace(start)))
        return [math.prod(loop.rounds(first) for loop in loops) for loops in self.loops]

    @cached_property
    def faults(self) -> list[Fault]:
        """The faults of all checks. A CPU kernel returns 0, or a position here plus one."""
        checks = (node for nest in self.nests for node in nest.nodes if isinstance(node, Check))
        return list(dict.fromkeys(node.fault for node in checks))

    @cached_property
    def written(self) -> set[Buffer]:
        return {store.buffer for nest in self.nests for store in nest.stores}
