"""An unused output adds nothing to any gradient, and an input that feeds only it gets None."""

import pytest
import torch
from torch.autograd import grad
from torch.testing._internal.two_tensor import TwoTensor

from tests.support import assert_same, compile_strict


def pieces(x, y):
    a, b = x.t().split(2)
    return a.sin(), b.t().log().t() * y[:2], (x / y).sum()


def with_effects(x, y):
    torch.ops.aten._print("")
    return x.sin(), x.sqrt(), y.sin()


PROGRAMS = {
    "steep": lambda x, y: (x.sin(), x.sqrt(), y.rsqrt()),
    "products": lambda x, y: (
        h := x @ x.cos(),
        (h @ y).sqrt().view(-1)[1:],
        h.t().reshape(-1).log(),
    ),
    "pieces": pieces,
    "effects": with_effects,
}


def gradients(fn, used, make=torch.clone, size=4):
    x, y = (make(torch.eye(size)).requires_grad_() for _ in range(2))
    results = fn(x, y)
    found = grad(sum(results[n].sum() for n in used), (x, y), allow_unused=True)
    return [(x.a, x.b) if isinstance(x, TwoTensor) else x for x in found]


@pytest.mark.parametrize(("name", "dynamic"), [*((x, False) for x in PROGRAMS), ("products", True)])
def test_each_set_of_used_outputs_gets_eagers_gradients(name, dynamic):
    compiled = compile_strict(fn := PROGRAMS[name], dynamic=dynamic)
    for used in ([0], [0, 1], [0]):
        assert_same(gradients(compiled, used), gradients(fn, used), strides=False)
    assert compiled.launches and len(compiled.compilations) <= 4


def test_tensor_subclasses():
    compiled = compile_strict(fn := PROGRAMS["steep"])
    make = lambda x: TwoTensor(x, x * 2)
    for used in ([0], [0, 2]):
        assert_same(gradients(compiled, used, make), gradients(fn, used, make))
    assert compiled.launches


def test_jagged_tensors():
    fn = lambda x, y: (x.sin(), x.sqrt(), y.sin())
    x, y = (torch.zeros(5, 2, requires_grad=True) for _ in range(2))
    jagged = [torch.nested.nested_tensor_from_jagged(v, torch.tensor([0, 2, 5])) for v in (x, y)]
    (compiled := compile_strict(fn))(*jagged)[0].values().sum().backward()
    assert_same(x.grad, torch.ones(5, 2))
    assert y.grad is None and compiled.launches


def test_separate_outputs_need_no_other_backward_program():
    compiled = compile_strict(fn := lambda x, y: (x.sin(), y.sqrt()))
    assert_same(gradients(compiled, [0]), gradients(fn, [0]))
    assert [done.role for done in compiled.compilations] == ["forward", "backward"]


class Blocking(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: None)


def test_the_only_output_may_get_no_gradient():
    compiled, x = compile_strict(torch.sqrt), torch.zeros(4, requires_grad=True)
    Blocking.apply(compiled(x)).sum().backward()
    assert x.grad is None and compiled.launches


class Decayed(torch.autograd.Function):
    """Its backward pass adds a term that no tangent scales."""

    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * 2, y * 3

    @staticmethod
    def backward(ctx, first, second):
        x, y = ctx.saved_tensors
        return first * 2 + x, second * 3 + y


@pytest.mark.parametrize("used", range(3))
def test_a_custom_backward_pass_runs_whole_or_not_at_all(used):
    def fn(x, y, z):
        first, second = Decayed.apply(x.sin(), y)
        return first.exp(), second.cos(), z.tanh() + x

    args = [torch.randn(5, requires_grad=True) for _ in range(3)]
    compiled = compile_strict(fn)
    ours, theirs = (
        torch.autograd.grad(f(*args)[used].sum(), args, allow_unused=True) for f in (compiled, fn)
    )
    assert_same(ours, theirs, strides=False)
    assert compiled.launches
