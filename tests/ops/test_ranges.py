"""Rewrites and one-pass statistics keep eager's range, and moves keep bits."""

import math
import statistics

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from tests.support import assert_same, check, compile_strict


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("size", [1e38, 1e-30])
def test_a_weighted_mean_of_finite_values_is_finite(size, dynamic):
    fn = lambda s, v: (s.softmax(-1) @ v, (s.softmax(-1) * v[:, 0]).sum(-1))
    values = size * (1 + torch.rand(200, 4))
    check(fn, randn(64, 200), values, rtol=1e-5, atol=0, dynamic=dynamic)


def test_an_online_sum_keeps_small_terms_that_follow_a_dominant_one():
    scores, values = torch.full((70, 64), -16.8).t(), torch.zeros(70, 7)
    scores[:, 0], values[0] = 0, 1
    compiled = compile_strict(lambda s, v: s.softmax(-1) @ v)
    exact = scores.double().softmax(-1) @ values.double()
    assert (compiled(scores, values) - exact).abs().max() < 1e-6
    assert compiled.launches


def test_factors_keep_their_grouping():
    scores, v = randn(64, 200), randn(200)
    scores[:, 100:], v[100:] = -math.inf, 1e30
    check(lambda s, v: (s.softmax(-1) * v * v).sum(-1), scores, v)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_constant_row_has_no_spread(dtype):
    def fn(x):
        return F.layer_norm(x, x.shape[1:]), F.group_norm(x[..., None], 1), x.var(1)

    values = [1000.1, -1 / 3, 1e-30, 1e30, torch.finfo(dtype).max / 2]
    x = torch.tensor(values, dtype=dtype)[:, None].repeat(1, 777)
    compiled = compile_strict(fn)
    assert not any(result.any() for result in compiled(x))
    assert compiled.launches


def test_float64_statistics_of_repeated_values_are_within_a_few_ulp():
    def fn(x):
        return x.std(correction=0), F.batch_norm(x, None, None, training=True, eps=1e-300)

    x = torch.randint(-3, 3, (50, 1, 400)).double()[..., ::2]
    values, compiled = x.flatten().tolist(), compile_strict(fn)
    mean, deviation = statistics.fmean(values), statistics.pstdev(values)
    exact = torch.tensor(deviation, dtype=x.dtype), (x - mean) / deviation
    assert_same(compiled(x), exact, rtol=1e-15, atol=0, strides=False)
    assert compiled.launches


@pytest.mark.parametrize("size", [1e17, 1e18])
def test_batch_statistics_overflow_where_eagers_do(size):
    def fn(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    check(fn, size * randn(1000, 4), torch.zeros(4), torch.ones(4), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_the_variance_of_a_row_that_is_not_finite_is_nan(value):
    x = randn(3, 50)
    x[0, 0] = x[1, 7] = value
    check(lambda x: (x.var(1), x.double().var(1), F.layer_norm(x, (50,))), x)


@pytest.mark.parametrize("p", [0, 1, 2, math.inf])
def test_distances_treat_nan_as_eager_does(p):
    x = torch.rand(3, 4)
    x[0, 1] = math.nan
    check(lambda x, y: torch.cdist(x, y, p=p), x, torch.rand(2, 4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_moves_keep_every_bit_pattern(dtype):
    def moves(x, keep):
        square = x.view(256, 256)
        return (
            torch.cat([x, x]),
            F.pad(x, (1, 1)),
            torch.where(keep, x, 0),
            torch.where(keep.view(256, 256), square[:, 1:2], square.t()),
            torch.stack([x, x.flip(0)], 1),
            square.tril().roll(3, 1),
            x.masked_fill(~keep, 1),
            square[keep[:256].long() * 124],
            square.t().contiguous(),
        )

    x = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    keep, compiled = torch.rand(len(x)) > 0.3, compile_strict(moves)
    bits = [[t.view(torch.int16) for t in run(x, keep)] for run in (compiled, moves)]
    assert_same(*bits)
    assert compiled.launches and not compiled.fallbacks


def test_a_transposed_filter_decides_the_layout_of_a_1d_convolution():
    weight = randn(8, 3, 4).transpose(1, 2)
    check(lambda x, w: F.conv1d(x, w, padding=1) + 1, randn(2, 4, 16), weight, atol=1e-5, rtol=1e-5)
