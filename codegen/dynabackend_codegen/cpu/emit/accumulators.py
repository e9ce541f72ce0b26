"""Accumulates reductions in registers: any row of the table, and faster ways for some rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from dynabackend_codegen.cpu.dots import DotInstruction, dot_instructions
from dynabackend_codegen.cpu.emit.axes import Integers
from dynabackend_codegen.cpu.emit.builder import Builder, Value, Variable, constant
from dynabackend_codegen.cpu.emit.instructions import Instructions
from dynabackend_codegen.cpu.emit.math import EXP_OF_GAP
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.schedule.summation import Summation
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dots import BIASED_I8_DOT
from dynabackend_codegen.ir.dtypes import I32
from dynabackend_codegen.ir.expr import Const, Reduce, position
from dynabackend_codegen.ir.state import combiner

State = tuple[Value, ...]
Item = TypeVar("Item")


class Term(NamedTuple):
    args: tuple[Value, ...]
    valid: Value | None  # None if it counts in every lane


class Tools(NamedTuple):
    builder: Builder
    instructions: Instructions
    integers: Integers
    host: Host


def accumulator_for(node: Reduce, lanes: int, summation: Summation, tools: Tools) -> Accumulator:
    rising = reducers.OF_RISING_POSITIONS.get(node.reducer)
    if rising and len(node.over) == 1 and node.args[1] is position(node.over[0].index):
        node = Reduce(rising, node.over, node.args, node.fixed_order, node.pick)
    if node.reducer.is_running_max:
        return _RunningMax(node, lanes, tools)
    if node.reducer.rescaled_by:
        return _ExpSum(node, lanes, tools, summation)
    if summation.block:
        return _BlockedSum(node, lanes, tools, summation)
    return (Accumulator if node.reducer.prim else TableAccumulator)(node, lanes, tools)


def _pairwise(combine: Callable[[Item, Item], Item], items: Sequence[Item]) -> Item:
    if len(items) == 1:
        return items[0]
    middle = len(items) // 2
    return combine(_pairwise(combine, items[:middle]), _pairwise(combine, items[middle:]))


class Accumulator:
    """Accumulates a reducer whose state is one value, which a primitive combines."""

    follows_maximum = False  # the state starts with the running maximum of the first argument

    def __init__(self, node: Reduce, lanes: int, tools: Tools) -> None:
        self.node = node
        self.lanes = lanes
        dots = dot_instructions(tools.host).values()
        self.dot = next((each for each in dots if each.row is node.reducer), None)
        self.dtype = node.dtype if self.dot else node.args[0].dtype
        self.builder = tools.builder
        self.instructions = tools.instructions
        self.op = tools.instructions.one
        self.has_fma = tools.host.has_fma
        known = (x for x in node.initial if isinstance(x, Const))
        self.initial = tuple(constant(x.value, x.dtype, lanes) for x in known)
        self.neutral = self.initial[0]

    def start(self) -> State:
        return self.initial

    def update(self, state: State, terms: Sequence[Term]) -> State:
        if len(terms) == 1 or self.node.fixed_order:
            return self._in_order(state[0], terms), *state[1:]
        return self.combine(state[0], self.total(terms)), *state[1:]

    def unrolled(self, terms: Sequence[Term]) -> Value:
        """The whole result, from all terms at once, in their order."""
        if type(self) is not Accumulator:
            return self.result(self.flush(self.update(self.start(), terms)), across_lanes=False)
        is_sum = self.dtype.is_float and self.node.reducer in (reducers.SUM, reducers.DOT)
        if is_sum and not _is_never_minus_zero(self.node):
            return self._in_order(self.neutral, terms)
        return self._in_order(self._single(terms[0].args), terms[1:])

    def total(self, terms: Sequence[Term]) -> Value:
        """The reduction of the terms alone, with short chains of dependent instructions."""
        single = lambda term: self._only_where(term, self._single(term.args), self.neutral)
        if len(terms[0].args) == 2:
            return self._in_order(single(terms[0]), terms[1:])
        return _pairwise(self.combine, [*map(single, terms)])

    def _in_order(self, total: Value, terms: Sequence[Term]) -> Value:
        for term in terms:
            total = self._only_where(term, self.absorb(total, term.args), total)
        return total

    def combine(self, a: Value, b: Value) -> Value:
        return self.op(combiner(self.node.reducer), a, b)

    def _single(self, args: tuple[Value, ...]) -> Value:
        if self.dot:
            return self.absorb(self.neutral, args)
        return self.op(prims.MUL, *args) if len(args) == 2 else args[0]

    def absorb(self, total: Value, args: tuple[Value, ...]) -> Value:
        if self.dot:
            return _dot_of_words(self.builder, self.dot, total, *args)
        if len(args) == 2 and self.has_fma and self.dtype.is_float:
            return self.op(prims.FMA, *args, total)
        return self.combine(total, self._single(args))

    def _only_where(self, term: Term, value: Value, otherwise: Value) -> Value:
        return value if term.valid is None else self.op(prims.SELECT, term.valid, value, otherwise)

    def flush(self, state: State) -> State:
        return state

    def merge(self, a: State, b: State) -> State:
        return (self.combine(a[0], b[0]),)

    def settle(self, state: State) -> State:
        """The state as `merge` takes it, with the result last."""
        return state

    def result(self, state: State, across_lanes: bool) -> Value:
        state = self.settle(state)
        while across_lanes and state[0].lanes > 1:
            half = state[0].lanes // 2
            low, high = (
                tuple(self.builder.shuffle(v, v, range(first, first + half)) for v in state)
                for first in (0, half)
            )
            state = self.merge(low, high)
        return self.finish(state)

    def finish(self, state: State) -> Value:
        return state[-1]._replace(dtype=self.node.dtype)


def _dot_of_words(builder: Builder, dot: DotInstruction, *operands: Value) -> Value:
    """Add the products of two words to a total. With fewer lanes, they get the same bits."""
    lanes, width = max(x.lanes for x in operands), dot.vector_bits // 32
    total, a, b = (builder.repeated(x, width) for x in operands)
    if dot.row is BIASED_I8_DOT:  # the instruction takes these bytes as unsigned
        a = builder.binary("xor", a, constant(0x80808080, I32))
    a, b = (builder.pure(f"bitcast {x} to {dot.types[1]}", None, width, [x]) for x in (a, b))
    builder.module.declarations[dot.intrinsic] = dot.declaration
    total = builder.pure(dot.call(total.ref, a.ref, b.ref), total.dtype, width, [total, a, b])
    return total if lanes == width else builder.shuffle(total, total, range(lanes))


class TableAccumulator(Accumulator):
    """Accumulates any reducer by its row of the table alone."""

    def update_seldom(self, variables: Sequence[Variable], terms: Sequence[Term]) -> None:
        """Take each term behind a branch, for a reducer that most terms leave as it is."""
        for term in terms:
            state = tuple(variable.get() for variable in variables)
            (changes,) = self.instructions.evaluate(self.node.flat.may_change, (*state, *term.args))
            changes = changes if term.valid is None else self.op(prims.AND, changes, term.valid)
            with self.builder.when(self.builder.any_lane(changes), rarely=True):
                state = self.update(tuple(variable.get() for variable in variables), [term])
                for variable, value in zip(variables, state, strict=True):
                    variable.set(value)

    def update(self, state: State, terms: Sequence[Term]) -> State:
        for term in terms:
            merged = self.instructions.evaluate(self.node.flat.step, (*state, *term.args))
            state = tuple(self._only_where(term, *pair) for pair in zip(merged, state, strict=True))
        return state

    def merge(self, a: State, b: State) -> State:
        return self.instructions.evaluate(self.node.flat.combine, (*a, *b))

    def finish(self, state: State) -> Value:
        return self.instructions.evaluate(self.node.flat.picker(self.node.pick), state)[0]


def _is_never_minus_zero(node: Reduce) -> bool:
    """A sum starts from +0, which changes nothing but a first term of -0."""

    term = node.reducer.lift(*node.args)[0]
    is_square = term.applies(prims.MUL) and term.operands[0] is term.operands[1]
    return is_square or term.applies(prims.ABS, prims.EXP)


class _BlockedSum(Accumulator):
    """State: the current block, the total of earlier ones, and what that total lost."""

    def __init__(self, node: Reduce, lanes: int, tools: Tools, summation: Summation) -> None:
        super().__init__(node, lanes, tools)
        self._compensates = summation.compensates

    def start(self) -> State:
        return (self.neutral,) * (3 if self._compensates else 2)

    def flush(self, state: State) -> State:
        block, total, *lost = state
        grown = self.op(prims.ADD, total, block)
        if lost:
            taken = self.op(prims.SUB, grown, total)
            kept = self.op(prims.SUB, total, self.op(prims.SUB, grown, taken))
            error = self.op(prims.ADD, kept, self.op(prims.SUB, block, taken))
            lost = [self.op(prims.ADD, lost[0], error)]
        return (self.neutral, grown, *lost)

    def settle(self, state: State) -> State:
        _, total, *lost = state
        if not lost:
            return (total,)
        # An infinite total leaves NaN in what was lost.
        is_number = self.op(prims.EQ, lost[0], lost[0])
        return (self.op(prims.SELECT, is_number, self.op(prims.ADD, total, lost[0]), total),)


class _RunningMax(Accumulator):
    follows_maximum = True

    def combine(self, a: Value, b: Value) -> Value:
        """The larger, or `a` if `b` is NaN."""
        return self.op(prims.SELECT, self.op(prims.LT, a, b), b, a)

    def update(self, state: State, terms: Sequence[Term]) -> State:
        maximum = state[0]
        for term in terms:
            maximum = self._only_where(term, self.combine(maximum, term.args[0]), maximum)
        limit = constant(self.dtype.largest_finite, self.dtype)
        return (self.op(prims.SELECT, self.op(prims.LT, maximum, limit), maximum, limit),)


class _ExpSum(_RunningMax):
    """The state is the maximum, the block's sum under it, the last flush's maximum, and a total."""

    def __init__(self, node: Reduce, lanes: int, tools: Tools, summation: Summation) -> None:
        super().__init__(node, lanes, tools)
        self._seldom_rises = summation.skips_rescaling
        self._zero = self.initial[1]
        plain = Reduce(reducers.SUM, node.over, node.args[:1], True)
        self._sum = _BlockedSum(plain, lanes, tools, summation)

    def start(self) -> State:
        block, *totals = self._sum.start()
        return self.neutral, block, self.neutral, *totals

    def _shrink(self, logits: Sequence[Value], maximum: Value) -> list[Value]:
        gaps = self.instructions.apply(prims.SUB, self.dtype, [(x, maximum) for x in logits])
        return self.instructions.apply(EXP_OF_GAP, self.dtype, [(gap,) for gap in gaps])

    def update(self, state: State, terms: Sequence[Term]) -> State:
        (maximum,) = super().update(state, terms)
        logits = [term.args[0] for term in terms]
        if self._seldom_rises:
            scale = self.builder.patched(
                constant(1, self.dtype, maximum.lanes),
                self.builder.any_lane(self.op(prims.LT, state[0], maximum)),
                lambda: self._shrink([state[0]], maximum)[0],
                "shrinking",
            )
            weights = self._shrink(logits, maximum)
        else:
            scale, *weights = self._shrink([state[0], *logits], maximum)
        products = [
            Term((weight,) if factor.known == 1 else (weight, factor), valid)
            for ((_, factor), valid), weight in zip(terms, weights, strict=True)
        ]
        if len(terms) == 1 or self.node.fixed_order:
            (total,) = self._sum.update((self.op(prims.MUL, state[1], scale),), products)
        else:  # added one by one, small terms would all be lost after a dominant one
            total = self._sum.absorb(self._sum.total(products), (state[1], scale))
        return (maximum, total, *state[2:])

    def flush(self, state: State) -> State:
        maximum, block, earlier, *totals = state
        (scale,) = self._shrink([earlier], maximum)
        _, *totals = self._sum.flush((block, *(self.op(prims.MUL, v, scale) for v in totals)))
        return (maximum, self._zero, maximum, *totals)

    def result(self, state: State, across_lanes: bool) -> Value:
        maximum, (total,) = state[0], self._sum.settle(state[2:])
        if across_lanes:
            overall = super().result((maximum,), across_lanes)
            total = self.op(prims.MUL, total, self._shrink([maximum], overall)[0])
        return self._sum.result((total, total), across_lanes)
