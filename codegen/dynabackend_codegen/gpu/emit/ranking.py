"""Emits top-k reductions. Each row keeps its best terms, unsorted, in one tile that warps share.

Few terms of a block beat the worst that is kept, and only those are taken out, best first.
"""

from __future__ import annotations

from collections.abc import Sequence

from dynabackend_codegen.gpu.emit.accumulators import Accumulator, evaluate, reduced_axis
from dynabackend_codegen.gpu.emit.values import Value, call, constant, infix, typed
from dynabackend_codegen.gpu.schedule.extents import power_of_two_above
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.index import Var

Entries = tuple[Value, Value]  # keys, of which the largest is best, and positions


class Ranking(Accumulator):
    def start(self) -> None:
        writer, node = self._writer, self._node
        self._count = len(node.initial) // 2
        self._types = keys, places = node.initial[0].dtype, node.initial[-1].dtype
        self._none = constant(keys.lowest, keys), constant(places.highest, places)
        self._rows = writer.stage.axes(node.free)
        self._slot = Var(power_of_two_above(max(self._count, 2)), "slot")
        if not self.loops:
            return
        axes = (*self._rows, self._slot)
        shape = ", ".join(
            [*(writer.block_names[var] for var in self._rows), str(self._slot.extent)]
        )
        empty = [Value(f"tl.broadcast_to({typed(x, t)}, [{shape}])", axes) for x, t in self._empty]
        # A position tells which slot is the worst, so those of empty slots must differ too.
        slots = Value(f"tl.arange(0, {self._slot.extent})", (self._slot,)).along(axes)
        places_kept = infix(infix(empty[1], "-", Value("1")), "-", slots)
        self._kept = writer.assign("best_keys", empty[0]), writer.assign("best_at", places_kept)
        self._worst = self._assigned("worst", self._first(self._kept, [self._slot], is_best=False))

    def add(self) -> None:
        writer, node = self._writer, self._node
        args = [(writer.values[arg], arg.dtype) for arg in node.args]
        lift = lambda *term: node.flat.lift(*term)[:: self._count]
        key, place = (
            writer.broadcast(writer.where(writer.mask(node.over), value, none), self._axes)
            for value, none in zip(
                evaluate(lift, args, writer.aligned, writer.assign), self._none, strict=True
            )
        )
        self._terms = terms = self._assigned("term", (key, place))
        if not self.loops:
            return
        along = writer.stage.axes(node.over)
        count = Value(f"({self._beats_worst(terms)}).to(tl.int32)", self._axes)
        count = self._reduced("tl.max", self._reduced("tl.sum", count, along), self._rows)
        with writer.block(f"for _ in range(tl.minimum({count}, {self._slot.extent}))"):
            best = self._take_best(terms, along)
            axes = self._kept[1].axes
            is_worst = infix(self._kept[1], "==", self._worst[1].along(axes))
            replaces = writer.assign(
                "replaces", infix(is_worst, "&", self._beats_worst(best).along(axes))
            )
            for kept, new in zip(self._kept, best, strict=True):
                writer.update(kept, call("tl.where", replaces, new.along(axes), kept))
            worst = self._first(self._kept, [self._slot], is_best=False)
            for old, new in zip(self._worst, worst, strict=True):
                writer.update(old, new)

    def finish(self) -> None:
        writer = self._writer
        entries, along = self._terms, list(writer.stage.axes(self._node.over))
        if self.loops:
            (keys, places), along = self._kept, [self._slot]
            late = Value(str(self._types[1].highest - self._slot.extent))
            is_empty = infix(infix(keys, "==", self._none[0]), "&", infix(places, ">=", late))
            entries = (
                keys,
                writer.assign("best_at", call("tl.where", is_empty, self._none[1], places)),
            )
        ranks = [self._take_best(entries, along) for _ in range(self._count)]
        state = [(rank[side], self._types[side]) for side in (0, 1) for rank in ranks]
        for node in self.nodes:
            finish = node.flat.picker(node.pick)
            (writer.values[node],) = evaluate(finish, state, writer.aligned, writer.assign)

    @property
    def _empty(self) -> list[tuple[Value, DType]]:
        return list(zip(self._none, self._types, strict=True))

    def _assigned(self, stem: str, entries: Entries) -> Entries:
        assign = self._writer.assign
        return assign(f"{stem}_key", entries[0]), assign(f"{stem}_at", entries[1])

    def _beats_worst(self, entries: Entries) -> Value:
        (key, place), axes = entries, entries[0].axes
        worst, worst_place = (value.along(axes) for value in self._worst)
        is_earlier = infix(infix(key, "==", worst), "&", infix(place, "<", worst_place))
        return infix(infix(key, ">", worst), "|", is_earlier)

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
