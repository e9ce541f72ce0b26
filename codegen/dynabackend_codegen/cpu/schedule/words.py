"""Regroups the terms of narrow products into 32-bit words, for the host's dot instructions.

The steps that follow see a product with a half or a quarter as many terms, and block, pack and
tile it like any other. Terms that do not fill a word are added to the result.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace

import sympy

from dynabackend_codegen.cost.access import contiguous_variable
from dynabackend_codegen.cpu.dots import dot_instructions
from dynabackend_codegen.cpu.schedule.mapping import SHORT_EXTENT
from dynabackend_codegen.cpu.schedule.setting import Setting
from dynabackend_codegen.cpu.schedule.stage import Stage
from dynabackend_codegen.ir import dots, prims
from dynabackend_codegen.ir.dots import (
    CHECKED_REUSE,
    NARROW_DOT,
    NARROW_TYPES,
    Words,
    terms_in_a_word,
)
from dynabackend_codegen.ir.dtypes import BF16, F32, I32
from dynabackend_codegen.ir.expr import (
    TRUE,
    Apply,
    Check,
    Expr,
    Load,
    Reduce,
    apply,
    bitcast,
    const,
    less,
    load,
    loops_of,
    where,
)
from dynabackend_codegen.ir.index import Index, Var, as_index, in_order
from dynabackend_codegen.ir.reducers import DOT, MAX, MIN
from dynabackend_codegen.ir.sizes import block_count, exact_quotient, is_static, normal
from dynabackend_codegen.ir.state import combiner, folded, identity
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.staging.names import label
from dynabackend_codegen.staging.softmax import unwidened

_FEWEST_TERMS = 32
_LEAST_SAFE_BITS = 127 - 48 << 23  # products of numbers above 2**-48 never sum to a subnormal
_GATHERING = 8  # how much dearer a word is to make from terms that no vector finds side by side


def in_words(stage: Stage, setting: Setting) -> Stage:
    """Return the stage with each narrow product as one of words, or else as a plain one."""
    if not any(x.reducer is NARROW_DOT for x in stage.nest.reductions):
        return stage
    regrouper = _Regrouper(stage, setting)
    nest, skipping = stage.nest.rewritten(Rewriter(after=regrouper.regrouped)), stage.skipping
    if skipping and (shared := regrouper.shared.get(skipping.var)):
        shift = shared.count.bit_length() - 1
        start, stop = skipping.start >> shift, (skipping.stop + (shared.count - 1)) >> shift
        skipping = replace(skipping, var=shared.word, start=start, stop=stop)
    return replace(stage, nest=nest, skipping=skipping)


def checked_form(stage: Stage, setting: Setting) -> tuple[Stage, Expr] | None:
    """Return a fused stage with narrow products for plain ones, and a test that they lose nothing.

    Attention takes this way, since eager's keeps the subnormal numbers that the instructions drop.
    """
    nest, points = stage.nest, setting.sizes.points
    totals = nest.reductions
    if not (setting.machine.products(BF16).dots and totals[1:]) or stage.outer_axis or nest.ragged:
        return None

    def factors(node: Expr) -> list[Expr]:
        """Return what must be tested of a product that could be narrow."""
        if not (isinstance(node, Reduce) and node.reducer is DOT) or node.fixed_order:
            return []
        found = [x for x in node.args if not _is_softmax_weight(x)]
        pays = all(points(loops_of(node) - x.free) >= CHECKED_REUSE for x in found)
        is_narrow = all(unwidened(x).dtype is BF16 and x.dtype is F32 for x in node.args)
        return found if is_narrow and pays and points(node.over) >= _FEWEST_TERMS else []

    def narrowed(node: Expr) -> Expr:
        if isinstance(node, Reduce) and factors(node):
            return Reduce(NARROW_DOT, node.over, node.args, False)
        return node

    def least(factor: Expr) -> Expr:
        """The bits of its least magnitude, less 1. So zeros wrap around to the greatest."""
        loads = [x.index for x in postorder([factor]) if isinstance(x, Load)]
        step = lambda var: max((setting.sizes.size(x.stride(var) or 0) for x in loads), default=0)
        own = {v: Var(v.extent, f"{v}t") for v in sorted(in_order(factor.free), key=step)[::-1]}
        factor = Rewriter({old: new.index for old, new in own.items()}).expr(factor)
        return Reduce(MIN, tuple(own.values()), (bitcast(factor, I32) - 1 & I32.highest,), False)

    leasts = [*map(least, dict.fromkeys(x for node in totals for x in factors(node)))]
    if not leasts or not setting.choices.flag(f"{stage.name}.checks", True):
        return None
    is_safe = functools.reduce(operator.and_, (x >= _LEAST_SAFE_BITS for x in leasts))
    return replace(stage, nest=nest.rewritten(Rewriter(after=narrowed))), is_safe


def _is_softmax_weight(factor: Expr) -> bool:
    """Return whether it is an exponential less its maximum, beside which a subnormal is nothing."""
    match unwidened(factor):
        case Apply(prims.CAST, (Apply(prims.EXP, (Apply(prims.SUB, (logit, top)),)),)):
            return any(
                isinstance(x, Reduce) and x.reducer is MAX and x.args == (logit,)
                for x in postorder([top])
            )
    return False


@dataclass(frozen=True)
class _Grouping:
    """Each step of `word` stands for `count` steps of `var`."""

    var: Var
    word: Var
    count: int
    end: Index | None = None  # if it is given, the last word is filled up with zeros from there
    is_adjacent: bool = True  # or else they lie in equal stretches of its range, one in each

    @staticmethod
    def of(var: Var, count: int, fills: bool) -> _Grouping:
        words = exact_quotient(var.extent, count)
        if var.limit or (fills and not words):
            limit = var.limit and (var.limit + (count - 1)) // count
            word = Var(block_count(var.extent, count), f"{var}w", limit)
            return _Grouping(var, word, count, var.limit or as_index(var.extent))
        words = words or block_count(var.extent - count + 1, count)
        return _Grouping(var, Var(words, f"{var}w"), count)

    def at(self, value: Expr, place: Index, mask: Expr = TRUE) -> Expr:
        def masked(node: Expr) -> Expr:
            if isinstance(node, Load):
                return load(node.buffer, node.index, node.mask & mask)
            return node

        same = {x: x for x in postorder([value]) if self.var not in x.free}
        return Rewriter({self.var: place}, masked, replaced=same).expr(value)

    def terms(self, value: Expr) -> list[Expr]:
        step, gap = (self.count, 1) if self.is_adjacent else (1, self.word.extent)
        places = [self.word.index * step + n * gap for n in range(self.count)]
        masks = [less(x, self.end) if self.end and x is not places[0] else TRUE for x in places]
        return [where(on, self.at(value, x, on), 0) for x, on in zip(places, masks, strict=True)]

    @property
    def rest(self) -> list[tuple[Index, Expr]]:
        """The steps that may be left after the last word, each with whether it is."""
        left = normal(self.var.extent - self.word.extent * self.count)
        count = 0 if self.end else left if is_static(left) else self.count - 1
        places = (as_index(self.word.extent * self.count + n) for n in range(count))
        return [(place, less(place, self.var.extent)) for place in places]

    def over(self, node: Reduce) -> tuple[Var, ...]:
        others = (self.word if var is self.var else var for var in node.over)
        return tuple(var for var in others if var.extent != 1 or len(node.over) == 1)

    def completed(self, total: Expr, node: Reduce) -> Expr:
        """Return the result of `node`, given that of the terms in its words."""
        for place, exists in self.rest:
            (term,) = node.flat.lift(*(self.at(x, place, exists) for x in node.args))
            term = where(exists, term, identity(node.reducer, node.dtype))
            total = apply(combiner(node.reducer), total, term)
        return total


class _Regrouper:
    def __init__(self, stage: Stage, setting: Setting) -> None:
        self.stage, self.setting = stage, setting
        self.instructions = dot_instructions(setting.host)
        self.groupings = functools.cache(_Grouping.of)  # so that siblings still share their loop
        # Where a factor comes from reductions, as attention's weights do from its scores, all that
        # read those are regrouped alike. Each score is then computed once.
        self.shared: dict[Var, _Grouping] = {}
        for node in filter(self._is_narrow, filter(dots.is_dot, stage.nest.nodes)):
            if node.dtype is F32 and self._can_share(node, node.over[0]):
                self.shared[node.over[0]] = self.groupings(
                    node.over[0], terms_in_a_word(BF16), False
                )

    def _is_narrow(self, node: Reduce) -> bool:
        return (
            node.reducer is NARROW_DOT
            and NARROW_TYPES[node.dtype] in self.instructions
            and not (node.fixed_order and node.dtype.is_float)
            and not (self.stage.product_lane or self.stage.outer_axis in node.over)
            and not any(isinstance(x, Check) for x in postorder(node.args))
            and bool(node.over)
            and all(var.values or not var.limit for var in node.over)
        )

    def _can_share(self, node: Reduce, var: Var) -> bool:
        nest, nested = self.stage.nest, _nested(node, var)
        readers = [x for x in nest.reductions if var in x.over]
        batch = node.args[0].free & node.args[1].free
        inside = postorder(x for x in node.args if not nested.isdisjoint(postorder([x])))
        loads = (x for x in inside if isinstance(x, Load) and not x.free <= batch)
        return (
            bool(nested)
            and not any(var in store.over for store in nest.stores)
            and all(x.over == (var,) and x.reducer.prim and not x.fixed_order for x in readers)
            and not any(x.index.stride(var) == 1 for x in loads)  # they would be gathered
            and self.setting.choices.flag(f"words.shared.{var}", True)
        )

    def regrouped(self, node: Expr) -> Expr:
        if not isinstance(node, Reduce):
            return node
        shared = self.shared.get(node.over[0]) if node.over else None
        if self._is_narrow(node):
            grouping = shared if shared and node.dtype is F32 else self._grouping(node)
            if grouping:
                return grouping.completed(self._word_dot(node, grouping), node)
        if node.reducer is NARROW_DOT:
            node = Reduce(DOT, node.over, node.args, node.fixed_order)
        if not (shared and _nested(node, shared.var)):
            return node
        terms = zip(*map(shared.terms, node.args), strict=True)
        term = folded(node.reducer, (node.flat.lift(*args)[0] for args in terms))
        total = Reduce(node.reducer.merged_by or node.reducer, (shared.word,), (term,), False)
        return shared.completed(total, node)

    def _grouping(self, node: Reduce) -> _Grouping | None:
        """Return the grouping whose words are the cheapest to come by, if there is any."""
        skipping, count = self.stage.skipping, terms_in_a_word(NARROW_TYPES[node.dtype])
        if any(_nested(node, var) or (skipping and var is skipping.var) for var in node.over):
            return None
        long = (var for var in node.over if not is_static(var.extent) or var.extent >= count)
        # Among several loops, the steps that one of them leaves would need loops of their own.
        found = [self.groupings(var, count, len(node.over) > 1) for var in long]
        found = [each for each in found if not each.end] or found
        found += [replace(each, is_adjacent=False) for each in found if not each.var.limit]
        found.sort(key=lambda each: sum(self._cost(self._word(x, each)) for x in node.args))
        # For a few rows, it does not pay to interleave the terms of the other factor.
        points = self.setting.sizes.points
        large = max(node.args, key=lambda x: points(x.free))
        is_across = not any(
            isinstance(x, Load) and contiguous_variable(x.index) in node.over
            for x in postorder([large])
        )
        has_few_rows = points(node.free - large.free) <= SHORT_EXTENT
        is_idle = is_across and node.dtype.is_float and has_few_rows
        numbers = lambda: [*range(len(found)), None]
        number = self.setting.choices.take(f"words.{label(node)}", numbers()[-is_idle], numbers)
        return None if number is None else found[number]

    def _cost(self, word: Expr) -> float:
        loads = (x for x in postorder([word]) if isinstance(x, Load) and x is not word)
        points = self.setting.sizes.points
        return sum(
            points(x.free) * (1 if contiguous_variable(x.index) else _GATHERING) for x in loads
        )

    def _word(self, factor: Expr, grouping: _Grouping) -> Expr:
        """Return a factor's words: as they are in memory, or else put together."""
        terms = grouping.terms(factor)
        match terms[0]:
            case Apply(prims.CAST, (Load(buffer, index, mask),)) if (
                buffer.dtype is NARROW_TYPES[factor.dtype]
                and buffer not in self.stage.nest.updated_in_place
                and all(x.operands == (Load(buffer, index + n, mask),) for n, x in enumerate(terms))
            ):
                share = sympy.Rational(1, grouping.count)
                return Load(Words(buffer.name, I32, buffer), index * share, mask)
        return dots.word_of(terms)

    def _word_dot(self, node: Reduce, grouping: _Grouping) -> Expr:
        row, over = self.instructions[NARROW_TYPES[node.dtype]].row, grouping.over(node)
        words = [self._word(factor, grouping) for factor in node.args]
        if row is not dots.BIASED_I8_DOT:
            return Reduce(row, over, tuple(words), False)
        # The bias adds a multiple of the other factor's sum, so that had best be the smaller one.
        small, large = sorted(words, key=lambda x: self.setting.sizes.points(x.free))
        total, excess = (Reduce(row, over, (x, small), False) for x in (large, const(0, I32)))
        return total - excess


def _nested(node: Reduce, var: Var) -> set[Expr]:
    """Return the reductions within `node` that have a result for each step of `var`."""
    return {x for x in postorder(node.args) if isinstance(x, Reduce) and var in x.free}
