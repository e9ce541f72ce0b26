"""Reductions into places that depend on values: scatters and histograms."""

import itertools
import math

import pytest
import torch

from dynabackend.ops.registry import aten
from tests.ops.stepwise import assert_like_eager, edge_pairs
from tests.support import check

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

KINDS = ["amax", "amin", "mean", "prod"]


def largest_buffer(compiled):
    return max(t.estimated_numel for launch in compiled.launches for t in launch.tensors)


def distances(x, y):
    return (x[:, None] - y).square().sum(-1).sqrt()


@pytest.mark.parametrize("length", [7, 100])  # the second has far more rows than are updated
@pytest.mark.parametrize("kind", KINDS)
def test_every_dtype(kind, length):
    dtypes = torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8, torch.uint8
    for dtype, own in itertools.product(dtypes, (True, False)):
        x, source = (torch.randint(-2, 3, (n, 4)).to(dtype) for n in (length, 5))
        index = torch.randint(6, (5, 4))
        assert_like_eager(aten.scatter_reduce.two, x, 0, index, source, kind, include_self=own)
        op, rows = aten.index_reduce.default, index[:, 0]
        assert_like_eager(op, x, 0, rows, source, kind, include_self=own)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_a_mean_whose_count_wraps_around(dtype):
    x, source = torch.ones(2, dtype=dtype), torch.randint(9, [456], dtype=dtype)
    args = x, 0, (torch.arange(456) >= 256).long(), source, "mean"
    for op in (aten.scatter_reduce.two, aten.index_reduce.default):
        assert assert_like_eager(op, *args, include_self=False) is not None


@pytest.mark.parametrize("kind", ["amax", "amin"])
def test_nans_and_infinities(kind):
    x, source = edge_pairs(torch.float32)
    assert_like_eager(aten.scatter_reduce.two, x, 0, torch.arange(len(x)), -source, kind)


@pytest.mark.parametrize("length", [3, 99])
@pytest.mark.parametrize("kind", KINDS)
def test_an_index_out_of_range(kind, length):
    args = torch.ones(length), 0, torch.tensor([0, length]), torch.ones(2), kind
    assert assert_like_eager(aten.scatter_reduce.two, *args, include_self=False) is None
    assert assert_like_eager(aten.index_reduce.default, *args) is None


@pytest.mark.parametrize("kind", KINDS)
def test_gradients(kind):
    def fn(x, source, index):
        spread = index[:, None].expand_as(source)
        scattered = x.scatter_reduce(0, spread, source * 2, kind, include_self=False)
        return scattered, x.index_reduce(0, index, source * 2, kind)

    x, source = (torch.randn(n, 9, requires_grad=True) for n in (6, 11))
    check(fn, x, source, torch.randint(5, (11,)))


def test_the_nearest_point_of_each_class_takes_linear_memory():
    def fn(x, y, labels):
        nearest = x.new_full((len(x), 4), math.inf)
        return nearest.scatter_reduce(1, labels.expand(len(x), -1), distances(x, y), "amin")

    x, y = torch.randn(900, 3, requires_grad=True), torch.randn(700, 3)
    labels = torch.randint(4, (700,))
    compiled = check(fn, x, y, labels, dynamic=True, memory_budget=0, atol=1e-5, rtol=1e-5)
    assert largest_buffer(compiled) < 10_000


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_histc(dtype):
    x = torch.cat([torch.randn(999), torch.tensor([-1.0, 2.0, 0.5])]).to(dtype)
    op, special = aten.histc.default, torch.tensor([math.nan, math.inf, 1.0], dtype=dtype)
    for args in [(x, 7, -1, 2), (x, 5), (x.view(6, -1).T, 3, 0.1, 0.7), (x[:1], 4), (x[0], 2)]:
        assert assert_like_eager(op, *args) is not None
    assert assert_like_eager(op, special, 3, 0, 1) is not None
    assert assert_like_eager(op, x, 3, -3e38, 3e38) is not None
    assert assert_like_eager(op, x, 3, 2, 1) is None
    assert assert_like_eager(op, x.float(), 3, -1e39, 1) is None


@pytest.mark.parametrize("value", [2.0**24, -1e10, 1e20, torch.finfo().max])
def test_histc_of_equal_values_that_adding_one_does_not_change(value):
    for dtype in (torch.float32, torch.float64):
        x = torch.full([3], value, dtype=dtype)
        assert assert_like_eager(aten.histc.default, x, 7).sum() == 3


def test_histc_refuses_a_range_that_is_not_finite():
    compiled = check(lambda x: (x * 2).histc(4), torch.randn(9))
    with pytest.raises(RuntimeError, match="not finite"):
        compiled(torch.full((9,), math.nan))


@pytest.mark.parametrize("dynamic", [False, True])
def test_histograms_of_distances_take_linear_memory(dynamic):
    def fn(x, y):
        gaps = (x[:, None] - y).abs().amax(-1)
        shells = (gaps * 4).long().flatten()
        return gaps.histc(20, 0, 5), shells.bincount(minlength=3), shells.bincount(gaps.flatten())

    x, y = torch.randn(901, 3), torch.randn(700, 3)
    compiled = check(fn, x, y, dynamic=dynamic, memory_budget=0, rtol=1e-4, atol=0)
    assert largest_buffer(compiled) < 100_000


def test_bincount_refuses_negative_values():
    compiled = check(lambda x: (x - 1).bincount(), torch.tensor([1, 4, 4]))
    with pytest.raises(RuntimeError, match="non-negative"):
        compiled(torch.tensor([0, 4, 4]))
