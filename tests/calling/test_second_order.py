"""Second derivatives are eager's, or an error: never a silent zero."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.autograd.functional import hessian, jacobian
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from dynabackend.errors import FallbackWarning
from tests.support import assert_same, check, compile_strict

pytestmark = pytest.mark.filterwarnings("error::dynabackend.errors.FallbackWarning")


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def penalty_gradients(fn, sources):
    """The first derivatives of a loss, and the gradients of a penalty on them."""
    torch.manual_seed(0)
    loss = sum(output.sin().sum() for output in tree_leaves(fn(*sources)))
    first = grad(loss, sources, create_graph=True)
    second = grad(loss + sum(each.square().sum() for each in first), sources)
    return first, second, torch.rand(3)


def check_penalty(fn, *sources, around=lambda f: f, dynamic=False, **tolerances):
    compiled = compile_strict(fn, dynamic=dynamic)
    ours, theirs = (penalty_gradients(around(f), sources) for f in (compiled, fn))
    assert compiled.launches
    assert_same(ours, theirs, strides=False, **tolerances)


OUTER_PRODUCTS = {
    "outer": lambda a, b: torch.outer(a, b).sin(),
    "ger": lambda a, b: torch.ger(a, b).exp().sum(1),
    "addr": lambda a, b: torch.addr(b.cos(), a, b, beta=0.5, alpha=2),
    "einsum": lambda a, b: torch.einsum("i,j->ij", a, b).tanh() @ b,
    "kron": torch.kron,
}


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in OUTER_PRODUCTS), ("einsum", True)]
)
def test_outer_products_pass_gradcheck_and_gradgradcheck(name, dynamic):
    compiled, args = compile_strict(OUTER_PRODUCTS[name], dynamic=dynamic), (leaf(3), leaf(4))
    assert gradcheck(compiled, args, check_batched_grad=True)
    assert gradgradcheck(compiled, args)
    assert compiled.launches


@pytest.mark.parametrize("vectorize", [False, True])
def test_hessians_and_jacobians(vectorize):
    def fn(x):
        return x.exp().tanh().sum()  # only intermediates are saved

    x, compiled = leaf(4), compile_strict(fn)
    assert_same(hessian(compiled, x, vectorize=vectorize), hessian(fn, x))
    assert_same(jacobian(compiled, x, vectorize=vectorize), jacobian(fn, x))


def test_third_derivative():
    x = leaf(5)
    y = compile_strict(torch.sin)(x)
    for _ in range(3):
        (y,) = grad(y.sum(), x, create_graph=True)
    assert_same(y, -x.cos())


def test_an_op_that_checks_for_errors_is_replayed():
    check_penalty(lambda x: torch.linalg.inv(x.sin() + 4 * torch.eye(3)), leaf(3, 3))


def test_a_determinant_has_a_hessian_at_the_identity():
    check_penalty(torch.linalg.det, torch.eye(3, dtype=torch.float64, requires_grad=True))


def test_inputs_that_depend_on_each_other_count_once():
    check_penalty(lambda a, b: a.exp() * b, leaf(5), around=lambda f: lambda x: f(x, x.cos()))


@pytest.mark.parametrize("dynamic", [False, True])
def test_random_numbers_are_replayed(dynamic):
    def fn(x):
        torch.rand(7)  # unused, but it moves the generator
        return F.dropout(x.exp(), 0.4) * torch.rand_like(x)

    check_penalty(fn, leaf(6, 9), dynamic=dynamic)


def noisy(x):
    noise = torch.empty_like(x).normal_()
    kept = F.dropout((x + noise).t().exp(), 0.4) * torch.bernoulli(x.sigmoid().detach()).t()
    return F.dropout1d(kept) * torch.randn(4, dtype=x.dtype), noise


DERIVATIVES = {
    "third": lambda y, x: functools.reduce(
        lambda y, _: grad(y.square().sum(), x, create_graph=True)[0], range(3), y
    ),
    "batched": lambda y, x: grad(y, x, torch.ones(2, *y.shape).to(y), is_grads_batched=True),
    "vmap": lambda y, x: torch.vmap(lambda t: grad(y, x, t))(torch.ones(2, *y.shape).to(y)),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_replay_reuses_the_draws_and_leaves_the_generator_alone(name, monkeypatch):
    compiled, x, found = compile_strict(noisy), leaf(4, 4), []
    for fn in (compiled, noisy):
        fn(x)
        torch.manual_seed(0)
        y, noise = fn(x)
        noise.zero_()
        with monkeypatch.context() as patch:
            patch.setattr(torch, "set_rng_state", None)
            found.append((DERIVATIVES[name](y, x), torch.rand(3)))
    assert_same(*found, strides=False)
    assert compiled.launches


def test_autocast_is_replayed():
    def under_autocast(f):
        return torch.autocast("cpu", torch.bfloat16)(f)

    sources = leaf(5, 1, dtype=torch.float32), leaf(1, 6, dtype=torch.float32)
    check_penalty(lambda x, w: (x @ w) * 2, *sources, around=under_autocast, rtol=2e-2, atol=2e-2)


def test_a_mutated_input_is_replayed_from_its_old_value():
    def around(f):
        def call(x, w):
            h = x * 1
            return f(h, w), h

        return call

    check_penalty(lambda h, w: h.mul_(w).add_(1).exp(), leaf(5), leaf(5), around=around)


def test_running_statistics_are_updated_once():
    ours, theirs, x = nn.BatchNorm1d(3).double(), nn.BatchNorm1d(3).double(), leaf(8, 3)
    assert_same(*(penalty_gradients(f, [x]) for f in (compile_strict(ours), theirs)), strides=False)
    assert_same(ours.state_dict(), theirs.state_dict())


def test_outputs_that_alias_inputs_and_each_other():
    def fn(x):
        y, z = x.exp(), x.cos()
        return x, x.t(), y[0], y.t(), z, z[1]

    check_penalty(fn, leaf(3, 4))


def test_an_output_that_is_modified_in_place_later():
    check_penalty(lambda x: x.sin() * 2, leaf(5), around=lambda f: lambda x: f(x).add_(1).relu_())


def test_an_input_that_no_gradient_reads_is_not_kept():
    def fn(h, w):
        return h + w.exp()

    compiled, x, w = compile_strict(fn), leaf(200, 200), leaf(200)
    compiled(x * 2, w)  # Dynamo may keep the first call's arguments
    h = x * 2
    output, memory = compiled(h, w), StorageWeakRef(h.untyped_storage())
    del h
    assert output.requires_grad and memory.expired()
    check_penalty(fn, x, w, around=lambda f: lambda x, w: f(x * x, w))


CHECKPOINTS = {
    "outside": lambda f: lambda x: checkpoint(lambda x: f(x * 2), x, use_reentrant=False),
    "hooks": lambda f: lambda x: with_hooks(f, x * 2),
}


def with_hooks(f, x):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: [t.flip(0)], lambda box: box[0].flip(0)
    ):
        return f(x)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_saved_tensor_hooks(name):
    def fn(x):
        return F.dropout(x.exp(), 0.3).sin()

    check_penalty(fn, leaf(4, 5), around=CHECKPOINTS[name])


def test_a_checkpoint_around_the_graph_keeps_none_of_its_inputs():
    compiled, inputs = compile_strict(lambda x: x.exp().sin()), []

    def body(x):
        h = x * 2
        inputs.append(StorageWeakRef(h.untyped_storage()))
        return compiled(h)

    body(x := leaf(5))  # Dynamo may keep the first call's arguments
    output = checkpoint(body, x, use_reentrant=False)
    assert inputs[-1].expired()
    assert_same(grad(output.sum(), x), grad((x * 2).exp().sin().sum(), x))


def test_a_checkpoint_inside_the_graph():
    def fn(x):
        return checkpoint(lambda x: F.dropout(x.exp(), 0.3).sin(), x, use_reentrant=False)

    check_penalty(fn, leaf(4, 5))


def test_inputs_are_freed_by_the_backward_pass():
    compiled, x = compile_strict(lambda h: h.exp().sum()), leaf(5)
    compiled(x * 2)
    h = x * 2
    loss, memory = compiled(h), StorageWeakRef(h.untyped_storage())
    del h
    loss.backward()
    assert memory.expired()


def test_adding_the_result_to_the_input_makes_no_cycle():
    compiled, x = compile_strict(torch.exp), leaf(5)
    compiled(x * 2)
    h = x * 2
    h += compiled(h)
    alive = weakref.ref(h)
    del h
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("dynamic", [False, True])
def test_retain_graph(dynamic):
    compiled, x, w = (
        compile_strict(lambda x, w: (x @ w).sin().sum(), dynamic=dynamic),
        leaf(9, 12),
        leaf(12, 10),
    )
    expected = grad(compiled(x, w), x)
    loss = compiled(x, w)
    assert_same(grad(loss, x, retain_graph=True), expected, exact=True)
    assert_same(grad(loss, x), expected, exact=True)
    with pytest.raises(RuntimeError, match="second time"):
        grad(loss, x, create_graph=True)


def test_retain_graph_after_a_backward_graph_was_compiled_on_first_use():
    torch._dynamo.reset()
    options = {"strict": True}
    compiled = torch.compile(lambda x: (x @ x).sin().sum(), backend="dynabackend", options=options)
    x = leaf(9, 9)
    expected = grad(compiled(x), x)
    assert_same(grad(compiled(x), x, retain_graph=True), expected, exact=True)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def overlapping(f, x):
    h = x * 1
    return f(h[:3], h[1:4])


class Exp(torch.autograd.Function):
    """It saves its result, and its forward pass alone would have the derivative 0."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(result := x.detach().exp())
        ctx.factor = factor
        ctx.mark_non_differentiable(sign := x.sign())
        return result, sign

    @staticmethod
    def backward(ctx, gradient, _):
        return ctx.saved_tensors[0] * gradient * ctx.factor, None


def test_custom_functions_have_second_derivatives():
    check_penalty(lambda x: Cube.apply(x.cos()) * torch.mul(*Exp.apply(x, 2)), leaf(5))


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] * gradient


def test_a_function_that_is_differentiable_once_stays_so():
    fn, x = lambda x: Sine.apply(x).exp().sum(), leaf(5)
    (first,) = grad(compile_strict(fn)(x), x, create_graph=True)
    assert_same(first, grad(fn(x), x))
    with pytest.raises(RuntimeError, match="differentiate twice"):
        first.sum().backward()


def test_a_print_happens_once(capfd):
    def fn(x):
        torch.ops.aten._print("forward")
        return x.exp()

    check_penalty(fn, leaf(5))
    assert capfd.readouterr().out.count("forward") == 2  # one is eager's


def test_what_cannot_be_replayed_raises_at_the_second_backward():
    fn, x = lambda a, b: a.mul_(2).exp() + b, leaf(5)
    (first,) = grad(overlapping(compile_strict(fn), x).sum(), x, create_graph=True)
    assert_same(first, grad(overlapping(fn, x).sum(), x))
    with pytest.raises(RuntimeError, match="shares memory"):
        grad(first.sum() + x.sum(), x)


def energy(x, charges):
    squares = (x[:, None] - x).square().sum(-1)
    return (charges[:, None] * charges * (squares + 0.5).rsqrt()).sum()


def force_gradients(fn, x, charges):
    (forces,) = grad(fn(x, charges), x, create_graph=True)
    return forces, grad(forces.square().sum(), (x, charges))


def roles(compiled):
    return [done.role for done in compiled.compilations]


def test_training_on_forces_is_compiled_and_takes_linear_memory():
    compiled, x, charges = compile_strict(energy, memory_budget=0), leaf(600, 3), leaf(600)
    compiled(x, charges)
    assert roles(compiled) == ["forward", "backward"]  # nothing more until it is asked for
    assert_same(force_gradients(compiled, x, charges), force_gradients(energy, x, charges))
    assert roles(compiled) == ["forward", "backward"] * 2
    assert max(t.estimated_numel for k in compiled.launches for t in k.tensors) < 10_000
    with torch.profiler.profile() as profile:
        force_gradients(compiled, x, charges)
    assert not any(event.name == "aten::rsqrt" for event in profile.events())


def test_sizes_that_change_become_symbols():
    fn = lambda x, w: (x * w[: len(x), None]).sin().view(len(x) * 3).sum()
    compiled = compile_strict(fn, dynamic=True)
    for count in (5, 7, 9, 12):
        x, w = leaf(count, 3), leaf(20)
        assert_same(force_gradients(compiled, x, w), force_gradients(fn, x, w))
    assert roles(compiled).count("forward") == 3


def test_only_the_gradients_that_are_asked_for_are_compiled():
    compiled, x, w = compile_strict(lambda x, w: (x * w).sin().sum()), leaf(5), leaf(5)
    grad(compiled(x, w), x, create_graph=True)
    results = compiled.compilations[2].plan.graph.outputs
    assert sum(getattr(result, "origin", None) is not None for result in results) == 1


def test_a_backward_pass_without_a_derivative_runs_eagerly():
    fn, x, y = (
        lambda x, y: F.scaled_dot_product_attention(x, y, y).sum(),
        leaf(1, 2, 4, 8),
        leaf(1, 2, 5, 8),
    )
    with pytest.warns(FallbackWarning, match="run eagerly"):
        (first,) = grad(compile_strict(fn)(x, y), x, create_graph=True)
    assert_same(first, grad(fn(x, y), x))
    with pytest.raises(RuntimeError, match="not implemented"):
        first.sum().backward()


def rows(x, y):
    return (-(x[:, None] - y).square().sum(-1)).exp().sum(1)


def by_autograd(x, y):
    return grad(rows(x, y).square().sum(), x, create_graph=True)[0].square().sum()


INSIDE = {
    "grad": lambda x, y: torch.func.grad(lambda x: rows(x, y).square().sum())(x),
    "vmap": lambda x, y: torch.func.vmap(torch.func.grad(lambda p: rows(p[None], y)[0]))(x),
    "jvp": lambda x, y: torch.func.jvp(lambda x: rows(x, y), (x,), (x.cos(),))[1],
    "autograd": by_autograd,
}


@pytest.mark.parametrize("name", INSIDE)
def test_a_gradient_inside_the_compiled_function_takes_linear_memory(name):
    if name == "autograd" and not hasattr(torch._dynamo.config, "trace_autograd_ops"):
        pytest.skip("this version of Dynamo does not trace autograd.grad")
    settings = {"trace_autograd_ops": True} if name == "autograd" else {}
    with torch._dynamo.config.patch(settings):
        compiled = check(INSIDE[name], leaf(600, 3), leaf(700, 3), memory_budget=0)
    assert max(t.estimated_numel for k in compiled.launches for t in k.tensors) < 10_000
