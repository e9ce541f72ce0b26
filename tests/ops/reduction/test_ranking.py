"""`topk` and `kthvalue`, as reducers and as partial sorts."""

import math

import pytest
import torch
from torch import randn

from tests.ops.reduction.test_sorting import awkward
from tests.planning.plans import largest_temporary
from tests.support import assert_same, check, compile_strict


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
def test_a_partial_sort_of_64_bits_is_stable(largest):
    x = awkward(6, 300, dtype=torch.float64)
    x[1, 20:] = math.nan
    values, indices = compile_strict(lambda x: x.topk(40, largest=largest))(x)
    wanted = x.sort(stable=True, descending=largest)
    assert_same([values, indices], [each[:, :40].contiguous() for each in wanted], exact=True)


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


@pytest.mark.parametrize(("rows", "k", "dynamic"), [(16, 200, False), (2, 3, True)])
def test_a_large_k_or_few_rows_take_a_partial_sort(rows, k, dynamic):
    def fn(x):
        return *x.topk(k), x.topk(k, largest=False).values, *x.kthvalue(k + 50)

    check(fn, randn(rows, 700, requires_grad=True), exact=True, dynamic=dynamic)
