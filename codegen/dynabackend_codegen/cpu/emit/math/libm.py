"""Calls to math libraries: SLEEF takes a register at a time, and the C library a lane."""

from __future__ import annotations

from collections.abc import Sequence

from dynabackend_codegen.cpu import sleef
from dynabackend_codegen.cpu.emit.builder import Builder, Value, constant, llvm_type
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.ir.dtypes import F32, F64, I64
from dynabackend_codegen.ir.prims import Prim


def call_sleef(builder: Builder, prim: Prim, args: Sequence[Value], host: Host) -> Value:
    """Call the same function for any number of lanes, so that the bits do not depend on it."""
    dtype = F32 if args[0].dtype is F32 else F64
    name, full = sleef.symbol(prim, dtype, host), host.vector_bits // dtype.bits
    # The padding is copies, since SLEEF looks at every lane to choose its method.
    call = lambda *own: builder.call(name, dtype, full, *(builder.repeated(x, full) for x in own))
    return builder.by_register(args, full, call)


def call_per_lane(builder: Builder, prim: Prim, args: Sequence[Value]) -> Value:
    """Call a function of this module that loops over the lanes, which keeps callers small."""
    dtype, lanes = args[0].dtype, args[0].lanes
    body = lambda callee, *own: (_call if lanes == 1 else _loop)(callee, prim, own)
    call = builder.outlined(f"{prim}.{lanes}x{dtype}", args[0].type, args, body, "memory(none)")
    return builder.pure(call, dtype, lanes, args)


def _loop(builder: Builder, prim: Prim, args: Sequence[Value]) -> Value:
    dtype, lanes = args[0].dtype, args[0].lanes
    arrays = [builder.stack_bytes(8 * lanes) for _ in args]
    for arg, array in zip(args, arrays, strict=True):
        builder.effect(f"store {arg}, {array}, align 8")
    with builder.loop(constant(0, I64), constant(lanes, I64), 1) as lane:
        element = llvm_type(dtype)
        places = [builder.here(f"getelementptr {element}, {a}, {lane}", None) for a in arrays]
        scalars = [builder.here(f"load {element}, {place}", dtype) for place in places]
        builder.effect(f"store {_call(builder, prim, scalars)}, {places[0]}")
    return builder.here(f"load {args[0].type}, {arrays[0]}, align 8", dtype, lanes)


def _call(builder: Builder, prim: Prim, args: Sequence[Value]) -> Value:
    if args[0].dtype is F64:
        return builder.call(prim.name, F64, 1, *args)
    # The float32 functions of some C libraries are off by more than 2 ULP.
    wide = [builder.convert("fpext", arg, F64) for arg in args]
    return builder.convert("fptrunc", _call(builder, prim, wide), F32)
