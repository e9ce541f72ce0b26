"""An op keeps its lowering only where that, with what it fuses, beats ATen's kernel."""

import pytest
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


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


ALONE = {
    "cat": (lambda x: torch.cat([x, x], -1), lambda: torch.randn(8, 640, 90).bfloat16()),
    "constant_pad_nd": (lambda x: F.pad(x, (1, 1)), lambda: torch.randn(8, 64, 900).bfloat16()),
    "reflection_pad2d": (lambda x: F.pad(x, [2] * 4, "reflect"), lambda: torch.randn(256, 60, 60)),
    "native_group_norm": (lambda x: F.group_norm(x, 4), lambda: channels_last(2, 32, 40, 40)),
    "scatter_add": (lambda x: x.scatter_add(1, x.cummax(1)[1], x), lambda: torch.randn(200, 300)),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), lambda: torch.randn(20_000)),
}


@pytest.mark.parametrize("name", ALONE)
def test_aten_is_called_when_there_is_nothing_to_fuse(name):
    op, operand = ALONE[name]
    compiled = check(
        lambda x: (op(x), x + 1), operand().requires_grad_(), fallbacks=name == "scatter_add"
    )
    assert f"aten.{name}.default" in compiled.library_calls
