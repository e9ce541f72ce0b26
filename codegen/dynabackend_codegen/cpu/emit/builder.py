"""Writes one LLVM function as text.

A pure instruction goes to the outermost open scope in which its operands exist, and is written
once there. So emitters get loop-invariant code motion and common subexpressions for nothing, and
LLVM needs almost no optimisation passes, which is where its compile time would go.
"""

from __future__ import annotations

import functools
import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from dynabackend_codegen.ir.dtypes import BF16, BOOL, F16, F32, F64, I64, DType, Number

_REGISTER_TYPES = {BOOL: "i1", F16: "float", BF16: "float", F32: "float", F64: "double"}


@functools.cache
def llvm_type(dtype: DType | None, lanes: int = 1) -> str:
    """Return the LLVM type of a value in registers, where half types are held as float32."""
    element = "ptr" if dtype is None else _REGISTER_TYPES.get(dtype) or f"i{dtype.bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Value(NamedTuple):
    """An SSA value. A `dtype` of None is a pointer. `depth` is that of the scope defining it."""

    ref: str
    dtype: DType | None
    lanes: int = 1
    depth: int = 0
    known: Number | None = None  # the value of every lane, if it is a constant

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{llvm_type(self.dtype, self.lanes)} {self.ref}"


def mangled(dtype: DType | None, lanes: int) -> str:
    """Return a type as it is written in the name of an intrinsic."""
    assert dtype is not None
    element = "i1" if dtype is BOOL else f"{'f' if dtype.is_float else 'i'}{dtype.bits}"
    return element if lanes == 1 else f"v{lanes}{element}"


def constant(value: Number, dtype: DType, lanes: int = 1) -> Value:
    value = dtype.convert(value)
    text = f"0x{struct.pack('>d', value).hex().upper()}" if dtype.is_float else str(value).lower()
    ref = text if lanes == 1 else f"splat ({llvm_type(dtype)} {text})"
    return Value(ref, dtype, lanes, 0, value)


def constant_vector(values: Sequence[Number], dtype: DType) -> Value:
    return Value(f"<{', '.join(str(constant(v, dtype)) for v in values)}>", dtype, len(values))


@functools.lru_cache(maxsize=1024)
def _shuffle_mask(*picks: int) -> str:
    listed = f"<{', '.join(f'i32 {pick}' for pick in picks)}>"
    return f"<{len(picks)} x i32> {listed if any(picks) else 'zeroinitializer'}"


@dataclass
class Module:
    """The functions of one kernel, and the declarations that they need."""

    declarations: dict[str, str] = field(default_factory=dict)
    functions: list[str] = field(default_factory=list)
    branching_accesses: int = 0  # vector loads and stores for which LLVM branches on each lane
    # LLVM's analysis of outer counters takes long, and pays only around very short loops.
    hides_counters: bool = False

    def __str__(self) -> str:
        return "\n".join([*self.functions, *self.declarations.values(), ""])


@dataclass
class _Scope:
    label: str  # of the block that is open at the end of `lines`
    floor: int  # nothing inside is hoisted above this depth
    lines: list[str] = field(default_factory=list)
    written: dict[str, Value] = field(default_factory=dict)
    held: dict[Variable, str] = field(default_factory=dict)  # what each has been set to
    carried: dict[Variable, str] | None = None  # a loop's phi for each outer one that it reads
    has_loops: bool = False


class Builder:
    def __init__(self, module: Module) -> None:
        self.module = module
        self._scopes = [_Scope("entry", 0)]
        self._allocations: list[str] = []
        self._count = 0

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    @property
    def has_loops(self) -> bool:
        return self._scopes[-1].has_loops

    def finish(self, signature: str, result: str = "void") -> None:
        """Adds the function to the module."""
        body = [*self._allocations, *self._scopes[0].lines, f"ret {result}"]
        text = "\n".join([line if line[-1] == ":" else "  " + line for line in body])
        self.module.functions.append(f"define {signature} nounwind {{\nentry:\n{text}\n}}\n")

    def _fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def pure(
        self, text: str, dtype: DType | None, lanes: int, operands: Sequence[Value], floor: int = 0
    ) -> Value:
        """Emit an instruction that may be shared, and hoisted as far out as depth `floor`."""
        depth = max(self._scopes[-1].floor, floor)
        for operand in operands:
            depth = operand.depth if operand.depth > depth else depth
        scope = self._scopes[depth]
        value = scope.written.get(text)
        if value is None:
            value = scope.written[text] = Value(self._fresh("%v"), dtype, lanes, depth)
            scope.lines.append(f"{value.ref} = {text}")
        # Types that LLVM does not tell apart, as I8 and U8, share their instructions.
        return value if value.dtype is dtype else value._replace(dtype=dtype)

    def here(self, text: str, dtype: DType | None, lanes: int = 1) -> Value:
        """Emit an instruction that has a result and must stay in place."""
        value = Value(self._fresh("%v"), dtype, lanes, self.depth)
        self._scopes[-1].lines.append(f"{value.ref} = {text}")
        return value

    def effect(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def leave(self, result: Value) -> None:
        """Return from the function, at the end of the body of a `when`."""
        self._scopes[-1].lines += [f"ret {result}", f"{self._fresh('unreached')}:"]

    def forget_loads(self) -> None:
        """Stop reusing this scope's loads, so that they hold no registers until reloaded."""
        scope = self._scopes[-1]
        scope.written = {k: v for k, v in scope.written.items() if not k.startswith("load")}
        self.effect('fence syncscope("singlethread") seq_cst')

    def pinned(self, value: Value, register: str) -> Value:
        """Have `value` in a register of that class at this point, and not computed later."""
        text = f'call {value.type} asm sideeffect "", "={register},0"({value})'
        return self.here(text, value.dtype, value.lanes)

    def opaque(self, value: Value) -> Value:
        """Keep LLVM from looking at how a vector of floats was made. It costs no instruction."""
        return (
            self.intrinsic("llvm.arithmetic.fence", value) if value.dtype in (F32, F64) else value
        )

    def call_text(self, name: str, result: str, args: Sequence[Value]) -> str:
        """Declares an external function or intrinsic, and returns the text of a call to it."""
        if name not in self.module.declarations:
            types = ", ".join(arg.type for arg in args)
            self.module.declarations[name] = f"declare {result} @{name}({types})"
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def call(self, name: str, dtype: DType | None, lanes: int, *args: Value) -> Value:
        """Emit a call to a function without side effects."""
        return self.pure(self.call_text(name, llvm_type(dtype, lanes), args), dtype, lanes, args)

    def intrinsic(self, name: str, *args: Value) -> Value:
        """Emit a call to the form of an intrinsic that has the type of its first operand."""
        dtype, lanes = args[0].dtype, args[0].lanes
        return self.call(f"{name}.{mangled(dtype, lanes)}", dtype, lanes, *args)

    def outlined(
        self, name: str, result: str, args: Sequence[Value], body: Callable[..., Value], traits: str
    ) -> str:
        """Return the text of a call to a function of this module, which `body` writes just once."""
        if name not in self.module.declarations:
            self.module.declarations[name] = ""  # it is defined, so it needs no declaration
            own = [Value(f"%a{n}", arg.dtype, arg.lanes) for n, arg in enumerate(args)]
            returned = body(callee := Builder(self.module), *own)
            head = f"internal {result} @{name}({', '.join(map(str, own))}) {traits}"
            callee.finish(head, str(returned))
        return self.call_text(name, result, args)

    def binary(self, opcode: str, left: Value, right: Value) -> Value:
        left, right = self.same_lanes(left, right)
        return self.pure(f"{opcode} {left}, {right.ref}", left.dtype, left.lanes, (left, right))

    def compare(self, predicate: str, left: Value, right: Value) -> Value:
        """Emit a comparison. `predicate` includes the opcode, as in "icmp slt"."""
        left, right = self.same_lanes(left, right)
        return self.pure(f"{predicate} {left}, {right.ref}", BOOL, left.lanes, (left, right))

    def convert(self, opcode: str, value: Value, dtype: DType | None) -> Value:
        text = f"{opcode} {value} to {llvm_type(dtype, value.lanes)}"
        return self.pure(text, dtype, value.lanes, (value,))

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        if condition.known is not None:
            return self.same_lanes(condition, if_true, if_false)[1 if condition.known else 2]
        args = self.same_lanes(condition, if_true, if_false)
        return self.pure("select {}, {}, {}".format(*args), if_true.dtype, args[0].lanes, args)

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.known is not None and value.dtype is not None:
            return constant(value.known, value.dtype, lanes)
        text = f"insertelement {llvm_type(value.dtype, lanes)} poison, {value}, i32 0"
        first = self.pure(text, value.dtype, lanes, (value,))
        return self.shuffle(first, first, [0] * lanes)

    def same_lanes(self, *values: Value) -> Sequence[Value]:
        widths = {value.lanes for value in values}
        return values if len(widths) == 1 else [self.splat(x, max(widths)) for x in values]

    def shuffle(self, low: Value, high: Value, picks: Sequence[int]) -> Value:
        """Select lanes `picks` from the concatenation of two vectors of one type."""
        if len(picks) == 1:
            return self.lane((low, high)[picks[0] // low.lanes], picks[0] % low.lanes)
        mask = _shuffle_mask(*picks)
        return self.pure(f"shufflevector {low}, {high}, {mask}", low.dtype, len(picks), (low, high))

    def repeated(self, value: Value, lanes: int) -> Value:
        """Fill a wider vector with copies."""
        if value.lanes in (1, lanes):
            return self.splat(value, lanes)
        return self.shuffle(value, value, [lane % value.lanes for lane in range(lanes)])

    def by_register(self, args: Sequence[Value], full: int, call: Callable[..., Value]) -> Value:
        """Apply `call`, which pads its operands to `full` lanes, to operands of any width."""
        lanes = args[0].lanes
        if lanes <= full:
            result = call(*args)
            return result if lanes == full else self.shuffle(result, result, range(lanes))
        low, high = (
            self.by_register([self.shuffle(a, a, half) for a in args], full, call)
            for half in (range(lanes // 2), range(lanes // 2, lanes))
        )
        return self.shuffle(low, high, range(lanes))

    def lane(self, vector: Value, lane: int) -> Value:
        if vector.lanes == 1:
            return vector
        return self.pure(f"extractelement {vector}, i32 {lane}", vector.dtype, 1, (vector,))

    def any_lane(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.call(f"llvm.vector.reduce.or.v{mask.lanes}i1", BOOL, 1, mask)

    def fetched(self, value: Value, users: Sequence[Value]) -> Value:
        """Reload a constant next to `users`, so that it holds no register between uses."""
        line = f"internal constant {value}"
        name = f"@constant{hashlib.sha1(line.encode()).hexdigest()[:12]}"
        self.module.declarations[name] = f"{name} = {line}"
        text = f"load volatile {value.type}, ptr {name} ; for {users[0].ref}"
        return self.pure(text, value.dtype, value.lanes, users)._replace(known=value.known)

    def stack_bytes(self, count: int) -> Value:
        pointer = Value(self._fresh("%stack"), None)
        self._allocations.append(f"{pointer.ref} = alloca i8, i64 {count}, align 64")
        return pointer

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self, initial.dtype, initial.lanes, self.depth)
        variable.set(initial)
        return variable

    def _held(self, variable: Variable, depth: int) -> str:
        scope = self._scopes[depth]
        if variable not in scope.held:
            if scope.carried is None:
                return self._held(variable, depth - 1)
            scope.held[variable] = scope.carried[variable] = self._fresh("%v")
        return scope.held[variable]

    def _phi(self, name: str, variable: Variable, body: _Scope) -> str:
        """Join what a variable held before `body`, which has just ended, with what it holds now."""
        before = f"[{self._held(variable, self.depth)}, %{self._scopes[-1].label}]"
        kind = llvm_type(variable.dtype, variable.lanes)
        return f"{name} = phi {kind} {before}, [{body.held[variable]}, %{body.label}]"

    def _join(self, body: _Scope, label: str, may_skip: bool) -> None:
        """Start the block that follows `body`."""
        outer = self._scopes[-1]
        outer.lines.append(f"{label}:")
        for variable, ref in body.held.items():
            if variable.depth <= self.depth:
                if may_skip:
                    outer.lines.append(self._phi(ref := self._fresh("%v"), variable, body))
                outer.held[variable] = ref
        outer.label = label

    @contextmanager
    def loop(self, start: Value, stop: Value, step: int, name: str = "i") -> Iterator[Value]:
        """Emit `for counter in range(start, stop, step)`."""
        is_known = start.known is not None and stop.known is not None
        length = stop.known - start.known if is_known else 0  # type: ignore[operator]
        if 0 < length <= step:
            yield start
            return
        outer, label = self._scopes[-1], self._fresh(f"{name}.")
        body = _Scope(f"{label}.body", outer.floor, carried=(carried := dict[Variable, str]()))
        for scope in self._scopes:
            scope.has_loops = True
        self._scopes.append(body)
        yield Value(f"%{label}", I64, 1, self.depth)
        self._scopes.pop()
        is_hidden = body.has_loops and self.module.hides_counters
        counter = f"%{label}.at" if is_hidden else f"%{label}"
        guard = [
            f"%{label}.runs = icmp slt {start}, {stop.ref}",
            f"br i1 %{label}.runs, label %{label}.body, label %{label}.done",
        ]
        outer.lines += [
            *([f"br label %{label}.body"] if length > 0 else guard),
            f"{label}.body:",
            f"{counter} = phi i64 [{start.ref}, %{outer.label}], [%{label}.next, %{body.label}]",
            *(self._phi(name, variable, body) for variable, name in carried.items()),
            *[f"%{label} = freeze i64 {counter}"] * is_hidden,
            *body.lines,
            f"%{label}.next = add nsw i64 %{label}, {step}",
            f"%{label}.again = icmp slt i64 %{label}.next, {stop.ref}",
            f"br i1 %{label}.again, label %{label}.body, label %{label}.done",
        ]
        self._join(body, f"{label}.done", may_skip=length <= 0)

    @contextmanager
    def when(self, condition: Value, rarely: bool = False) -> Iterator[None]:
        """Emit `if condition:`. Nothing is hoisted out of its body."""
        outer, label = self._scopes[-1], self._fresh("if.")
        body = _Scope(f"{label}.then", self.depth + 1)
        self._scopes.append(body)
        yield
        self._scopes.pop()
        weights = ", !prof !0" if rarely else ""
        if rarely:
            self.module.declarations["!0"] = '!0 = !{!"branch_weights", i32 1, i32 2000}'
        outer.lines += [
            f"br {condition}, label %{label}.then, label %{label}.done{weights}",
            f"{label}.then:",
            *body.lines,
            f"br label %{label}.done",
        ]
        self._join(body, f"{label}.done", may_skip=True)

    def patched(
        self, usual: Value, condition: Value, rare: Callable[[], Value], name: str
    ) -> Value:
        """Emit a branch that gives `rare()` if the scalar `condition` holds, else `usual`.

        Like a pure instruction it is hoisted, so `rare` may use only values that are no deeper
        than `usual` or `condition`. With those two, `name` identifies it, so that it is shared.
        """
        depth = max(self._scopes[-1].floor, usual.depth, condition.depth)
        written, key = self._scopes[depth].written, f"{name} {usual} {condition}"
        if key not in written:
            inner = self._scopes[depth + 1 :]
            del self._scopes[depth + 1 :]
            result = self.variable(usual)
            with self.when(condition, rarely=True):
                result.set(rare())
            written[key] = result.get()
            self._scopes += inner
        return written[key]


@dataclass(eq=False)
class Variable:
    """A mutable value. The builder joins its assignments with phis."""

    builder: Builder
    dtype: DType | None
    lanes: int
    depth: int  # of the scope in which it exists

    def get(self) -> Value:
        depth = self.builder.depth
        return Value(self.builder._held(self, depth), self.dtype, self.lanes, depth)

    def set(self, value: Value) -> None:
        self.builder._scopes[-1].held[self] = self.builder.splat(value, self.lanes).ref
