"""Attention: torch's fused op by each route, and written out by hand."""

import math

import pytest
import torch
from torch import randn
from torch.nn.functional import scaled_dot_product_attention as attend

from dynabackend.planning.decision import Choice
from tests.planning.plans import assert_accurate, check_fused, largest_temporary
from tests.support import IS_OLD_TORCH, check, compile_strict, own_kernels, prefer


@pytest.fixture
def lowered(monkeypatch):
    """Takes our own kernels, whatever the rule for this host."""
    own_kernels(monkeypatch)


def operands(queries=37, keys=50, dtype=torch.float32):
    """Heads are interleaved in memory, as a projection leaves them."""
    return [randn(2, n, 4, 24, dtype=dtype).transpose(1, 2) for n in (queries, keys, keys)]


def mask_with_an_empty_row(queries=37, keys=50):
    mask = torch.rand(2, 1, queries, keys) < 0.7
    mask[1, 0, 3] = False
    return mask


def variations(q, k, v, mask, bias):
    return (
        attend(q, k, v, is_causal=True),
        attend(q, k, v, mask),
        attend(q, k, v, bias, scale=0.3),
    )


def test_masks_causality_and_scale(lowered):
    check_fused(variations, *operands(), mask_with_an_empty_row(), randn(37, 50))


def test_grouped_heads_and_one_query(lowered):
    def fn(q, k, v):
        return attend(q, k[:, :2], v[:, :2], enable_gqa=True), attend(q[:, :, :1], k, v)

    check_fused(fn, *operands())


def test_gradients(lowered):
    args = [x.requires_grad_() for x in operands(dtype=torch.float64)]
    compiled = check(variations, *args, mask_with_an_empty_row(), randn(37, 50).double())
    assert bool(compiled.library_calls) == IS_OLD_TORCH  # which mistypes a saved float64 tensor


def test_the_backward_pass_has_the_scores_of_the_forward_pass(lowered):
    # Scores in the millions pick one key. A last bit of difference would show in its weight.
    q, k, v = ((randn(4, 4, 64, 64) * 1000).requires_grad_() for _ in range(3))
    compiled = compile_strict(attend)
    _, _, uses = torch.autograd.grad(compiled(q, k, v).sum(), (q, k, v))
    assert torch.equal(uses, uses.round()) and uses.sum() == v.numel()
    assert compiled.launches and not compiled.library_calls


def test_symbolic_lengths(lowered):
    fn = lambda q, k, v: attend(q, k, v, is_causal=True)
    compiled = compile_strict(fn, dynamic=True)
    for queries, keys in [(37, 50), (70, 19), (5, 130)]:
        assert_accurate(compiled, fn, *operands(queries, keys))
    assert compiled.launches and not compiled.library_calls
    assert compiled.dynamo_graphs == 1


def test_elsewhere_it_is_a_library_call(monkeypatch):
    prefer(monkeypatch, Choice.LIBRARY)
    args = [x.requires_grad_() for x in operands()]
    compiled = check(lambda q, k, v: attend(q * 2, k, v, is_causal=True).relu(), *args)
    assert len(compiled.library_calls) == 2


def by_products(q, k, v):
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


def by_einsum(q, k, v):
    weights = torch.einsum("bhid,bhjd->bhij", q * 0.2, k).softmax(-1)
    return torch.einsum("bhij,bhjd->bihd", weights, v).flatten(2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [by_products, by_einsum])
def test_written_by_hand_it_stores_no_scores(fn, dynamic):
    q, k, v = operands(200, 260)
    assert largest_temporary(check_fused(fn, q, k, v, dynamic=dynamic)) <= k.numel()


@pytest.mark.parametrize(("dtype", "queries"), [(torch.bfloat16, 70), (torch.float16, 1)])
def test_half_types_and_their_grouped_gradients_are_as_accurate_as_eagers(dtype, queries, lowered):
    shapes = (2, 6, queries, 16), (2, 2, 70, 16), (2, 2, 70, 16)
    args = [randn(shape).to(dtype).requires_grad_() for shape in shapes]
    fn = lambda q, k, v: attend(q, k, v, is_causal=queries > 1, enable_gqa=True)
    compiled = compile_strict(fn)

    def results(function, dtype):
        inputs = [x.detach().to(dtype).requires_grad_() for x in args]
        output = function(*inputs)
        return output, *torch.autograd.grad(output, inputs, args[0].detach().to(dtype))

    found = results(compiled, dtype), results(fn, dtype), results(fn, torch.float64)
    for ours, eager, exact in zip(*found, strict=True):
        assert (ours - exact).abs().max() <= 2 * (eager - exact).abs().max()
    assert compiled.launches and not compiled.library_calls


def test_causal_attention_meets_nan_and_infinity_in_the_blocks_that_eager_does(lowered):
    fn = lambda q, k, v: attend(q, k, v, is_causal=True)
    compiled = compile_strict(fn)
    for spoilt in range(4):
        q, k, v, tangent = tensors = [randn(1, 1, n, 8) for n in (1030, 1100, 1100, 1030)]
        specials = {550: math.nan, 1029: math.nan, 530: math.inf, 20: -math.inf}
        for feature, (row, value) in enumerate([*specials.items()][: 1 if spoilt < 2 else None]):
            tensors[spoilt][0, 0, row, feature] = value
        inputs = [x.requires_grad_() for x in (q, k, v)]
        results = [f(*inputs) for f in (compiled, fn)]
        ours, eagers = ([y, *torch.autograd.grad(y, inputs, tangent)] for y in results)
        torch.testing.assert_close(ours, eagers, rtol=1e-3, atol=1e-4, equal_nan=True)
    assert compiled.launches and not compiled.library_calls
