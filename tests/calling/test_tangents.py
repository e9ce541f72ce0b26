"""A backward pass reads large tangents in the layouts in which they come."""

import pytest
import torch

from tests.support import assert_same, compile_strict

SHAPE = (6, 50, 70)


def tangents(shape):
    yield torch.randn(shape)
    yield torch.randn(shape[::-1]).permute(2, 1, 0)
    yield torch.randn(()).expand(shape)
    yield torch.randn(shape[0], 1, shape[2]).expand(shape)
    yield torch.randn(*shape, 2)[..., 0]  # one with gaps is copied


def compare_gradients(compiled, fn, x, seed, **settings):
    found, expected = (torch.autograd.grad(f(x), x, seed) for f in (compiled, fn))
    assert_same(found, expected, **settings)
    return found[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_layout_gets_one_variant_that_gives_eagers_strides(dynamic):
    fn = lambda x: -x * 2
    compiled = compile_strict(fn, dynamic=dynamic)
    for shape in (SHAPE, (7, 50, 60) if dynamic else SHAPE):
        for seed in tangents(shape):
            compare_gradients(compiled, fn, torch.randn(shape, requires_grad=True), seed)
    assert [len(c.plan.launches) for c in compiled.compilations if c.role == "backward"] == [1] * 4


def test_a_tangent_that_is_only_passed_on_is_not_copied():
    fn = lambda x: x + 1
    compiled, x = compile_strict(fn, dynamic=True), torch.randn(SHAPE, requires_grad=True)
    for seed in [*tangents(SHAPE)][:4]:
        assert compare_gradients(compiled, fn, x, seed).data_ptr() == seed.data_ptr()


@torch.library.custom_op("tangents::in_memory_order", mutates_args=())
def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided([x.numel()], [1]).view(x.shape).clone()


in_memory_order.register_fake(lambda x: x.new_empty(x.shape))


class NeedsContiguous(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return in_memory_order(grad.contiguous())


@pytest.mark.parametrize(
    "fn", [lambda x: NeedsContiguous.apply(x) * 2, lambda x: x.flatten().sin().view(SHAPE) * 2]
)
def test_other_ops_get_the_strides_that_were_traced(fn):
    compiled, x = compile_strict(fn), torch.randn(SHAPE, requires_grad=True)
    for seed in [*tangents(SHAPE)][1:3]:
        compare_gradients(compiled, fn, x, seed, strides=False)
    assert sum(c.role == "backward" for c in compiled.compilations) == 3
