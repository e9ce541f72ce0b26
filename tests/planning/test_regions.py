"""What becomes one kernel: elementwise chains, several outputs, and passes over rows."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from tests.planning.plans import check_fused, temporaries
from tests.support import check


def test_views_joins_fills_and_gathers_make_one_kernel():
    def fn(x, table, ids):
        low, high = (F.embedding(ids, table) + x.t()).chunk(2, -1)
        turned = F.pad(torch.cat([-high, low], -1), (0, 1), value=2.0)[:, 1:]
        return torch.where(torch.arange(16) % 3 == 0, turned, torch.full_like(turned, 0.5))

    check(fn, randn(16, 30), randn(50, 16), torch.randint(50, (30,)), kernels=1, exact=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_several_outputs_share_a_kernel(dynamic):
    def lstm(gates, cell):
        i, f, g, o = gates.chunk(4, -1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell, cell > 0, cell.bfloat16()

    compiled = check(lstm, randn(30, 80), randn(30, 20), kernels=1, dynamic=dynamic)
    assert not temporaries(compiled)


def test_outputs_are_fresh_tensors_even_when_they_are_equal():
    x = randn(20)
    compiled = check(lambda x: (x + 1, x + 1, x.clone(), x * 1), x)
    results = [x, *compiled(x), *compiled(x)]
    assert len({result.data_ptr() for result in results}) == len(results)


def manual_softmax(x, w):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def manual_layer_norm(x, w):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * w


def residual_rms_norm(x, w):
    x = x + w
    return x, F.rms_norm(x, w.shape, w)


ROW_PROGRAMS = {
    "masked softmax": lambda x, w: (x * 0.125).masked_fill(w > 1, -torch.inf).softmax(-1),
    "log softmax": lambda x, w: (x + w).log_softmax(-1) * 2,
    "layer norm": lambda x, w: F.gelu(F.layer_norm(x + w, w.shape, w, w)),
    "cross entropy": lambda x, w: F.cross_entropy(x * w, x.argmin(1), reduction="none"),
    "normalize": lambda x, w: F.normalize(x * w),
    "statistics": lambda x, w: (x.mean(1), x.std(1), x.amax(1), x.argmin(1), (x > 3).any(1)),
    "quantise": lambda x, w: (x / (x.abs().amax(1, keepdim=True) / 127)).round().to(torch.int8),
    **{fn.__name__: fn for fn in (manual_softmax, manual_layer_norm, residual_rms_norm)},
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ROW_PROGRAMS)
def test_passes_over_a_row_are_one_kernel(name, dynamic):
    x, w = randn(130, 777), randn(777)
    assert not temporaries(check_fused(ROW_PROGRAMS[name], x, w, kernels=1, dynamic=dynamic))


def test_a_mean_loss_stores_at_most_a_number_for_each_row():
    compiled = check_fused(F.cross_entropy, randn(130, 777), torch.randint(777, (130,)))
    assert all(tensor.estimated_numel <= 130 for tensor in temporaries(compiled))


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 2), (0, 1, 2)])
def test_reductions_over_any_axes_fuse_with_what_feeds_and_follows(dims):
    def fn(x, y):
        z = x * y + 1
        return z.sum(dims).abs().sqrt(), z.amax(dims) * 2, z.square().mean(dims) + 1

    check_fused(fn, randn(20, 50, 70), randn(50, 1), kernels=1)


def test_a_few_rows_share_one_pass_over_a_large_weight():
    fn = lambda x, w: torch.nn.functional.linear(x.mean(-1), w)
    assert len(check_fused(fn, randn(8, 640, 16), randn(500, 640)).launches) == 2
