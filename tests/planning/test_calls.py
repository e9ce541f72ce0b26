"""An op keeps its lowering only where that, with what it fuses, beats ATen's kernel."""

import torch
import torch.nn.functional as F

from dynabackend.ops.registry import aten
from tests.support import check

POOL_GRADIENT = "aten.max_pool2d_with_indices_backward.default"


def pool_gradient(grad, x, indices):
    return aten.max_pool2d_with_indices_backward(grad, x, [3], [2], [1], [1], False, indices)


def operands(layout):
    x = torch.randn(4, 32, 40, 40).contiguous(memory_format=layout)
    pooled, indices = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    return torch.randn_like(pooled), x, indices


def test_a_slow_lowering_becomes_a_call():
    fn = lambda *args: pool_gradient(*args) * 2
    assert check(fn, *operands(torch.contiguous_format)).library_calls == [POOL_GRADIENT]


def test_what_can_fuse_decides_a_close_race():
    args = operands(torch.channels_last)
    alone = check(lambda grad, *rest: (pool_gradient(grad, *rest), grad * 2), *args)
    assert alone.library_calls == [POOL_GRADIENT]
    fused = check(lambda grad, x, at: pool_gradient(grad, x.sin(), at) * x, *args, kernels=1)
    assert not fused.library_calls


def test_a_quick_lowering_is_kept():
    assert not check(lambda x: F.max_pool2d(x, 3, 2, 1), torch.randn(4, 32, 40, 40)).library_calls


def test_a_call_replaces_a_scatter_in_training():
    x = torch.randn(4, 32, 40, 40, requires_grad=True)
    assert POOL_GRADIENT in check(lambda x: F.max_pool2d(x.relu(), 3, 1), x).library_calls
