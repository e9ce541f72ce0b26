"""First derivatives: None gradients, dropout, autocast, indexing, and a whole training loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

from examples.train_gpt import train
from tests.support import assert_same, check, compare, compile_strict


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_frozen_parameters_absent_inputs_and_unused_outputs():
    def fn(x, w, scale, bias):
        y = F.linear(x, w, bias)
        return y.tanh(), y.argmax(), None, scale.exp() + y.sum()

    compiled = compile_strict(fn)
    for frozen, bias in [(False, leaf(4)), (True, leaf(4)), (False, None)]:
        args = leaf(3, 5), leaf(4, 5).requires_grad_(not frozen), leaf(2), bias
        sources = [arg for arg in args if arg is not None and arg.requires_grad]
        for used in (0, 3):
            ours, theirs = (
                grad(f(*args)[used].sum(), sources, allow_unused=True) for f in (compiled, fn)
            )
            assert [each is None for each in ours] == [each is None for each in theirs]
            assert_same(ours, theirs, strides=False)
    assert compiled.launches


def test_an_unused_output_with_symbolic_sizes():
    x, y = leaf(9), leaf(11)
    compile_strict(lambda x, y: (x.sin(), y.cos()), dynamic=True)(x, y)[0].sum().backward()
    assert_same(x.grad, x.cos())
    assert y.grad is None


def test_a_size_that_depends_on_data():
    def fn(x):
        return x[x > 0].exp().sum() * x.sum().item()

    compiled = compile_strict(fn)
    compare(compiled, fn, leaf(30))
    assert compiled.launches


def test_control_flow():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x.exp(),)) * x

    compiled = compile_strict(fn)
    compare(compiled, fn, leaf(7))
    assert compiled.launches


def test_a_jagged_tensor():
    def fn(x):
        return (x.sin() * 2).relu()

    values, offsets = leaf(7, 4), torch.tensor([0, 3, 7])
    compiled = compile_strict(fn)
    ours, theirs = (
        grad(f(torch.nested.nested_tensor_from_jagged(values, offsets)).values().sum(), values)
        for f in (compiled, fn)
    )
    assert_same(ours, theirs)
    assert compiled.launches


def test_dropout_draws_eagers_mask_and_applies_it_in_the_kernel():
    compiled = check(lambda x: F.dropout(F.gelu(x), 0.3) + x, leaf(20, 30), fallbacks=1)
    assert "bernoulli" in compiled.fallbacks[0]
    masking = [k.ops for k in compiled.launches if "native_dropout_backward" in k.ops]
    assert len(masking) == 2 and "gelu" in masking[0] and "gelu_backward" in masking[1]


def test_a_norm_has_one_backward_kernel():
    args = leaf(512, 96), leaf(96), leaf(96)
    compiled = check(lambda x, w, b: F.layer_norm(x, (96,), w, b), *args, rtol=1e-4, atol=1e-4)
    (backward,) = (each for each in compiled.compilations if each.role == "backward")
    assert len(backward.plan.launches) == 1


def test_duplicate_indices_accumulate():
    def fn(table, rows, columns):
        return F.embedding(rows, table).gather(1, columns) + table[rows, :3]

    check(fn, leaf(4, 6), torch.randint(4, (50,)), torch.randint(2, (50, 3)))


@pytest.mark.parametrize("inside", [False, True])
def test_autocast_gives_eagers_dtypes(inside):
    model = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.LayerNorm(24), nn.Linear(24, 10))
    x, labels = torch.randn(12, 16), torch.randint(10, (12,))

    def fn(x):
        with torch.autocast(
            "cpu", torch.bfloat16, enabled=inside or torch.is_autocast_enabled("cpu")
        ):
            logits = model(x)
            return logits, F.cross_entropy(logits, labels)

    def step(f):
        with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
            outputs = f(x)
        return outputs, grad(outputs[1], [*model.parameters()])

    compiled = compile_strict(fn)
    ours = step(compiled)
    assert [output.dtype for output in ours[0]] == [torch.bfloat16, torch.float32]
    assert_same(ours, step(fn), strides=False, rtol=2e-2, atol=4e-3)
    assert compiled.launches and not compiled.fallbacks


# Triton's interpreter takes many seconds for each step.
@pytest.mark.parametrize("steps", [2, pytest.param(20, marks=pytest.mark.cpu_only)])
def test_a_small_gpt_follows_eagers_loss_curve(steps):
    compiled = []

    def compile(fn):
        compiled.append(compile_strict(fn, fullgraph=False))
        return compiled[-1]

    ours, theirs = (
        train(c, steps, layers=1, width=16, context=12) for c in (compile, lambda fn: fn)
    )
    assert ours[-1] < ours[0]
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert all(each.launches for each in compiled)
