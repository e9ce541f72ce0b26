"""A factor of zero hides a NaN only where eager's does, and zeros have eager's signs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from tests.support import assert_same, check, compile_strict, run_with_gradients


def with_specials(*shape, dtype=torch.float32):
    x = randn(shape, dtype=dtype)
    parts = torch.view_as_real(x) if dtype.is_complex else x
    parts[parts.abs() < 0.5] *= 0
    parts.view(-1)[[3, 40]] = torch.tensor([math.nan, math.inf], dtype=parts.dtype)
    return x


def assert_same_zeros(fn, *args, **options):
    compiled = compile_strict(fn, **options)
    (ours, our_gradients), (eagers, gradients) = (
        run_with_gradients(f, args) for f in (compiled, fn)
    )
    assert_same((ours, our_gradients), (eagers, gradients), rtol=1e-4, atol=1e-4, strides=False)
    for pair in zip(ours, eagers, strict=True):
        got, want = (torch.view_as_real(x) if x.is_complex() else x for x in pair)
        assert torch.equal(got[want == 0].signbit(), want[want == 0].signbit())
    assert compiled.launches
    return compiled


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_a_product_with_an_alpha_of_zero(dtype):
    def fn(x, a):
        products = torch.addmm(x, a, a, alpha=0), torch.addmv(x[0], a, a[0], alpha=0, beta=0)
        return [y * 2 for y in (*products, torch.baddbmm(x, a[None], a[None], alpha=0))]

    check(fn, randn(12, 12, dtype=dtype), with_specials(12, 12, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_root_of_a_negated_number_is_on_eagers_side_of_the_cut(dtype, dynamic):
    def fn(z, few):
        views = z, z.t(), z[:, :8], z[:, 1:], z[:, ::2], few
        return [(-view).sqrt() for view in views]

    z, few = (torch.rand(shape).add(1).to(dtype) for shape in [(5, 11), (3,)])
    assert not assert_same_zeros(fn, z, few, dynamic=dynamic).fallbacks


def test_complex_factors_multiply_both_parts():
    def fn(x, y, index):
        scaled = torch.addcmul(x, y, y, value=0), torch.addcdiv(x, y, y)
        return *scaled, x.mean(0), x.index_add(0, index, y, alpha=2)

    x, y = (with_specials(8, 16, dtype=torch.complex64) for _ in range(2))
    assert_same_zeros(fn, x, y.flip(0), torch.arange(8))


def test_real_ops_in_training():
    def fn(x, y, weight):
        normalised = F.layer_norm(y, [16], weight)
        shrunk = F.softshrink(x), F.hardshrink(x)
        return *shrunk, F.avg_pool2d(x[None], 1), normalised, torch.cdist(x[:2], y, p=1)

    x, y = with_specials(8, 16).requires_grad_(), randn(8, 16).requires_grad_()
    assert_same_zeros(fn, x, y, randn(16).relu())
