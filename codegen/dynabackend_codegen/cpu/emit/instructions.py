"""Selects the LLVM instructions for each primitive on a given host."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from dynabackend_codegen.cpu.emit.builder import Builder, Value, constant, llvm_type
from dynabackend_codegen.cpu.emit.math import avx512, expansion, halves, steps
from dynabackend_codegen.cpu.emit.math.libm import call_per_lane, call_sleef
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import BF16, BOOL, F16, F32, F64, I16, I32, I64, U8, DType
from dynabackend_codegen.ir.expr import Apply, Argument, Const, Expr
from dynabackend_codegen.ir.prims import Prim
from dynabackend_codegen.ir.traversal import postorder

Rows = Sequence[Sequence[Value]]

# Each of these is for floats, signed integers, and unsigned integers or bools.
_OPCODES = {
    prims.ADD: ("fadd", "add", "add"),
    prims.SUB: ("fsub", "sub", "sub"),
    prims.MUL: ("fmul", "mul", "mul"),
    prims.DIV: ("fdiv", None, None),
    prims.TRUNCDIV: (None, "sdiv", "udiv"),
    prims.SHL: (None, "shl", "shl"),
    prims.SHR: (None, "ashr", "lshr"),
    prims.AND: (None, "and", "and"),
    prims.OR: (None, "or", "or"),
    prims.XOR: (None, "xor", "xor"),
    prims.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    prims.LE: ("fcmp ole", "icmp sle", "icmp ule"),
    prims.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    prims.NE: ("fcmp une", "icmp ne", "icmp ne"),
    prims.ABS: ("llvm.fabs", None, None),
    prims.MIN: ("llvm.minimum", "llvm.smin", "llvm.umin"),
    prims.MAX: ("llvm.maximum", "llvm.smax", "llvm.umax"),
    prims.SQRT: ("llvm.sqrt", None, None),
    prims.FMA: ("llvm.fma", None, None),
    prims.FLOOR: ("llvm.floor", None, None),
    prims.CEIL: ("llvm.ceil", None, None),
    prims.TRUNC: ("llvm.trunc", None, None),
    prims.ROUND: ("llvm.rint", None, None),
    prims.COPYSIGN: ("llvm.copysign", None, None),
}


def memory_dtype(dtype: DType) -> DType:
    """Return the type that elements of `dtype` are loaded and stored as."""
    return U8 if dtype is BOOL else I16 if dtype.is_half else dtype


class Instructions:
    """Emits primitives. There is no fast-math and no contraction, and no result is poison."""

    def __init__(self, builder: Builder, host: Host, compounds: bool = False) -> None:
        """With `compounds`, results feed later steps, so that a bias in them would add up."""
        self._compounds = compounds
        self._builder = builder
        self._host = host
        self._converts_float16 = host.is_arm or host.has("f16c")
        self._converts_by_lane = host.is_x86 and not host.has("avx512dq")
        self._spares_registers = host.is_x86 and host.vector_registers <= 16
        self._encodings: dict[Value, Value] = {}  # the bits that a half value was decoded from

    def apply(self, prim: Prim, dtype: DType, rows: Rows) -> list[Value]:
        """Emit `prim` for each row of operands, with results of type `dtype`."""
        rows = [self._same_lanes(row) for row in rows]
        prim = prims.TANH if prim is prims.ROUGH_TANH else prim
        inline = prim.is_math and expansion(prim, dtype, self._host, self._compounds)
        if rows and inline:
            return self._expand(inline, rows)
        results = [self._emit(prim, dtype, row) for row in rows]
        # Types that LLVM does not tell apart, as I8 and U8, may have shared an instruction.
        return [value if value.dtype is dtype else value._replace(dtype=dtype) for value in results]

    def one(self, prim: Prim, *operands: Value, dtype: DType | None = None) -> Value:
        """Emit `prim` for one row of operands. Only casts need `dtype`."""
        if dtype is None:
            if prim in (prims.CAST, prims.BITCAST):
                raise TypeError(f"{prim} needs a dtype")
            dtype = BOOL if prim.compares else _dtype(operands[-1])
        return self.apply(prim, dtype, [operands])[0]

    def from_memory(self, raw: Value, dtype: DType) -> Value:
        """Convert `raw`, as it was loaded from memory, to a value of type `dtype`."""
        if not dtype.is_half:
            return self._cast(raw, dtype)
        builder = self._builder
        if dtype is BF16:
            bits = builder.binary("shl", builder.convert("zext", raw, I32), constant(16, I32))
            single = builder.convert("bitcast", bits, F32)
        elif self._converts_float16:
            single = self._through_float16("bitcast", raw, "fpext", F32)
        else:
            single = self._expand(halves.decode_float16, [[raw]])[0]
        value = single._replace(dtype=dtype)
        self._encodings[value] = raw
        return value

    def to_memory(self, value: Value) -> Value:
        if value in self._encodings:
            return self._encodings[value]
        builder = self._builder
        if value.dtype is BF16:
            bits = builder.convert("bitcast", value, I32)
            return builder.convert("trunc", builder.binary("lshr", bits, constant(16, I32)), I16)
        if value.dtype is F16:
            return self._encode_float16(value._replace(dtype=F32))
        return self._cast(value, memory_dtype(_dtype(value)))

    def _same_lanes(self, row: Sequence[Value]) -> Sequence[Value]:
        lanes = max(value.lanes for value in row)
        return [self._splat(value, lanes) for value in row]

    def _splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        vector = self._builder.splat(value, lanes)._replace(dtype=value.dtype)
        if value in self._encodings:
            self._encodings[vector] = self._builder.splat(self._encodings[value], lanes)
        return vector

    def evaluate(
        self, function: Callable[..., Sequence[Expr]], operands: Sequence[Value]
    ) -> tuple[Value, ...]:
        """Inline a function from expressions to several expressions."""
        results = self._inline(function, [self._same_lanes(operands)])
        lanes = max(value.lanes for value in operands)
        return tuple(self._splat(column[0], lanes) for column in results)

    def _expand(self, function: Callable[..., Expr], rows: Rows) -> list[Value]:
        """Interleave as many rows as hide the latency of each step, and fit in registers."""
        groups = -(-len(rows) // (self._host.vector_registers // 4))
        size = -(-len(rows) // groups)
        parts = (rows[first : first + size] for first in range(0, len(rows), size))
        return [value for part in parts for value in self._inline(function, part)[0]]

    def _inline(self, function: Callable[..., Any], rows: Rows) -> list[Sequence[Value]]:
        """Inline `function`, taking each of its steps in all rows before the next."""
        leaves, nodes, results = _trace(function, tuple(_dtype(value) for value in rows[0]))
        columns = dict[Expr, Sequence[Value]](zip(leaves, zip(*rows, strict=True), strict=True))
        for step in nodes:
            if isinstance(step, Const):
                columns[step] = [constant(step.value, step.dtype)] * len(rows)
            elif isinstance(step, Apply):
                operands = list(zip(*(columns[arg] for arg in step.args), strict=True))
                if self._spares_registers and step.prim not in (prims.SHL, prims.SHR):
                    operands = self._with_constants_fetched(operands)
                columns[step] = self.apply(step.prim, step.dtype, operands)
        return [columns[result] for result in results]

    def _with_constants_fetched(self, rows: Rows) -> list[tuple[Value, ...]]:
        """Reload constants at their uses, or LLVM would keep them in registers and spill."""
        users = [value for value in rows[0] if value.known is None]
        lanes = max(value.lanes for value in rows[0])

        def operand(value: Value) -> Value:
            if value.known in (None, 0) or lanes == 1 or not users:
                return value
            return self._builder.fetched(self._builder.splat(value, lanes), users)

        return [tuple(map(operand, row)) for row in rows]

    def _emit(self, prim: Prim, dtype: DType, args: Sequence[Value]) -> Value:
        builder, first = self._builder, args[0]
        match prim:
            case prims.SELECT if dtype is F16 and any(v in self._encodings for v in args[1:]):
                # Decoding would change the bits of a signalling NaN.
                raw = builder.select(first, *map(self.to_memory, args[1:]))
                return self.from_memory(raw, F16)
            case prims.SELECT:
                return builder.select(*args)
            case prims.CAST:
                return self._cast(first, dtype)
            case prims.BITCAST:
                return builder.convert("bitcast", first, dtype)
            case prims.NOT:
                return builder.binary("xor", first, constant(-1, dtype))
            case prims.NEG if dtype.is_float:
                return builder.pure(f"fneg {first}", dtype, first.lanes, args)
            case prims.NEG:
                return builder.binary("sub", constant(0, dtype), first)
            case prims.ABS if dtype.is_signed_int:
                return builder.intrinsic("llvm.abs", first, constant(False, BOOL))
            case prims.ABS if not dtype.is_float:
                return first
            case prims.MIN | prims.MAX if dtype.is_float and self._host.is_x86:
                return self._extremum(prim, *args)
            case prims.DIV if reciprocal := _exact_reciprocal(args[1]):
                return builder.binary("fmul", first, reciprocal)
            case prims.TRUNCDIV if first.lanes > 1 and args[1].known is None:
                return self._quotient_by_floats(*args)
            case steps.MULTIPLY_ADD | steps.HORNER_STEP if self._host.has_fma:
                return builder.intrinsic("llvm.fma", *args)
            case steps.MULTIPLY_ADD:
                wide = [self._cast(arg, F64) for arg in args]
                return self._cast(self._emit(steps.HORNER_STEP, F64, wide), dtype)
            case steps.HORNER_STEP:
                return builder.binary("fadd", builder.binary("fmul", *args[:2]), args[2])
            case steps.SlowPath(function=function):
                usual, is_rare, *operands = args
                rare = lambda: builder.select(is_rare, self._expand(function, [operands])[0], usual)
                return builder.patched(usual, builder.any_lane(is_rare), rare, prim.name)
            case steps.LibraryCall(function=called, by_vector=True) if self._host.has_sleef:
                return call_sleef(builder, called, args, self._host)
            case steps.LibraryCall(function=called):
                return call_per_lane(builder, called, args)
            case avx512.Intrinsic():
                return prim.emit(builder, dtype, args)
            case _ if prim.is_math:
                return call_per_lane(builder, prim, args)
        source = _dtype(first)
        opcode = _OPCODES[prim][0 if source.is_float else 1 if source.is_signed_int else 2]
        if opcode is None:
            raise TypeError(f"{prim} does not take {source}")
        if opcode.startswith("llvm."):
            return builder.intrinsic(opcode, *args)
        return builder.compare(opcode, *args) if prim.compares else builder.binary(opcode, *args)

    def _extremum(self, prim: Prim, left: Value, right: Value) -> Value:
        """Emit a minimum or maximum that passes NaN on, which x86's does only from the right."""
        builder = self._builder
        if _is_never_nan(right) or right.depth < left.depth:  # a test of `left` may be hoisted
            left, right = right, left
        wins = builder.compare("fcmp olt" if prim is prims.MIN else "fcmp ogt", left, right)
        result = builder.select(wins, left, right)
        if _is_never_nan(left):
            return result
        return builder.select(builder.compare("fcmp ord", left, left), result, left)

    def _quotient_by_floats(self, dividend: Value, divisor: Value) -> Value:
        """Divide integers as floats wide enough to be exact, for want of a vector instruction."""
        dtype = _dtype(dividend)
        builder, wide, operands = self._builder, F64 if dtype is I32 else F32, (dividend, divisor)
        if dtype is I64:  # most such values are small
            sizes = (builder.binary("add", v, constant(1 << 30, I64)) for v in operands)
            either = builder.binary("or", *sizes)
            is_large = builder.compare("icmp uge", either, constant(1 << 31, I64))
            usual = self._quotient_by_floats(*(self._cast(v, I32) for v in operands))
            rare = lambda: builder.binary("sdiv", *operands)
            return builder.patched(self._cast(usual, I64), builder.any_lane(is_large), rare, "sdiv")
        quotient = builder.binary("fdiv", *(self._cast(v, wide) for v in operands))
        return self._cast(quotient, dtype)

    def _cast(self, value: Value, dtype: DType) -> Value:
        builder, source = self._builder, _dtype(value)
        if source is dtype:
            return value
        if source.is_half:
            return self._cast(value._replace(dtype=F32), dtype)
        if dtype.is_half:
            single = self._cast(value, F32)
            if dtype is F16:
                return self.from_memory(self._encode_float16(single), F16)
            return self._expand(halves.round_to_bfloat16, [[single]])[0]._replace(dtype=BF16)
        if dtype is BOOL:
            return self.one(prims.NE, value, constant(0, source))
        if source is BOOL:
            return builder.select(value, constant(1, dtype), constant(0, dtype))
        if source.is_float and dtype.is_float:
            return builder.convert("fpext" if dtype is F64 else "fptrunc", value, dtype)
        if source.is_float:
            # Narrow integers wrap from a wider one, as they do in eager PyTorch.
            wide = I64 if dtype is I64 or (source, dtype) == (F64, U8) else I32
            whole = builder.convert("fptosi", value, wide)
            return self._cast(builder.pure(f"freeze {whole}", wide, whole.lanes, (whole,)), dtype)
        if dtype.is_float and source is I64 and value.lanes > 1 and self._converts_by_lane:
            return self._float_of_long(value, dtype)
        if dtype.is_float:
            return builder.convert("sitofp" if source.is_signed_int else "uitofp", value, dtype)
        if dtype.bits > source.bits:
            return builder.convert("sext" if source.is_signed_int else "zext", value, dtype)
        if dtype.bits < source.bits:
            return builder.convert("trunc", value, dtype)
        known = None if value.known is None else dtype.convert(value.known)
        return value._replace(dtype=dtype, known=known)

    def _float_of_long(self, value: Value, dtype: DType) -> Value:
        """Convert int64 to float, with a fast path for values that fit in int32."""
        builder = self._builder
        narrow = builder.convert("trunc", value, I32)
        is_long = builder.compare("icmp ne", builder.convert("sext", narrow, I64), value)
        return builder.patched(
            builder.convert("sitofp", narrow, dtype),
            builder.any_lane(is_long),
            lambda: builder.convert("sitofp", value, dtype),
            "long",
        )

    def _encode_float16(self, single: Value) -> Value:
        if self._converts_float16:
            return self._through_float16("fptrunc", single, "bitcast", I16)
        return self._expand(halves.encode_float16, [[single]])[0]

    def _through_float16(self, into: str, value: Value, out_of: str, dtype: DType) -> Value:
        """Emit two conversions by way of LLVM's `half`, a type that no `Value` has."""
        builder, lanes = self._builder, value.lanes
        half = "half" if lanes == 1 else f"<{lanes} x half>"
        middle = builder.pure(f"{into} {value} to {half}", None, lanes, (value,))
        text = f"{out_of} {half} {middle.ref} to {llvm_type(dtype, lanes)}"
        return builder.pure(text, dtype, lanes, (middle,))


@functools.cache
def _trace(
    function: Callable[..., Any], dtypes: tuple[DType, ...]
) -> tuple[list[Expr], list[Expr], Sequence[Expr]]:
    """Return the placeholder operands of `function`, its steps in order, and its results."""
    leaves: list[Expr] = [Argument(f"operand{n}", dtype) for n, dtype in enumerate(dtypes)]
    returned = function(*leaves)
    results = [returned] if isinstance(returned, Expr) else returned
    return leaves, postorder(results), results


def _dtype(value: Value) -> DType:
    assert value.dtype is not None, "primitives take no pointers"
    return value.dtype


def _is_never_nan(value: Value) -> bool:
    return value.known is not None and not math.isnan(value.known)


def _exact_reciprocal(value: Value) -> Value | None:
    if value.known is None:
        return None
    fraction, exponent = math.frexp(value.known)
    if abs(fraction) != 0.5 or abs(exponent) > 100:
        return None
    return constant(1 / value.known, _dtype(value))
