"""`topk` and `kthvalue` as reducers."""

import math

import pytest
import torch
from torch import randn

from tests.planning.plans import largest_temporary
from tests.support import check


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("k", "dim", "largest"), [(1, 1, True), (5, 0, False), (20, 1, True)])
def test_values_indices_and_gradients(k, dim, largest, dynamic):
    x = randn(37, 301, requires_grad=True)
    check(lambda x: tuple(x.topk(k, dim, largest)), x, exact=True, dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.uint8])
def test_other_types(dtype):
    def fn(x):
        values, indices = x.topk(4)
        return values, x.gather(1, indices), x.kthvalue(3, keepdim=True).values

    check(fn, (torch.rand(20, 90) * 200).to(dtype), exact=True)


@pytest.mark.parametrize("largest", [True, False])
def test_nan_ranks_above_everything(largest):
    x = randn(16, 6)
    x[::2, 1], x[::3, 4], x[1], x[5], x[7] = math.nan, math.inf, math.nan, -math.inf, math.inf

    def fn(x):
        values, indices = x.topk(5, largest=largest)
        distinct = (indices[:, :, None] == indices[:, None]).sum((1, 2))
        return values, x.gather(1, indices), distinct, x.kthvalue(6).values

    check(fn, x, exact=True)


@pytest.mark.parametrize("features", [3, 48])
def test_a_neighbour_search_stores_no_distances(features):
    def fn(queries, points):
        distances = (queries[:, None] - points).abs().sum(-1)
        return tuple(distances.topk(7, largest=False))

    compiled = check(fn, randn(700, features), randn(3001, features), memory_budget=0)
    assert largest_temporary(compiled) < 700 * 3001 / 8


def test_a_large_k_is_left_to_aten():
    check(lambda x: (x * 2).topk(200).values, randn(16, 300), exact=True, fallbacks=1)
