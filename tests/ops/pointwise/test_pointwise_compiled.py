"""Elementwise ops, factories and optimizers through the whole compiler."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F

from tests.ops.pointwise.test_pointwise import CLOSE_BINARY, CLOSE_UNARY, EXACT_BINARY, EXACT_UNARY
from tests.ops.stepwise import FLOATS, edge_pairs
from tests.support import assert_same, check, compare, compile_strict


def pairs(dtype):
    """All pairs of edge values, and enough more to leave a tail after any vector loop."""
    return [torch.cat([x, x[:3]]) for x in edge_pairs(dtype)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_arithmetic_has_eagers_bits(dtype):
    def fn(a, b):
        plain = a + b, a - 0.1, a * b + a, a * 0.1, a / b, a / 0.1, 0.1 - a, a * 0, a + 0, a - a
        return *plain, a < 0.1, a == b, a.relu(), a.sign(), a.round(), a.clamp(-0.3, 2), a**2

    check(fn, *pairs(dtype), exact=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64], ids=str)
def test_integers_wrap_at_their_own_width(dtype):
    def fn(a, b):
        divisor = torch.where((b == 0) | (b == -1), 3, b)
        quotients = a // divisor, a.div(divisor, rounding_mode="trunc"), a % divisor, a // 7
        return *quotients, (a + b) * b > 0, -a, a.abs(), a << b, a >> b, a**3, a**b, a / b

    check(fn, *pairs(dtype), exact=True)


def test_bools_stay_zero_or_one():
    def fn(a, b):
        return (a + b).int(), (a * b).float(), (~a).sum(), a ^ b, a < b, torch.maximum(a, b)

    check(fn, *pairs(torch.bool), exact=True)


def test_a_zero_divisor_raises_but_not_from_padding_or_spare_lanes():
    def fn(a, b):
        return F.pad(a // b, (3, 2)), torch.cat([a, a % b])

    a, b = torch.arange(37), torch.full([37], 3)
    compiled = check(fn, a, b)
    b[-1] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(a, b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_special_values_survive_code_generation(dtype):
    unary = [op for op in EXACT_UNARY + CLOSE_UNARY if op is not torch.ops.aten.bitwise_not.default]
    binary = [op for op in EXACT_BINARY + CLOSE_BINARY if not re.search("bitwise|shift", str(op))]

    def fn(a, b):
        powers = [a**exponent for exponent in (-1.5, 1.5, -2.5, 5, 0.3)]
        return [op(a) for op in unary], [op(a, b) for op in binary], powers

    check(fn, *edge_pairs(dtype))


ACTIVATIONS = [
    *(F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.silu, F.mish, F.gelu, F.softplus),
    *(F.logsigmoid, F.hardtanh, F.hardsigmoid, F.hardswish, F.hardshrink, F.softshrink, F.glu),
    *(torch.sigmoid, torch.tanh, lambda x: F.gelu(x, approximate="tanh")),
]


def test_activations_and_their_gradients():
    inputs = [(torch.randn(3, 38) * 2).requires_grad_() for _ in ACTIVATIONS]
    check(lambda xs: [f(x) for f, x in zip(ACTIVATIONS, xs, strict=True)], inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sizes_and_floats_that_change_between_calls(dtype):
    def fn(x, scale):
        n, m = x.shape
        ramp = torch.arange(m, dtype=x.dtype) + torch.eye(n, m, dtype=x.dtype)
        return x / m, x * scale, x.clamp(max=n), (x + ramp).triu(n - 3), x.new_full([n], m)

    compiled = compile_strict(fn, dynamic=True)
    for n, m, scale in ((4, 37, 0.1), (5, 19, 0.7), (2, 70, -3.3)):
        compare(compiled, fn, (torch.randn(n, m) * 4).to(dtype), scale, exact=True)
    assert compiled.launches and not compiled.fallbacks and compiled.dynamo_graphs == 1


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adafactor": {
        "eps": (1e-7, 1e-3),
    },
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_foreach_optimizers(name):
    ours = [torch.randn(5, 19, requires_grad=True), torch.randn(19, requires_grad=True)]
    theirs = copy.deepcopy(ours)
    make = lambda params: getattr(torch.optim, name)(params, 0.01, foreach=True, **OPTIMIZERS[name])
    eager_step, step = make(theirs).step, compile_strict(make(ours).step, fullgraph=False)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for _ in range(3):
            for mine, other in zip(ours, theirs, strict=True):
                mine.grad = torch.randn_like(mine)
                other.grad = mine.grad.clone()
            step()
            eager_step()
    assert_same(ours, theirs)
    assert step.launches and not step.fallbacks
