"""Divides a recurrence among tasks, each of which runs the whole time loop on a block of state."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import sympy

from dynabackend_codegen.cost.work import Estimator
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import F32
from dynabackend_codegen.ir.expr import (
    Apply,
    Buffer,
    Expr,
    Load,
    Reduce,
    apply,
    less,
    load,
    looped,
    where,
)
from dynabackend_codegen.ir.index import Index, Var, in_order
from dynabackend_codegen.ir.kernel import Held, Kernel, Loop, Nest, Store
from dynabackend_codegen.ir.sizes import Size, block_count, exact_quotient, is_static, normal
from dynabackend_codegen.ir.traversal import Rewriter
from dynabackend_codegen.staging.scratch import Scratch
from dynabackend_codegen.staging.sharding import (
    ADDITIONS,
    Sharding,
    find_sharding,
    first_rows,
    unrounded,
    with_aligned_variables,
)

_MOST_SEEDS = 4


class Unsuited(Exception):
    """A target runs a recurrence better as a loop over kernels than as one."""


class Axis(NamedTuple):
    """An axis that tasks divide. Task `counter` has `width` steps of it, from `counter * block`."""

    counter: sympy.Symbol
    extent: Size
    block: int
    width: Size  # the block, or a symbol if the last one may be shorter
    variables: frozenset[Var] = frozenset()  # those that run within a block

    @property
    def count(self) -> Size:
        return block_count(self.extent, self.block)


@dataclass(frozen=True)
class Sweep:
    """Nests within time loops. Each task runs all of them, with `state` of its own."""

    nests: tuple[Nest, ...]
    loops: tuple[tuple[Loop, ...], ...]
    state: Mapping[Buffer, Held]
    outputs: Mapping[Buffer, Size]
    axes: tuple[Axis, ...] = ()
    after: tuple[Nest, ...] = ()  # these add up partial outputs, once all tasks have ended

    @property
    def widths(self) -> dict[sympy.Symbol, int]:
        return {axis.width: axis.block for axis in self.axes if not is_static(axis.width)}

    @property
    def counters(self) -> list[sympy.Symbol]:
        """The symbols that its loops and tasks bind."""
        loops = dict.fromkeys(loop.counter for each in self.loops for loop in each)
        return [*loops, *(axis.counter for axis in self.axes), *self.widths]


class Offer(NamedTuple):
    """An axis as a target's rule sees it. The counts are for one step along the axis."""

    extent: int
    tasks: int  # how many there are so far
    largest: int  # the elements of the largest sharded buffer
    held_bytes: int  # of all sharded state that every round uses
    scattered: int  # the elements in memory that a round takes, and that are not adjacent along it
    is_partial: bool
    is_first: bool  # no other axis has been cut


class Cut(NamedTuple):
    block: int
    is_innermost: bool = False  # the state is laid out with this axis last, for vector lanes


def divide(
    kernel: Kernel, sizes: Estimator, scratch: Scratch, rule: Callable[[Offer, str], Cut | None]
) -> Sweep:
    """Offer `rule` each axis with a name, those with no partial values and the outermost first."""
    recurrence = kernel.recurrence
    assert recurrence is not None
    nests = with_aligned_variables(kernel.nests, recurrence.state)
    sweep = Sweep(tuple(nests), recurrence.loops, recurrence.state, recurrence.outputs)
    offered: set[str] = set()
    while True:
        found = [each for each in _shardings(sweep, sizes) if each[0] not in offered]
        if not found:
            return sweep
        name, sharding = min(found, key=lambda each: bool(each[1].partial))
        offered.add(name)
        if cut := rule(_offer(sweep, sharding, sizes), name):
            sweep = _Cutter(sweep, sharding, cut, scratch).run()


def _shardings(sweep: Sweep, sizes: Estimator) -> Iterator[tuple[str, Sharding]]:
    """Yield the axes of the largest values that the state starts from."""
    sizes, start = sizes.including(sweep.widths), dict.fromkeys(sweep.counters, 0)
    accesses = [
        (buffer, first_rows(index, start))
        for nest in sweep.nests
        for buffer, index in nest.accesses
        if buffer in sweep.state
    ]
    first = (n.stores for n, loops in zip(sweep.nests, sweep.loops, strict=True) if not loops)
    seeds = [store for stores in first for store in stores if store.buffer in sweep.state]
    covered = {var for axis in sweep.axes for var in axis.variables}
    for store in sorted(seeds, key=lambda store: -sizes.points(store.over))[:_MOST_SEEDS]:
        for var in (var for var in store.over if var not in covered):
            if found := find_sharding(sweep.nests, accesses, (store.buffer, store.index), var):
                covered |= found.variables
                lengths = (sweep.state[buffer].length for buffer in found.strides)
                if all(exact_quotient(n, found.extent) is not None for n in lengths):
                    yield f"{store.buffer.name}_{var}", found


def _offer(sweep: Sweep, found: Sharding, sizes: Estimator) -> Offer:
    sizes = sizes.including(sweep.widths)
    extent = max(sizes.size(found.extent), 1)
    held = {b: sizes.size(sweep.state[b].length) // extent for b in found.strides}
    looped = (nest for nest, loops in zip(sweep.nests, sweep.loops, strict=True) if loops)
    streams = {each for nest in looped for each in nest.accesses if each[0] not in sweep.state}
    scattered = {
        buffer: sizes.points(index.free) // extent
        for buffer, index in streams
        if (var := found.variable_in(index)) and index.stride(var) != 1
    }
    return Offer(
        extent,
        tasks=math.prod(sizes.size(axis.count) for axis in sweep.axes),
        largest=max(held.values()),
        held_bytes=sum(n * b.dtype.itemsize for b, n in held.items() if sweep.state[b].rows == 1),
        scattered=sum(scattered.values()),
        is_partial=bool(found.partial),
        is_first=not sweep.axes,
    )


class Shifter(Rewriter):
    """Moves variables to the start of a block. A reduction binds what takes their place."""

    def __init__(self, narrow: Mapping[Var, Var], start: Size) -> None:
        super().__init__({var: new.index + start for var, new in narrow.items()})
        self._narrow = narrow

    def bound(self, variables: tuple[Var, ...]) -> tuple[Var, ...]:
        return looped(self._narrow.get(var, var) for var in variables)


class _Cutter(Rewriter):
    """Has values read a task's own state, and add to a partial value in only one task."""

    def __init__(self, sweep: Sweep, found: Sharding, cut: Cut, scratch: Scratch) -> None:
        super().__init__()
        self._sweep, self._found, self._cut = sweep, found, cut
        number, extent = len(sweep.axes), found.extent
        names = f"task{number} width{number}"
        counter, width = sympy.symbols(names, integer=True, nonnegative=True)
        is_even = cut.block == 1 or (is_static(extent) and extent % cut.block == 0)
        self._axis = Axis(counter, extent, cut.block, cut.block if is_even else width)
        self._start = dict.fromkeys(sweep.counters, 0)
        self._shares: dict[Buffer, Buffer] = {}  # for each partial output, where tasks put theirs
        for buffer, length in sweep.outputs.items():
            if buffer in found.partial:
                dtype = F32 if buffer.dtype.is_half else buffer.dtype
                total = normal(self._axis.count * length)
                self._shares[buffer] = scratch.allot(f"partial_{buffer.name}", dtype, total)
        self._lengths = scratch.lengths
        self._narrow = {var: Var(self._axis.width, f"{var}t") for var in in_order(found.variables)}

    def run(self) -> Sweep:
        sweep = self._sweep
        state = dict(sweep.state)
        for buffer in self._found.strides:
            state[buffer] = state[buffer]._replace(length=self._shrunk(state[buffer].length))
        outputs = {**sweep.outputs, **{b: self._lengths[b] for b in self._shares.values()}}
        after = (*map(self._total, self._shares), *sweep.after)
        nests = tuple(map(self._nest, sweep.nests))
        axis = self._axis._replace(variables=frozenset(self._narrow.values()))
        return Sweep(nests, sweep.loops, state, outputs, (*sweep.axes, axis), after)

    def _shrunk(self, length: Size) -> Size:
        each: Size = exact_quotient(length, self._found.extent)
        return normal(each * self._axis.block)

    def _nest(self, nest: Nest) -> Nest:
        nest = Nest(tuple(map(self._store, nest.stores)), nest.parallel)
        return nest.rewritten(Shifter(self._narrow, self._axis.counter * self._axis.block))

    def rebuilt(self, node: Expr) -> Expr:
        partial = self._found.partial
        if isinstance(node, Load):
            return load(node.buffer, self._relaid(node.buffer, node.index), self.expr(node.mask))
        if isinstance(node, Apply) and node in partial and node.prim in ADDITIONS:
            args = (self.expr(x) if x in partial else self._once(self.expr(x)) for x in node.args)
            return apply(node.prim, *args)
        return super().rebuilt(node)

    def _store(self, store: Store) -> Store:
        buffer, value, over = store.buffer, store.value, store.over
        index = self._relaid(buffer, store.index)
        if buffer in self._shares:
            index += self._axis.counter * self._sweep.outputs[buffer]
            buffer, value = self._shares[buffer], unrounded(value)
        new = self.expr(value).to(buffer.dtype)
        if store.buffer in self._found.partial and value not in self._found.partial:
            new = self._once(new)
        if self._cut.is_innermost and not store.colliding:
            over = tuple(sorted(over, key=self._found.variables.__contains__))
        return Store(buffer, index, new, over, store.mode)

    def _once(self, value: Expr) -> Expr:
        """Return a share of a value that every task has: all of it, in the first."""
        return where(less(self._axis.counter, 1), value, 0)

    def _relaid(self, buffer: Buffer, index: Index) -> Index:
        """Return where a task keeps an element, before its variables move to its block."""
        found, block = self._found, self._axis.block
        var, index = found.variable_in(index), self.index(index)
        if buffer not in found.strides or var is None:
            return index
        stride, first = found.strides[buffer], first_rows(index, self._start)
        rest = first - var.index * stride
        outer = rest // normal(stride * found.extent)
        inner = rest - outer * normal(stride * found.extent)
        place = var.index - self._axis.counter * block
        rows = self._shrunk(normal(index.offset - first.offset))
        if self._cut.is_innermost:
            return (outer * stride + inner) * block + place + rows
        return (outer * block + place) * stride + inner + rows

    def _total(self, buffer: Buffer) -> Nest:
        length = self._sweep.outputs[buffer]
        element, task = Var(length, "i"), Var(self._axis.count, "j")
        share = load(self._shares[buffer], task.index * length + element.index)
        total = Reduce(reducers.SUM, looped([task]), (share,), False).to(buffer.dtype)
        return Nest((Store(buffer, element.index, total, looped([element])),), looped([element]))
