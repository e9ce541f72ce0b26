"""Pairwise programs: no N x M matrix is stored, however they are phrased."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.expr import Reduce
from tests.planning.plans import (
    assert_accurate,
    check_fused,
    evaluations,
    largest_temporary,
    passes_over,
)
from tests.support import check, compile_strict

N, M = 2060, 2090  # a float32 matrix of this size is just past the limit
assert N * M * 4 > 16 << 20


def cloud(*shape):
    """Points at distances near 1, in any number of dimensions."""
    return randn(shape) / math.sqrt(shape[-1])


def squared(x, y):
    return (x.unsqueeze(-2) - y.unsqueeze(-3)).square().sum(-1)


def expanded(x, y):
    return x.square().sum(-1, keepdim=True) + y.square().sum(-1).unsqueeze(-2) - 2 * x @ y.mT


def gaussian(x, y):
    return (-squared(x, y)).exp()


def gaussian_product(x, y, b):
    return gaussian(x, y) @ b


@pytest.mark.parametrize("features", [2, 3, 16, 64, 128])
def test_nested_reductions_are_one_kernel(features):
    args = cloud(2, 90, features), cloud(2, 1100, features), randn(2, 1100, 2)
    check_fused(gaussian_product, *args, kernels=1)


def test_nested_reductions_are_one_kernel_for_any_symbolic_features():
    compiled = compile_strict(gaussian_product, dynamic=True)
    for features in (16, 64, 128, 3, 2, 37):
        args = cloud(5, 70, features), cloud(5, 90, features), randn(5, 90, 4)
        assert_accurate(compiled, gaussian_product, *args)
    assert compiled.dynamo_graphs == 1 and not compiled.library_calls
    assert len(compiled.launches) == len(compiled.compilations)
    assert largest_temporary(compiled) == 0


@pytest.mark.parametrize("features", [3, 16, 128])
def test_the_expanded_form_stores_no_matrix(features):
    fn = lambda x, y, b: (-expanded(x, y)).exp() @ b
    compiled = check_fused(fn, cloud(N, features), cloud(M, features), randn(M))
    assert largest_temporary(compiled) <= M * features


def test_a_small_first_call_does_not_settle_the_plan_for_large_ones():
    def fn(x, y, b):
        kernel = (-expanded(x, y)).exp()
        return kernel.T @ (1 / (kernel @ b))

    compiled = compile_strict(fn, dynamic=True)
    for n, m in [(5, 7), (N, M)]:
        assert_accurate(compiled, fn, cloud(n, 16), cloud(m, 16), torch.rand(m))
    assert compiled.dynamo_graphs == 1 and not compiled.library_calls
    assert largest_temporary(compiled) <= M * 16


@pytest.mark.parametrize("dim", [0, 1])
def test_every_outer_reduction_shares_one_pass(dim):
    def fn(x, y):
        d = squared(x, y)
        extremes = d.amin(dim), d.max(dim), d.argmin(dim), (d < 0.01).any(dim), (d < 1).sum(dim)
        return d.sum(dim), d.mean(dim), d.std(dim), (-d).logsumexp(dim), extremes

    compiled = check_fused(fn, cloud(500, 3), cloud(700, 3), kernels=1)
    assert largest_temporary(compiled) == 0


@pytest.mark.parametrize("dim", [0, 1])
def test_a_softmax_weighted_sum_is_online(dim):
    def fn(x, y, b):
        weights = (-squared(x, y) * 30).softmax(dim)
        return (weights if dim else weights.T) @ b

    compiled = check_fused(fn, cloud(700, 3), cloud(700, 3), randn(700, 2), kernels=1)
    (kernel,) = compiled.compilations[0].kernels.values()
    nodes = [node for each in kernel.schedule.stages for node in each.stage.nest.nodes]
    outer = [n for n in nodes if isinstance(n, Reduce) and n.over[0].extent == 700]
    assert {node.reducer for node in outer} == {reducers.EXP_SUM}


def test_online_reductions_keep_eagers_special_values():
    def fn(u, v, b):
        logits = u[:, None] + v
        return logits.softmax(1) @ b, logits.logsumexp(1), logits.amax(1), logits.argmin(1)

    u, v = randn(60), randn(700) * 50
    u[:4] = torch.tensor([-math.inf, math.inf, math.nan, 1e30])
    v[:40] = -math.inf
    check_fused(fn, u, v, randn(700))


def test_ties_go_to_the_first_index():
    fn = lambda x, y: (squared(x, y).argmin(0), squared(x, y).argmax(1))
    check_fused(fn, torch.randint(3, (500, 2)).float(), torch.randint(3, (700, 2)).float())


def test_row_and_column_reductions_share_a_pass():
    def fn(x, y, a, b):
        kernel = gaussian(x, y)
        return kernel @ b, a @ kernel, kernel.amax(0), kernel.sum(1)

    compiled = check_fused(fn, cloud(N, 3), cloud(M, 3), randn(N), randn(M), kernels=1)
    assert evaluations(compiled, prims.EXP) == N * M


def test_row_and_column_sums_of_a_stored_matrix_share_a_pass():
    check_fused(lambda g: (g.square().mean(0), g.square().mean(1)), randn(600, 700), kernels=1)


def test_a_few_results_of_a_long_reduction():
    check_fused(gaussian_product, cloud(2, 3), cloud(200_000, 3), randn(200_000))


def test_a_matrix_with_consumers_in_sequence_is_recomputed():
    def sinkhorn(x, y, v):
        kernel = gaussian(x, y)
        for _ in range(2):
            u = 1 / (kernel @ v)
            v = 1 / (kernel.T @ u)
        return u, v

    assert largest_temporary(check_fused(sinkhorn, cloud(N, 2), cloud(M, 2), torch.rand(M))) <= M


def test_a_small_costly_table_is_computed_once():
    def rope(q, position, frequency):
        angle = torch.outer(position, frequency)
        low, high = q.chunk(2, -1)
        cos, sin = angle.cos(), angle.sin()
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    args = randn(32, 100, 64), torch.arange(100.0), 1e4 ** -torch.linspace(0, 1, 32)
    compiled = check_fused(rope, *args, kernels=2)
    assert evaluations(compiled, prims.COS) == 100 * 32 == largest_temporary(compiled)


def test_a_matrix_that_is_an_output_is_computed_once():
    def fn(x, y, b):
        kernel = gaussian(x, y)
        return kernel, kernel @ b

    compiled = check_fused(fn, cloud(500, 3), cloud(700, 3), randn(700))
    assert evaluations(compiled, prims.EXP) == 500 * 700


def chamfer(x, y, b):
    d = squared(x, y)
    return d.min(0).values.mean() + d.min(1).values.mean()


@pytest.mark.parametrize("fn", [gaussian_product, chamfer])
def test_gradients_store_no_matrix(fn):
    args = [t.double().requires_grad_() for t in (cloud(N, 2), cloud(M // 2, 2), randn(M // 2))]
    compiled = check(fn, *args)
    assert passes_over(compiled, N * (M // 2)) == 0 and not compiled.library_calls


def in_place_distances(x, y, b):
    d = torch.addmm(y.square().sum(1), x, y.T, alpha=-2)
    d += x.square().sum(1)[:, None]
    d[d > 1] = 1
    return d.clamp_(min=0).neg_().exp_() @ b


def nearest_other(x, y, b):
    return squared(x, x).fill_diagonal_(math.inf).amin(1)


def flattened_pairs(x, y, b):
    distances = F.pairwise_distance(x.repeat_interleave(len(y), 0), y.repeat(len(x), 1))
    return distances.view(len(x), len(y)).amin(1)


def mixture_step(x, y, b):
    responsibility = (b - squared(x, y)).softmax(1)
    return responsibility.T @ x / responsibility.sum(0)[:, None]


def biot_savart(x, y, b):
    offset = x[:, None] - y
    falloff = (offset.square().sum(-1, keepdim=True) + 0.1) ** -1.5
    return (torch.linalg.cross(y[None], offset) * falloff).sum(1)


def double_centred(x, y, b):
    d = torch.cdist(x, y, p=1)
    return (d - d.mean(0) - d.mean(1, keepdim=True) + d.mean()).square().mean()


PHRASINGS = {
    "mv and dot": lambda x, y, b: torch.dot(x[:, 0].square(), torch.mv(gaussian(x, y), b)),
    "einsum": lambda x, y, b: torch.einsum("ij,j,jd->id", gaussian(x, y), b, y),
    "ridge": lambda x, y, b: (gaussian(y, y) + 0.1 * torch.eye(len(y))) @ b,
    "cdist": lambda x, y, b: torch.cdist(x, y).min(0).values,
    "pairwise_distance": lambda x, y, b: F.pairwise_distance(x[:, None], y).mean(1),
    "cosine": lambda x, y, b: F.cosine_similarity(x[:, None], y, dim=-1).amax(1),
    "contrastive": lambda x, y, b: F.cross_entropy(x @ y.T / 0.1, torch.arange(len(x))),
    "upper triangle": lambda x, y, b: (squared(x, x) + 0.1).rsqrt().triu(1).sum(),
    "mutual nearest": lambda x, y, b: squared(x, y).argmin(0)[squared(x, y).argmin(1)],
    **{
        fn.__name__: fn
        for fn in (
            in_place_distances,
            nearest_other,
            flattened_pairs,
            mixture_step,
            biot_savart,
            double_centred,
        )
    },
}


@pytest.mark.parametrize("name", PHRASINGS)
def test_other_phrasings(name):
    compiled = check_fused(PHRASINGS[name], cloud(N, 3), cloud(M, 3), torch.rand(M))
    assert largest_temporary(compiled) <= M * 3


def test_the_gradient_of_a_self_interaction_takes_each_exponential_once():
    def gradient(x):
        energy = lambda x: (-(x[:, None] - x).square().sum(-1)).exp().sum()
        return torch.func.grad(energy)(x)

    compiled = check_fused(gradient, randn(1500, 3))
    assert evaluations(compiled, prims.EXP) == 1500 * 1500
