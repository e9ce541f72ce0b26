"""Emits reductions and scans as Triton code.

In a loop, each lane of a tile keeps a running result of its own, and lanes are merged afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dynabackend_codegen.gpu.emit.values import (
    ATOM,
    Value,
    call,
    constant,
    convert,
    number,
    primitive,
    reinterpret,
    triton_type,
    typed,
)
from dynabackend_codegen.gpu.emit.writer import Writer
from dynabackend_codegen.gpu.schedule.rewrites import running_max_of
from dynabackend_codegen.gpu.schedule.stages import has_fixed_order
from dynabackend_codegen.ir import expr as ir
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import I32, I64, DType
from dynabackend_codegen.ir.expr import (
    Apply,
    Argument,
    Const,
    Expr,
    Position,
    Reduce,
    Reducer,
    Scan,
    combiner,
    family_of,
    loops_of,
)
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.traversal import postorder

_NAMES = {
    reducers.SUM: "total",
    reducers.DOT: "dot",
    reducers.PROD: "product",
    reducers.MAX: "largest",
    reducers.MIN: "smallest",
    reducers.ARGMAX: "largest",
    reducers.ARGMIN: "smallest",
    reducers.RUNNING_MAX: "running_max",
    reducers.EXP_SUM: "exp_total",
}
_COMBINING_HELPERS = {reducers.PROD: "multiply", reducers.MAX: "maximum", reducers.MIN: "minimum"}


class Accumulator:
    """Emits reductions: `start` before their loops, `add` inside them, and `finish` after."""

    def __init__(self, writer: Writer, nodes: Sequence[Reduce], dot_precision: str) -> None:
        self.nodes = list(nodes)
        self._node = node = nodes[0]
        self._writer = writer
        self._dot_precision = dot_precision
        self._dtype = node.args[0].dtype
        self._axes = writer.stage.axes(loops_of(node))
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
        shape, element = self._writer.shape(axes), triton_type(dtype)
        text = f"tl.full({shape}, {number(value, dtype)}, {element})"
        if value == 0 and axes:
            text = f"tl.zeros({shape}, {element})"
        return self._writer.assign(stem, Value(text, axes))

    def _term(self, value: Value, dtype: DType, padding: float) -> Value:
        """Return `value` with `padding` in the lanes past the end of the reduction."""
        mask = self._writer.mask(self._node.over)
        return self._writer.where(mask, typed(value, dtype), constant(padding, dtype))

    def _across_lanes(self, reducer: Reducer, value: Value) -> Value:
        axes = self._writer.stage.axes({*value.axes, *self._node.over})
        value = self._writer.broadcast(value, axes)
        for var in reversed(self._writer.stage.axes(self._node.over)):
            value = _reduce_axis(reducer, value, var, self._dtype)
        return value

    def _matrix_product(self, left: Value, right: Value, addend: Value | None) -> Value:
        (summed,) = self._node.over
        axes = self._writer.stage.axes({*left.axes, *right.axes} - {summed})
        if axes[0] not in left.axes:
            left, right = right, left
        factors = [
            f"tl.trans({factor})" if factor.axes.index(summed) != place else factor.text
            for factor, place in ((left, 1), (right, 0))
        ]
        factors += [addend.text] if addend else []
        return Value(f'tl.dot({", ".join(factors)}, input_precision="{self._dot_precision}")', axes)


class _Plain(Accumulator):
    """Accumulates sums, dot products, products, maxima and minima."""

    def start(self) -> None:
        self._identity = ir.identity(self._node.reducer, self._dtype).value
        if self.loops:
            stem = _NAMES[self._node.reducer] + "_so_far"
            self._state = self._filled(stem, self._axes, self._identity, self._dtype)

    def add(self) -> None:
        writer, reducer, dtype = self._writer, self._node.reducer, self._dtype
        args = [writer.values[arg] for arg in self._node.args]
        if reducer is reducers.DOT and self.loops and dtype.is_float:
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
            combined = primitive(combiner(reducer), writer.aligned(self._state, term), dtype)
            writer.update(self._state, combined)
        else:
            self._state = term

    def finish(self) -> None:
        result = self._across_lanes(self._node.reducer, self._state)
        if result is not self._state or not self.loops:
            result = self._writer.assign(_NAMES[self._node.reducer], result)
        self._writer.values[self._node] = result


class _MatrixProduct(Accumulator):
    def start(self) -> None:
        if self.loops:
            self._state = self._filled(
                "dot", self._writer.stage.axes(self._node.free), 0, self._dtype
            )

    def add(self) -> None:
        writer = self._writer
        left, right = (self._factor(arg) for arg in self.operands)
        if self.loops:
            writer.update(self._state, self._matrix_product(left, right, self._state))
        else:
            self._state = writer.assign("dot", self._matrix_product(left, right, None))

    def finish(self) -> None:
        self._writer.values[self._node] = self._state

    def _operands(self, node: Reduce) -> Sequence[Expr]:
        """Return the factors, without their casts if both were widened from one half type."""
        sources = [
            arg.args[0] if isinstance(arg, Apply) and arg.prim is prims.CAST else arg
            for arg in node.args
        ]
        is_half = sources[0].dtype.is_half and sources[0].dtype is sources[1].dtype
        return sources if is_half else node.args

    def _factor(self, arg: Expr) -> Value:
        value = self._term(self._writer.values[arg], arg.dtype, 0)
        return self._writer.broadcast(value, self._writer.stage.axes(arg.free))


class _Position(Accumulator):
    """Accumulates argmax and argmin, with 32-bit positions where indices are that narrow."""

    def start(self) -> None:
        node = self._node
        self._helper = "first_maximum" if node.reducer is reducers.ARGMAX else "first_minimum"
        self._identity = ir.identity(node.reducer, self._dtype).value
        is_narrow = isinstance(node.args[1], Position) and not self._writer.is_wide
        self._position_type = I32 if is_narrow else I64
        if self.loops:
            stem, last = _NAMES[node.reducer], self._position_type.highest
            self._best = self._filled(stem, self._axes, self._identity, self._dtype)
            self._at = self._filled(f"{stem}_at", self._axes, last, self._position_type)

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
        if self.loops:
            pair = call(self._helper, *writer.aligned(self._best, self._at, best, at))
            writer.line(f"{self._best}, {self._at} = {pair}")
        else:
            self._best, self._at = (
                writer.broadcast(best, self._axes),
                writer.broadcast(at, self._axes),
            )

    def finish(self) -> None:
        writer, best, at = self._writer, self._best, self._at
        for var in reversed(writer.stage.axes(self._node.over)):
            reduced = f"tl.reduce(({best}, {at}), {best.axes.index(var)}, {self._helper})"
            axes = tuple(axis for axis in best.axes if axis is not var)
            best, at = (Value(writer.name(stem), axes) for stem in ("best", "best_at"))
            writer.line(f"{best}, {at} = {reduced}")
        wide = Value(f"{at.binding(ATOM)}.to(tl.int64)", at.axes)
        writer.values[self._node] = writer.assign(self._node.reducer.name, wide)

    def _operands(self, node: Reduce) -> Sequence[Expr]:
        term, position = node.args
        return (term, *position.operands) if isinstance(position, Position) else node.args


class _Online(Accumulator):
    """Accumulates an online softmax: a running max, and sums that are rescaled as it rises."""

    def start(self) -> None:
        stage, dtype = self._writer.stage, self._dtype
        self._sums: dict[Reduce, Value] = {}
        if self.loops:
            axes = stage.axes(running_max_of(self._node).free)
            self._max = self._filled("running_max", axes, -dtype.largest_finite, dtype)
        for node in self.nodes:
            if node.reducer is reducers.EXP_SUM:
                axes = stage.axes(node.free if stage.is_matrix_product(node) else loops_of(node))
                self._sums[node] = self._filled("exp_total_so_far", axes, 0, dtype)

    def add(self) -> None:
        writer, dtype = self._writer, self._dtype
        exponent = typed(writer.values[self._node.args[0]], dtype)
        lowest, highest = (constant(s * dtype.largest_finite, dtype) for s in (-1, 1))
        counts = writer.all_of([writer.mask(self._node.over), writer.infix(exponent, ">", lowest)])
        finite = writer.assign("candidate", writer.where(counts, exponent, lowest))
        new_max = call("tl.minimum", self._across_lanes(reducers.RUNNING_MAX, finite), highest)
        if not self.loops:
            self._max = writer.assign("running_max", new_max)
            return
        new_max = writer.assign("new_max", call("tl.maximum", self._max, new_max))
        if self._sums:
            exp = lambda x: call("libdevice.exp", writer.infix(x, "-", new_max))
            rescale = writer.assign("rescale", exp(self._max))
            power = writer.assign("power", exp(exponent))
            for node, total in self._sums.items():
                self._add_powers(node, total, power, rescale)
        writer.update(self._max, new_max)

    def finish(self) -> None:
        writer = self._writer
        writer.values[running_max_of(self._node)] = self._max
        for node, total in self._sums.items():
            if not writer.stage.is_matrix_product(node):
                total = writer.assign("exp_total", self._across_lanes(reducers.SUM, total))
            writer.values[node] = total

    def _add_powers(self, node: Reduce, total: Value, power: Value, rescale: Value) -> None:
        writer, dtype = self._writer, self._dtype
        weight = writer.values[node.args[1]]
        if writer.stage.is_matrix_product(node):
            left, right = (
                writer.broadcast(self._term(factor, dtype, 0), writer.stage.axes(arg.free))
                for factor, arg in zip((power, weight), node.args, strict=True)
            )
            writer.update(
                total, self._matrix_product(left, right, writer.infix(total, "*", rescale))
            )
            return
        if node.args[1] is not ir.const(1, dtype):
            power = writer.infix(power, "*", weight)
        term = self._term(power, dtype, 0)
        writer.update(total, call("tl.fma", *writer.aligned(total, rescale, term)))


class _ByTable(Accumulator):
    """Accumulates any reducer from its row of the table. All of `nodes` share one state."""

    def start(self) -> None:
        self._initial = [(x.value, x.dtype) for x in self._node.initial if isinstance(x, Const)]
        if self.loops:
            self._state = [self._filled("state", self._axes, *each) for each in self._initial]

    def add(self) -> None:
        writer, node = self._writer, self._node
        args = [(writer.values[arg], arg.dtype) for arg in node.args]
        lifted = _evaluate(
            lambda *term: node.reducer.lift(*term), args, writer.aligned, writer.assign
        )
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
            reduced = f"tl.reduce(({listed}), {axes.index(var)}, {self._combiner()})"
            state = [
                Value(writer.name("state"), tuple(v for v in axes if v is not var)) for _ in state
            ]
            writer.line(f"{', '.join(map(str, state))} = {reduced}")
        parts = [(value, dtype) for value, (_, dtype) in zip(state, self._initial, strict=True)]
        for node in self.nodes:
            finish = lambda *values: [node.reducer.finish(values)]
            (writer.values[node],) = _evaluate(finish, parts, writer.aligned, writer.assign)

    def _combiner(self) -> str:
        """Return the name of a Triton function that merges two states."""
        count, lines = len(self._initial), list[str]()
        names = [f"{side}{n}" for side in "ab" for n in range(count)]

        def assign(stem: str, value: Value) -> Value:
            lines.append(f"{stem}{len(lines)} = {value}")
            return Value(f"{stem}{len(lines) - 1}")

        operands = [(Value(n), t) for n, (_, t) in zip(names, self._initial * 2, strict=True)]
        combine = lambda *both: self._node.reducer.combine(both[:count], both[count:])
        results = _evaluate(combine, operands, lambda *values: list(values), assign)
        return self._writer.helper(
            "combine", names, [*lines, f"return {', '.join(map(str, results))}"]
        )


def _evaluate(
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
        args, source = aligned(*(known[arg] for arg in node.args)), node.args[-1].dtype
        if node.prim is prims.CAST:
            value = convert(args[0], source, node.dtype)
        elif node.prim is prims.BITCAST:
            value = reinterpret(typed(args[0], source), node.dtype)
        else:
            value = primitive(node.prim, args, source)
        known[node] = assign("step", value)
    return [typed(known[result], result.dtype) for result in results]


def accumulators(writer: Writer, nodes: Sequence[Reduce], dot_precision: str) -> list[Accumulator]:
    """Return accumulators that compute `nodes`. Those that can share a state share one."""
    groups: dict[Expr, list[Reduce]] = {}
    for node in nodes:
        is_online = node.reducer in (reducers.RUNNING_MAX, reducers.EXP_SUM)
        groups.setdefault(running_max_of(node) if is_online else family_of(node), []).append(node)

    def kind(node: Reduce) -> type[Accumulator]:
        if node.reducer in (reducers.RUNNING_MAX, reducers.EXP_SUM):
            return _Online
        if node.reducer in (reducers.ARGMAX, reducers.ARGMIN):
            return _Position
        if node.reducer not in _NAMES:
            return _ByTable
        return _MatrixProduct if writer.stage.is_matrix_product(node) else _Plain

    return [kind(group[0])(writer, group, dot_precision) for group in groups.values()]


def start_scan(writer: Writer, node: Scan) -> Value:
    """Emit the initial value of the carry that a scan passes from each block to the next."""
    axes = writer.stage.axes(node.free - {node.along})
    start = number(ir.identity(node.reducer, node.dtype).value, node.dtype)
    filled = f"tl.full({writer.shape(axes)}, {start}, {triton_type(node.dtype)})"
    return writer.assign("carry", Value(filled, axes))


def scan(writer: Writer, node: Scan, carry: Value | None) -> Value:
    """Emit the scan of one block. Lanes past the end come last, so they need no padding."""
    reducer, dtype, axes = node.reducer, node.dtype, writer.stage.axes(node.free)
    running = block = writer.broadcast(typed(writer.values[node.arg], dtype), axes)
    if node.along in axes:
        axis = axes.index(node.along)
        if reducer is reducers.SUM:
            running = call("tl.cumsum", block, str(axis))
        else:
            running = call("tl.associative_scan", block, str(axis), _COMBINING_HELPERS[reducer])
        block = _reduce_axis(reducer, block, node.along, dtype)
    if carry is None:
        return writer.assign(f"running_{_NAMES[reducer]}", running)
    combined = lambda value: primitive(combiner(reducer), writer.aligned(carry, value), dtype)
    result = writer.assign(f"running_{_NAMES[reducer]}", combined(running))
    writer.update(carry, combined(block))
    return result


def _reduce_axis(reducer: Reducer, value: Value, var: Var, dtype: DType) -> Value:
    axis = value.axes.index(var)
    if reducer in (reducers.SUM, reducers.DOT):
        text = f"tl.sum({value}, {axis})"
    elif reducer is reducers.RUNNING_MAX or (reducer is not reducers.PROD and not dtype.is_float):
        text = f"tl.{'min' if reducer is reducers.MIN else 'max'}({value}, {axis})"
    else:
        text = f"tl.reduce({value}, {axis}, {_COMBINING_HELPERS[reducer]})"
    return Value(text, tuple(other for other in value.axes if other is not var))
