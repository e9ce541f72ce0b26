"""Turns the tensors around small matrices into tables, so that they fuse as scalar code would.

Factorisations are tables from the start, and so are batches of tiny products here. What reads a
table must know the place of each element in its group, and so has its loops over that written out.
What a table reads is then read at fixed places, and becomes a table in turn.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeGuard

from dynabackend.graph.graph import Graph, sources_of
from dynabackend.graph.tables import Entries, Table
from dynabackend.graph.values import Assembled, Computed, Read, Tensor
from dynabackend.ops.registry import Context
from dynabackend.planning.analysis import Analysis
from dynabackend.planning.contraction import Contraction
from dynabackend.planning.costs import LARGEST_UNROLLED_REGION, is_short, points
from dynabackend_codegen.ir import expr as ir
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import Expr, Reduce
from dynabackend_codegen.ir.index import Index, Var, as_index
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.sizes import Size, exact_quotient, is_static
from dynabackend_codegen.ir.state import combiner, folded, identity
from dynabackend_codegen.ir.traversal import Rewriter

_LONGEST_PERIOD = 64
_LARGEST_GROUP = 144
_FEWEST_PRODUCTS = 64  # with fewer, the lanes are better spent within each matrix
_MOST_ORDERED_TERMS = 32  # every target adds so many terms of fixed order one after another
_PLAIN = (ir.Apply, ir.Argument, ir.Check, ir.Const, ir.IsNegative, ir.Position, Read)

Periods = dict[Var, int]


def unroll_small_matrices(graph: Graph, analysis: Analysis, context: Context) -> None:
    """Redefine tensors as tables of the same values."""
    if any(x.table or _tiny_product(x) for x in analysis.tensors):
        _Unroller(graph, analysis, context).run()


def _tiny_product(tensor: Tensor) -> Contraction | None:
    found = Contraction.of(tensor)
    if found is None or found.is_convolution:
        return None
    is_tiny = all(map(is_short, (found.own(0), found.own(1), found.total.over)))
    return found if is_tiny and tensor.env.estimate(found.sizes[0]) >= _FEWEST_PRODUCTS else None


class _Unroller:
    def __init__(self, graph: Graph, analysis: Analysis, context: Context) -> None:
        self._context = context
        # A patch of an input is made in place, and a tiled product keeps its own kernel.
        fixed: set[Tensor] = {x.value for x in graph.mutations if isinstance(x.value, Assembled)}
        fixed |= analysis.gemms | analysis.unpacked
        plain = (x for x in analysis.tensors if type(x) in (Computed, Assembled) and x not in fixed)
        self._tensors = [x for x in plain if 0 not in x.shape and all(map(_is_plain, x.nodes))]
        self._unrolled: set[Tensor] = {x for x in self._tensors if x.table}
        self._following = set(self._unrolled)  # these, and what is made of them batch by batch
        self._has_changed = True

    def run(self) -> None:
        for found in filter(None, map(_tiny_product, self._tensors)):
            self._unroll(found.tensor, _whole([*found.own(0), *found.own(1), *found.total.over]))
        while self._has_changed:
            self._has_changed = False
            for tensor in self._tensors:
                self._follow_sources(tensor)
            demands: dict[Tensor, list[Read]] = {}
            for tensor in reversed(self._tensors):
                if tensor in demands:
                    self._follow_readers(tensor, demands[tensor])
                if tensor in self._unrolled and isinstance(tensor, Computed):
                    loops = _loops(tensor)
                    for read in (x for x in tensor.reads if is_short(loops - x.free)):
                        demands.setdefault(read.tensor, []).append(read)

    def _follow_sources(self, tensor: Tensor) -> None:
        """Write out the loops that would otherwise compute a group for each of its elements."""
        if self._following.isdisjoint(sources_of(tensor)) or not self._is_formula(tensor):
            return
        loops, periods, follows = _loops(tensor), Periods(), False
        for read in (x for x in tensor.reads if x.tensor in self._following):
            lacking, table = loops - read.free, read.tensor.table
            if not all(is_short([var]) for var in lacking):
                continue  # one group serves a batch of others, so it is best loaded
            follows = True
            for index, period in zip(read.at, table.periods, strict=True) if table else ():
                place = index % period
                for var, own in (_whole(lacking) | _fixing(place)).items():
                    periods[var] = math.lcm(periods.get(var, 1), own)
        if follows and (not periods or self._unroll(tensor, periods)):
            if all(is_short([var]) for node in tensor.reductions for var in node.over):
                self._following.add(tensor)
            else:
                self._following.discard(tensor)

    def _follow_readers(self, tensor: Tensor, reads: Sequence[Read]) -> None:
        """Make groups of the elements that tables read side by side."""
        if not self._is_formula(tensor):
            return
        terms = [var for node in tensor.reductions for var in node.over]
        if all(is_short([var]) for var in terms):
            periods = _whole(terms)
            for dim, var in enumerate(tensor.over):
                periods[var] = _period({read.at[dim] for read in reads}, var.extent)
            self._unroll(tensor, periods)

    def _is_formula(self, tensor: Tensor) -> TypeGuard[Computed]:
        if isinstance(tensor, Assembled):
            self._join(tensor)
        return isinstance(tensor, Computed)

    def _join(self, tensor: Assembled) -> None:
        """Make a table of writes that each cover some places of every group, as `stack`'s do."""
        writes, over = tensor.writes, [Var(size) for size in tensor.shape]
        if any(x.mode is not StoreMode.ONCE or any(i.values for i in x.at) for x in writes):
            return

        def is_batch(at: tuple[Index, ...], dim: int) -> bool:
            loops = at[dim].digits() or []
            is_whole = len(loops) == 1 and loops[0].extent == tensor.shape[dim]
            return is_whole and sum(loops[0] in index.free for index in at) == 1

        batch = [dim for dim in range(tensor.ndim) if all(is_batch(x.at, dim) for x in writes)]
        periods = tuple(1 if dim in batch else size for dim, size in enumerate(tensor.shape))
        if not all(map(is_static, periods)) or math.prod(periods) > _LONGEST_PERIOD:
            return
        entries: Entries = {}
        for write in writes:
            kept = {var: over[dim].index for dim in batch for var in write.at[dim].free}
            short = [var for var in write.over if var not in kept]
            if not all(is_static(var.extent) for var in short):
                return
            for steps in itertools.product(*(range(var.extent) for var in short)):
                new = Rewriter(kept | dict(zip(short, map(as_index, steps), strict=True)))
                place = tuple(new.index(index).offset for index in write.at)
                entries[place] = new.expr(write.value)
        if entries.keys() == set(itertools.product(*map(range, periods))):
            joined = Computed(tensor.env, tensor.type, over, entries[(0,) * tensor.ndim])
            joined.tabulate(Table(periods, entries))
            tensor.update = None
            tensor.become(joined)
            self._note(tensor)

    def _unroll(self, tensor: Computed, wanted: Mapping[Var, int]) -> bool:
        """Write out so many steps at a time of each variable, and return whether that could be."""
        old = tensor.table or Table(tensor.periods, {(0,) * tensor.ndim: tensor.body})
        pairs = zip(tensor.over, old.periods, strict=True)
        periods = tuple(math.lcm(period, wanted.get(var, 1)) for var, period in pairs)
        terms = {v: n for x in tensor.reductions for v in x.over if (n := wanted.get(v, 1)) > 1}
        copies = math.prod(periods) // len(old.entries) * math.prod(terms.values())
        if (
            any(exact_quotient(var.extent, n) is None for var, n in wanted.items())
            or max([*periods, *terms.values()], default=1) > _LONGEST_PERIOD
            or math.prod(periods) > _LARGEST_GROUP
            or copies * len(tensor.nodes) > 2 * LARGEST_UNROLLED_REGION
            or not all(_may_write_out(tensor, node, terms) for node in tensor.reductions)
        ):
            return False
        if copies > 1:
            outer = {var: Var(exact_quotient(var.extent, n)) for var, n in terms.items()}
            sums = Rewriter(after=functools.partial(self._written_out, tensor, terms, outer))

            @functools.cache
            def shifted(start: tuple[int, ...]) -> Rewriter:
                steps = zip(tensor.over, periods, start, strict=True)
                return Rewriter({var: var.index // n * n + first for var, n, first in steps})

            entries: Entries = {}
            for place in itertools.product(*map(range, periods)):
                within = tuple(n % period for n, period in zip(place, old.periods, strict=True))
                start = tuple(n - inner for n, inner in zip(place, within, strict=True))
                entries[place] = shifted(start).expr(sums.expr(old.entries[within]))
            tensor.tabulate(Table(periods, entries))
        if copies > 1 or tensor not in self._unrolled:
            self._note(tensor)
        return True

    def _note(self, tensor: Tensor) -> None:
        self._unrolled.add(tensor)
        self._following.add(tensor)
        self._has_changed = True

    def _written_out(
        self, tensor: Tensor, periods: Periods, outer: Mapping[Var, Var], node: Expr
    ) -> Expr:
        """Return a reduction with the steps of one period written out, in the order of a loop."""
        if not isinstance(node, Reduce) or not (split := [v for v in node.over if v in periods]):
            return node
        is_fixed = node.fixed_order or tensor.origin.replicated
        # A target with matrix units rounds each product in a short sum of fixed order.
        is_rounded = is_fixed and self._context.machine(tensor.device).matrix_units
        fuses = node.reducer is reducers.DOT and node.dtype.is_float and not is_rounded
        zero, combine = identity(node.reducer, node.dtype), combiner(node.reducer)
        parts: list[Expr] = []
        for steps in itertools.product(*(range(periods[var]) for var in split)):
            if not parts or not (steps[-1] or is_fixed):  # short chains lose less accuracy
                parts.append(zero)
            pairs = zip(split, steps, strict=True)
            new = Rewriter({var: outer[var].index * periods[var] + n for var, n in pairs})
            a, *b = map(new.expr, node.args)
            term = a * b[0] if b else a
            parts[-1] = ir.fma(a, b[0], parts[-1]) if fuses else ir.apply(combine, parts[-1], term)
        total, rest = folded(node.reducer, parts), ir.looped(outer.get(x, x) for x in node.over)
        return Reduce(node.reducer.merged_by or node.reducer, rest, (total,)) if rest else total


def _is_plain(node: Expr) -> bool:
    return not any(x.limit for x in node.over) if type(node) is Reduce else isinstance(node, _PLAIN)


def _may_write_out(tensor: Tensor, node: Reduce, periods: Periods) -> bool:
    if periods.keys().isdisjoint(node.over):
        return True
    is_whole = all(periods.get(var) == var.extent for var in node.over)
    keeps_order = is_whole and points(tensor.env, node.over) <= _MOST_ORDERED_TERMS
    is_fixed = node.fixed_order or tensor.origin.replicated
    return bool(node.reducer.prim) and (keeps_order or not is_fixed)


def _loops(tensor: Computed) -> set[Var]:
    """Return the variables that a tensor's formulas still range over."""
    kept = {var for var, n in zip(tensor.over, tensor.periods, strict=True) if var.extent != n}
    return kept.union(*(node.over for node in tensor.reductions))


def _whole(variables: Iterable[Var]) -> Periods:
    return {var: var.extent for var in variables}


def _fixing(place: Index) -> Periods:
    """Return the periods after which a place in a group repeats. A reshape gives it divisions."""
    found = Periods()
    for var in place.free:
        divisors = (x.divisor for x in place.quotients() if var in x.free and is_static(x.divisor))
        period = math.lcm(*divisors)
        if period == 1 or exact_quotient(var.extent, period) is None:
            period = var.extent if is_static(var.extent) else _LONGEST_PERIOD + 1
        found[var] = period
    return found


def _period(indices: set[Index], size: Size) -> int:
    """Return the longest period within which these indices have fixed places, and most of them."""
    for period in range(min(2 * len(indices) - 1, _LONGEST_PERIOD), 1, -1):
        if exact_quotient(size, period) is not None:
            places = {index % period for index in indices}
            if 2 * len(places) > period and not any(place.terms for place in places):
                return period
    return 1
