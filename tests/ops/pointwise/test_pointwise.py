"""Every elementwise op against eager, in every dtype, on all pairs of edge values."""

import math

import pytest
import torch

from dynabackend.errors import Unsupported
from tests.ops.stepwise import DTYPES, FLOATS, agrees, edge_pairs, edge_values, lowered
from tests.support import IS_OLD_TORCH

aten = torch.ops.aten


def ops(names):
    parts = (name.partition(".") for name in names.split())
    return [getattr(getattr(aten, name), overload or "default") for name, _, overload in parts]


EXACT_UNARY = ops(
    "neg abs sign sgn signbit floor ceil trunc round frac reciprocal relu nan_to_num isnan isinf "
    "isposinf isneginf logical_not bitwise_not angle deg2rad rad2deg hardtanh hardshrink "
    "softshrink leaky_relu"
)
CLOSE_UNARY = ops(
    "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh erf erfc lgamma sinc special_entr logit sigmoid silu mish softplus elu celu "
    "hardsigmoid hardswish log_sigmoid_forward glu"
)
EXACT_BINARY = ops(
    "add.Tensor sub.Tensor rsub.Tensor mul.Tensor div.Tensor floor_divide fmod.Tensor "
    "remainder.Tensor copysign.Tensor heaviside eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor "
    "ge.Tensor logical_and logical_or logical_xor bitwise_and.Tensor bitwise_or.Tensor "
    "bitwise_xor.Tensor bitwise_left_shift.Tensor bitwise_right_shift.Tensor __lshift__.Tensor "
    "__rshift__.Tensor _prelu_kernel"
)
CLOSE_BINARY = ops(
    "maximum minimum fmax fmin clamp_min.Tensor clamp_max.Tensor pow.Tensor_Tensor atan2 hypot "
    "xlogy.Tensor special_xlog1py logaddexp logaddexp2 sigmoid_backward tanh_backward "
    "silu_backward mish_backward logit_backward hardsigmoid_backward hardswish_backward"
)


def is_left_to_aten(op, dtype, number):
    """Versions of torch differ on bounds beyond the dtype; `test_sizes.py` compiles those."""
    return op in ops("clamp clamp_min hardtanh") and dtype == torch.uint8 and number < 0


@pytest.mark.parametrize("op", ops("clamp clamp_min clamp_max hardtanh"), ids=str)
def test_negative_bounds_of_unsigned_values_are_declined(op):
    with pytest.raises(Unsupported, match="outside the range"):
        lowered(op, edge_values(torch.uint8), -3)


@pytest.mark.parametrize("op", EXACT_UNARY + CLOSE_UNARY, ids=str)
def test_unary(op):
    copies = 2 if op is aten.glu.default else 1
    dtypes = [dtype for dtype in DTYPES if not is_left_to_aten(op, dtype, -1)]
    assert any([agrees(op, edge_values(d).repeat(copies), exact=op in EXACT_UNARY) for d in dtypes])


@pytest.mark.parametrize("op", EXACT_BINARY + CLOSE_BINARY, ids=str)
def test_binary(op):
    assert any([agrees(op, *edge_pairs(dtype), exact=op in EXACT_BINARY) for dtype in DTYPES])


# An op, and its arguments from three tensors and a number.
WITH_A_NUMBER = [
    (aten.threshold.default, lambda a, b, c, n: (a, n, 5)),
    (aten.threshold_backward.default, lambda a, b, c, n: (a, b, n)),
    (aten.leaky_relu_backward.default, lambda a, b, c, n: (a, b, n, False)),
    (aten.leaky_relu_backward.default, lambda a, b, c, n: (a, b, n, True)),
    (aten.hardtanh.default, lambda a, b, c, n: (a, n, 7)),
    (aten.hardtanh_backward.default, lambda a, b, c, n: (a, b, n, 7)),
    (aten.hardshrink.default, lambda a, b, c, n: (a, n)),
    (aten.softshrink.default, lambda a, b, c, n: (a, n)),
    (aten.softshrink_backward.default, lambda a, b, c, n: (a, b, n)),
    (aten.softplus.default, lambda a, b, c, n: (a, n, 4)),
    (aten.softplus_backward.default, lambda a, b, c, n: (a, b, n, 4)),
    (aten.elu.default, lambda a, b, c, n: (a, n, 1.5, 0.5)),
    (aten.celu.default, lambda a, b, c, n: (a, n)),
    (aten.elu_backward.default, lambda a, b, c, n: (a, n, 1.5, 0.5, False, b)),
    (aten.elu_backward.default, lambda a, b, c, n: (a, n, 1.5, 0.5, True, b)),
    (aten.clamp.default, lambda a, b, c, n: (a, n, 2)),
    (aten.clamp.default, lambda a, b, c, n: (a, None, n)),
    (aten.clamp.Tensor, lambda a, b, c, n: (a, b, c)),
    (aten.clamp_min.default, lambda a, b, c, n: (a, n)),
    (aten.masked_fill.Scalar, lambda a, b, c, n: (a, b > 0, n)),
    (aten.masked_fill.Tensor, lambda a, b, c, n: (a, b > 0, c[9])),
    (aten.where.self, lambda a, b, c, n: (c > 0, a, b)),
    (aten.lerp.Scalar, lambda a, b, c, n: (a, b, n)),
    (aten.lerp.Tensor, lambda a, b, c, n: (a, b, c)),
    (aten.pow.Scalar, lambda a, b, c, n: (n, b)),
    (aten.floor_divide.Scalar, lambda a, b, c, n: (a, n)),
    (aten.remainder.Scalar, lambda a, b, c, n: (a, n)),
    (aten.bitwise_left_shift.Tensor_Scalar, lambda a, b, c, n: (a, n)),
    (aten.nan_to_num.default, lambda a, b, c, n: (a, n, None, -5.0)),
    (aten._prelu_kernel_backward.default, lambda a, b, c, n: (a, b, c)),
    (aten.triu.default, lambda a, b, c, n: (b.view(2, 16, 32), int(n))),
    (aten.tril.default, lambda a, b, c, n: (b.view(2, 32, 16), int(n))),
]


@pytest.mark.parametrize(
    ("op", "arguments"), WITH_A_NUMBER, ids=lambda x: getattr(x, "__name__", "")
)
def test_with_a_number(op, arguments):
    if IS_OLD_TORCH and op is aten.softshrink.default:
        pytest.skip("eager does not round the threshold to a half type")
    results = []
    for dtype in (torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32):
        a, b = edge_pairs(dtype)
        numbers = [number for number in (0.3, 2, -3) if not is_left_to_aten(op, dtype, number)]
        results += [agrees(op, *arguments(a, b, b.roll(5), number)) for number in numbers]
    assert any(results)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scale_factors(dtype):
    a, b = edge_pairs(dtype)
    u = edge_values(dtype)
    for number in (True, 0, 2, -3, 0.25, 300):
        agrees(aten.add.Tensor, a, b, alpha=number)
        agrees(aten.sub.Tensor, a, b, alpha=number)
        agrees(aten.addcmul.default, a, b, b.roll(5), value=number)
        agrees(aten.addcdiv.default, a, b, b.roll(5), value=number)
        if dtype.itemsize != 2:  # eager rounds each step of this op in half precision
            agrees(aten.addr.default, a.view(32, 32), u, u, beta=number)
            agrees(aten.addr.default, a.view(32, 32), u, u, beta=0, alpha=number)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rounded_division(dtype):
    a, b = edge_pairs(dtype)
    if not dtype.is_floating_point:
        # Eager traps on the lowest value over -1.
        b = b.masked_fill((b == 0) | ((b == -1) & (a < 0) & (a == a.min())), 1)
    for mode in ("floor", "trunc"):
        for divisor in (b, 3, -0.1):
            agrees(aten.div.Tensor_mode, a, divisor, rounding_mode=mode, exact=True)
    for op in (aten.fmod.Tensor, aten.remainder.Tensor):
        assert agrees(op, a, b, exact=True) == (dtype != torch.bool)


def test_the_lowest_integer_over_minus_one_wraps():
    x, divisor = torch.tensor([-(2**63), 5]), torch.tensor(-1)
    for mode in ("floor", "trunc"):
        assert torch.equal(lowered(aten.div.Tensor_mode, x, divisor, rounding_mode=mode), -x)
    assert not lowered(aten.remainder.Tensor, x, divisor).any()


def test_floor_division_is_not_the_floor_of_the_quotient():
    assert lowered(aten.floor_divide.default, torch.tensor([1.0]), torch.tensor([0.1])) == 9


@pytest.mark.parametrize("approximate", ["none", "tanh", "other"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gelu(dtype, approximate):
    grad, x = edge_pairs(dtype)
    grad = grad.clamp(-2, 2)
    x = x.masked_fill(x == math.inf, 1)  # there oneDNN gives NaN, and eager's own kernel inf
    is_valid = approximate != "other"
    assert agrees(aten.gelu.default, x, approximate=approximate) == is_valid
    assert agrees(aten.gelu_backward.default, grad, x, approximate=approximate) == is_valid


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_ops_with_other_arguments(dtype):
    a, b = edge_pairs(dtype)
    for decimals in (0, 2, -1):
        assert agrees(aten.round.decimals, a, decimals=decimals, exact=True)
    assert agrees(aten.clamp.default, a, math.nan, 1)
    assert agrees(aten.logit.default, a, 0.25)
    assert agrees(aten.logit_backward.default, a, b, 0.25)
    buffer = aten.log_sigmoid_forward(b)[1]
    assert agrees(aten.log_sigmoid_backward.default, a.clamp(-2, 2), b, buffer)
    if dtype.itemsize > 2:
        assert agrees(aten.nextafter.default, a, b, exact=True)
        assert agrees(aten.glu_backward.default, a.view(32, 32)[:, :16], b.view(32, 32), -1)


def test_cross_products():
    for dtype in (torch.int16, torch.float32, torch.float64):
        a, b = (torch.randint(-9, 9, shape).to(dtype) for shape in [(3, 5, 3), (3, 1, 3)])
        assert agrees(aten.linalg_cross.default, a, b)
        assert agrees(aten.linalg_cross.default, a.transpose(0, 2), b, dim=0)
        assert not agrees(aten.linalg_cross.default, a, b, dim=1)


def test_empty_and_zero_dimensional_operands():
    for shape in ((), (0,), (3, 0, 2)):
        x = torch.full(shape, 3)
        assert agrees(aten.floor_divide.default, x, x)
        assert agrees(aten.sigmoid.default, x)
        assert agrees(aten.where.self, x > 0, x, torch.tensor(0.5))
    assert not agrees(aten.add.Tensor, torch.ones(3), torch.ones(4))
