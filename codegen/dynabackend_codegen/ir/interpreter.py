"""The slow, obvious meaning of a kernel, in numpy. Every target is tested against it.

A value is an array with one axis per variable of its nest, of length 1 along the variables that
it does not depend on. Sums and math functions are computed in float64 and rounded once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, DType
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
)
from dynabackend_codegen.ir.index import Index, Quotient, Var
from dynabackend_codegen.ir.kernel import Kernel, Nest, Repeat, nested
from dynabackend_codegen.ir.sizes import estimate
from dynabackend_codegen.ir.traversal import postorder

Array: TypeAlias = np.ndarray[Any, Any]

STORAGE_TYPES: dict[DType, Any] = {
    BOOL: np.bool_,
    U8: np.uint8,
    I8: np.int8,
    I16: np.int16,
    I32: np.int32,
    I64: np.int64,
    F16: np.float16,
    BF16: np.uint16,
    F32: np.float32,
    F64: np.float64,
}


def interpret(
    kernel: Kernel, arrays: Sequence[Array], sizes: Sequence[int], arguments: Sequence[float]
) -> int:
    """Runs `kernel` on flat `arrays`, in place. Returns 0, or a fault's position plus one.

    Raises AssertionError if a store, or a load that is not masked off, is out of bounds.
    """
    run = _Run(kernel, arrays, sizes, arguments)
    with np.errstate(all="ignore"):
        run.steps(nested(zip(kernel.nests, kernel.loops, strict=True)))
    return kernel.faults.index(run.faults[0]) + 1 if run.faults else 0


def from_storage(stored: Array, dtype: DType) -> Array:
    """Return the numbers in `stored`. Numpy has no bfloat16, so those come as float32."""
    return (stored.astype(np.uint32) << 16).view(np.float32) if dtype is BF16 else stored


def to_storage(values: Array, dtype: DType) -> Array:
    """Convert `values` to `dtype`, in the form in which memory holds them."""
    values = _convert(values, dtype)
    return (values.view(np.uint32) >> 16).astype(np.uint16) if dtype is BF16 else values


class _Run:
    def __init__(
        self, kernel: Kernel, arrays: Sequence[Array], sizes: Sequence[int], floats: Sequence[float]
    ) -> None:
        self._memory = dict(zip(kernel.buffers, arrays, strict=True))
        self._sizes = dict(zip(kernel.sizes, sizes, strict=True))
        self._scalars = dict(zip(kernel.arguments, floats, strict=True))
        self._size = lambda size: estimate(size, self._sizes)
        self.faults: list[Fault] = []
        for buffer, held in kernel.recurrence.state.items() if kernel.recurrence else ():
            length = self._size(held.rows * held.length)
            self._memory[buffer] = np.zeros(length, STORAGE_TYPES[buffer.dtype])

    def steps(self, body: Sequence[Nest | Repeat[Nest]]) -> None:
        for item in body:
            if not isinstance(item, Repeat):
                self._nest(item)
                continue
            rounds = range(item.loop.rounds(self._size))
            for number in reversed(rounds) if item.loop.is_reversed else rounds:
                self._sizes[item.loop.counter] = number
                self.steps(item.body)

    def _nest(self, nest: Nest) -> None:
        self._axis = {var: axis for axis, var in enumerate(nest.variables)}
        self._point = (1,) * max(len(self._axis), 1)
        self._values: dict[Expr, Array] = {}
        stores = [store for store in nest.stores if not self._is_empty(store.over)]
        for node in postorder((x for store in stores for x in store.operands), self._skips):
            self._values[node] = self._evaluate(node)
        for store in stores:
            array, dtype = self._memory[store.buffer], store.buffer.dtype
            runs = self._flat(self._within_limits(store.over), store.over)
            offsets = self._flat(self._index(store.index), store.over)[runs]
            values = self._flat(self._values[store.value], store.over)[runs]
            self._require_in_bounds(store.buffer, offsets)
            if store.mode.combiner:
                totals = reducers.wide(from_storage(array, dtype))
                _function(store.mode.combiner).at(totals, offsets, values)
                values = totals[offsets]
            array[offsets] = to_storage(values, dtype)

    def _skips(self, node: Expr) -> bool:
        """Gives an empty reduction its value at once, since its terms may not be readable."""
        if not (isinstance(node, Reduce) and self._is_empty(node.over)):
            return False
        if isinstance(node, Arranged):
            self._values[node] = self._scalar(0, node.dtype)
            return True
        finds_position = node.reducer in (reducers.ARGMAX, reducers.ARGMIN)
        result = node.flat.empty[node.pick]
        (value,) = _applied(lambda: (result,), [], [])
        self._values[node] = self._scalar(0 if finds_position else value.item(), node.dtype)
        return True

    def _is_empty(self, variables: Sequence[Var]) -> bool:
        return any(self._size(var.extent) <= 0 for var in variables)

    def _within_limits(self, variables: Iterable[Var]) -> Array:
        """Return the points that the loops over `variables` reach."""
        tests = (self._index(var.index - var.limit) < 0 for var in variables if var.limit)
        return math.prod(tests, start=np.ones(self._point, bool))

    def _shape(self, variables: Sequence[Var]) -> tuple[int, ...]:
        shape = list(self._point)
        for var in variables:
            shape[self._axis[var]] = self._size(var.extent)
        return tuple(shape)

    def _spread(self, values: Array, variables: Sequence[Var]) -> Array:
        return np.broadcast_to(values, np.broadcast_shapes(values.shape, self._shape(variables)))

    def _flat(self, values: Array, variables: Sequence[Var]) -> Array:
        """Return the values at all points of `variables`, in loop order."""
        axes = [self._axis[var] for var in variables]
        values = np.broadcast_to(values, self._shape(variables))
        return np.moveaxis(values, axes, range(len(axes))).reshape(-1)

    def _scalar(self, value: float, dtype: DType) -> Array:
        return _convert(np.full(self._point, value), dtype)

    def _index(self, index: Index) -> Array:
        total = np.full(self._point, self._size(index.offset), np.int64)
        for atom, coefficient in index.terms:
            if isinstance(atom, Var):
                term = np.arange(self._size(atom.extent)).reshape(self._shape([atom]))
            elif isinstance(atom, Quotient):
                term = self._index(atom.dividend) // self._size(atom.divisor)
            else:
                term = self._values[atom.value]
            total = total + term * self._size(coefficient)
        return total

    def _require_in_bounds(self, buffer: Buffer, offsets: Array) -> None:
        length = len(self._memory[buffer])
        outside = offsets[(offsets < 0) | (offsets >= length)]
        if outside.size:
            raise AssertionError(f"{buffer.name}[{outside[0]}] is outside its {length} elements")

    def _evaluate(self, node: Expr) -> Array:
        values = self._values
        match node:
            case Const():
                return self._scalar(node.value, node.dtype)
            case Argument():
                return self._scalar(self._scalars[node], node.dtype)
            case Position(index):
                return self._index(index)
            case IsNegative(index):
                return self._index(index) < 0
            case Load(buffer, index, mask):
                return self._load(buffer, self._index(index), mask, self._within_limits(node.free))
            case Apply(prim, args, dtype):
                return apply_primitive(prim, [values[arg] for arg in args], dtype)
            case Check(value, ok, fault):
                if not (values[ok] | ~self._within_limits(ok.free)).all():
                    self.faults.append(fault)
                return values[value]
            case Reduce(_, over, args):
                terms = np.broadcast_arrays(*(self._spread(values[arg], over) for arg in args))
                if any(var.limit for var in over):  # only sums have limits
                    terms = tuple(np.where(self._within_limits(over), term, 0) for term in terms)
                axes = tuple(self._axis[var] for var in over)
                if isinstance(node, Arranged):
                    row = _arranged(self._size(node.length.offset), *_as_rows(terms, axes))
                    at = self._index(node.at).clip(0, row.shape[-1] - 1)
                    return np.take_along_axis(row, at[..., None], -1)[..., 0]
                return _convert(_reduce(node, terms, axes), node.dtype)
            case Scan(_, along, arg):
                running = reducers.wide(self._spread(values[arg], [along]))
                return _convert(_scan(node, running, self._axis[along]), node.dtype)
        raise TypeError(f"not a kernel expression: {type(node).__name__}")

    def _load(self, buffer: Buffer, offsets: Array, mask: Expr, reached: Array) -> Array:
        wanted = reached if mask is TRUE else reached & self._values[mask]
        offsets, wanted = np.broadcast_arrays(offsets, wanted)
        self._require_in_bounds(buffer, offsets[wanted])
        loaded = np.zeros(offsets.shape, STORAGE_TYPES[buffer.dtype])
        loaded[wanted] = self._memory[buffer][offsets[wanted]]
        return from_storage(loaded, buffer.dtype)


def _convert(values: Array, dtype: DType) -> Array:
    if dtype.is_half:
        values = values.astype(np.float32)
    if dtype is BF16:
        bits = values.view(np.uint32)
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
        return np.where(np.isnan(values), np.float32("nan"), rounded)
    if dtype.is_int and values.dtype.kind == "f":
        values = values.astype(np.int64)
    return values.astype(STORAGE_TYPES[dtype])


def _scan(node: Scan, terms: Array, axis: int) -> Array:
    if node.reducer.prim:
        return _function(node.reducer.prim).accumulate(terms, axis)
    whole = Reduce(node.reducer, (node.along,), (node.arg,), False)
    prefixes = (terms.take(range(n + 1), axis) for n in range(terms.shape[axis]))
    return np.concatenate([_reduce(whole, [prefix], (axis,)) for prefix in prefixes], axis)


def _as_rows(terms: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
    """Move all that lies along `axes`, which are left with size 1, to a new last axis."""
    kept = [1 if axis in axes else size for axis, size in enumerate(terms[0].shape)]
    count = math.prod(terms[0].shape[axis] for axis in axes)
    return [np.moveaxis(term, axes, range(-len(axes), 0)).reshape(*kept, count) for term in terms]


def _arranged(length: int, values: Array, places: Array | None = None) -> Array:
    if places is None:
        return np.sort(values)
    row = np.zeros((*values.shape[:-1], length), values.dtype)
    np.put_along_axis(row, places, values, -1)
    return row


def _reduce(node: Reduce, terms: Sequence[Array], axes: tuple[int, ...]) -> Array:
    """Reduce along `axes`, which are left with size 1. Without a reference, follow the row."""
    rows = _as_rows(terms, axes)
    *kept, count = rows[0].shape
    if node.reducer.reference:
        results = node.reducer.reference(*rows)
        tensors = results if isinstance(results, tuple) else (results,)
        elements = (np.moveaxis(np.reshape(each, (*kept, -1)), -1, 0) for each in tensors)
        return [*itertools.chain(*elements)][node.pick]
    state, given = _applied(lambda: node.initial, [], []), (*node.initial, *node.args)
    for number in range(count):
        state = _applied(node.flat.step, given, [*state, *(row[..., number] for row in rows)])
    return _applied(node.flat.picks, node.initial, state)[node.pick]


def _applied(
    function: Callable[..., Sequence[Expr]], like: Sequence[Expr], operands: Sequence[Array]
) -> list[Array]:
    """Evaluate a function of expressions on arrays that have the types of `like`."""
    leaves = [Argument(f"x{n}", each.dtype) for n, each in enumerate(like)]
    known: dict[Expr, Array] = dict(zip(leaves, operands, strict=True))
    results = function(*leaves)
    for node in postorder(results, known.__contains__):
        if isinstance(node, Apply):
            known[node] = apply_primitive(node.prim, [known[x] for x in node.args], node.dtype)
        else:
            assert isinstance(node, Const)
            known[node] = _convert(np.array(node.value), node.dtype)
    return [known[result] for result in results]


def apply_primitive(prim: prims.Prim, args: list[Array], dtype: DType) -> Array:
    if prim is prims.CAST:
        return _convert(args[0], dtype)
    if prim is prims.BITCAST:
        return np.array(args[0]).view(STORAGE_TYPES[dtype])
    if prim is prims.FMA and dtype is F64:
        return np.vectorize(_exact_fma, [np.float64])(*args)
    if prim is prims.FMA or (prim.is_math and prim is not prims.NEXTAFTER):
        args = [reducers.wide(arg) for arg in args]
    return _convert(_function(prim)(*args), dtype)


def _function(prim: prims.Prim) -> Any:
    return _FUNCTIONS.get(prim) or getattr(np, prim.name)


def _exact_fma(a: float, b: float, c: float) -> float:
    if not all(map(math.isfinite, (a * b, c, a * b + c))):
        return a * b + c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return float(exact) if exact else a * b + c  # a fraction has no signed zero


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


# The primitives that numpy knows by another name, or not at all.
_FUNCTIONS: dict[prims.Prim, Callable[..., Any]] = {
    prims.SUB: np.subtract,
    prims.MUL: np.multiply,
    prims.NEG: np.negative,
    prims.MIN: np.minimum,
    prims.MAX: np.maximum,
    prims.DIV: np.divide,
    prims.FMA: lambda a, b, c: a * b + c,
    prims.ROUND: np.rint,
    prims.TRUNCDIV: lambda a, b: (a - np.fmod(a, b)) // b,
    prims.SHL: np.left_shift,
    prims.SHR: np.right_shift,
    prims.AND: np.bitwise_and,
    prims.OR: np.bitwise_or,
    prims.XOR: np.bitwise_xor,
    prims.NOT: np.invert,
    prims.LT: np.less,
    prims.LE: np.less_equal,
    prims.EQ: np.equal,
    prims.NE: np.not_equal,
    prims.SELECT: np.where,
    prims.ASIN: np.arcsin,
    prims.ACOS: np.arccos,
    prims.ATAN: np.arctan,
    prims.ASINH: np.arcsinh,
    prims.ACOSH: np.arccosh,
    prims.ATANH: np.arctanh,
    prims.ROUGH_TANH: np.tanh,
    prims.ATAN2: np.arctan2,
    prims.POW: np.power,
    prims.ERF: np.vectorize(math.erf, [np.float64]),
    prims.ERFC: np.vectorize(math.erfc, [np.float64]),
    prims.LGAMMA: np.vectorize(_lgamma, [np.float64]),
}
