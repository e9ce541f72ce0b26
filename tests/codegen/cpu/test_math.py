import _ctypes
import dataclasses
import functools
import math
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from mpmath import mp

from benchmarks import ulp
from dynabackend_codegen.cpu import jit, sleef
from dynabackend_codegen.cpu.emit.builder import constant
from dynabackend_codegen.cpu.emit.math import EXP_OF_GAP, EXP_OF_NONPOSITIVE, expansion
from dynabackend_codegen.cpu.emit.math.portable import LARGEST_FAST_ANGLE
from dynabackend_codegen.cpu.host import named_host
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F32, F64

HOSTS = ulp.runnable_hosts()
NATIVE = HOSTS["native"]
every_function = pytest.mark.parametrize("prim", ulp.MATH_PRIMS, ids=str)
both_floats = pytest.mark.parametrize("dtype", [F32, F64], ids=str)
function = functools.cache(ulp.math_function)


def operands_for(prim, dtype, count):
    grid = np.meshgrid(*[ulp.special_values(dtype)] * prim.arity)
    sampled = ulp.sample(prim, dtype, count)
    return [np.concatenate([a.ravel(), b]) for a, b in zip(grid, sampled, strict=True)]


def bits(results):
    return np.where(np.isnan(results), np.nan, results).tobytes()


@every_function
@both_floats
def test_error_is_within_two_ulp(prim, dtype):
    operands = operands_for(prim, dtype, 100_000 if dtype is F32 else 1200)
    truth = ulp.reference(prim, operands)
    for name, host in HOSTS.items():
        errors = ulp.ulp_errors(function(prim, dtype, host, 4)(*operands), truth)
        # Eager PyTorch has the float64 functions of the C library, or ones no better.
        is_eagers = prim is prims.LGAMMA or not expansion(prim, dtype, host)
        bound = 4 if dtype is F64 and is_eagers else 2
        assert errors.max() <= bound, (name, [operand[errors.argmax()] for operand in operands])


@pytest.mark.parametrize("host", HOSTS.values(), ids=HOSTS)
@both_floats
def test_the_cheaper_exponentials_have_the_bits_of_the_general_one(host, dtype):
    (x,) = operands_for(prims.EXP, dtype, 100_000)
    x = -abs(x)
    for prim, operand in [(EXP_OF_NONPOSITIVE, x), (EXP_OF_GAP, np.append(x, x[:1] + np.inf))]:
        general, special = (function(each, dtype, host, 4)(operand) for each in (prims.EXP, prim))
        assert bits(special) == bits(general)


def test_the_measure_sees_each_kind_of_error():
    truth = np.array([1, 1, 2.0**-149, 0, np.nan, np.inf, 1, 1e39]), np.zeros(8)
    results = np.array([1, 1 + 3 * 2.0**-23, 0, -0.0, 1, -np.inf, np.nan, np.inf], np.float32)
    assert ulp.ulp_errors(results, truth).tolist() == [0, 3, 1, *[np.inf] * 4, 0]


@every_function
@both_floats
def test_bits_depend_on_neither_lane_count_nor_neighbours(prim, dtype):
    host, operands = NATIVE, operands_for(prim, dtype, 4000)
    expected = function(prim, dtype, host, 4)(*operands)
    order = np.random.default_rng(0).permutation(len(expected))
    for lanes in (1, 2, 8, 16, 32, 64) if prim in (prims.EXP, prims.SIN, prims.POW) else (1, 32):
        results = function(prim, dtype, host, lanes)(*(operand[order] for operand in operands))
        assert bits(results) == bits(expected[order]), lanes


@pytest.mark.parametrize("prim", [prims.EXP, prims.COS, prims.LGAMMA], ids=str)
def test_rows_are_independent(prim):
    x = ulp.sample(prim, F32, 1000)[0]
    body = lambda emit, a, b: emit.apply(prim, F32, [[a], [b]])
    first, second = ulp.elementwise(body, [F32] * 2, [F32] * 2, NATIVE, 4)(x, x[::-1])
    assert bits(first) == bits(second[::-1]) == bits(function(prim, F32, NATIVE, 4)(x))


def test_loop_invariant_scalars_mix_with_vectors():
    def body(emit, x):
        exponent = emit.one(prims.EXP, emit.one(prims.SIN, constant(1e20, F32)))
        return emit.one(prims.POW, x, exponent)

    run = lambda prim, *operands: function(prim, F32, NATIVE, 4)(*operands)
    x = ulp.sample(prims.EXP, F32, 1000)[0]
    (results,) = ulp.elementwise(body, [F32], [F32], NATIVE, 8)(x)
    exponent = run(prims.EXP, run(prims.SIN, np.full_like(x, 1e20)))
    assert bits(results) == bits(run(prims.POW, x, exponent))


@pytest.mark.parametrize("host", HOSTS.values(), ids=HOSTS)
@both_floats
def test_results_that_programs_compare_with_are_exact(host, dtype):
    def run(prim, *operands):
        arrays = [np.array(operand, ulp.storage_type(dtype)) for operand in operands]
        return function(prim, dtype, host, 4)(*arrays).tolist()

    exponents = list(range(-149, 128))
    powers = [2.0**n for n in exponents]
    assert run(prims.EXP2, exponents) == powers
    assert run(prims.LOG2, powers) == exponents
    assert run(prims.LOG10, [10**n for n in range(11)]) == list(range(11))
    assert run(prims.EXP, [0, -np.inf, -1e4, -1e30]) == [1, 0, 0, 0]
    assert run(prims.COS, [0]) == [1]
    assert run(prims.POW, [3, -2, 10, 49, 0], [2, 3, 7, 0.5, 0]) == [9, -8, 1e7, 7, 1]
    for saturating in (prims.TANH, prims.ERF):
        assert run(saturating, [20, 1e30, np.inf, -np.inf]) == [1, 1, 1, -1]
        assert max(run(saturating, np.linspace(2, 20, 20_000))) == 1


@pytest.mark.parametrize("prim", [prims.SIN, prims.COS, prims.TAN], ids=str)
@both_floats
def test_angles_nearest_to_a_multiple_of_a_right_angle(prim, dtype):
    """The numerators of the convergents of pi/2 leave the least after reduction."""
    limits, angles = np.finfo(ulp.storage_type(dtype)), []
    with mp.workprec(1400):
        for exponent in [*range(-limits.nmant, 8), *range(8, limits.maxexp - limits.nmant, 19)]:
            ratio = Fraction(str(mp.ldexp(2 / mp.pi, exponent)))
            count = ratio.limit_denominator(2 << limits.nmant).denominator
            angles.append(math.ldexp(count, exponent))
    x = np.array(angles, limits.dtype)
    truth = ulp.reference(prim, [x])
    for name, host in HOSTS.items():
        errors = ulp.ulp_errors(function(prim, dtype, host, 4)(x), truth)
        if dtype is F64 and not host.has_sleef:  # glibc's own reduction is too short for these
            errors = errors[(x <= LARGEST_FAST_ANGLE[F64]) & host.has_fma]
        assert errors.max(initial=0) <= 2, name


def test_log_gamma_near_its_zeros():
    zeros = np.array([1, 2, -2.4570247, -2.7476826, -3.1435809, -3.9552943, -4.0393618], "f4")
    x = (zeros.view("i4")[:, None] + np.arange(-40, 41, dtype="i4") ** 3).view("f4").ravel()
    truth = np.array([float(mp.loggamma(each).real) for each in x.tolist()]), 0
    for name, host in HOSTS.items():
        assert ulp.ulp_errors(function(prims.LGAMMA, F32, host, 4)(x), truth).max() <= 2, name


def functions_called(host, dtype):
    body = lambda emit, *args: [emit.one(prim, *args[: prim.arity]) for prim in ulp.MATH_PRIMS]
    text = ulp.elementwise_ir(body, [dtype] * 2, [dtype] * len(ulp.MATH_PRIMS), host, 4)
    calls = r"\t(?:bl?|callq|jmp)\t([a-zS]\w+)(?:@PLT)?$"
    return set(re.findall(calls, jit.assembly(text, host), re.MULTILINE))


@pytest.mark.parametrize("name", ["neon", "avx2", "avx512"])
@both_floats
def test_with_sleef_only_the_longest_float64_fmod_goes_lane_by_lane(name, dtype):
    host = dataclasses.replace(named_host(name), has_sleef=True)
    called = functions_called(host, dtype)
    assert sleef.symbol(prims.SIN, dtype, host) in called
    by_lane = {each for each in called if not each.startswith("Sleef_")}
    assert by_lane == ({"fmod"} if dtype is F64 else set())


@both_floats
def test_without_sleef_the_c_library_stands_in(dtype):
    host = sleef.linked(named_host("neon"), [Path("missing.so"), Path(_ctypes.__file__)])
    rare = {"sin", "cos", "tan", "lgamma"}
    whole = {"pow", "atan", "atan2", "asinh", "acosh", "fmod"} if dtype is F64 else set()
    assert functions_called(host, dtype) == rare | whole


@pytest.mark.parametrize(
    ("prim", "budget"),
    [(prims.EXP, 10), (prims.LOG, 11), (prims.ERF, 15), (prims.TANH, 16)],
    ids=str,
)
def test_hot_functions_stay_short_with_avx512(prim, budget):
    host = named_host("avx512")
    text = ulp.elementwise_ir(lambda emit, x: emit.one(prim, x), [F32], [F32], host, 16)
    computing = re.findall(r"\tv(?!mov|p?broadcast)\w+\t.*zmm", jit.assembly(text, host))
    assert 0 < len(computing) <= budget
