import math
from fractions import Fraction

import numpy as np
import pytest

from benchmarks.ulp import elementwise, elementwise_ir, runnable_hosts, special_values, storage_type
from dynabackend_codegen.cpu import jit
from dynabackend_codegen.cpu.emit.builder import constant
from dynabackend_codegen.cpu.host import named_host, native_host
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, DType

HOSTS = runnable_hosts()
# Every lane count, with the extremes on this machine; wide vectors compile slowly for narrow ones.
LAYOUTS = [("native", 1), ("native", 16), ("avx2", 2), ("avx2", 8), ("baseline", 4)]
on_layouts = pytest.mark.parametrize(
    ("host", "lanes"),
    [pytest.param(HOSTS.get(name, native_host()), n, id=f"{name}-{n}") for name, n in LAYOUTS],
)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ORDERED = {
    prims.MIN: np.minimum,
    prims.MAX: np.maximum,
    prims.LT: np.less,
    prims.LE: np.less_equal,
    prims.EQ: np.equal,
    prims.NE: np.not_equal,
}
ARITHMETIC = {
    prims.ADD: np.add,
    prims.SUB: np.subtract,
    prims.MUL: np.multiply,
    prims.NEG: np.negative,
    prims.ABS: np.abs,
}
BITWISE = {
    prims.AND: np.bitwise_and,
    prims.OR: np.bitwise_or,
    prims.XOR: np.bitwise_xor,
    prims.NOT: np.invert,
}
FLOATING = {
    prims.DIV: np.divide,
    prims.SQRT: np.sqrt,
    prims.FLOOR: np.floor,
    prims.CEIL: np.ceil,
    prims.TRUNC: np.trunc,
    prims.ROUND: np.rint,
    prims.COPYSIGN: np.copysign,
}
DIVIDING = {prims.TRUNCDIV: lambda a, b: (a - np.fmod(a, b)) // b}
SHIFTING = {prims.SHL: np.left_shift, prims.SHR: np.right_shift}


def references(dtype):
    if dtype is BOOL:
        return ORDERED | BITWISE
    return ORDERED | ARITHMETIC | (FLOATING if dtype.is_float else BITWISE)


def examples(dtype):
    """Values as they are stored."""
    random, kind = np.random.default_rng(0), storage_type(dtype)
    noise = np.frombuffer(random.bytes(24 * kind.itemsize), kind)
    if dtype is BOOL:
        return np.array([False, True])
    if dtype.is_half:
        return np.concatenate([noise, encode(special_values(F32), dtype)])
    if dtype.is_float:
        return np.concatenate(
            [
                special_values(dtype),
                noise,
                (noise.view(kind.str.replace("f", "i")) % 1200 / 2 - 300).astype(kind),
            ]
        )
    edges = np.array([0, 1, 2, 7, -1, -7, dtype.lowest, dtype.highest]).astype(kind)
    return np.concatenate([edges, noise])


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(examples(dtype), examples(dtype))]


def decode(stored, dtype):
    if dtype is BF16:
        return (stored.astype(np.int32) << 16).view(np.float32)
    return stored.view(np.float16).astype(np.float32) if dtype is F16 else stored


def encode(single, dtype):
    if dtype is F16:
        return single.astype(np.float16).view(np.int16)
    rounded = np.array([BF16.convert(x) for x in single.tolist()], np.float32)
    return (rounded.view(np.int32) >> 16).astype(np.int16)


def assert_same(actual, expected, label=None, zeros_too=True):
    np.testing.assert_array_equal(actual, expected, err_msg=str(label), strict=True)
    if zeros_too and actual.dtype.kind == "f":
        assert (np.signbit(actual) == np.signbit(expected))[actual == 0].all(), label


def applying(chosen, dtype):
    """The arguments of `elementwise` for several primitives of two operands."""
    body = lambda emit, *args: [emit.one(prim, *args[: prim.arity]) for prim in chosen]
    return body, [dtype, dtype], [BOOL if prim.compares else dtype for prim in chosen]


def check(table, dtype, operands, host, lanes):
    results = elementwise(*applying(table, dtype), host, lanes)(*operands)
    for (prim, function), result in zip(table.items(), results, strict=True):
        expected = function(*operands[: prim.arity])
        assert_same(result, expected, prim, zeros_too=prim not in (prims.MIN, prims.MAX))


def casting(source):
    body = lambda emit, x: [emit.one(prims.CAST, x, dtype=dtype) for dtype in DType]
    return body, [source], list(DType)


def check_casts(source, host, lanes):
    stored = examples(source)
    x = decode(stored, source)
    for dtype, result in zip(
        DType, elementwise(*casting(source), host, lanes)(stored), strict=True
    ):
        if dtype.is_half:
            expected = decode(encode(x.astype(np.float32), dtype), dtype)
            assert_same(decode(result, dtype), expected, dtype)
        elif source.is_float and dtype.is_int:  # narrow types wrap from a wider one
            fits = abs(x) < 2.0 ** (63 if dtype is I64 else 31)
            assert_same(result[fits], x[fits].astype(np.int64).astype(result.dtype), dtype)
        else:
            assert_same(result, x.astype(result.dtype), dtype)


def test_every_primitive_has_a_test():
    tabled = ORDERED | ARITHMETIC | BITWISE | FLOATING | DIVIDING | SHIFTING
    rest = {prim for prim in prims.PRIMS.values() if not prim.is_math and prim not in tabled}
    assert rest == {prims.FMA, prims.SELECT, prims.CAST, prims.BITCAST, prims.ROUGH_TANH}


@on_layouts
@pytest.mark.parametrize("dtype", [BOOL, U8, I8, I16, I32, I64, F32, F64], ids=str)
def test_primitives_match_numpy(dtype, host, lanes):
    a, b = pairs(dtype)
    check(references(dtype), dtype, (a, b), host, lanes)
    if dtype.is_int:
        legal = (b != 0) & ~((a == dtype.lowest) & (b == -1))
        check(DIVIDING, dtype, (a[legal], b[legal]), host, lanes)
        check(SHIFTING, dtype, (a, b % dtype.bits), host, lanes)


@on_layouts
@pytest.mark.parametrize("source", DType, ids=str)
def test_casts_match_numpy(source, host, lanes):
    check_casts(source, host, lanes)


@pytest.mark.parametrize("lanes", [32, 64])
@pytest.mark.parametrize("dtype", [BOOL, U8, F32], ids=str)
def test_vectors_may_span_registers(dtype, lanes):
    check(references(dtype), dtype, pairs(dtype), native_host(), lanes)
    check_casts(dtype, native_host(), lanes)


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_everything_compiles_for_neon(dtype):
    host = named_host("neon")
    kernels = [casting(dtype)]
    if not dtype.is_half:
        table = references(dtype) | (DIVIDING | SHIFTING if dtype.is_int else {})
        kernels.append(applying(table, dtype))
    for kernel in kernels:
        assert "\tbl\t" not in jit.assembly(elementwise_ir(*kernel, host, 4), host)


@on_layouts
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_half_types_widen_exactly_and_round_to_nearest_even(dtype, host, lanes):
    to = lambda target: lambda emit, x: emit.one(prims.CAST, x, dtype=target)
    every = np.arange(1 << 16).astype(np.int16)
    (wide,) = elementwise(to(F32), [dtype], [F32], host, lanes)(every)
    assert_same(wide, decode(every, dtype))

    values = np.unique(wide[np.isfinite(wide) & ~np.signbit(wide)]).astype(float)
    values = np.append(values, 2 * values[-1] - values[-2])  # where infinity stands
    ties = ((values[:-1] + values[1:]) / 2).astype(np.float32)
    below = np.arange(len(ties), dtype=np.int16)
    narrow = elementwise(to(dtype), [F32], [dtype], host, lanes)
    for sign, sign_bit in ((1, 0), (-1, -0x8000)):
        assert_same(narrow(sign * np.nextafter(ties, 0))[0], below | sign_bit)
        assert_same(narrow(sign * ties)[0], (below + below % 2) | sign_bit)
        assert_same(narrow(sign * np.nextafter(ties, math.inf))[0], (below + 1) | sign_bit)
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF808000], np.uint32).view(np.float32)
    assert np.isnan(decode(narrow(nans)[0], dtype)).all()


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_select_takes_any_type_and_any_nonzero_byte(dtype):
    a, b = pairs(dtype)
    condition = np.resize(np.array([0, 1, 2, 0, 128], np.uint8), len(a))
    body = lambda emit, *args: emit.one(prims.SELECT, *args)
    (result,) = elementwise(body, [BOOL, dtype, dtype], [dtype], native_host(), 8)(condition, a, b)
    assert_same(decode(result, dtype), decode(np.where(condition, a, b), dtype))


@on_layouts
@pytest.mark.parametrize(("dtype", "bits"), [(F32, I32), (F64, I64)], ids=str)
def test_only_fma_fuses(dtype, bits, host, lanes):
    def body(emit, a, c):
        apart = emit.one(prims.ADD, emit.one(prims.MUL, a, a), c)
        return [emit.one(prims.FMA, a, a, c), apart, emit.one(prims.BITCAST, a, dtype=bits)]

    a = np.linspace(1, 2, 31, dtype=storage_type(dtype))
    run = elementwise(body, [dtype, dtype], [dtype, dtype, bits], host, lanes)
    fused, apart, raw = run(a, -(a * a))
    lost = [Fraction(x.item()) ** 2 - Fraction((x * x).item()) for x in a]
    assert fused.tolist() == lost and fused.any() and not apart.any()
    assert raw.tobytes() == a.tobytes()


@pytest.mark.parametrize("number", [0.0, 0.25, -3.0, 2.0**-149, 2.0**127, math.inf, math.nan])
def test_constants_take_shortcuts_to_the_same_results(number):
    table = {prim: references(F32)[prim] for prim in (prims.MIN, prims.MAX, prims.DIV)}
    c, x = constant(number, F32), examples(F32)
    body = lambda emit, x: [r for prim in table for r in emit.apply(prim, F32, [(x, c), (c, x)])]
    results = iter(elementwise(body, [F32], [F32] * 6, native_host(), 8)(x))
    for prim, function in table.items():
        assert_same(next(results), function(x, np.float32(number)), prim, zeros_too=False)
        assert_same(next(results), function(np.float32(number), x), prim, zeros_too=False)


def test_relu_is_one_instruction():
    host = named_host("avx512")
    body = lambda emit, x: emit.one(prims.MAX, x, constant(0, F32))
    assembly = jit.assembly(elementwise_ir(body, [F32], [F32], host, 16), host)
    assert assembly.count("vmaxps") == 1 and "vcmp" not in assembly
