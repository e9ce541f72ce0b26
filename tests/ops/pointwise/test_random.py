"""Dropout gives eager's numbers for the same seed."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_same, check, compile_strict

INPUTS = {
    "contiguous": lambda: torch.randn(6, 5, 37),
    "permuted": lambda: torch.randn(37, 6, 5).permute(1, 2, 0),
    "sliced": lambda: torch.randn(6, 74, 5).mT[..., ::2],
    "bfloat16": lambda: torch.randn(6, 5, 37).bfloat16(),
}


def seeded_step(fn, x):
    """The result, the gradient, and the next draw, which shows the generator's state."""
    x = x.detach().requires_grad_()
    torch.manual_seed(1)
    y = fn(x)
    return y, *torch.autograd.grad(y, x, y.detach()), torch.rand(3)


def assert_draws_like_eager(fn, x, **settings):
    compiled = compile_strict(fn, **settings)
    assert_same(seeded_step(compiled, x), seeded_step(fn, x), exact=True, strides=False)
    assert compiled.launches and all("bernoulli" in call for call in compiled.fallbacks)


def twice(x):
    return F.dropout(x, 0.3) + F.dropout(x * 2, 0.3)


@pytest.mark.parametrize("name", INPUTS)
def test_each_draw_happens_once_and_in_order(name):
    assert_draws_like_eager(twice, INPUTS[name]())


def test_symbolic_sizes():
    assert_draws_like_eager(twice, INPUTS["permuted"](), dynamic=True)


def test_dropping_all_or_nothing_draws_nothing():
    def fn(x):
        return F.dropout(x, 1.0) + F.dropout(x, 0.0) + F.dropout(x, 0.5, training=False)

    assert_draws_like_eager(fn, INPUTS["contiguous"]())


def test_only_the_draw_is_left_to_aten():
    compiled = check(lambda x: F.dropout(x.exp(), 0.3) + 1, torch.randn(8, 33), fallbacks=1)
    assert "bernoulli" in compiled.fallbacks[0]
    assert {"exp", "native_dropout_backward", "add"} <= set(compiled.launches[-1].ops)


def test_dropout_after_dropout_draws_in_eagers_memory_order():
    fn = lambda x: F.dropout(F.dropout(x.t().exp(), 0.3).sin(), 0.3)
    check(fn, torch.randn(5, 7, requires_grad=True), fallbacks=2)
