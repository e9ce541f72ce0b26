"""Kernel expressions: an immutable, hash-consed DAG of scalar values over loop variables.

An expression says what a value is, not where it is computed. Its `free` variables tell a
scheduler which loops it belongs in. Reductions are expressions too, so they nest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import BOOL, F32, I64, DType, Number
from dynabackend_codegen.ir.index import Index, Indirect, Var, as_index, in_order
from dynabackend_codegen.ir.interning import Interned
from dynabackend_codegen.ir.prims import Prim
from dynabackend_codegen.ir.sizes import Size, is_nonnegative

if TYPE_CHECKING:
    from dynabackend_codegen.ir.state import Reducer
    from dynabackend_codegen.ir.traversal import Rewriter

Operand: TypeAlias = "Expr | Number"
Operator: TypeAlias = Callable[["Expr", Operand], "Expr"]
_START = as_index(0)


def _both_ways(prim: Prim) -> tuple[Operator, Operator]:
    """Return the methods that apply `prim` with the expression on the left, and on the right."""
    return lambda a, b: apply(prim, a, b), lambda a, b: apply(prim, b, a)


class Expr(metaclass=Interned):
    """Equal expressions are the same object, so `==` is identity; compare values with `eq`."""

    def _describe(self, dtype: DType, operands: tuple[Expr, ...], *indices: Index) -> None:
        self.dtype: DType = dtype
        self.indices: tuple[Index, ...] = indices
        free: frozenset[Var] = frozenset()
        for part in operands + indices:
            free = part.free if free <= part.free else free | part.free
        for index in indices:
            operands += index.values
        self.operands: tuple[Expr, ...] = operands
        self.free: frozenset[Var] = free

    def rebuild(self, new: Rewriter) -> Expr:
        return self

    def applies(self, *candidates: Prim) -> bool:
        """Return whether it is one of these primitives, applied to its `operands`."""
        return isinstance(self, Apply) and self.prim in candidates

    def as_index(self, limit: Size) -> Index:
        """Return this int64 value as an index that is known to lie in `range(limit)`."""
        return Index(((Indirect(self, limit), 1),), 0)

    def to(self, dtype: DType) -> Expr:
        return cast(self, dtype)

    def eq(self, other: Operand) -> Expr:
        return apply(prims.EQ, self, other)

    def ne(self, other: Operand) -> Expr:
        return apply(prims.NE, self, other)

    __add__, __radd__ = _both_ways(prims.ADD)
    __sub__, __rsub__ = _both_ways(prims.SUB)
    __mul__, __rmul__ = _both_ways(prims.MUL)
    __truediv__, __rtruediv__ = _both_ways(prims.DIV)
    __and__, __rand__ = _both_ways(prims.AND)
    __or__, __ror__ = _both_ways(prims.OR)
    __xor__, __rxor__ = _both_ways(prims.XOR)
    __lshift__, __rlshift__ = _both_ways(prims.SHL)
    __rshift__, __rrshift__ = _both_ways(prims.SHR)
    __lt__, __gt__ = _both_ways(prims.LT)
    __le__, __ge__ = _both_ways(prims.LE)

    def __neg__(self) -> Expr:
        return apply(prims.NEG, self)

    def __abs__(self) -> Expr:
        return apply(prims.ABS, self)

    def __invert__(self) -> Expr:
        return apply(prims.NOT, self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel expression has no truth value; use where() or `is None`")


class Const(Expr):
    """A constant, built by `const`. It is keyed by its text, as 0.0 == -0.0 and NaN != NaN."""

    text: str
    dtype: DType

    def _derive(self) -> None:
        self._describe(self.dtype, ())
        number = float(self.text) if self.dtype.is_float else int(self.text)
        self.value: Number = bool(number) if self.dtype is BOOL else number

    @property
    def is_denormal(self) -> bool:
        """Such a value is never folded, since the thread that runs a kernel may take it as 0."""
        return 0 < abs(self.value) < 2.0 ** (-1022 if self.dtype.itemsize == 8 else -126)

    def as_index(self, limit: Size) -> Index:
        return as_index(int(self.value))


class Argument(Expr):
    """A float64 scalar that is passed at launch. Integer scalars are sizes."""

    name: str
    dtype: DType

    def _derive(self) -> None:
        self._describe(self.dtype, ())


class Position(Expr):
    """The int64 value of an index."""

    index: Index

    def _derive(self) -> None:
        self._describe(I64, (), self.index)

    def rebuild(self, new: Rewriter) -> Expr:
        return position(new.index(self.index))

    def as_index(self, limit: Size) -> Index:
        return self.index


class IsNegative(Expr):
    """The test `index < 0`, to which `less` reduces every comparison of indices."""

    index: Index

    def _derive(self) -> None:
        self._describe(BOOL, (), self.index)

    def rebuild(self, new: Rewriter) -> Expr:
        return less(new.index(self.index), 0)


@dataclass(frozen=True)
class Buffer:
    """Memory that is addressed in elements from a pointer."""

    name: str
    dtype: DType


class Load(Expr):
    """A read of `buffer[index]`. Where `mask` is false, it reads nothing and is unspecified."""

    buffer: Buffer
    index: Index
    mask: Expr

    def _derive(self) -> None:
        self._describe(self.buffer.dtype, () if self.mask is TRUE else (self.mask,), self.index)

    def rebuild(self, new: Rewriter) -> Expr:
        return load(self.buffer, new.index(self.index), new.expr(self.mask))


class Apply(Expr):
    """A primitive applied to operands. Build one with `apply`, `cast`, `where` or an operator."""

    prim: Prim
    args: tuple[Expr, ...]
    dtype: DType

    def _derive(self) -> None:
        self._describe(self.dtype, self.args)

    def rebuild(self, new: Rewriter) -> Expr:
        args = tuple(map(new.expr, self.args))
        if self.prim is prims.CAST:
            return cast(args[0], self.dtype)
        if self.prim is prims.BITCAST:
            return bitcast(args[0], self.dtype)
        return where(*args) if self.prim is prims.SELECT else apply(self.prim, *args)


@dataclass(frozen=True)
class Fault:
    """The exception that the caller raises when a `Check` fails."""

    error: type[Exception]
    message: str


class Check(Expr):
    """Gives `value`, and reports `fault` where `ok` is false. The value must be safe even then."""

    value: Expr
    ok: Expr
    fault: Fault

    def _derive(self) -> None:
        self._describe(self.value.dtype, (self.value, self.ok))

    def rebuild(self, new: Rewriter) -> Expr:
        return check(new.expr(self.value), new.expr(self.ok), self.fault)


class Reduce(Expr):
    """A result of reducing `args` over all values of `over`, which it binds, in any order.

    A variable may be bound here and free elsewhere in the kernel; that is how the passes of a
    softmax come to share their loads. A reduction with `fixed_order` is computed in several
    places, so a target must add its terms in an order that depends on nothing but their number.
    `pick` counts through the elements of the row's results, and then through those of its state.
    """

    reducer: Reducer
    over: tuple[Var, ...]
    args: tuple[Expr, ...]
    fixed_order: bool = False
    pick: int = 0

    def _derive(self) -> None:
        self.flat = self.reducer.flat(tuple(arg.dtype for arg in self.args))
        self.initial = self.flat.initial
        self.shares_state = self.pick > 0 or self.flat.result_count > 1
        limits = tuple(value for var in self.over for value in var.values)
        self._describe(self.flat.empty[self.pick].dtype, self.args + limits)
        self.free = self.free.union(*(var.free for var in self.over)).difference(self.over)

    def rebuild(self, new: Rewriter) -> Expr:
        args = tuple(new.expr(arg) for arg in self.args)
        return Reduce(self.reducer, new.bound(self.over), args, self.fixed_order, self.pick)

    def picking(self, pick: int) -> Reduce:
        """Return another value of the same state. All that share a state agree on `picking(0)`."""
        return Reduce(self.reducer, self.over, self.args, self.fixed_order, pick)

    def in_fixed_order(self) -> Reduce:
        return Reduce(self.reducer, self.over, self.args, True, self.pick)


class Arranged(Reduce):
    """Element `at` of the row of `length` that the terms make, in the order that `reducer` names.

    It is unspecified where an `at` without indirect values runs off the row. `ir/arrangements.py`
    builds these. Staging removes them, or leaves those that a tile can hold.
    """

    reducer: Reducer
    over: tuple[Var, ...]
    args: tuple[Expr, ...]
    fixed_order: bool = False  # never, since no order of the terms changes the row
    pick: int = 0
    at: Index = _START
    length: Index = _START

    def _derive(self) -> None:
        self.shares_state, self.initial = False, ()
        self.row = self.reducer, self.over, self.args, self.length  # the same for all its elements
        self._describe(self.args[0].dtype, self.args, self.at, self.length)
        terms = (each.free for group in (self.args, self.over) for each in group)
        self.rows: frozenset[Var] = frozenset().union(*terms).difference(self.over)
        self.free = self.rows | self.at.free

    def rebuild(self, new: Rewriter) -> Expr:
        args, (at, length) = tuple(map(new.expr, self.args)), map(new.index, self.indices)
        return Arranged(self.reducer, new.bound(self.over), args, False, 0, at, length)

    def picking(self, pick: int) -> Reduce:
        return self

    def in_fixed_order(self) -> Reduce:
        return self


class Call(Expr):
    """The int64 result of a target's routine, which works on the memory where `addresses` lie.

    Only a schedule makes one, as the value of the one store of a stage.
    """

    routine: str
    addresses: tuple[Load, ...]
    args: tuple[Expr, ...]
    cost: float  # in simple vector instructions

    def _derive(self) -> None:
        self._describe(I64, (*self.addresses, *self.args))


class Scan(Expr):
    """The reduction of `arg` over `0..along`, inclusive, in that order.

    Its state is one value. A scan with any other state is a `Recurrence` of its kernel.
    """

    reducer: Reducer
    along: Var
    arg: Expr

    def _derive(self) -> None:
        self._describe(self.arg.dtype, (self.arg,))
        self.free = self.free | self.along.free

    def rebuild(self, new: Rewriter) -> Expr:
        (along,) = new.bound((self.along,))
        return Scan(self.reducer, along, new.expr(self.arg))


def loops_of(node: Expr) -> frozenset[Var]:
    """Return the variables of the loops in which the node's own work is done."""
    if not isinstance(node, Reduce):
        return node.free
    return (node.rows if isinstance(node, Arranged) else node.free).union(node.over)


def looped(variables: Iterable[Var]) -> tuple[Var, ...]:
    """Return the variables that need a loop. One of a single step is the constant 0."""
    return tuple(var for var in variables if var.extent != 1)


def over_all(reducer: Reducer, value: Expr) -> Expr:
    """Reduce a value over all of its variables."""
    return Reduce(reducer, tuple(in_order(value.free)), (value,)) if value.free else value


def const(value: Number, dtype: DType) -> Const:
    held = dtype.convert(value)
    return Const(repr(held if dtype.is_float else int(held)), dtype)


TRUE = const(True, BOOL)
FALSE = const(False, BOOL)


def position(index: Index | Size) -> Expr:
    index = as_index(index)
    is_known = not index.terms and type(index.offset) is int
    return const(index.offset, I64) if is_known else Position(index)


def less(left: Index | Size, right: Index | Size) -> Expr:
    difference = as_index(left) - right
    bounds = difference.bounds()
    if bounds and is_nonnegative(bounds[0]):
        return FALSE
    if bounds and is_nonnegative(-bounds[1] - 1):
        return TRUE
    return IsNegative(difference)


def load(buffer: Buffer, index: Index, mask: Expr = TRUE) -> Expr:
    return const(0, buffer.dtype) if mask is FALSE else Load(buffer, index, mask)


def check(value: Expr, ok: Expr, fault: Fault) -> Expr:
    return value if ok is TRUE else Check(value, ok, fault)


def _unify(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    dtypes = [x.dtype for x in operands if isinstance(x, Expr)]
    if dtypes.count(dtypes[0]) < len(dtypes):
        raise TypeError(f"operands have different types: {dtypes}")
    return tuple([x if isinstance(x, Expr) else const(x, dtypes[0]) for x in operands])


def apply(prim: Prim, *operands: Operand) -> Expr:
    """Apply `prim` to the operands. Python numbers take the type of the other operands."""
    args = _unify(operands)
    dtype = args[0].dtype
    if dtype.is_half or len(args) != prim.arity:
        raise TypeError(f"{prim} does not take {[arg.dtype for arg in args]}")
    if dtype is BOOL and prim in (prims.AND, prims.OR):
        neutral, decisive = (TRUE, FALSE) if prim is prims.AND else (FALSE, TRUE)
        if args[0] is neutral or args[1] is decisive or args[0] is args[1]:
            return args[1]
        if args[1] is neutral or args[0] is decisive:
            return args[0]
    is_known = type(args[0]) is Const and prim in _EXACT_FOLDS
    if is_known and all(isinstance(x, Const) and not x.is_denormal for x in args):
        value = _EXACT_FOLDS[prim](*(a.value for a in args))  # type: ignore[attr-defined]
        return const(value, BOOL if prim.compares else dtype)
    return Apply(prim, args, BOOL if prim.compares else dtype)


# Rounding these to float32 after Python has rounded them to float64 gives the right bits.
_EXACT_FOLDS: dict[Prim, Callable[..., Number]] = {
    prims.ADD: lambda a, b: a + b,
    prims.SUB: lambda a, b: a - b,
    prims.MUL: lambda a, b: a * b,
    prims.ABS: abs,
    prims.NEG: lambda a: -a,
    prims.NOT: lambda a: not a if isinstance(a, bool) else ~a,
    prims.LT: lambda a, b: a < b,
    prims.LE: lambda a, b: a <= b,
    prims.EQ: lambda a, b: a == b,
    prims.NE: lambda a, b: a != b,
}


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    chosen, other = _unify((if_true, if_false))
    if condition is TRUE or chosen is other:
        return chosen
    if condition is FALSE:
        return other
    return Apply(prims.SELECT, (condition, chosen, other), chosen.dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    if isinstance(value, Const) and _converts_like_python(value, dtype):
        return const(value.value, dtype)
    if value.dtype is F32 and value.applies(prims.CAST) and value.operands[0].dtype.is_half:
        return cast(value.operands[0], dtype)  # widening lost nothing
    return Apply(prims.CAST, (value,), dtype)


def _converts_like_python(value: Const, dtype: DType) -> bool:
    if value.dtype.is_float and dtype.is_int:
        return dtype.lowest <= value.value <= dtype.highest
    # A long integer would be rounded twice on its way through a Python float.
    return not (value.dtype.is_int and dtype.is_float and abs(value.value) > 1 << 53)


def bitcast(value: Expr, dtype: DType) -> Expr:
    return Apply(prims.BITCAST, (value,), dtype)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply(prims.FMA, a, b, c)
