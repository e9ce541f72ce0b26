"""Constant exponents: cheap formulas that keep the accuracy and special values of `pow`."""

import math
from fractions import Fraction

import pytest
import torch

from dynabackend.graph.values import Stored
from dynabackend.ops.pointwise.powers import pow_
from dynabackend.shapes.env import SizeEnv
from dynabackend.shapes.types import TensorType
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.expr import Apply
from tests.ops.stepwise import DTYPES, FLOATS, agrees, edge_values, lowered

POW = torch.ops.aten.pow.Tensor_Scalar
CHEAP = [0, 1, 2, 3, 4, 5, 12, 64, -1, -3, -6, 0.5, -0.5, 1.5, -1.5, 2.5, -2.5, -7.5]


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_special_values(dtype):
    for exponent in (*CHEAP, -2, 2.0, 0.3, 101, math.inf, math.nan):
        x = edge_values(dtype)
        if agrees(POW, x, exponent) and dtype in FLOATS:
            ours, theirs = lowered(POW, x, exponent), x**exponent
            assert torch.equal(ours.signbit() & ~ours.isnan(), theirs.signbit() & ~theirs.isnan())


@pytest.mark.parametrize("exponent", CHEAP)
def test_float32_is_within_two_ulp_over_the_whole_range(exponent):
    everywhere = torch.arange(1, 0x7F800000, 40009, dtype=torch.int32).view(torch.float32)
    x = torch.cat([everywhere, torch.linspace(1, 4, 50000)])
    true = x.double() ** exponent
    ours, nearest = lowered(POW, x, exponent), true.float()
    ulp = (nearest.nextafter(torch.tensor(math.inf)) - nearest).double()
    assert torch.where(ours == nearest, 0, (ours - true).abs() / ulp).max() <= 2


def test_float64_inverse_cube_of_root_is_within_two_ulp():
    x = torch.cat(
        [
            torch.logspace(-205, 215, 200, dtype=torch.float64),
            torch.logspace(0, 1, 200, dtype=torch.float64),
        ]
    )
    for value, ours in zip(x.tolist(), lowered(POW, x, -1.5).tolist(), strict=True):
        low, high = (Fraction(ours) + side * 2 * Fraction(math.ulp(ours)) for side in (-1, 1))
        assert max(low, 0) ** 2 <= Fraction(value) ** -3 <= high**2


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_exponents_are_split_off_and_put_back_exactly(dtype):
    info = torch.finfo(dtype)
    ends = torch.tensor([info.max, info.tiny, info.tiny * info.eps * 3], dtype=dtype)
    x = torch.cat([edge_values(dtype), ends])
    assert agrees(torch.ops.aten.frexp.Tensor, x, exact=True)
    counts = torch.tensor([0, 3, 20, 140, 270, 1023, 1074, 1075, 2090, 5000])
    x, counts = x[:, None].repeat(1, 20), torch.cat([counts, -counts])
    assert agrees(torch.ops.aten.ldexp.Tensor, x, counts, exact=True)
    assert agrees(torch.ops.aten.ldexp.Tensor, x, counts.clamp(-9, 9) / 2)
    assert agrees(torch.ops.aten.ldexp.Tensor, counts, counts.clamp(-9, 9))


def costly_primitives(exponent):
    x = Stored(SizeEnv(), TensorType((8,), (1,), torch.float32, torch.device("cpu")))
    used = [node.prim for node in pow_(x, exponent).nodes if isinstance(node, Apply)]
    return [prim for prim in used if prim.cost > 2]


def test_cheap_exponents_need_at_most_a_root_and_a_division():
    for exponent in CHEAP:
        assert costly_primitives(exponent) in (
            [],
            [prims.SQRT],
            [prims.DIV],
            [prims.SQRT, prims.DIV],
        )
    assert costly_primitives(0.3) == [prims.POW]
