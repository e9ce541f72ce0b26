"""Emits top-k reductions. Each row keeps its best terms, unsorted, in a tile of slots.

Few blocks have a term that beats the worst that is kept. So the loop over blocks only finds each
row's best value, and an inner loop takes terms out, best first, for as long as any row gains.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from dynabackend_codegen.gpu.emit.accumulators import Accumulator, evaluate, reduced_axis
from dynabackend_codegen.gpu.emit.values import (
    ATOM,
    Value,
    call,
    constant,
    infix,
    reinterpret,
    typed,
)
from dynabackend_codegen.gpu.schedule.extents import power_of_two_above
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.expr import Expr, const
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.top_k import keeps_largest

Entries = tuple[Value, Value]  # keys, of which the largest is best, and positions


class Ranking(Accumulator):
    def start(self) -> None:
        writer, node = self._writer, self._node
        self._count, self._is_largest = len(node.initial) // 2, keeps_largest(node.reducer)
        self._types = keys, places = node.initial[0].dtype, node.initial[-1].dtype
        self._none = constant(keys.lowest, keys), constant(places.highest, places)
        self._rows = writer.stage.axes(node.free)
        self._slot = Var(power_of_two_above(max(self._count, 2)), "slot")
        if not self.loops:
            return
        # The slots take the place of the terms, so that a thread that has whole rows keeps them.
        is_private = self._axes[-1:] == self._rows[-1:]
        axes = (self._slot, *self._rows) if is_private else (*self._rows, self._slot)
        shape = ", ".join(writer.block_names.get(var) or str(var.extent) for var in axes)
        nones = map(typed, self._none, self._types)
        empty = [Value(f"tl.broadcast_to({none}, [{shape}])", axes) for none in nones]
        # A position tells which slot is the worst, so those of empty slots must differ too.
        slots = Value(f"tl.arange(0, {self._slot.extent})", (self._slot,)).along(axes)
        places_kept = infix(infix(empty[1], "-", Value("1")), "-", slots)
        self._kept = writer.assign("best_keys", empty[0]), writer.assign("best_at", places_kept)
        self._worst = self._assigned("worst", self._first(self._kept, [self._slot], is_best=False))

    def add(self) -> None:
        writer, node, dtype = self._writer, self._node, self._dtype
        value, place = (writer.values[arg] for arg in node.args)
        if not self.loops:
            key = self._term(self._key(value), self._types[0], self._types[0].lowest)
            self._terms = self._tiles(key, place)
            return
        nothing = (
            dtype.lowest if self._is_largest else math.nan if dtype.is_float else dtype.highest
        )
        values, places = self._tiles(self._term(value, dtype, nothing), place)
        best = writer.assign("best", self._extreme(values))
        is_due = writer.assign("is_due", self._in_any_row(self._may_enter(best)))
        with writer.block(f"while {is_due}"):
            along, axes = writer.stage.axes(node.over), self._axes
            tied = call("tl.where", self._is_best(values, best.along(axes)), places, self._none[1])
            entry = self._key(best), writer.assign("at", self._reduced("tl.min", tied, along))
            is_real = infix(entry[1], "!=", self._none[1])
            enters = writer.assign("enters", infix(self._beats_worst(entry), "&", is_real))
            self._replace_worst(entry, enters)
            is_taken = writer.assign("is_taken", infix(places, "==", entry[1].along(axes)))
            writer.update(values, call("tl.where", is_taken, constant(nothing, dtype), values))
            writer.update(places, call("tl.where", is_taken, self._none[1], places))
            writer.update(best, self._extreme(values))
            writer.update(is_due, self._in_any_row(infix(enters, "&", self._may_enter(best))))

    def finish(self) -> None:
        writer = self._writer
        if not self.loops:
            entries, along = self._terms, list(writer.stage.axes(self._node.over))
        else:
            (keys, places), along = self._kept, [self._slot]
            late = Value(str(self._types[1].highest - self._slot.extent))
            is_empty = infix(infix(keys, "==", self._none[0]), "&", infix(places, ">=", late))
            places = writer.assign("best_at", call("tl.where", is_empty, self._none[1], places))
            entries = keys, places
        ranks = [self._take_best(entries, along) for _ in range(self._count)]
        state = [(rank[side], self._types[side]) for side in (0, 1) for rank in ranks]
        for node in self.nodes:
            finish = node.flat.picker(node.pick)
            (writer.values[node],) = evaluate(finish, state, writer.aligned, writer.assign)

    def _assigned(self, stem: str, entries: Entries) -> Entries:
        assign = self._writer.assign
        return assign(f"{stem}_key", entries[0]), assign(f"{stem}_at", entries[1])

    def _tiles(self, values: Value, places: Value) -> Entries:
        """Return a block's terms as whole tiles, with no position past the end."""
        places = self._term(places, self._types[1], self._types[1].highest)
        first, second = (self._writer.broadcast(x, self._axes) for x in (values, places))
        return self._assigned("term", (first, second))

    def _evaluated(
        self, function: Callable[..., Sequence[Expr]], *args: tuple[Value, DType]
    ) -> Value:
        return evaluate(function, args, self._writer.aligned, self._writer.assign)[0]

    def _key(self, value: Value) -> Value:
        lift = lambda x: self._node.flat.lift(x, const(0, self._types[1]))[:1]
        return self._evaluated(lift, (value, self._dtype))

    def _may_enter(self, value: Value) -> Value:
        """Compare a value with the worst that is kept, without making a key of it."""
        count, place = self._count, const(0, self._types[1])
        test = lambda key, x: self._node.flat.may_change(*[key] * count, *[place] * count, x, place)
        return self._evaluated(test, (self._worst[0], self._types[0]), (value, self._dtype))

    def _extreme(self, values: Value) -> Value:
        """Return the best value of each row. NaN is the largest."""
        along = self._writer.stage.axes(self._node.over)
        if self._is_largest:
            return self._across_lanes(reducers.MAX, values)
        return self._reduced("tl.min", values, along)

    def _is_best(self, values: Value, best: Value) -> Value:
        if not self._dtype.is_float:
            return infix(values, "==", best)
        same = infix(reinterpret(values, self._types[0]), "==", reinterpret(best, self._types[0]))
        nan = values if self._is_largest else best
        return infix(same, "|", infix(nan, "!=", nan))

    def _in_any_row(self, condition: Value) -> Value:
        flags = Value(f"{condition.binding(ATOM)}.to(tl.int32)", condition.axes)
        return infix(self._reduced("tl.max", flags, condition.axes), ">", Value("0"))

    def _beats_worst(self, entry: Entries) -> Value:
        (key, place), (worst, worst_place) = entry, self._worst
        is_earlier = infix(infix(key, "==", worst), "&", infix(place, "<", worst_place))
        return infix(infix(key, ">", worst), "|", is_earlier)

    def _replace_worst(self, entry: Entries, enters: Value) -> None:
        writer, axes = self._writer, self._kept[1].axes
        is_worst = infix(self._kept[1], "==", self._worst[1].along(axes))
        replaces = writer.assign("replaces", infix(is_worst, "&", enters.along(axes)))
        for kept, new in zip(self._kept, entry, strict=True):
            writer.update(kept, call("tl.where", replaces, new.along(axes), kept))
        worst = self._first(self._kept, [self._slot], is_best=False)
        for old, new in zip(self._worst, worst, strict=True):
            writer.update(old, new)

    def _first(self, entries: Entries, along: Sequence[Var], is_best: bool) -> Entries:
        """Return the best entry of each row, or the worst."""
        (keys, places), kind = entries, self._types[1]
        extremes = ("tl.max", "tl.min") if is_best else ("tl.min", "tl.max")
        key = self._writer.assign("key", self._reduced(extremes[0], keys, along))
        other = constant(kind.highest if is_best else kind.lowest, kind)
        tied = call("tl.where", infix(keys, "==", key.along(keys.axes)), places, other)
        return key, self._reduced(extremes[1], tied, along)

    def _take_best(self, entries: Entries, along: Sequence[Var]) -> Entries:
        """Return the best entry of each row, and leave an empty one in its place."""
        writer, (key, place) = self._writer, self._first(entries, along, is_best=True)
        place = writer.assign("at", place)
        is_taken = writer.assign("is_taken", infix(entries[1], "==", place.along(entries[1].axes)))
        for values, none in zip(entries, self._none, strict=True):
            writer.update(values, call("tl.where", is_taken, none, values))
        return key, place

    def _reduced(self, function: str, value: Value, along: Sequence[Var]) -> Value:
        for var in reversed(along):
            text = f"{function}({value}, {reduced_axis(self._writer, value.axes, var)})"
            value = Value(text, tuple(axis for axis in value.axes if axis is not var))
        return value
