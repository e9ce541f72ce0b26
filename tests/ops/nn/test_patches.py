"""`unfold` and `fold` give eager's values, and patches are never stored."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from benchmarks.programs.matrices import local_attention
from tests.ops.stepwise import Stepwise, agrees
from tests.support import assert_same, check

aten = torch.ops.aten


@pytest.mark.parametrize("seed", range(24))
def test_random_windows(seed):
    rng = random.Random(seed)
    pair = lambda low, high: [rng.randint(low, high) for _ in range(2)]
    settings, size = (pair(1, 5), pair(1, 4), pair(0, 3), pair(1, 6)), pair(17, 24)
    x = randn(*[2] * (seed % 2), 3, *size).mT.contiguous().mT
    assert agrees(aten.im2col.default, x, *settings, exact=True)
    patches = torch.randn_like(aten.im2col(x, *settings))
    assert agrees(aten.col2im.default, patches, size, *settings)
    window = 2 - seed % 3, rng.randint(1, 3), rng.randint(1, 4)
    grad = torch.randn_like(x.unfold(*window))
    assert agrees(aten.unfold_backward.default, grad, x.shape, *window)


def test_one_lowering_serves_other_sizes():
    settings = [3, 2], [1, 2], [1, 0], [2, 3]
    run = Stepwise(aten.im2col.default, (randn(2, 3, 9, 11), *settings), {}, symbolic=True)
    x = randn(4, 2, 14, 7)
    assert_same(run(x), aten.im2col(x, *settings), exact=True)


def largest_result(compiled):
    return max(x.estimated_numel for launch in compiled.launches for x in launch.written)


def folding(between, size, **settings):
    return lambda x: F.fold(between(F.unfold(x, size, **settings)), x.shape[2:], size, **settings)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_filter_of_patches_is_one_kernel_each_way(dynamic):
    x = randn(2, 3, 22, 38, requires_grad=True)
    compiled = check(folding(torch.tanh, 4, stride=2), x * 1, dynamic=dynamic, atol=1e-4, rtol=1e-5)
    assert largest_result(compiled) <= 2 * x.numel()
    assert dynamic or sum("col2im" in launch.ops for launch in compiled.launches) == 2


def test_a_softmax_over_patches_is_neither_stored_nor_saved():
    fn = folding(lambda p: p.softmax(1) * p, 5, stride=(1, 3), padding=2, dilation=(2, 1))
    x = randn(2, 3, 201, 217, requires_grad=True)  # patches that fit the cache may be stored
    assert largest_result(check(fn, x, memory_budget=0)) <= 1.1 * x.numel()


def test_local_attention_is_one_kernel():
    fn, args = local_attention(9, 19)
    check(fn, *args, kernels=1)


def test_products_over_patches():
    def fn(x, basis):
        return folding(lambda p: basis.T @ (basis @ p).relu(), 3, stride=2, padding=1)(x)

    check(fn, randn(2, 2, 20, 35), randn(12, 18) / 4, atol=1e-4, rtol=1e-4)
