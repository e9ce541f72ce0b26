"""Activations that are made of several roundings keep to the documented bound."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_same, compile_strict

ACTIVATIONS = (torch.sigmoid, F.silu, F.mish, F.softplus, F.logsigmoid)


def test_they_are_within_four_ulp():
    # The roundings add up most around -7 and -16.7.
    spans = [(-87, 87), (-2, 2), (-8, -6), (-16.8, -16.6)]
    x = torch.cat([torch.linspace(*span, 1 << 18) for span in spans])
    compiled = compile_strict(lambda x: [fn(x) for fn in ACTIVATIONS])
    for fn, result in zip(ACTIVATIONS, compiled(x), strict=True):
        truth = fn(x.double())
        unit = 2.0 ** (torch.frexp(truth).exponent.double().clamp(min=-125) - 24)
        assert ((result - truth).abs() / unit).max() <= 4, fn
    assert compiled.launches and not compiled.fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_ends_of_the_range_are_those_of_atens_own_kernels(dtype):
    """The GELU of oneDNN, which eager takes for contiguous tensors, overflows at both of them."""
    fn = lambda x: (F.gelu(x), F.mish(x))
    x = torch.tensor([math.inf, torch.finfo(dtype).max, -math.inf, math.nan], dtype=dtype)
    compiled, strided = compile_strict(fn), x.repeat_interleave(2)[::2]
    assert_same(compiled(x), fn(strided), exact=True)
    assert compiled.launches
