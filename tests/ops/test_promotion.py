"""Result dtypes, the rounding of scalars, and result strides."""

import itertools

import pytest
import torch

from dynabackend.errors import Unsupported
from tests.ops.stepwise import DTYPES, agrees, edge_values, lowered

aten = torch.ops.aten
HALVES = [torch.float16, torch.bfloat16]
BINARY = [aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor]


@pytest.mark.parametrize("op", [*BINARY, aten.lt.Tensor, aten.maximum.default], ids=str)
def test_every_pair_of_dtypes(op):
    for first, second in itertools.product(DTYPES, repeat=2):
        a, b = edge_values(first), edge_values(second).flip(0)
        exact = op is not aten.maximum.default  # which of two zeros it picks is unspecified
        for operands in ((a, b), (a, b[26]), (a[5], b), (a[5], b[26]), (a, b[1:2])):
            agrees(op, *operands, exact=exact)


@pytest.mark.parametrize("op", [*BINARY, aten.lt.Scalar, aten.eq.Scalar, aten.rsub.Scalar], ids=str)
def test_python_scalars_promote_weakly(op):
    for dtype, number in itertools.product(DTYPES, [True, 3, -3, 300, 2**40 + 1, 0.1, 1e6]):
        agrees(op, edge_values(dtype), number, exact=True)
        agrees(op, edge_values(dtype)[5], number, exact=True)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_sums_round_a_scalar_and_products_keep_it(dtype):
    x = torch.linspace(0.5, 2, 256).to(dtype)
    rounded = torch.tensor(0.1, dtype=dtype)
    assert torch.equal(lowered(aten.add.Tensor, x, 0.1), x + rounded)
    assert torch.equal(lowered(aten.mul.Tensor, x, 0.1), (x.float() * 0.1).to(dtype))
    assert not torch.equal(lowered(aten.mul.Tensor, x, 0.1), x * rounded)
    assert lowered(aten.eq.Scalar, rounded, 0.1)


def test_integers_become_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert lowered(aten.sin.default, torch.arange(3)).dtype == torch.float64
        assert agrees(aten.mul.Tensor, torch.arange(3), 0.1, exact=True)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("number", [1j, 2**63])
def test_scalars_that_kernels_cannot_hold_are_declined(number):
    with pytest.raises(Unsupported):
        lowered(aten.add.Tensor, torch.ones(3), number)


def layouts(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    new = lambda *shape: (torch.rand(shape, generator=generator) * 4 + 1).to(dtype)
    return [
        new(2, 3, 4, 6),
        new(2, 4, 6, 3).permute(0, 3, 1, 2),
        new(6, 4, 3, 2).permute(3, 2, 1, 0),
        new(3, 2, 12, 4).permute(1, 0, 3, 2)[..., ::2],
        new(6, 3).t()[:, None].expand(2, 3, 4, 6),
        new(6, 4).t(),
        new(3, 1, 1),
    ]


TWO_TENSORS = {
    aten.add.Tensor: (),
    aten.rsub.Tensor: (),
    aten.ge.Tensor: (),
    aten.copysign.Tensor: (),
    aten.logical_and.default: (),
    aten.clamp_min.Tensor: (),
    aten.pow.Tensor_Tensor: (),
    aten.lerp.Scalar: (0.3,),
    aten.heaviside.default: (),
    aten.threshold_backward.default: (2,),
    aten.leaky_relu_backward.default: (0.1, False),
    aten.hardtanh_backward.default: (2, 3),
    aten.hardswish_backward.default: (),
    aten.hardsigmoid_backward.default: (),
    aten.hardshrink_backward.default: (2,),
    aten.softplus_backward.default: (1, 20),
    aten.sigmoid_backward.default: (),
    aten.silu_backward.default: (),
    aten.mish_backward.default: (),
    aten._prelu_kernel.default: (),
}


@pytest.mark.parametrize("op", TWO_TENSORS, ids=str)
def test_strides_from_two_operands(op):
    for a, b in itertools.product(layouts()[:5], layouts()):
        assert agrees(op, a, b, *TWO_TENSORS[op])


def test_strides_after_a_conversion():
    for a, b in itertools.product(layouts(torch.int32), layouts()):
        assert agrees(aten.add.Tensor, a, b)
        assert agrees(aten.where.self, b > 2, a, b)
        assert agrees(aten.where.self, layouts(torch.bool)[4], a, b)
        assert agrees(aten.masked_fill.Scalar, a, b > 2, 7)


ONE_TENSOR = {
    aten.exp.default: (),
    aten.abs.default: (),
    aten.relu.default: (),
    aten.mul.Tensor: (2.5,),
    aten.pow.Tensor_Scalar: (2.5,),
    aten.clamp.default: (1.5, 3),
    aten.hardtanh.default: (2, 3),
    aten.threshold.default: (2, 0),
    aten.gelu.default: (),
    aten.hardswish.default: (),
    aten.log_sigmoid_forward.default: (),
    aten.nan_to_num.default: (),
    aten.isnan.default: (),
    aten.isinf.default: (),
    aten.logical_not.default: (),
    aten.deg2rad.default: (),
    aten.tril.default: (),
    aten.mvlgamma.default: (2,),
    aten.clone.default: (),
    aten.zeros_like.default: (),
    aten.zero.default: (),
    aten.fill.Scalar: (2,),
}


@pytest.mark.parametrize("op", ONE_TENSOR, ids=str)
def test_strides_from_one_operand(op):
    for x in layouts():
        assert agrees(op, x, *ONE_TENSOR[op])
    for x in layouts(torch.int32):
        agrees(op, x, *ONE_TENSOR[op])


def test_strides_with_the_scalar_first():
    for x in layouts():
        for op in (aten.pow.Scalar, aten.remainder.Scalar_Tensor, aten.xlogy.Scalar_Self):
            assert agrees(op, 3, x)


@pytest.mark.parametrize("beta", [0, 1, 0.5])
def test_strides_of_addr(beta):
    u, v = torch.arange(4.0), torch.arange(12.0)[::2]
    for x in (torch.ones(4, 6), torch.ones(6, 4).t(), torch.ones(6), torch.tensor(2.0).double()):
        assert agrees(aten.addr.default, x, u, v, beta=beta, alpha=2)
