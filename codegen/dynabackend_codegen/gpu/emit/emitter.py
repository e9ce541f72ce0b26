"""Emits a stage as the body of a Triton function.

Every value is computed in the outermost scope that has its variables. Reductions and stores that
need the same loop, and do not wait for each other, share one pass through it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dynabackend_codegen.gpu.emit import rounding, values
from dynabackend_codegen.gpu.emit.accumulators import (
    Accumulator,
    ArgExtremum,
    ByTable,
    Ordered,
    Plain,
    scan,
    start_scan,
)
from dynabackend_codegen.gpu.emit.products import MatrixElements, MatrixProduct, Online
from dynabackend_codegen.gpu.emit.ranking import Ranking
from dynabackend_codegen.gpu.emit.records import Records
from dynabackend_codegen.gpu.emit.sorting import arranged
from dynabackend_codegen.gpu.emit.values import Value, call, infix
from dynabackend_codegen.gpu.emit.writer import Writer, size
from dynabackend_codegen.gpu.schedule.products import factors, must_be_product
from dynabackend_codegen.gpu.schedule.stages import Interior, Stage, has_fixed_order
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import BOOL, F32, I32, I64
from dynabackend_codegen.ir.expr import (
    TRUE,
    Apply,
    Argument,
    Arranged,
    Buffer,
    Check,
    Const,
    Expr,
    Fault,
    IsNegative,
    Load,
    Position,
    Reduce,
    Scan,
    const,
    loops_of,
)
from dynabackend_codegen.ir.index import Index, Var, in_order
from dynabackend_codegen.ir.kernel import Store, StoreMode
from dynabackend_codegen.ir.reducers import running_max_of
from dynabackend_codegen.ir.traversal import postorder
from dynabackend_codegen.passes.signs import is_never_positive
from dynabackend_codegen.staging.skipping import Skipping

_LONGEST_INLINE = 48
_RESULT_NAMES = {
    prims.ADD: "total",
    prims.SUB: "difference",
    prims.MUL: "product",
    prims.DIV: "ratio",
    prims.NEG: "negated",
    prims.ABS: "magnitude",
    prims.MIN: "lesser",
    prims.MAX: "greater",
    prims.FMA: "total",
    prims.SELECT: "chosen",
    prims.AND: "both",
    prims.OR: "either",
    prims.NOT: "opposite",
    prims.LT: "is_less",
    prims.LE: "is_at_most",
    prims.EQ: "is_equal",
    prims.NE: "differs",
    prims.POW: "power",
    prims.ROUND: "rounded",
}


@dataclass(frozen=True)
class _Wanted:
    """Values that are only to be computed."""

    operands: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class _Task:
    """A store or an accumulation that is pending, with the loops still to be entered for it."""

    goal: Store | Accumulator | _Wanted
    loops: tuple[Var, ...]


def pointer_name(buffer: Buffer) -> str:
    return f"{buffer.name}_ptr"


def fault_message(fault: Fault) -> str:
    return f"{fault.error.__name__}: {fault.message}"


def emit_body(writer: Writer, number_of_program: str) -> None:
    writer.open_program(number_of_program)
    stage, emitter = writer.stage, _Emitter(writer)
    tasks = [_Task(store, stage.loops(store.over)) for store in stage.nest.stores]
    for var in in_order(stage.mappings):
        if var.values and not stage.mappings[var].is_looped:
            emitter.run([_Task(_Wanted(var.values), ())])
            writer.keep_within_limit(var)
    if stage.interior:
        emitter.find_interior(stage.interior)
    if stage.skipping:
        emitter.run_skipping(tasks, stage.skipping)
    else:
        emitter.run(tasks)


def _permuted(tile: Value, axes: tuple[Var, ...]) -> Value:
    order = [*map(tile.axes.index, axes)]
    return tile if tile.axes == axes else Value(f"tl.permute({tile}, {order})", axes)


def _accumulators(writer: Writer, nodes: Sequence[Reduce]) -> list[Accumulator]:
    """Return accumulators that compute `nodes`. Those that can share a state share one."""
    groups: dict[Expr, list[Reduce]] = {}
    for node in nodes:
        is_online = node.reducer.is_running_max or node.reducer.rescaled_by
        groups.setdefault(running_max_of(node) if is_online else node.picking(0), []).append(node)
    return [_kind_of(group[0], writer.stage)(writer, group) for group in groups.values()]


def _kind_of(node: Reduce, stage: Stage) -> type[Accumulator]:
    if node.reducer.is_running_max or node.reducer.rescaled_by:
        return Online
    if stage.is_matrix_product(node):
        return MatrixProduct
    if must_be_product(node):
        return MatrixElements
    if node.reducer in (reducers.ARGMAX, reducers.ARGMIN):
        return ArgExtremum
    if node.reducer in (reducers.SUM, reducers.DOT, reducers.PROD, reducers.MAX, reducers.MIN):
        return Ordered if has_fixed_order(node) and len(node.over) == 1 else Plain
    return Ranking if node.reducer.of_entries else ByTable


class _Emitter:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._stage, self._index_type = writer.stage, I64 if writer.is_wide else I32
        reductions = (node for node in self._stage.nodes if isinstance(node, Reduce))
        self._factors = {x for node in reductions if self._is_product(node) for x in factors(node)}
        self._coarse = rounding.coarse_exponentials(self._stage)
        self._records = Records(writer, self._address)
        self._carries: dict[Expr, Value] = {}
        self._users: dict[Expr, list[Expr | Store]] = defaultdict(list)
        users: list[Expr | Store] = [*self._stage.nodes, *self._stage.nest.stores]
        for user in users:
            for operand in user.operands:
                self._users[operand].append(user)

    def run(self, tasks: Sequence[_Task]) -> None:
        """Completes `tasks` from the current scope."""
        pending = list(tasks)
        while pending:
            waiting, reductions = self._compute_available(pending)
            ready = [task for task in pending if waiting.isdisjoint(task.goal.operands)]
            group = self._safe_together([task for task in ready if not task.loops], pending, [])
            if group:
                self._perform(group)
            else:
                group = self._make_pass(reductions, ready, pending)
            pending = [task for task in pending if task not in group]

    def _as_indices(self, ends: tuple[Expr, ...]) -> list[Value]:
        self.run([_Task(_Wanted(ends), ())])
        return [values.convert(self._writer.values[end], I64, self._index_type) for end in ends]

    def find_interior(self, interior: Interior) -> None:
        writer, var, ends = self._writer, interior.var, (interior.start, interior.stop)
        (start, stop), step = self._as_indices(ends), writer.stride_of_loop(var)
        if all(isinstance(end, Const) for end in ends):
            # Triton would write out a loop of one step, which then has shared memory of its own.
            start = infix(start, "+", Value("tl.minimum(tl.program_id(0), 0)"))
        start = writer.assign(f"{var.name}_inner", infix(call("tl.cdiv", start, step), "*", step))
        steps = call("tl.maximum", infix(infix(stop, "-", start), "//", step), Value("0"))
        length = writer.assign(f"{var.name}_inner_length", infix(steps, "*", step))
        writer.interiors[var] = start, length

    def run_skipping(self, tasks: Sequence[_Task], skipping: Skipping) -> None:
        """Completes `tasks` with one loop shortened, and again in full if that was not enough."""
        writer, var = self._writer, skipping.var
        (start, stop), step = self._as_indices(skipping.ends), writer.stride_of_loop(var)
        start = writer.assign(f"{var.name}_first", infix(infix(start, "//", step), "*", step))
        stop = writer.assign(f"{var.name}_end", stop)
        writer.bounds[var] = start, stop
        if skipping.holds is TRUE:
            self.run(tasks)
            return
        end = call("tl.cast", size(var.extent), values.triton_type(self._index_type))
        is_due = writer.assign("is_due", infix(start, ">=", Value("0")))
        with writer.block(f"while {is_due}"):
            self.run([*tasks, _Task(_Wanted((skipping.holds,)), ())])
            has_skipped = infix(infix(start, ">", Value("0")), "|", infix(stop, "<", end))
            fails = values.primitive(prims.NOT, [writer.values[skipping.holds]], BOOL)
            writer.update(is_due, infix(has_skipped, "&", fails))
            writer.update(start, infix(start, "*", Value("0")))
            writer.update(stop, end)

    def _missing(self, tasks: Iterable[_Task], known: Sequence[Expr] = ()) -> list[Expr]:
        roots = (operand for task in tasks for operand in task.goal.operands)
        return postorder(roots, lambda node: node in self._writer.values or node in known)

    def _compute_available(self, tasks: Sequence[_Task]) -> tuple[set[Expr], list[Reduce]]:
        """Computes what `tasks` need and this scope can give without a loop.

        Returns the nodes that wait for a looped reduction, and those reductions that can start.
        """
        waiting: set[Expr] = set()
        reductions = []
        missing = self._missing(tasks)
        used = self._used(tasks, missing)
        for node in missing:
            if node not in used:  # such as the widening of a factor that stays in its half type
                waiting.update([node] if not waiting.isdisjoint(node.operands) else [])
            elif not waiting.isdisjoint(node.operands):
                waiting.add(node)
            elif node.free <= self._writer.variables.keys() and node not in self._writer.values:
                if isinstance(node, Reduce) and self._stage.loops(node.over):
                    waiting.add(node)
                    reductions.append(node)
                elif not self._is_read_as_index(node):
                    self._compute(node)
        return waiting, reductions

    def _used(self, tasks: Sequence[_Task], missing: Sequence[Expr]) -> set[Expr]:
        used = {operand for task in tasks for operand in task.goal.operands}
        for node in (node for node in reversed(missing) if node in used):
            used.update(self._inputs(node))
        return used

    def _inputs(self, node: Expr) -> Sequence[Expr]:
        """Return the values from which `node` is emitted."""
        if isinstance(node, Reduce) and self._is_product(node):
            return factors(node)
        return rounding.sources_of_rounding(self._writer, node) or node.operands

    def _is_product(self, node: Reduce) -> bool:
        return must_be_product(node) or self._stage.is_matrix_product(node)

    def _is_read_as_index(self, node: Expr) -> bool:
        """Return whether only argmax and argmin use `node`, as the position of their terms."""
        is_varying = isinstance(node, Position) and bool(node.free)
        return is_varying and all(
            isinstance(user, Reduce)
            and user.reducer in (reducers.ARGMAX, reducers.ARGMIN)
            and user.args[0] is not node
            for user in self._users[node]
        )

    def _make_pass(
        self, reductions: list[Reduce], ready: list[_Task], pending: list[_Task]
    ) -> list[_Task]:
        """Emit one loop with all the work that fits in it, and return the finished tasks."""
        started = _accumulators(self._writer, reductions)
        candidates = [*(_Task(each, each.loops) for each in started), *ready]
        for var in dict.fromkeys(task.loops[0] for task in candidates if task.loops):
            accumulating = [each for each in started if each.loops[0] is var]
            results = [node for each in accumulating for node in each.nodes]
            joining = [task for task in ready if task.loops[:1] == (var,)]
            group = self._safe_together(joining, pending, results)
            if accumulating or group:
                break
        else:
            raise AssertionError("in-place stores wait for each other")

        inside = [_Task(each, each.loops[1:]) for each in accumulating]
        inside += [_Task(task.goal, task.loops[1:]) for task in group]
        for each in accumulating:
            each.start()
        outer_carries = dict(self._carries)
        roots = (operand for task in inside for operand in task.goal.operands)
        is_known = lambda node: node in self._writer.values and var not in node.free
        for node in postorder(roots, is_known):
            if isinstance(node, Scan) and node.along is var:
                self._carries[node] = start_scan(self._writer, node)
        with self._writer.loop(var):
            self.run(inside)
        if (interior := self._stage.interior) and interior.var is var:
            with self._writer.loop(var, is_interior=True):
                for condition, holds in interior.decided.items():
                    axes = self._stage.axes(condition.free)
                    self._writer.values[condition] = self._writer.full(axes, holds, BOOL)
                self.run(inside)
            if self._stage.pipelining:
                self._writer.renew_rows()
        self._carries = outer_carries
        for each in accumulating:
            each.finish()
        return group

    def _safe_together(
        self, group: list[_Task], pending: list[_Task], results: Sequence[Expr]
    ) -> list[_Task]:
        """Drop from `group` the stores that would overwrite what other tasks must still load."""
        while self._stage.nest.updated_in_place:
            outside = self._missing((task for task in pending if task not in group), results)
            unread = {node.buffer for node in outside if isinstance(node, Load)}
            safe = [t for t in group if not (isinstance(t.goal, Store) and t.goal.buffer in unread)]
            if len(safe) == len(group):
                break
            group = safe
        return group

    def _perform(self, tasks: list[_Task]) -> None:
        stores = [task.goal for task in tasks if isinstance(task.goal, Store)]
        for task in tasks:
            if isinstance(task.goal, Accumulator):
                task.goal.add()
        in_memory = (x for x in stores if (x.buffer, x.index) not in self._stage.registers)
        if any(store.buffer in self._stage.nest.updated_in_place for store in in_memory):
            self._writer.line("tl.debug_barrier()  # other threads may still need the old values")
        if self._stage.pipelining:  # a wide result can then free its registers as it is stored
            stores.sort(key=lambda store: store.buffer.dtype.itemsize)
        for store in self._records.store(stores):
            self._store(store)

    def _store(self, store: Store) -> None:
        writer, axes = self._writer, self._stage.axes(store.over)
        if register := self._stage.registers.get((store.buffer, store.index)):
            value = writer.broadcast(
                values.typed(writer.values[store.value], store.value.dtype), axes
            )
            writer.updates[register.name] = writer.assign("next", _permuted(value, register.axes))
            return
        mask = writer.all_of([writer.mask(store.over), writer.is_first_program(store.over)])
        value = writer.values[store.value].along(axes)
        args = [self._address(store.buffer, store.index, axes), value.text]
        if mask is not None:
            args.append(f"mask={mask.along(axes)}")
        if store.mode is StoreMode.MUL:
            raise NotImplementedError("Triton has no atomic product")
        if prim := store.mode.combiner:
            writer.line(f'tl.atomic_{prim.name}({", ".join(args)}, sem="relaxed")')
        else:
            writer.line(f"tl.store({', '.join(args)})")

    def _address(self, buffer: Buffer, index: Index, axes: tuple[Var, ...]) -> str:
        """Return a tile of pointers that has every one of `axes` at its full length."""
        address = Value(pointer_name(buffer))
        if index.terms or index.offset != 0:
            address = infix(address, "+", self._writer.index(index, axes))
        known = [self._writer.values[value].axes for value in index.values]
        is_full = self._stage.axes(index.free) == axes and all(
            held == self._stage.axes(v.free) for held, v in zip(known, index.values, strict=True)
        )
        return (
            address.text if is_full else f"tl.broadcast_to({address}, {self._writer.shape(axes)})"
        )

    def _compute(self, node: Expr) -> None:
        writer = self._writer
        if isinstance(node, Arranged):
            writer.values[node] = arranged(writer, node)
        elif isinstance(node, Reduce):
            family = [node]
            if node.shares_state:
                others = (each for each in self._stage.nodes if isinstance(each, Reduce))
                family = [each for each in others if each.picking(0) is node.picking(0)]
            (accumulator,) = _accumulators(writer, family)
            accumulator.start()
            accumulator.add()
            accumulator.finish()
        else:
            writer.values[node] = self._value(node)

    def _value(self, node: Expr) -> Value:
        writer = self._writer
        match node:
            case Const():
                return values.constant(node.value, node.dtype)
            case Argument(name):
                return Value(f"tl.full([], {name}, {values.triton_type(node.dtype)})")
            case Position(index):
                place = writer.index(index)
                wide = values.convert(place, I64, I64) if place.axes else None
                return self._named(node, "position", wide or call("tl.cast", place, "tl.int64"))
            case IsNegative(index):
                # A scalar may be a Python bool, which becomes a tensor by being assigned.
                condition = writer.is_negative(index)
                if not condition.axes:
                    return writer.assign("in_range", condition)
                return self._named(node, "in_range", condition)
            case Load():
                return self._records.load(node) or writer.assign(node.buffer.name, self._load(node))
            case Apply():
                return self._apply(node)
            case Check():
                return self._check(node)
            case Scan():
                return scan(writer, node, self._carries.get(node))
        raise TypeError(f"not a kernel expression: {type(node).__name__}")

    def _load(self, node: Load) -> Value:
        writer, axes = self._writer, self._stage.axes(node.free)
        if register := self._stage.registers.get((node.buffer, node.index)):
            tile = _permuted(Value(*register), self._stage.axes(register.axes))
            is_padded = node in self._factors and writer.mask(node.free)
            return writer.where(is_padded or None, tile, values.constant(0, node.dtype))
        wanted = None if node.mask is TRUE else writer.values[node.mask]
        mask = writer.all_of([writer.mask(node.free), wanted])
        masking = "" if mask is None else f", mask={mask.along(axes)}"
        if masking and node in self._factors:  # so it need not pass through registers
            masking += ", other=0.0"
        return Value(f"tl.load({self._address(node.buffer, node.index, axes)}{masking})", axes)

    def _apply(self, node: Apply) -> Value:
        writer = self._writer
        if rounding.sources_of_rounding(writer, node):
            return writer.assign("rounded", rounding.widened(writer, node.args[0]))
        if node in self._coarse:  # as a square, it may be subnormal
            exponent = values.typed(writer.values[node.args[0]], F32)
            root = writer.assign("root", rounding.hardware_exp(writer, exponent, 0.5))
            return writer.assign("exp", infix(root, "*", root))
        args = self._writer.aligned(*(self._writer.values[arg] for arg in node.args))
        stem = _RESULT_NAMES.get(node.prim, node.prim.name)
        if node.prim is prims.CAST:
            stem = f"{args[0]}_{node.dtype}" if args[0].text.isidentifier() else f"as_{node.dtype}"
        if node.prim is prims.POW and node.args[1] is const(-1.5, F32):
            may_be_negative = str(not is_never_positive(-node.args[0]))
            base = writer.assign("base", values.typed(args[0], F32))
            rsqrt = "flushing_rsqrt" if writer.arch.backend == "cuda" else "tl.rsqrt"
            value = call("inverse_cube_of_root", base, call(rsqrt, base), may_be_negative)
        elif node.prim is prims.ROUGH_TANH:
            is_native = writer.arch.packs_bfloat16 and node.dtype is F32
            tanh = "rough_tanh" if is_native else "libdevice.tanh"
            stem, value = "tanh", call(tanh, values.typed(args[0], node.dtype))
        else:
            value = values.applied(node, args)
        return self._named(node, stem, value)

    def _check(self, node: Check) -> Value:
        writer = self._writer
        ok, mask = writer.values[node.ok], writer.mask(node.ok.free)
        if mask is not None:
            ok = writer.infix(ok, "|", Value(f"~{mask}", mask.axes, values.UNARY))
        writer.line(f"tl.device_assert({ok}, {fault_message(node.fault)!r})")
        value = writer.values[node.value]
        is_plain = value.text.isidentifier() or value.is_literal
        return value if is_plain else writer.assign("checked", value)

    def _named(self, node: Expr, stem: str, value: Value) -> Value:
        """Assign `value` to a variable, unless it is short and has one use in the same scope."""
        users = self._users[node]
        if len(users) == 1 and len(value.text) <= _LONGEST_INLINE:
            (user,) = users
            scope = frozenset(user.over) if isinstance(user, Store) else loops_of(user)
            if isinstance(user, Store) and len(scope) > 1:
                return self._writer.assign("result" if user.value is node else stem, value)
            is_elementwise = isinstance(user, Apply | Store | Load) or (
                isinstance(user, Reduce) and user.reducer is reducers.SUM
            )
            if is_elementwise and scope == node.free:
                return value
        return self._writer.assign(stem, value)
