"""Cuts a nest that sorts into steps: one writes rows of keys, they are sorted, and one reads them.

Schedules then see only loads and stores. The steps take a chunk of rows at a time, so the rows
stay in a cache, and a sort of a pairwise matrix needs linear memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import sympy

from dynabackend_codegen.cost.work import Estimator
from dynabackend_codegen.ir.arrangements import PLACED
from dynabackend_codegen.ir.dtypes import F64
from dynabackend_codegen.ir.expr import (
    Apply,
    Arranged,
    Expr,
    Load,
    Reduce,
    apply,
    const,
    less,
    load,
    looped,
)
from dynabackend_codegen.ir.index import Index, Var, flatten
from dynabackend_codegen.ir.kernel import Loop, Nest, Store, StoreMode, by_loops
from dynabackend_codegen.ir.sizes import Size, is_static, normal, product
from dynabackend_codegen.ir.state import combiner, identity
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.staging.recurrences import Shifter
from dynabackend_codegen.staging.scratch import Scratch, spanned

_MINOR = 8  # a reduction with this many times less work than the largest has no say in the axes


class Sorting(NamedTuple):
    """The first store of `fill` writes dense rows of keys, which are then sorted where they lie."""

    fill: Nest
    rows: tuple[Var, ...]
    over: tuple[Var, ...]
    wanted: tuple[Size, Size]  # only this range of each row is read afterwards

    @property
    def length(self) -> Size:
        return product(var.extent for var in self.over)


class Rows(NamedTuple):
    """The axis that chunks would divide, as a target's rule sees it."""

    var: Var
    held_bytes: int  # of scratch memory, for each step along it
    reused_bytes: int  # of the largest buffer that every chunk passes over


Step = tuple[Nest | Sorting, Loop | None]


def row_number(rows: Sequence[Var]) -> Index:
    return flatten([var.index for var in rows], [var.extent for var in rows])


def in_steps(
    nest: Nest, sizes: Estimator, scratch: Scratch, rule: Callable[[Rows], int]
) -> tuple[list[Step], dict[sympy.Symbol, int]]:
    """Return the steps, and bounds on new sizes. `rule` gives the rows of a chunk, or 0 for all."""
    stores = [_scattered(nest) or store for store in nest.stores]
    nest = Nest(tuple(stores), nest.parallel)
    rows = _divisible_rows(nest, sizes)
    if not rows or not (step := rule(rows)):
        return [(each, None) for each in _Cutter(sizes, scratch).steps(stores)], {}

    var, number = rows.var, len(scratch.lengths)
    start = sympy.Symbol(f"row{number}", integer=True, nonnegative=True)
    width = sympy.Symbol(f"rows{number}", integer=True, positive=True)
    is_even = step == 1 or (is_static(var.extent) and var.extent % step == 0)
    loop = Loop(start, var.extent, step=step, width=None if is_even else width)
    shift = Shifter({var: Var(loop.width or step, var.name)}, start)
    cutter = _Cutter(sizes.including({width: step}), scratch)
    starts, additions, totals = list[Store](), list[Store](), dict[Expr, Expr]()
    for node in _crossing(nest, var):
        over = tuple(spanned(node, nest.variables))
        dtype = F64 if node.dtype.is_float and node.reducer.rounds else node.dtype
        buffer, index = scratch.dense("total", dtype, over)
        total = apply(combiner(node.reducer), load(buffer, index), shift.expr(node).to(dtype))
        starts.append(Store(buffer, index, identity(node.reducer, dtype), over))
        additions.append(Store(buffer, index, total, over))
        totals[node] = load(buffer, index).to(node.dtype)
    inside = [store.rewritten(shift) for store in stores if var in store.over]
    last = [s.rewritten(Rewriter(replaced=totals)) for s in stores if var not in s.over]
    steps: list[Step] = [(each, None) for each in cutter.steps(starts)]
    steps += [(each, loop) for each in cutter.steps([*additions, *inside])]
    return steps + [(each, None) for each in cutter.steps(last)], {width: step}


def _scattered(nest: Nest) -> Store | None:
    """Return a store that writes values straight to their places, if that is all the nest does."""
    store, *others = nest.stores
    node = store.value
    if others or nest.updated_in_place or not isinstance(node, Arranged):
        return None
    along = next(iter(node.at.free), None)
    is_whole = node.reducer is PLACED and along and node.at is along.index and _is_full(node)
    if not (along and is_whole and along.extent == node.length.offset):
        return None
    if store.mode is not StoreMode.ONCE or set(store.over) - node.rows != {along}:
        return None
    index = store.index.substitute({along: node.args[1].as_index(along.extent)})
    over = (*(var for var in store.over if var is not along), *node.over)
    return Store(store.buffer, index, node.args[0], over)


def _is_full(node: Arranged) -> bool:
    return bool(product(var.extent for var in node.over) == node.length.offset)


def _crossing(nest: Nest, var: Var) -> list[Reduce]:
    return [node for node in nest.reductions if var in node.over]


def _keeps_order(nest: Nest, var: Var) -> bool:
    """Return whether chunks along `var` leave each scan whole, and the last write the last."""
    races = any(s.mode is StoreMode.LAST_WINS and s.over[:1] != (var,) for s in nest.stores)
    return not (var.limit or var in nest.scanned or races)


def _divisible_rows(nest: Nest, sizes: Estimator) -> Rows | None:
    """Find the longest axis along which no row needs another, but to add up results at the end."""
    arranged = {node.row: node for node in nest.nodes if isinstance(node, Arranged)}.values()
    shared = [var for var in nest.variables if all(var in node.rows for node in arranged)]
    for var in sorted(shared if arranged else (), key=sizes.extent, reverse=True):
        crossing = _crossing(nest, var)
        roots = [x for store in nest.stores if var in store.over for x in store.operands]
        inside = postorder([*roots, *(arg for node in crossing for arg in node.args)])
        adds_up = all(node.reducer.prim and not node.fixed_order for node in crossing)
        if adds_up and set(crossing).isdisjoint(inside) and _keeps_order(nest, var):
            size = lambda x: sizes.points(x.rows - {var}) * sizes.size(x.length.offset)
            held = sum(size(node) * node.dtype.itemsize for node in arranged)
            reused = (sizes.points(i.free) * 4 for _, i in nest.accesses if var not in i.free)
            return Rows(var, max(held, 1), max(reused, default=0))
    return None


class _Cutter:
    def __init__(self, sizes: Estimator, scratch: Scratch) -> None:
        self._sizes, self._scratch = sizes, scratch

    def steps(self, stores: list[Store]) -> list[Nest | Sorting]:
        nest, steps = Nest(tuple(stores), ()), list[Nest | Sorting]()
        self._order, self._largest = nest.variables, 0
        while found := [node for node in nest.nodes if isinstance(node, Arranged)]:
            nest = self._without(found[0], nest, steps)
        # An input is overwritten only once all else has read it.
        is_input = lambda x: x.buffer in nest.updated_in_place - self._scratch.lengths.keys()
        last = sorted(by_loops(nest.stores), key=lambda group: any(map(is_input, group)))
        return self._with_values_shared([*steps, *map(self._nest, last)])

    def _without(self, first: Arranged, nest: Nest, steps: list[Nest | Sorting]) -> Nest:
        """Add the steps that arrange a row in memory, and return the nest that reads it there."""
        rows = tuple(var for var in self._order if var in first.rows)
        over, length, whole = first.over, first.length.offset, first.row
        self._largest = max(self._largest, self._sizes.points((*rows, *over)))
        every = Var(length, "place")
        buffer, each = self._scratch.dense(first.reducer.name, first.dtype, (*rows, every))
        row = row_number(rows) * length
        is_read = lambda node: isinstance(node, Arranged) and node.row == whole
        family = [x for x in nest.nodes if isinstance(x, Arranged) and is_read(x)]
        inside = lambda at: less(-1, at) & less(at, length)
        reading = lambda x: load(buffer, row + x.at, inside(x.at)) if is_read(x) else x
        nest = nest.rewritten(Rewriter(after=reading))
        if first.reducer is PLACED:
            zeros = Store(buffer, each, const(0, first.dtype), (*rows, every))
            steps += [] if _is_full(first) else [self._nest([zeros])]
            index = row + first.args[1].as_index(length)
            steps.append(self._nest([Store(buffer, index, first.args[0], (*rows, *over))]))
            return nest
        stores = [Store(buffer, row + row_number(over), first.args[0], (*rows, *over))]
        siblings: dict[Expr, Expr] = {}  # reductions of the same terms share the pass over them
        for node in nest.reductions:
            if node.over == over and node.free == first.rows:
                parts = postorder([node])
                waits = any(isinstance(x, Arranged) for x in parts)
                waits |= any(isinstance(x, Load) and x.buffer == buffer for x in parts)
                if first.args[0] in parts and not waits:
                    siblings[node] = self._scratch.save(node, rows, stores)
        steps.append(Sorting(self._nest(stores), rows, over, _wanted(family, length)))
        return nest.rewritten(Rewriter(replaced=siblings))

    def _with_values_shared(self, steps: list[Nest | Sorting]) -> list[Nest | Sorting]:
        """Save the costly values that several steps need, which also gives them the same bits."""
        done: list[Nest | Sorting] = []
        while steps:
            later = {node for step in steps[1:] for node in _nest_of(step).nodes}
            first, costly = _nest_of(steps[0]), set[Expr]()
            for node in filter(later.__contains__, first.nodes):
                is_math = isinstance(node, Apply) and node.prim.is_math
                if is_math or isinstance(node, Reduce) or not costly.isdisjoint(node.operands):
                    costly.add(node)
            fits = lambda x: isinstance(x, Reduce) or self._sizes.points(x.free) <= self._largest
            saved = set(filter(fits, costly))
            roots = [x for store in first.stores for x in store.operands]
            used = [*roots, *(x for n in postorder(roots, saved.__contains__) for x in n.operands)]
            if not (values := [node for node in used if node in saved]):
                done.append(steps.pop(0))
                continue
            stores, loads = self._scratch.hoist(values[:1], self._order)
            new = Rewriter(replaced=loads)
            steps = [self._nest(stores), *(self._rewritten(step, new) for step in steps)]
        return done

    def _rewritten(self, step: Nest | Sorting, new: Rewriter) -> Nest | Sorting:
        nest = self._nest([store.rewritten(new) for store in _nest_of(step).stores])
        return step._replace(fill=nest) if isinstance(step, Sorting) else nest

    def _nest(self, stores: Sequence[Store]) -> Nest:
        """Return a nest whose parallel axes are those that all of its costly values have."""
        nest = Nest(tuple(replace(store, over=looped(store.over)) for store in stores), ())
        work = {x: self._sizes.work([x]) for x in nest.reductions}
        major = [node for node in work if work[node] * _MINOR >= max(work.values())]
        widest = max((store.over for store in nest.stores), key=self._sizes.points)
        parallel = (v for v in widest if all(v in x.free for x in major))
        return Nest(nest.stores, tuple(var for var in parallel if var not in nest.scanned))


def _nest_of(step: Nest | Sorting) -> Nest:
    return step.fill if isinstance(step, Sorting) else step


def _wanted(family: Sequence[Arranged], length: Size) -> tuple[Size, Size]:
    """Return a range of ranks that holds all that are read."""
    bounds = [node.at.bounds() or (0, length - 1) for node in family]
    lows, stops = {low for low, _ in bounds}, {normal(high + 1) for _, high in bounds}
    is_known = lambda ends: len(ends) == 1 or all(map(is_static, ends))
    return min(lows) if is_known(lows) else 0, max(stops) if is_known(stops) else length
