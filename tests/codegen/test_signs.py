import pytest

from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import F32, I32
from dynabackend_codegen.ir.expr import Buffer, Reduce, apply, load, where
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.passes.signs import is_never_positive

K = Var(5)
X, Y = (load(Buffer(name, F32), K.index) for name in "xy")
WHOLE = load(Buffer("n", I32), K.index)
DISTANCE = Reduce(reducers.SUM, (K,), ((X - Y) * (X - Y),), False)
PEAK = Reduce(reducers.MAX, (K,), (X,), False)


@pytest.mark.parametrize(
    "node",
    [
        -DISTANCE,
        DISTANCE * -0.5,
        -apply(prims.SQRT, DISTANCE + 1) / 0.1,
        -where(X < 0, 0, X),
        -abs(X) * abs(Y),
        X - PEAK,
    ],
)
def test_what_cannot_be_positive(node):
    assert is_never_positive(node)


@pytest.mark.parametrize(
    "node",
    [
        DISTANCE,
        -(X * Y),
        -DISTANCE / -0.1,
        -DISTANCE / -0.0,
        -DISTANCE / apply(prims.SQRT, X),  # the root of -0 is -0
        -DISTANCE + 1,
        -where(X < -1, 0, X),
        -where(X < 0, 0, Y),
        -(WHOLE * WHOLE).to(F32),  # the square may wrap
        Y - PEAK,
    ],
)
def test_what_can(node):
    assert not is_never_positive(node)
