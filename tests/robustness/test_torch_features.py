"""The rest of torch, inside and around compiled functions."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import assert_same, check, compare, compile_strict


def energy(x):
    return torch.outer(x, x).tanh().sum()


TRANSFORMS = {
    "vmap": lambda x: torch.vmap(energy, in_dims=1)(x),
    "grad": lambda x: torch.func.grad(energy)(x[0]),
    "vmap of grad": lambda x: torch.vmap(torch.func.grad(energy))(x),
    "jvp": lambda x: torch.func.jvp(energy, (x[0].clone(),), (x[1].clone(),)),
    "jacrev": lambda x: torch.func.jacrev(lambda v: v.softmax(0))(x[0]),
    "hessian": lambda x: torch.func.hessian(energy)(x[:, 0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms_inside(name):
    fn = TRANSFORMS[name]
    compiled = compile_strict(fn)
    compare(compiled, fn, torch.randn(5, 19).double(), strides=False)
    assert compiled.launches


@pytest.mark.parametrize(
    "transform",
    [torch.vmap, torch.func.grad, lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),))],
)
def test_function_transforms_outside(transform):
    fn, x = lambda x: x.sin().sum(), torch.randn(5, 19)
    compiled = compile_strict(fn, fullgraph=False)
    compiled(x), compiled(x[0])
    assert_same(transform(compiled)(x), transform(fn)(x))


def test_batched_gradients():
    x, seeds = torch.randn(19, requires_grad=True), torch.randn(3, 19)
    y = compile_strict(torch.sin)(x)
    (actual,) = torch.autograd.grad(y, x, seeds, is_grads_batched=True)
    assert_same(actual, seeds * x.detach().cos())


def test_dual_tensors_keep_their_tangents():
    fn, x, tangent = lambda x: x.sin() * 2, torch.randn(19), torch.randn(19)
    compiled = compile_strict(fn, fullgraph=False)
    compiled(x)
    with forward_ad.dual_level():
        actual = forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, tangent)))
    assert_same(actual.tangent, x.cos() * 2 * tangent)


def test_inference_mode():
    def fn(x, state):
        state.add_(x.sum(0))
        return x * state, x.t(), (x + 1).cummax(-1).values[1:]

    compiled = compile_strict(fn)
    ordinary = torch.randn(5, 19), torch.randn(19)
    with torch.inference_mode():
        for x, state in (ordinary, [tensor.clone() for tensor in ordinary]):
            expected, actual = fn(x, state.clone()), compiled(x, state)
            assert_same(actual, expected)
            assert [t.is_inference() for t in actual] == [t.is_inference() for t in expected]
    assert not compiled(*ordinary)[0].is_inference()
    assert compiled.launches


def test_autocast():
    def fn(x, weight):
        with torch.autocast("cpu"):
            y = x @ weight
            return y.relu() + x[:, :5], y.softmax(-1), torch.nn.functional.mse_loss(y, x[:, :5])

    x, weight = torch.randint(-3, 4, (2, 5, 19)).float()
    compiled = compile_strict(fn)
    compare(compiled, fn, x, weight.t())
    assert compiled.launches


def test_module_and_tensor_hooks():
    model = torch.nn.Sequential(torch.nn.LayerNorm(19), torch.nn.Tanh())
    model[0].register_forward_pre_hook(lambda module, args: (args[0].sin(),))
    model[0].bias.register_hook(lambda gradient: gradient + 1)

    @model[0].register_forward_hook
    def _(module, args, result):
        result = result * 2
        result.register_hook(lambda gradient: gradient * 3)
        return result

    check(model, torch.randn(5, 19).requires_grad_(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "unpack", [torch.clone, lambda t: t.t().contiguous().t(), lambda t: torch._neg_view(-t)]
)
def test_saved_tensor_hooks_may_change_the_layout(unpack):
    fn = lambda x, y: (x * y).sin()
    compiled = compile_strict(fn)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        compare(compiled, fn, *[torch.randn(5, 19, requires_grad=True) for _ in range(2)])
    assert compiled.launches


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, unused):
        ctx.save_for_backward(x)
        ctx.scale, signs = scale, x > 0
        ctx.mark_non_differentiable(signs)
        return (x * scale).round(), signs

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * (ctx.saved_tensors[0].abs() < 1) * ctx.scale, None, None


def test_a_custom_autograd_function():
    check(lambda x: StraightThrough.apply(x + 1, 4.0, None), torch.randn(5, 19).requires_grad_())


def test_deterministic_mode():
    def fn(x, index):
        return x.new_zeros(7).index_add(0, index, x), x.new_empty(3) + 1

    torch.use_deterministic_algorithms(True)
    try:
        check(fn, torch.randn(5000), torch.randint(7, (5000,)), exact=True)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.cpu_only
def test_denormals_are_flushed_wherever_eager_flushes_them(threads):
    fn, x = lambda x: x * 0.5 + x * 0.25, torch.full((1 << 18,), 1e-39)
    compiled = compile_strict(fn)
    for count in (1, 2):
        threads(count)
        assert compiled(x).all()
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush denormals")
        try:
            actual, expected = compiled(x), fn(x)
        finally:
            torch.set_flush_denormal(False)
        # The setting belongs to the calling thread, whose share of the work is the first.
        assert actual[0] == expected[0] == 0 and actual[-1] == expected[-1]


def test_the_default_device_and_dtype_are_not_ours():
    compiled, x = compile_strict(lambda x: (x / 2).cumsum(0).flip(0)), torch.arange(19)
    with torch.device("meta"):
        actual = compiled(x)
    assert_same(actual, (x / 2).cumsum(0).flip(0))


def test_a_dispatch_mode_around_the_call():
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    x = torch.randn(19, requires_grad=True)
    y = compile_strict(torch.sin)(x).sum()
    with Passing():
        y.backward()
    assert_same(x.grad, x.detach().cos())


@pytest.mark.filterwarnings("ignore::dynabackend.errors.FallbackWarning")
def test_jvp_of_overlapping_views_leaves_forward_mode_even_if_tracing_fails():
    fn = lambda x: torch.func.jvp(lambda a: a * a.t(), (x[:2],), (x[1:],))
    x = torch.randn(3, 2)
    assert_same(compile_strict(fn, strict=False)(x), fn(x))
    check(torch.sin, x)
