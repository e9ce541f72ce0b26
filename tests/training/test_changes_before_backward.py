"""Gradients use the values that the forward pass saw, whatever the caller changes afterwards."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.autograd import grad
from torch.autograd.graph import saved_tensors_hooks

from dynabackend.options import Options
from dynabackend.pipeline import Pipeline
from tests.support import assert_same, compile_strict
from tests.tracing import Traced

CHANGES = {"in place": lambda t: t.mul_(3), "through data": lambda t: t.data.mul_(3)}
HOOKS = {
    "plain": contextlib.nullcontext,
    "hooks": lambda: saved_tensors_hooks(lambda t: t, lambda t: t),
}


class Scaled(nn.Module):
    def __init__(self, size=64):
        super().__init__()
        self.shift = nn.Parameter(randn(size))
        self.frozen = nn.Parameter(randn(size), requires_grad=False)
        self.register_buffer("gain", torch.rand(size))
        self.attribute = torch.rand(size)

    def forward(self, x, scale):
        inner = (x + self.shift).sin() * (self.gain + 1) * (self.frozen - 2)
        return inner * (self.attribute + 1).sqrt() * (scale + 1)


def derivatives(compile, change, hooks, order, size=64, calls=1):
    torch.manual_seed(0)
    model = Scaled(size)
    run, scale, x = compile(model), torch.rand(size), randn(4, size, requires_grad=True)
    for _ in range(calls - 1):
        run(x, scale).sum().backward()
    with hooks():
        y = run(x, scale)
    with torch.no_grad():
        for tensor in (model.shift, model.frozen, model.gain, model.attribute, scale, x):
            change(tensor)
    first = grad(y.sum(), (x, model.shift), create_graph=order > 0)
    return run, (first, grad(first[0].square().sum(), (x, model.shift)) if order > 1 else ())


def agree(*args, **kwargs):
    run, actual = derivatives(compile_strict, *args, **kwargs)
    assert_same(actual, derivatives(lambda f: f, *args, **kwargs)[1], rtol=1e-4, atol=1e-4)
    assert run.launches


@pytest.mark.parametrize("order", [0, 2])
@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("change", CHANGES)
def test_what_eager_does_not_save_may_change(change, hooks, order):
    agree(CHANGES[change], HOOKS[hooks], order, calls=2)


@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("change", CHANGES)
def test_derivatives_are_right_when_inputs_are_too_large_to_copy(change, hooks):
    agree(CHANGES[change], HOOKS[hooks], 2, size=100_000, calls=2)


def test_a_program_that_takes_second_derivatives_gets_copies_of_large_inputs():
    x = randn(1 << 20, requires_grad=True)
    compiled = compile_strict(torch.exp)
    for _ in range(2):
        h = x * 1
        y = compiled(h)
        h.zero_()
        (first,) = grad(y.sum(), x, create_graph=True)
        assert_same(grad(first.sum(), x), x.exp())
    assert compiled.launches


def after_a_change(fn, change, x, w):
    """The first two derivatives, after a call that copies no large input."""
    fn(x * 1, w).sum().backward()
    torch.manual_seed(0)
    y = fn(h := x * 1, w)
    change(h)
    (first,) = grad(y.sum(), x, create_graph=True)
    yield first
    yield grad(first.square().sum(), x)


SAVED_IN_ITS_PLACE = {
    "result": lambda x, w: x.exp(),
    "bias": lambda x, w: F.gelu(x + w[0]),
    "frozen layer": lambda x, w: (x.t().t() @ w).tanh(),
    "in place": lambda x, w: (x * 2).add_(1).sigmoid_(),
    "loss": lambda x, w: F.cross_entropy(x, torch.zeros(len(x), dtype=torch.int64)),
    "dropout": lambda x, w: F.dropout(x * 2).exp(),
    "printing": lambda x, w: (torch.ops.aten._print(""), x.exp())[1],
    "strided": lambda x, w: (x[:, ::2] + 1).sin(),
}


@pytest.mark.parametrize("name", SAVED_IN_ITS_PLACE)
def test_saved_values_stand_in_for_a_large_input_that_has_changed(name):
    fn, x, w = (
        SAVED_IN_ITS_PLACE[name],
        randn(1024, 32).double().requires_grad_(),
        randn(32, 32).double(),
    )
    compiled = compile_strict(fn)
    ours, theirs = ([*after_a_change(f, CHANGES["through data"], x, w)] for f in (compiled, fn))
    assert_same(ours, theirs, strides=False)
    assert compiled.launches


def test_a_changed_input_that_cannot_be_followed_refuses_a_second_derivative():
    def fn(x, w):
        y = x * 2
        y[0] += 1
        return y.exp()

    x = randn(100_000, requires_grad=True)
    derivatives = after_a_change(compile_strict(fn), CHANGES["through data"], x, None)
    assert_same(next(derivatives), grad(fn(x, None).sum(), x)[0])
    with pytest.raises(RuntimeError, match="modified in place"):
        next(derivatives)


def test_a_view_that_aten_makes_is_copied_too():
    fn = lambda x, z: x * (torch.view_as_real(z) + 1)
    compiled, x, z = compile_strict(fn), randn(9, 2, requires_grad=True), randn(9).to(torch.cfloat)
    y, expected = compiled(x, z), grad(fn(x, z).sum(), x)
    z.mul_(3)
    assert_same(grad(y.sum(), x), expected)
    assert compiled.launches


def test_a_pairwise_program_copies_only_its_points():
    fn = lambda x, y: (-(x[:, None] - y).square().sum(-1)).exp().sum()
    x, y = nn.Parameter(randn(500, 3)), nn.Parameter(randn(400, 3))
    compiled, sizes, expected = compile_strict(fn), [], grad(fn(x, y), (x, y))
    with saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        loss = compiled(x, y)
    y.data.zero_()
    assert_same(grad(loss, (x, y)), expected, rtol=1e-4, atol=1e-3)
    assert compiled.launches and max(sizes) <= x.numel()


@pytest.mark.parametrize(
    "pack",
    [None, torch.Tensor.contiguous, lambda t: t.t().contiguous().t()],
    ids=["no hook", "row-major", "column-major"],
)
def test_a_saved_copy_need_not_have_the_symbolic_strides_of_its_input(pack):
    def distances(x, y):
        return ((x[:, None] - y).abs().sum(-1).square(),)

    # Dynamo passes symbolic strides as ints. Without it, only the tensors tell them.
    compilations = []
    pipeline = Pipeline(Options(strict=True), compilations.append)
    compiled = Traced(distances, pipeline.compile_captured, True)
    for rows, features in [(8, 64), (9, 40)]:
        x = randn(rows, features + 7)[:, :features].detach().requires_grad_()
        # One stride shares its symbol with a size, and the other is known from nothing else.
        y = randn(2, 2 * features + 5)[:, : 2 * features : 2].detach()
        with saved_tensors_hooks(pack, lambda t: t) if pack else contextlib.nullcontext():
            total = compiled(x, y)[0].sum()
        assert_same(
            grad(total, x), grad(distances(x, y)[0].sum(), x), rtol=1e-4, atol=1e-3, strides=False
        )
    assert any(done.kernels for done in compilations if done.role == "backward")
