"""Emits reductions and scans as Triton code.

In a loop, each lane of a tile keeps a running result of its own, and lanes are merged afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dynabackend_codegen.gpu.emit.values import (
    ATOM,
    Value,
    applied,
    call,
    constant,
    primitive,
    triton_type,
    typed,
)
from dynabackend_codegen.gpu.emit.writer import Writer
from dynabackend_codegen.gpu.schedule.stages import ORDERED_LANES, has_fixed_order
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import I32, I64, DType
from dynabackend_codegen.ir.expr import (
    Apply,
    Argument,
    Const,
    Expr,
    Position,
    Reduce,
    Scan,
    loops_of,
)
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.state import Flat, Reducer, combiner, identity
from dynabackend_codegen.ir.traversal import postorder

_NAMES = {
    reducers.SUM: "total",
    reducers.DOT: "dot",
    reducers.PROD: "product",
    reducers.MAX: "largest",
    reducers.MIN: "smallest",
    reducers.ARGMAX: "largest",
    reducers.ARGMIN: "smallest",
}
_COMBINING_HELPERS = {reducers.PROD: "multiply", reducers.MAX: "maximum", reducers.MIN: "minimum"}


class Accumulator:
    """Emits reductions: `start` before their loops, `add` inside them, and `finish` after."""

    def __init__(self, writer: Writer, nodes: Sequence[Reduce]) -> None:
        self.nodes = list(nodes)
        self._node = node = nodes[0]
        self._writer = writer
        # Beside `tl.dot`, registers are too scarce for a state in each lane.
        self._keeps_lanes = writer.stage.pipelining is None
        self._dtype = node.args[0].dtype
        self._axes = writer.stage.axes(loops_of(node))
        self._state_axes = self._axes if self._keeps_lanes else writer.stage.axes(node.free)
        self.loops = writer.stage.loops(node.over)
        if has_fixed_order(node):
            self.loops = tuple(var for var in node.over if var in self.loops)

    @property
    def operands(self) -> list[Expr]:
        return [operand for node in self.nodes for operand in self._operands(node)]

    def start(self) -> None:
        raise NotImplementedError

    def add(self) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError

    def _operands(self, node: Reduce) -> Sequence[Expr]:
        return node.args

    def _filled(self, stem: str, axes: tuple[Var, ...], value: float, dtype: DType) -> Value:
        return self._writer.assign(stem, self._writer.full(axes, value, dtype))

    def _term(self, value: Value, dtype: DType, padding: float) -> Value:
        """Return `value` with `padding` in the lanes past the end of the reduction."""
        mask = self._writer.mask(self._node.over)
        return self._writer.where(mask, typed(value, dtype), constant(padding, dtype))

    def _across_lanes(self, reducer: Reducer, value: Value) -> Value:
        axes = self._writer.stage.axes({*value.axes, *self._node.over})
        value = self._writer.broadcast(value, axes)
        for var in reversed(self._writer.stage.axes(self._node.over)):
            value = _reduce_axis(self._writer, reducer, value, var, self._dtype)
        return value


class Plain(Accumulator):
    """Accumulates sums, dot products, products, maxima and minima."""

    def start(self) -> None:
        self._identity = identity(self._node.reducer, self._dtype).value
        if self.loops:
            stem = _NAMES[self._node.reducer] + "_so_far"
            self._state = self._filled(stem, self._state_axes, self._identity, self._dtype)

    def add(self) -> None:
        writer, reducer, dtype = self._writer, self._node.reducer, self._dtype
        args = [writer.values[arg] for arg in self._node.args]
        if (
            reducer is reducers.DOT
            and self.loops
            and dtype.is_float
            and self._state.axes == self._axes
        ):
            fused = primitive(prims.FMA, writer.aligned(*args, self._state), dtype)
            writer.update(
                self._state, writer.where(writer.mask(self._node.over), fused, self._state)
            )
            return
        term = (
            primitive(prims.MUL, writer.aligned(*args), dtype)
            if reducer is reducers.DOT
            else args[0]
        )
        term = self._term(term, dtype, self._identity)
        if self.loops:
            term = term if self._keeps_lanes else self._across_lanes(reducer, term)
            combined = primitive(combiner(reducer), writer.aligned(self._state, term), dtype)
            writer.update(self._state, combined)
        else:
            self._state = term

    def finish(self) -> None:
        result = self._state
        if self._keeps_lanes or not self.loops:
            result = self._across_lanes(self._node.reducer, result)
        if result is not self._state or not self.loops:
            result = self._writer.assign(_NAMES[self._node.reducer], result)
        self._writer.values[self._node] = result


class Ordered(Accumulator):
    """Accumulates a sum or product of fixed order: each lane by itself, and then lane after lane.

    The lanes are an axis of the tiles, or else the loop over single terms visits them in turn.
    """

    def start(self) -> None:
        node, stage = self._node, self._writer.stage
        self._identity = identity(node.reducer, self._dtype).value
        self._is_tiled = bool(stage.axes(node.over))
        self._by_lanes = any(stage.mappings[var].by_lanes for var in node.over)
        self._lane = self._filled("lane_total", self._axes, self._identity, self._dtype)
        if self._is_tiled or self._by_lanes:
            self._total = self._filled("total", stage.axes(node.free), self._identity, self._dtype)

    def add(self) -> None:
        writer = self._writer
        if self._by_lanes:
            with writer.block(f"if {writer.variables[self._node.over[0]]} < {ORDERED_LANES}"):
                self._include(self._total, self._lane)
                writer.update(self._lane, writer.full(self._axes, self._identity, self._dtype))
        self._include(
            self._lane, self._term(writer.values[self._node.args[0]], self._dtype, self._identity)
        )

    def finish(self) -> None:
        writer = self._writer
        if self._by_lanes:
            self._include(self._total, self._lane)
        elif self._is_tiled:
            (var,) = writer.stage.axes(self._node.over)
            lane, block = writer.name("lane"), writer.block_names[var]
            with writer.block(f"for {lane} in range({block})"):
                is_lane = Value(f"(tl.arange(0, {block}) == {lane})", (var,))
                alone = writer.where(is_lane, self._lane, constant(self._identity, self._dtype))
                self._include(self._total, self._across_lanes(self._node.reducer, alone))
        writer.values[self._node] = self._total if self._is_tiled or self._by_lanes else self._lane

    def _include(self, total: Value, term: Value) -> None:
        operands = self._writer.aligned(total, term)
        self._writer.update(total, primitive(combiner(self._node.reducer), operands, self._dtype))


class ArgExtremum(Accumulator):
    """Accumulates argmax and argmin, with 32-bit positions where indices are that narrow."""

    def start(self) -> None:
        node = self._node
        self._helper = "first_maximum" if node.reducer is reducers.ARGMAX else "first_minimum"
        self._identity = identity(node.reducer, self._dtype).value
        is_narrow = isinstance(node.args[1], Position) and not self._writer.is_wide
        self._position_type = I32 if is_narrow else I64
        if self.loops:
            stem, last = _NAMES[node.reducer], self._position_type.highest
            self._best = self._filled(stem, self._state_axes, self._identity, self._dtype)
            self._at = self._filled(f"{stem}_at", self._state_axes, last, self._position_type)

    def add(self) -> None:
        writer, (term, position) = self._writer, self._node.args
        if isinstance(position, Position):
            at = writer.index(position.index)
            if position.index.values or not at.axes:
                at = call("tl.cast", at, triton_type(self._position_type))
        else:
            at = writer.values[position]
        best = self._term(writer.values[term], self._dtype, self._identity)
        at = self._term(at, self._position_type, self._position_type.highest)
        if not (self.loops and self._keeps_lanes):
            best, at = self._first_of_lanes(*(writer.broadcast(x, self._axes) for x in (best, at)))
        if self.loops:
            pair = call(self._helper, *writer.aligned(self._best, self._at, best, at))
            writer.line(f"{self._best}, {self._at} = {pair}")
        else:
            self._best, self._at = best, at

    def finish(self) -> None:
        at = self._at
        if self.loops and self._keeps_lanes:
            _, at = self._first_of_lanes(self._best, at)
        wide = Value(f"{at.binding(ATOM)}.to(tl.int64)", at.axes)
        self._writer.values[self._node] = self._writer.assign(self._node.reducer.name, wide)

    def _first_of_lanes(self, best: Value, at: Value) -> tuple[Value, Value]:
        writer = self._writer
        for var in reversed(writer.stage.axes(self._node.over)):
            along = reduced_axis(writer, best.axes, var)
            reduced = f"tl.reduce(({best}, {at}), {along}, {self._helper})"
            axes = tuple(axis for axis in best.axes if axis is not var)
            best, at = (Value(writer.name(stem), axes) for stem in ("best", "best_at"))
            writer.line(f"{best}, {at} = {reduced}")
        return best, at

    def _operands(self, node: Reduce) -> Sequence[Expr]:
        term, position = node.args
        return (term, *position.operands) if isinstance(position, Position) else node.args


class ByTable(Accumulator):
    """Accumulates any reducer from its row of the table. All of `nodes` share one state."""

    def start(self) -> None:
        self._initial = [(x.value, x.dtype) for x in self._node.initial if isinstance(x, Const)]
        if self.loops:
            self._state = [self._filled("state", self._axes, *each) for each in self._initial]

    def add(self) -> None:
        writer, node = self._writer, self._node
        args = [(writer.values[arg], arg.dtype) for arg in node.args]
        lifted = evaluate(node.flat.lift, args, writer.aligned, writer.assign)
        terms = [
            writer.broadcast(typed(self._term(value, dtype, neutral), dtype), self._axes)
            for value, (neutral, dtype) in zip(lifted, self._initial, strict=True)
        ]
        if not self.loops:
            self._state = terms
            return
        state = ", ".join(map(str, self._state))
        writer.line(f"{state} = {call(self._combiner(), *self._state, *terms)}")

    def finish(self) -> None:
        writer, state = self._writer, self._state
        for var in reversed(writer.stage.axes(self._node.over)):
            axes, listed = state[0].axes, ", ".join(map(str, state))
            along = reduced_axis(writer, axes, var)
            reduced = f"tl.reduce(({listed}), {along}, {self._combiner()})"
            state = [
                Value(writer.name("state"), tuple(v for v in axes if v is not var)) for _ in state
            ]
            writer.line(f"{', '.join(map(str, state))} = {reduced}")
        parts = [(value, dtype) for value, (_, dtype) in zip(state, self._initial, strict=True)]
        for node in self.nodes:
            finish = node.flat.picker(node.pick)
            (writer.values[node],) = evaluate(finish, parts, writer.aligned, writer.assign)

    def _combiner(self) -> str:
        return _combining_helper(self._writer, self._node.flat)


def _combining_helper(writer: Writer, row: Flat) -> str:
    """Return the name of a Triton function that merges two states."""
    dtypes, lines = [each.dtype for each in row.initial], list[str]()
    names = [f"{side}{n}" for side in "ab" for n in range(len(dtypes))]

    def assign(stem: str, value: Value) -> Value:
        lines.append(f"{stem}{len(lines)} = {value}")
        return Value(f"{stem}{len(lines) - 1}")

    operands = [(Value(name), dtype) for name, dtype in zip(names, [*dtypes] * 2, strict=True)]
    results = evaluate(row.combine, operands, lambda *values: list(values), assign)
    return writer.helper("combine", names, [*lines, f"return {', '.join(map(str, results))}"])


def evaluate(
    function: Callable[..., Sequence[Expr]],
    operands: Sequence[tuple[Value, DType]],
    aligned: Callable[..., list[Value]],
    assign: Callable[[str, Value], Value],
) -> list[Value]:
    """Write out a function from expressions to expressions, one assignment for each step."""
    known: dict[Expr, Value] = {Argument(f"x{n}", t): x for n, (x, t) in enumerate(operands)}
    results = function(*known)
    for node in postorder(results, known.__contains__):
        if isinstance(node, Const):
            known[node] = constant(node.value, node.dtype)
            continue
        assert isinstance(node, Apply)
        known[node] = assign("step", applied(node, aligned(*(known[arg] for arg in node.args))))
    return [typed(known[result], result.dtype) for result in results]


def start_scan(writer: Writer, node: Scan) -> Value:
    """Emit the initial value of the carry that a scan passes from each block to the next."""
    axes = writer.stage.axes(node.free - {node.along})
    start = identity(node.reducer, node.dtype).value
    return writer.assign("carry", writer.full(axes, start, node.dtype))


def scan(writer: Writer, node: Scan, carry: Value | None) -> Value:
    """Emit the scan of one block. Lanes past the end come last, so they need no padding."""
    axes, helper = (
        writer.stage.axes(node.free),
        _combining_helper(writer, node.reducer.flat((node.dtype,))),
    )
    running = block = writer.broadcast(typed(writer.values[node.arg], node.dtype), axes)
    if node.along in axes:
        axis, kept = axes.index(node.along), writer.stage.axes(node.free - {node.along})
        running = call("tl.associative_scan", block, str(axis), helper)
        block = Value(
            f"tl.reduce({block}, {reduced_axis(writer, axes, node.along)}, {helper})", kept
        )
    if carry is None:
        return writer.assign("running", running)
    result = writer.assign("running", call(helper, *writer.aligned(carry, running)))
    writer.update(carry, call(helper, *writer.aligned(carry, block)))
    return result


def reduced_axis(writer: Writer, axes: tuple[Var, ...], var: Var) -> int | None:
    """Return the argument with which Triton reduces along `var`.

    Triton 3.6 crashes if a product in tensor memory is reduced to a scalar by numbered axes.
    """
    is_at_risk = writer.arch.has_tensor_memory and writer.stage.pipelining
    return None if is_at_risk and len(axes) == 1 else axes.index(var)


def _reduce_axis(writer: Writer, reducer: Reducer, value: Value, var: Var, dtype: DType) -> Value:
    axis = reduced_axis(writer, value.axes, var)
    if reducer in (reducers.SUM, reducers.DOT):
        text = f"tl.sum({value}, {axis})"
    elif reducer.is_running_max or (reducer is not reducers.PROD and not dtype.is_float):
        text = f"tl.{'min' if reducer is reducers.MIN else 'max'}({value}, {axis})"
    else:
        text = f"tl.reduce({value}, {axis}, {_COMBINING_HELPERS[reducer]})"
    return Value(text, tuple(other for other in value.axes if other is not var))
