"""No backward pass sets the global generator, and each has the numbers of its forward pass."""

import threading
from collections import deque
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from dynabackend.errors import FallbackWarning
from dynabackend.runtime import draws
from tests.support import assert_same, compare, compile_strict


def dropped(x):
    return F.dropout(x.t().exp(), 0.3).sin() * torch.rand_like(x)


def checkpointed(fn):
    return lambda x: checkpoint(fn, x, use_reentrant=False) * torch.rand(4)


def in_a_branch(x):
    noise = torch.cond(x.sum() > -99, torch.rand_like, torch.randn_like, (x.detach(),))
    return dropped(x * noise)


def in_a_loop(x):
    step = lambda n, total: (n + 1, total + torch.rand_like(total))
    _, noise = torch.while_loop(lambda n, _: n < 3, step, (torch.tensor(0), x.detach() * 0))
    return (x * noise).sin()


def with_loop(x):
    return (x * sum(torch.rand_like(x) for _ in range(3))).sin()


region = torch.compiler.nested_compile_region(dropped)

# Each with what it stands for, where torch's own operator is no reference.
PROGRAMS = {
    "rrelu": (lambda x: F.rrelu(x.sin(), training=True).exp(), None),
    "rrelu in place": (lambda x: F.rrelu(x * 2, training=True, inplace=True).exp(), None),
    "rrelu in inference": (lambda x: dropped(F.rrelu(x)), None),
    "in memory order": (lambda x: F.dropout(x.t().sin(), inplace=True).exp(), None),
    "checkpoint": (checkpointed(dropped), None),
    "rrelu in a checkpoint": (checkpointed(lambda x: F.rrelu(x, training=True).exp()), None),
    "cond": (in_a_branch, lambda x: dropped(x * torch.rand_like(x))),
    "while_loop": (in_a_loop, with_loop),
    "nested region": (lambda x: region(region(x)), None),
}


def derivatives(fn, x):
    torch.manual_seed(0)
    y = fn(x)
    (first,) = grad(y.sin().sum(), x, create_graph=True)
    return y, first, grad(first.square().sum(), x), torch.rand(3)


def leaf():
    return torch.randn(4, 4, dtype=torch.float64, requires_grad=True)


@pytest.mark.filterwarnings("error::dynabackend.errors.FallbackWarning")
@pytest.mark.parametrize("name", PROGRAMS)
def test_second_derivatives_leave_the_generator_alone(name, monkeypatch):
    (fn, reference), x = PROGRAMS[name], leaf()
    compiled, expected = compile_strict(fn), derivatives(reference or fn, x)
    derivatives(compiled, x)  # compiling puts the generator back
    monkeypatch.setattr(torch, "set_rng_state", None)
    assert_same(derivatives(compiled, x), expected, strides=False)
    assert compiled.launches


def test_a_graph_that_runs_through_aten_keeps_its_draws():
    x = leaf()
    compiled = compile_strict(dropped, target="cuda:90", dry_run=True)
    assert_same(derivatives(compiled, x), derivatives(dropped, x), strides=False)


def test_a_gpus_dropout_keeps_only_its_mask():
    op, x, kept = torch.ops.aten.native_dropout.default, torch.randn(3, 4, device="meta"), []
    _, mask = draws.with_tape(draws.draw, op, False, x, 0.5, True, kept=kept)
    assert len(kept) == 1 and kept[0] is mask
    assert draws.with_tape(draws.draw, op, False, x, 0.5, True, given=deque(kept))[1] is mask


@pytest.mark.parametrize("body", [lambda x: F.dropout(x, 0.5), lambda x: x * torch.rand_like(x)])
def test_another_thread_draws_as_a_checkpoint_reads_the_generator(body, monkeypatch):
    x = torch.ones(999, requires_grad=True)
    compiled, read = compile_strict(lambda x: checkpoint(body, x, use_reentrant=False)), []
    compiled(x)

    def read_and_be_overtaken():
        read.append(torch.default_generator.get_state())
        if len(read) == 1:
            torch.rand(1)
        return read[-1]

    monkeypatch.setattr(torch, "get_rng_state", read_and_be_overtaken)
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    y = compiled(x)
    assert read and compiled.launches
    assert_same(grad(y.sum(), x, retain_graph=True), y)
    assert_same(grad(y.sum(), x, create_graph=True), y)


def test_the_gradient_of_a_branch_has_the_branchs_numbers():
    fn = lambda x: torch.cond(x.sum() > 0, lambda a: a * torch.rand_like(a), torch.sin, (x,))
    x = torch.ones(9, requires_grad=True)
    with pytest.warns(FallbackWarning, match="draw its random numbers again"):
        y = compile_strict(fn)(x)
    assert_same(grad(y.sum(), x), y)


@torch.library.custom_op(
    "random::shake", mutates_args=["x"], tags=[torch.Tag.nondeterministic_seeded]
)
def shake(x: torch.Tensor) -> None:
    x.uniform_()


@torch.library.custom_op("random::stir", mutates_args=["x"])
def stir(x: torch.Tensor, spread: float) -> None:
    x.uniform_(1, 1 + spread) if spread else x.fill_(3)


OWN_GENERATOR = torch.Generator()


@torch.library.custom_op("random::in_private", mutates_args=())
def in_private(x: torch.Tensor) -> torch.Tensor:
    return torch.rand(x.shape, generator=OWN_GENERATOR)


in_private.register_fake(torch.empty_like)

# Each fills its argument, and comes with the reason for the refusal.
UNREPEATABLE = {
    "tagged": (shake, r"random numbers of .*shake"),
    "untagged": (lambda x: stir(x, 1.0), r"random numbers of .*stir"),
    "own generator": (lambda x: x.copy_(in_private(x)), "other results each time"),
    "dropped": (lambda x: x.copy_([unannounced(x, n) for n in (5.0, 1.0)][1]), "dropped or moved"),
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_numbers_that_cannot_be_given_again_refuse_a_second_derivative(name):
    fill, reason = UNREPEATABLE[name]

    def fn(x):
        fill(noise := torch.zeros(9))
        return x * x * noise

    x, compiled = torch.ones(9, requires_grad=True), compile_strict(fn)
    (first,) = grad((y := compiled(x)).sum(), x, create_graph=True)
    assert_same(first, 2 * y)
    assert compiled.launches
    with pytest.raises(RuntimeError, match=reason):
        first.sum().backward()


def test_a_mutating_op_that_draws_nothing_has_second_derivatives():
    def fn(x):
        stir(gain := torch.zeros_like(x), 0.0)
        return dropped(x * gain)

    x, compiled = leaf(), compile_strict(fn)
    assert_same(derivatives(compiled, x), derivatives(fn, x), strides=False)
    assert compiled.launches


def test_a_draw_on_a_gpu_is_kept_too(monkeypatch):
    # The op's own generator stands in for a GPU's, which counts its draws in an offset.
    gpu = SimpleNamespace(get_offset=lambda: hash(OWN_GENERATOR.get_state().numpy().tobytes()))
    fn, x = lambda x: x**3 * in_private(x.detach()), torch.ones(9, requires_grad=True)
    (compiled := compile_strict(fn))(x)
    monkeypatch.setattr(torch.cuda, "default_generators", (gpu,))
    (first,) = grad((y := compiled(x)).sum(), x, create_graph=True)
    assert_same([first, grad(first.sum(), x)], [3 * y, 6 * y])
    assert compiled.launches


@torch.library.custom_op("random::unannounced", mutates_args=())
def unannounced(x: torch.Tensor, spread: float) -> torch.Tensor:
    return x + spread * torch.rand_like(x) if spread else x.clone()


unannounced.register_fake(lambda x, spread: torch.empty_like(x))
unannounced.register_autograd(lambda ctx, gradient: (gradient, None))


@pytest.mark.parametrize("spread", [0.0, 1.0])
def test_a_custom_op_need_not_say_that_it_draws(spread):
    fn, x = lambda x: unannounced(dropped(unannounced(x, 0.0)), spread).sin(), leaf()
    compiled = compile_strict(fn)
    assert_same(derivatives(compiled, x), derivatives(fn, x), strides=False)
    assert len(compiled.compilations) == (2 if spread else 4)  # what it drew is no graph's input


def test_nor_in_a_checkpoint():
    fn, x = checkpointed(lambda x: unannounced(x, 1.0).sin()), leaf()
    compare(compiled := compile_strict(fn), fn, x)
    assert compiled.launches

    def refused(x):
        stir(gain := torch.zeros(4), 1.0)  # this keeps the call from being repeated
        return fn(x) * gain

    with pytest.raises(RuntimeError, match=r"unannounced.* again.*nondeterministic_seeded"):
        compile_strict(refused)(x).sum().backward()
