import math

import pytest
import torch
import torch.nn.functional as F

from dynabackend.ops.registry import aten
from tests.ops.stepwise import assert_like_eager
from tests.planning.plans import check_fused, largest_temporary
from tests.support import check, compile_strict

SUMS = {"rtol": 1e-4, "atol": 1e-4}


def points(*shape):
    return torch.randn(shape, requires_grad=True)


def test_distances_and_gradients():
    def fn(x, y):
        return torch.cdist(x, y), torch.cdist(x, y, 1), F.pairwise_distance(x, y[:, :19])

    check(fn, points(2, 19, 3), points(1, 37, 3), **SUMS)


def test_nearest_neighbours_are_one_kernel():
    fn = lambda x, y: torch.cdist(x, y).argmin(1)
    check(fn, torch.randn(70, 3), torch.randn(301, 3), kernels=1, dynamic=True)


def test_many_features_are_a_product_that_stores_no_matrix():
    fn = lambda x, y: torch.cdist(x, y).amin(-1)
    compiled = check_fused(fn, torch.randn(2, 70, 40), torch.randn(1, 90, 40), dynamic=True)
    assert largest_temporary(compiled) <= 2 * 90


def test_nearby_points_far_from_the_origin_stay_accurate():
    x = torch.randn(37, 3) + 1000
    ours = compile_strict(lambda x: torch.cdist(x, x))(x)
    true = (x.double()[:, None] - x.double()).norm(dim=-1)
    torch.testing.assert_close(ours.double(), true, rtol=1e-6, atol=0)


@pytest.mark.parametrize("p", [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, math.inf])
def test_every_order_with_coincident_points(p):
    x, y = torch.randn(5, 4), torch.randn(6, 4)
    y[0], y[1, 0] = x[0], x[1, 0]
    distances = assert_like_eager(aten._cdist_forward.default, x, y, p, 2)
    assert_like_eager(aten._cdist_backward.default, torch.randn(5, 6), x, y, p, distances)
    assert_like_eager(aten.dist.default, x, y[0], p)


@pytest.mark.parametrize("p", [0.0, 0.5, 1.0, 2.0, 3.0, math.inf])
def test_pdist(p):
    for count in (2, 3, 17):
        x, grad = torch.randn(count, 3).double(), torch.randn(count * (count - 1) // 2).double()
        distances = assert_like_eager(aten._pdist_forward.default, x, p)
        assert_like_eager(aten._pdist_backward.default, grad, x, p, distances)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.cpu_only
def test_a_sum_over_pdist_trains_in_linear_memory(dynamic):
    x = torch.randn(900, 3, dtype=torch.float64, requires_grad=True)
    compiled = check(lambda x: (-torch.pdist(x)).exp().sum(), x, dynamic=dynamic, memory_budget=0)
    assert max(t.estimated_numel for k in compiled.launches for t in k.tensors) < 10_000


def test_near_points_in_half_precision_are_told_apart():
    x = torch.randn(40, 24).bfloat16()
    y = torch.cat([x, x + 0.125])
    ours = compile_strict(lambda x, y: torch.cdist(x, y))(x, y)
    assert torch.allclose(ours.double(), torch.cdist(x.double(), y.double()), 2**-8, 2**-7)
