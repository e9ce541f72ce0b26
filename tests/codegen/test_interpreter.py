"""The reference interpreter, against values that are worked out by hand or by plain numpy."""

import math

import numpy as np
import pytest
import sympy

from dynabackend_codegen.ir import expr as ir
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import BF16, F32, F64, I32, I64
from dynabackend_codegen.ir.expr import Buffer, Reduce, Scan, load
from dynabackend_codegen.ir.index import Var, as_index
from dynabackend_codegen.ir.interpreter import from_storage, interpret
from dynabackend_codegen.ir.kernel import Kernel, Nest, Store, StoreMode

X, OUT = Buffer("in0", F32), Buffer("out0", F32)
POSITIONS = Buffer("in1", I64)
NAN, INF = math.nan, math.inf


def run(store, arrays, sizes=None):
    sizes = sizes or {}
    kernel = Kernel((Nest((store,), ()),), tuple(arrays), tuple(sizes))
    return interpret(kernel, list(arrays.values()), list(sizes.values()), [])


def floats(*values):
    return np.array(values, np.float32)


def test_a_variable_may_be_bound_and_free():
    n = sympy.Symbol("n", integer=True, nonnegative=True)
    i, j = Var(2), Var(n)
    index = i.index * n + j.index
    x = load(X, index)
    value = x / Reduce(reducers.SUM, (j,), (x,), False)
    out = np.zeros(4, np.float32)
    run(Store(OUT, index, value, (i, j)), {X: floats(1, 3, 2, 2), OUT: out}, {n: 2})
    assert out.tolist() == [0.25, 0.75, 0.5, 0.5]


@pytest.mark.parametrize(
    ("reducer", "terms", "expected"),
    [
        (reducers.SUM, [1e8, 1, -1e8], 1),
        (reducers.SUM, [], 0),
        (reducers.PROD, [2, 3, 4], 24),
        (reducers.DOT, [1, 2, 3], 14),
        (reducers.MAX, [1, NAN, 3], NAN),
        (reducers.MIN, [2, 1, 3], 1),
        (reducers.ARGMAX, [1, 3, 3], 1),
        (reducers.ARGMIN, [1, NAN, NAN], 1),
        (reducers.RUNNING_MAX, [1, NAN, 0], 1),
        (reducers.RUNNING_MAX, [-INF, -INF], -F32.largest_finite),
        (reducers.EXP_SUM, [1000, 1000, -1000], 2000),
    ],
)
def test_folds(reducer, terms, expected):
    j = Var(len(terms))
    x = load(X, j.index)
    seconds = {reducers.DOT: x, reducers.EXP_SUM: x}
    seconds |= dict.fromkeys((reducers.ARGMAX, reducers.ARGMIN), ir.position(j.index))
    args = (x, seconds[reducer]) if reducer in seconds else (x,)
    out = floats(-1)
    value = Reduce(reducer, (j,), args, False).to(F32)
    run(Store(OUT, as_index(0), value, ()), {X: floats(*terms), OUT: out})
    np.testing.assert_equal(out[0], np.float32(expected))


def test_scan():
    j, out = Var(3), floats(0, 0, 0)
    store = Store(OUT, j.index, Scan(reducers.SUM, j, load(X, j.index)), (j,))
    run(store, {X: floats(1, 2, 3), OUT: out})
    assert out.tolist() == [1, 3, 6]


@pytest.mark.parametrize(
    ("mode", "expected"), [(StoreMode.ADD, [14, 12]), (StoreMode.LAST_WINS, [3, 2])]
)
def test_colliding_stores(mode, expected):
    j, out = Var(3), floats(10, 10)
    store = Store(OUT, load(POSITIONS, j.index).as_index(2), load(X, j.index), (j,), mode)
    run(store, {X: floats(1, 2, 3), POSITIONS: np.array([0, 1, 0]), OUT: out})
    assert out.tolist() == expected


def test_only_masked_loads_may_be_out_of_bounds():
    j, out = Var(3), floats(0, 0, 0)
    inside = ir.less(j.index, 2)
    padded = ir.where(inside, load(X, j.index, inside), 9.0)
    run(Store(OUT, j.index, padded, (j,)), {X: floats(1, 2), OUT: out})
    assert out.tolist() == [1, 2, 9]
    with pytest.raises(AssertionError, match=r"in0\[2\]"):
        run(Store(OUT, j.index, load(X, j.index), (j,)), {X: floats(1, 2), OUT: out})


def test_a_failed_check_is_reported():
    j = Var(2)
    x = load(X, j.index)
    store = Store(OUT, j.index, ir.check(x, x > 0, ir.Fault(ValueError, "not positive")), (j,))
    assert run(store, {X: floats(1, 2), OUT: floats(0, 0)}) == 0
    assert run(store, {X: floats(1, -2), OUT: floats(0, 0)}) == 1


def test_bfloat16_rounds_to_even():
    j, half, out = Var(3), Buffer("out0", BF16), np.zeros(3, np.uint16)
    store = Store(half, j.index, load(X, j.index).to(BF16), (j,))
    run(store, {X: floats(257, 259, NAN), half: out})
    np.testing.assert_equal(from_storage(out, BF16), floats(256, 260, NAN))


@pytest.mark.parametrize(
    ("prim", "dtype", "args", "expected"),
    [
        (prims.TRUNCDIV, I32, (-7, 2), -3),
        (prims.ROUND, F32, (2.5,), 2),
        (prims.FMA, F64, (1 + 2**-52, 1 - 2**-52, -1), -(2**-104)),
        (prims.NEXTAFTER, F32, (1, 2), 1 + 2**-23),
        *[(p, F64, (0.5,) * p.arity, None) for p in prims.PRIMS.values() if p.is_math],
    ],
)
def test_primitives(prim, dtype, args, expected):
    if expected is None:
        args = (1.5,) if prim is prims.ACOSH else args
        expected = pytest.approx(getattr(math, prim.name)(*args), rel=1e-15)
    value = ir.apply(prim, *(ir.const(arg, dtype) for arg in args)).to(F64)
    result, out = Buffer("out0", F64), np.zeros(1)
    run(Store(result, as_index(0), value, ()), {result: out})
    assert out[0] == expected
