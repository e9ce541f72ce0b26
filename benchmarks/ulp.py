"""This script measures the error of every CPU math function, for docs/math-accuracy.md.

python -m benchmarks.ulp [--points N] [--exact-points N] [FUNCTION ...]
python -m benchmarks.ulp --exhaustive FUNCTION ...
"""

from __future__ import annotations

import argparse
import ctypes
import math
from collections.abc import Callable, Sequence

import numpy as np
from mpmath import mp

from dynabackend.targets.cpu import with_sleef
from dynabackend_codegen.cpu import jit
from dynabackend_codegen.cpu.emit.builder import Builder, Module, Value, constant, llvm_type
from dynabackend_codegen.cpu.emit.instructions import Instructions, memory_dtype
from dynabackend_codegen.cpu.emit.math import expansion
from dynabackend_codegen.cpu.host import Host, named_host, native_host
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import BOOL, F32, F64, I64, DType
from dynabackend_codegen.ir.prims import Prim

MATH_PRIMS = [prim for prim in prims.PRIMS.values() if prim.is_math]
Body = Callable[..., Value]  # of the Instructions and a Value for each input


def storage_type(dtype: DType) -> np.dtype:
    held = memory_dtype(dtype)
    return np.dtype(f"{held.label[0]}{held.itemsize}")


def runnable_hosts() -> dict[str, Host]:
    """Return this machine, the lower levels of its architecture, and itself without SLEEF."""
    native = native_host()
    levels = {name: named_host(name) for name in ("avx2", "baseline") if native.is_x86}
    lower = {name: host for name, host in levels.items() if host.vector_bits < native.vector_bits}
    hosts = {name: with_sleef(host) for name, host in {"native": native, **lower}.items()}
    return {**hosts, "no SLEEF": native}


def elementwise_ir(
    body: Body, inputs: Sequence[DType], outputs: Sequence[DType], host: Host, lanes: int
) -> str:
    """Return `void map(count, *inputs, *outputs)`. With several outputs, `body` returns a list."""
    builder = Builder(Module())
    instructions = Instructions(builder, host)
    dtypes = [*inputs, *outputs]
    with builder.loop(constant(0, I64), Value("%count", I64), lanes) as start:
        held = [memory_dtype(dtype) for dtype in dtypes]
        places = [
            builder.here(f"getelementptr {llvm_type(dtype)}, ptr %p{n}, {start}", None)
            for n, dtype in enumerate(held)
        ]
        operands = []
        for dtype, raw, place in zip(inputs, held, places, strict=False):
            loaded = builder.here(f"load {llvm_type(raw, lanes)}, {place}, align 1", raw, lanes)
            operands.append(instructions.from_memory(loaded, dtype))
        results = body(instructions, *operands)
        results = [results] if isinstance(results, Value) else results
        for result, dtype, place in zip(results, outputs, places[len(inputs) :], strict=True):
            assert result.dtype is dtype
            stored = instructions.to_memory(result)
            builder.effect(f"store {builder.splat(stored, lanes)}, {place}, align 1")
    pointers = ", ".join(f"ptr %p{n}" for n in range(len(dtypes)))
    builder.finish(f"void @map(i64 %count, {pointers})")
    return str(builder.module)


def elementwise(
    body: Body, inputs: Sequence[DType], outputs: Sequence[DType], host: Host, lanes: int
) -> Callable[..., list[np.ndarray]]:
    """Compile `body` to a function of arrays, which hold half values as their bits."""
    loaded = jit.load_function(elementwise_ir(body, inputs, outputs, host, lanes), "map", host)
    pointers = [ctypes.c_void_p] * (len(inputs) + len(outputs))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *pointers)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        count = len(arrays[0])
        padded = [np.ascontiguousarray(array) for array in arrays]
        if count % lanes:
            padded = [np.pad(array, (0, -count % lanes), "edge") for array in arrays]
        results = [np.empty(len(padded[0]), storage_type(dtype)) for dtype in outputs]
        signature(loaded.address)(count, *(array.ctypes.data for array in padded + results))
        return [
            result[:count].view(bool) if dtype is BOOL else result[:count]
            for result, dtype in zip(results, outputs, strict=True)
        ]

    return run


def math_function(prim: Prim, dtype: DType, host: Host, lanes: int) -> Callable[..., np.ndarray]:
    body = lambda instructions, *operands: instructions.one(prim, *operands)
    run = elementwise(body, [dtype] * prim.arity, [dtype], host, lanes)
    return lambda *arrays: run(*arrays)[0]


def special_values(dtype: DType) -> np.ndarray:
    limits = np.finfo(storage_type(dtype))
    edges = [limits.smallest_subnormal, limits.tiny, limits.max, 1 - limits.epsneg, 1 + limits.eps]
    sizes = np.array([0, 0.5, 1, 2, 2.5, 3, 1e9, 1e30, math.inf, math.nan, *edges], limits.dtype)
    return np.concatenate([sizes, -sizes])


def sample(prim: Prim, dtype: DType, count: int) -> list[np.ndarray]:
    """Draw operands from the whole range, and thickly from where approximations are strained."""
    random, kind, share = np.random.default_rng(0), storage_type(dtype), count // 8
    limits = np.finfo(kind)
    uniform = lambda reach: random.uniform(-reach, reach, share)
    signed = lambda sizes: sizes * random.choice([-1, 1], share)

    def operand() -> np.ndarray:
        parts = [
            np.frombuffer(random.bytes(share * dtype.itemsize), kind),
            signed(2 ** uniform(30)),
            uniform(1),
            uniform(3),
            uniform(10),
            uniform(1.05 * (limits.nmant - limits.minexp)),  # exponentials leave the range
            signed(1 + signed(2 ** -random.uniform(0, limits.nmant, share))),
            np.rint(signed(2 ** random.uniform(0, max(32, limits.nmant), share))) * (math.pi / 2),
        ]
        return np.concatenate([part.astype(kind) for part in parts])

    if prim.arity == 1:
        return [operand()]
    x, y = operand(), random.permutation(operand())
    if prim is prims.POW:  # most random pairs overflow, underflow or have no real power
        with np.errstate(all="ignore"):
            x[::2] = abs(x[::2])
            y[::2] = random.uniform(-1.2, 1, len(y[::2])) * limits.maxexp / np.log2(x[::2])
            y[1::4] = np.rint(y[1::4])
    return [x, y]


def float64_reference(prim: Prim, operands: Sequence[np.ndarray]) -> np.ndarray:
    """Ask NumPy, or Python's `math` where NumPy lacks the function."""
    with np.errstate(all="ignore"):
        if prim is prims.NEXTAFTER:
            return np.nextafter(*operands).astype(float)
        wide = [operand.astype(float) for operand in operands]
        name = "power" if prim is prims.POW else prim.name
        if function := getattr(np, f"arc{name[1:]}" if name[0] == "a" else name, None):
            return function(*wide)

        def value_or_pole(x: float) -> float:
            try:
                return getattr(math, name)(x)
            except (ValueError, OverflowError):
                return math.inf

        return np.fromiter(map(value_or_pole, wide[0].tolist()), float)


def reference(prim: Prim, operands: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the true values as float64 ones, and the number of ULP by which those are too low."""
    near = float64_reference(prim, operands)
    shortfall = np.zeros_like(near)
    if operands[0].dtype == np.float32 or prim in (prims.FMOD, prims.NEXTAFTER):  # those are exact
        return near, shortfall
    irregular = {
        "exp2": lambda x: 2**x,
        "log2": lambda x: mp.log(x, 2),
        "pow": mp.power,
        "lgamma": lambda x: mp.loggamma(x).real,
    }
    function = irregular.get(prim.name) or getattr(mp, prim.name)
    is_ordinary = np.isfinite([near, *operands]).all(0) & np.not_equal(operands, 0).all(0)
    if prim is not prims.LGAMMA:  # whose zeros in Python are not all true ones
        is_ordinary &= near != 0
    if prim in (prims.ERF, prims.ERFC, prims.EXPM1, prims.TANH):  # flat, and slow in mpmath
        is_ordinary &= abs(operands[0]) < 1000
    with mp.workprec(120):
        for n in np.flatnonzero(is_ordinary):
            exact = function(*(mp.mpf(operand[n].item()) for operand in operands))
            near[n] = float(exact)
            shortfall[n] = (exact - near[n].item()) / math.ulp(near[n])
    return near, shortfall


def ulp_errors(results: np.ndarray, truth: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return errors in units of the last place. A wrong NaN, infinity or sign counts as inf."""
    near, shortfall = truth
    limits = np.finfo(results.dtype)
    with np.errstate(all="ignore"):
        exponent = np.frexp(np.maximum(abs(near), limits.tiny))[1]
        errors = abs((results - near) / np.ldexp(1.0, exponent - 1 - limits.nmant) - shortfall)
        rounded = near.astype(results.dtype)
    errors[~np.isfinite(errors) | (np.signbit(results) != np.signbit(near))] = math.inf
    errors[np.isinf(rounded) & (results == rounded) | np.isnan(near) & np.isnan(results)] = 0
    return errors


def worst_of_every_float32(prim: Prim, host: Host) -> float:
    """Return the largest error of a unary function, with our float64 one as the truth."""

    def error(emit: Instructions, x: Value) -> Value:
        widen = lambda value: emit.one(prims.CAST, value, dtype=F64)
        result, truth = emit.one(prim, x), emit.one(prim, widen(x))
        size = emit.one(prims.MAX, emit.one(prims.ABS, truth), constant(2.0**-126, F64))
        binade = emit.one(
            prims.AND, emit.one(prims.BITCAST, size, dtype=I64), constant(-1 << 52, I64)
        )
        distance = emit.one(prims.ABS, emit.one(prims.SUB, widen(result), truth))
        relative = emit.one(prims.DIV, distance, emit.one(prims.BITCAST, binade, dtype=F64))
        is_nan = [emit.one(prims.NE, value, value) for value in (result, truth)]
        is_nearest = emit.one(prims.EQ, result, emit.one(prims.CAST, truth, dtype=F32))
        is_right = emit.one(prims.OR, is_nearest, emit.one(prims.AND, *is_nan))
        return emit.one(prims.SELECT, is_right, constant(0, F64), relative)

    run = elementwise(error, [F32], [F64], host, host.vector_bits // 32)
    block = np.arange(1 << 16, dtype=np.uint32)
    starts = (sign + start for sign in (0, 1 << 31) for start in range(0, 1 << 31, len(block)))
    return np.max([run(block + start)[0].max() for start in starts]) * 2**23


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", help="all of them by default")
    parser.add_argument("--points", type=int, default=1 << 22, help="float32 samples")
    parser.add_argument("--exact-points", type=int, default=1 << 15, help="float64 samples")
    parser.add_argument("--exhaustive", action="store_true", help="try every float32, natively")
    options = parser.parse_args()
    hosts = runnable_hosts()
    if options.exhaustive:
        for name in options.functions:
            print(
                f"| `{name}` | {worst_of_every_float32(prims.PRIMS[name], hosts['native']):.2f} |",
                flush=True,
            )
        return
    print("| Function |", " | ".join(f"{d} {name}" for d in (F32, F64) for name in hosts), "|")
    print("| --- |" + " ---: |" * 2 * len(hosts))
    for prim in [prims.PRIMS[name] for name in options.functions] or MATH_PRIMS:
        cells = []
        for dtype, count in ((F32, options.points), (F64, options.exact_points)):
            operands = sample(prim, dtype, count)
            truth = reference(prim, operands)
            for host in hosts.values():
                function = math_function(prim, dtype, host, host.vector_bits // 32)
                worst = ulp_errors(function(*operands), truth).max()
                cells.append(f"{worst:.2f}" if expansion(prim, dtype, host) else f"({worst:.2f})")
        print(f"| `{prim}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
