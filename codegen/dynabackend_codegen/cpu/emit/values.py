"""Evaluates expressions for all copies of the open loops, one operation at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dynabackend_codegen.cpu.emit.accumulators import Term, Tools, accumulator_for
from dynabackend_codegen.cpu.emit.axes import Axes, Axis, Point, integer
from dynabackend_codegen.cpu.emit.builder import Builder, Value, constant
from dynabackend_codegen.cpu.emit.math import EXP_OF_NONPOSITIVE
from dynabackend_codegen.cpu.emit.memory import Memory, Pointers
from dynabackend_codegen.cpu.emit.sorting import Routines
from dynabackend_codegen.cpu.schedule.stage import SKIPPED_TOO_MUCH
from dynabackend_codegen.cpu.schedule.summation import Summation
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import BOOL, I32, I64
from dynabackend_codegen.ir.expr import (
    TRUE,
    Apply,
    Argument,
    Call,
    Check,
    Const,
    Expr,
    Fault,
    IsNegative,
    Load,
    Position,
    Reduce,
)
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.sizes import is_nonnegative, is_static
from dynabackend_codegen.ir.traversal import postorder
from dynabackend_codegen.passes.signs import is_never_positive

RUN_AGAIN = -1


@dataclass(frozen=True)
class Status:
    """The word in which a kernel's threads report a fault."""

    builder: Builder
    address: Value
    faults: Sequence[Fault]

    def report(self, fault: Fault) -> None:
        code = RUN_AGAIN if fault is SKIPPED_TOO_MUCH else self.faults.index(fault) + 1
        self.builder.effect(f"store i64 {code}, {self.address}")

    @contextmanager
    def unless_faulty(self) -> Iterator[None]:
        code = self.builder.here(f"load i64, {self.address}", I64)
        with self.builder.when(self.builder.compare("icmp eq", code, integer(0))):
            yield


class Values:
    def __init__(self, tools: Tools, given: Mapping[Any, Value], status: Status) -> None:
        """`given` holds the pointer of each buffer, and the value of each argument."""
        self.tools, self.given, self.status = tools, given, status
        self.axes = Axes(tools.builder, tools.integers, self.at)
        self.memory = Memory(tools, self.axes, given)
        # For each node, the tiled variables that it depends on and its value at their copies.
        self._known: dict[Expr, tuple[list[Var], dict[tuple[int, ...], Value]]] = {}
        self.kept: dict[Expr, Callable[[Point], Value]] = {}  # readers of finished arrays

    @contextmanager
    def inside(self, var: Var, axis: Axis) -> Iterator[None]:
        known, kept, outer = self._known, self.kept, dict(self.axes.open)
        self.kept = dict(kept)
        self._known = {
            node: (tiled, dict(found))
            for node, (tiled, found) in known.items()
            if var not in node.free
        }
        self.axes.open[var] = axis
        yield
        self._known, self.kept, self.axes.open = known, kept, outer

    def define(self, node: Expr, point: Point, value: Value) -> None:
        if node not in self._known:
            self._known[node] = self.axes.tiled(node.free), {}
        tiled, found = self._known[node]
        found[tuple(map(point.__getitem__, tiled))] = value

    def at(self, node: Expr, point: Point) -> Value:
        """Return the value of `node` in one copy. Loading on first use saves registers."""
        if node in self._known:
            tiled, found = self._known[node]
            value = found.get(tuple(map(point.__getitem__, tiled)))
            if value is not None:
                return value
        value = self.kept[node](point) if node in self.kept else self._leaf(node, point)
        self.define(node, point, value)
        return value

    def evaluate(self, roots: Iterable[Expr]) -> None:
        for node in postorder(roots, lambda node: node in self._known or node in self.kept):
            if isinstance(node, Call):
                self.define(node, {}, self._call(node))
            elif isinstance(node, Apply | Check | Reduce):
                points = self.axes.points(node.free)
                for point, value in zip(points, self._compute(node, points), strict=True):
                    self.define(node, point, value)

    def terms(self, node: Reduce, point: Point) -> list[Term]:
        """Return the terms that this iteration adds to one copy of a reduction."""
        steps = sorted(self.axes.points(node.over), key=lambda s: [s.get(v, 0) for v in node.over])
        points, validity = [{**point, **step} for step in steps], self.axes.validity
        args = lambda full: tuple(self.at(arg, full) for arg in node.args)
        return [Term(args(full), validity(node.over, full)) for full in points]

    def _compute(self, node: Apply | Check | Reduce, points: list[dict[Var, int]]) -> list[Value]:
        tools = self.tools
        if isinstance(node, Apply):
            index = _short_index(node.args[0]) if node.prim is prims.CAST else None
            if index is not None and node.dtype.is_float:
                rows = [[self.axes.short_index(index, point)] for point in points]
                return tools.instructions.apply(prims.CAST, node.dtype, rows)
            if ends := _range_test(node):  # a negative value is large as an unsigned one
                pairs = ([self.at(end, point) for end in ends] for point in points)
                return [tools.builder.compare("icmp ult", *pair) for pair in pairs]
            rows = [[self.at(arg, point) for arg in node.args] for point in points]
            is_decay = node.prim is prims.EXP and is_never_positive(node.args[0])
            prim = EXP_OF_NONPOSITIVE if is_decay else node.prim
            return tools.instructions.apply(prim, node.dtype, rows)
        if isinstance(node, Reduce):
            accumulator = accumulator_for(node, 1, Summation(), tools)
            return [accumulator.unrolled(self.terms(node, point)) for point in points]
        failed = constant(False, BOOL)
        for point in points:
            own = tools.instructions.one(prims.NOT, self.at(node.ok, point))
            own = self.axes.both(own, self.axes.validity(node.free, point)) or own
            failed = tools.builder.binary("or", failed, own)
        with tools.builder.when(tools.builder.any_lane(failed), rarely=True):
            self.status.report(node.fault)
        return [self.at(node.value, point) for point in points]

    def _call(self, node: Call) -> Value:
        builder, dtype = self.tools.builder, node.addresses[0].dtype
        rows = [
            Pointers(builder).advance(self.given[x.buffer], dtype, self.axes.parts(x.index, {}))
            for x in node.addresses
        ]
        routine = getattr(Routines(self.tools.host, dtype), node.routine)
        return routine(builder, *rows, *(self.at(arg, {}) for arg in node.args))

    def _leaf(self, node: Expr, point: Point) -> Value:
        match node:
            case Const() if node.is_denormal:  # LLVM would fold what it can see
                value = constant(node.value, node.dtype)
                return self.tools.builder.fetched(value, [value])._replace(known=None)
            case Const():
                return constant(node.value, node.dtype)
            case Argument():
                return self.given[node]
            case Position(index):
                return self.axes.index(index, point)
            case IsNegative(index):
                return self.axes.is_negative(index, point)
            case Load(buffer, index, mask):

                def wanted(at: Point, loops: Iterable[Var]) -> Value:
                    on = self.at(mask, at)
                    return self.axes.both(on, self.axes.validity(loops, at)) or on

                var = self.memory.transposable(index)
                if var is None:
                    on = None if mask is TRUE else wanted(point, mask.free)
                    return self.memory.load(buffer, index, point, on)
                copies = () if mask is TRUE else range(self.axes.open[var].copies)
                masks = [wanted({**point, var: n}, node.free) for n in copies]
                vectors = self.memory.load_transposed(buffer, index, point, var, masks)
                for copy, vector in enumerate(vectors):
                    self.define(node, {**point, var: copy}, vector)
                return vectors[point[var]]
        raise AssertionError(f"{type(node).__name__} is used outside the loops that compute it")


def _range_test(node: Apply) -> tuple[Expr, Expr] | None:
    """Return the value and the size in `0 <= value < size`, if the node is such a test."""
    match node:
        case Apply(prims.AND, (Apply(prims.LE, (Const("0"), x)), Apply(prims.LT, (same, size)))):
            is_size = isinstance(size, Const) and size.value >= 0
            if isinstance(size, Position) and not size.index.terms:
                is_size = is_nonnegative(size.index.offset)
            return (x, size) if x is same and x.dtype is I64 and is_size else None
    return None


def _short_index(node: Expr) -> Index | None:
    """Return the index of a position that fits in int32."""
    if not isinstance(node, Position) or node.index.values or not (bounds := node.index.bounds()):
        return None
    return node.index if all(is_static(end) and abs(end) <= I32.highest for end in bounds) else None
