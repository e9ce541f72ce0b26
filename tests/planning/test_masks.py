"""Kernels skip the terms that a mask removes, but only where that keeps eager's values."""

import math

import pytest
import torch
from torch import randn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.planning.plans import largest_temporary
from tests.support import check, compare

LENGTH = 700

MASKS = {
    "causal": lambda ahead, ids: ahead > 0,
    "window": lambda ahead, ids: (ahead > 0) | (ahead <= -50),
    "band": lambda ahead, ids: ahead.abs() > 33,
    "strictly causal, so with one row masked throughout": lambda ahead, ids: ahead >= 0,
    "documents": lambda ahead, ids: ids[:, None] != ids,
}


def attention(mask, fill):
    def fn(q, k, v, ids):
        places = torch.arange(q.size(-2))
        scores = (q @ k.mT / 4).masked_fill(mask(places - places[:, None], ids), fill)
        return scores.softmax(-1) @ v

    return fn


def inputs():
    return [*(randn(4, LENGTH, 32) for _ in range(3)), torch.arange(LENGTH) // 90]


def skips(compiled):
    kernels = (kernel for c in compiled.compilations for kernel in c.kernels.values())
    return any(each.stage.skipping for kernel in kernels for each in kernel.schedule.stages)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_masked_terms_are_skipped(name, dynamic):
    compiled = check(attention(MASKS[name], -math.inf), *inputs(), dynamic=dynamic)
    assert skips(compiled) and largest_temporary(compiled) <= LENGTH**2  # at most the mask


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min, -1e4])
def test_what_lies_behind_a_mask_counts_as_it_does_in_eager(fill):
    fn = attention(MASKS["strictly causal, so with one row masked throughout"], fill)
    compiled = check(fn, *inputs())
    assert skips(compiled)
    for operand, value in [(1, math.nan), (1, math.inf), (2, math.nan), (2, math.inf)]:
        args = inputs()
        args[operand][1, -1, 3] = value
        compare(compiled, fn, *args)


def test_scores_below_a_finite_fill_lose_to_it():
    fn = attention(MASKS["causal"], -1e4)
    q, k, v, ids = inputs()
    assert skips(check(fn, torch.full_like(q, -100), torch.full_like(k, 100), v, ids))


def test_the_backward_pass_skips_them_too():
    fn = attention(MASKS["causal"], -math.inf)
    q, k, v, ids = inputs()
    compiled = check(fn, *(x.requires_grad_() for x in (q, k, v)), ids)
    (backward,) = (c for c in compiled.compilations if c.role == "backward")
    stages = [kernel.schedule.stages for kernel in backward.kernels.values()]
    assert sum(any(each.stage.skipping for each in kernel) for kernel in stages) == 2
    with torch.no_grad():
        v[2, -1] = torch.finfo(v.dtype).max  # its products with the gradient overflow
    compare(compiled, fn, q, k, v, ids, rtol=1e-3, atol=math.inf)


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min, -1e9])
def test_a_mask_that_is_added_to_the_scores(fill):
    def fn(q, k, v):
        return (q @ k.mT / 4 + torch.full((LENGTH, LENGTH), fill).triu(1)).softmax(-1) @ v

    q, k, v, _ = inputs()
    compiled = check(fn, q, k, v)
    assert skips(compiled)
    for value in (math.nan, math.inf, 1e12):
        k[1, -1, 3] = value
        compare(compiled, fn, q, k, v)


def test_flex_attention_with_grouped_heads():
    slopes, (q, k, v, _) = torch.rand(4), inputs()
    causal = create_block_mask(lambda b, h, i, j: i > j, None, None, LENGTH, LENGTH, "cpu")

    def fn(q, k, v):
        alibi = lambda score, b, h, i, j: score + slopes[h] * (j - i)
        return flex_attention(q, k, v, alibi, causal, enable_gqa=True)

    compiled = check(fn, q[None], k[None, :2], v[None, :2])
    assert skips(compiled) and largest_temporary(compiled) <= LENGTH**2
