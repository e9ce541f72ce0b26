"""Torch's loop operators become kernels, and agree with the Python loops that they stand for."""

import functools

import pytest
import torch
from torch import nn, rand, randn
from torch._higher_order_ops import associative_scan, map, while_loop

from dynabackend.ops.recurrence import loops
from tests.recurrence import programs
from tests.recurrence.programs import check_against_loop, looped, recurrences_in, scanned
from tests.support import IS_OLD_TORCH, assert_same, compare, compile_strict, run_with_gradients


@pytest.mark.parametrize("program", programs.PROGRAMS)
def test_a_scan_and_its_gradient_are_one_kernel_each(program):
    compiled = check_against_loop(program, scanned, 23, trains=True)
    assert len(recurrences_in(compiled)) == 2 and not compiled.fallbacks


@pytest.mark.cpu_only
def test_the_interpreter_runs_a_recurrence():
    program = functools.partial(programs.selective_state, width=5, size=3)
    assert recurrences_in(check_against_loop(program, scanned, 7, True, target="reference"))


def test_the_length_is_symbolic():
    compiled = None
    for n in (33, 40, 37):
        compiled = check_against_loop(
            programs.selective_state, scanned, n, True, compiled, dynamic=True
        )
    assert compiled.dynamo_graphs == 1 and len(recurrences_in(compiled)) == 2


@pytest.mark.cpu_only
def test_threads_share_a_sum_across_the_state():
    program = functools.partial(programs.selective_state, width=1100, size=16)
    compiled = check_against_loop(program, scanned, 9, trains=True)
    forward, backward = (
        c.kernels[x] for c in compiled.compilations for x in c.kernels if x.kernel.recurrence
    )
    assert forward.schedule.sweep.axes and not forward.schedule.sweep.after
    assert len(backward.schedule.sweep.after) == 2  # the gradients of `b` and `c`


@pytest.mark.cpu_only
def test_the_gradient_keeps_the_root_of_the_states():
    program = functools.partial(programs.delta_rule, heads=1)
    compiled = check_against_loop(program, scanned, 256, trains=True)
    backward = compiled.compilations[-1]
    held = sum(kernel.scratch_bytes([]) for kernel in backward.kernels.values())
    assert 0 < held < 48 * 32 * 32 * 4 * torch.get_num_threads()


@pytest.mark.parametrize(
    "squash", [lambda x: x.tanh() * x.detach().cos(), lambda x: programs.Spike.apply(x) * x]
)
def test_second_derivatives(squash):
    def penalty(fn, x, w):
        (slope,) = torch.autograd.grad(fn(x, w)[1].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, w))

    def program(run):
        return lambda x, w: run(lambda h, x: (squash(h * w + x), h * x), x[0] * 0, x)

    args = randn(9, 6, requires_grad=True), randn(6, requires_grad=True)
    compiled = compile_strict(program(scanned))
    assert_same(penalty(compiled, *args), penalty(program(looped), *args), rtol=1e-4, atol=1e-4)
    assert len(recurrences_in(compiled)) > 2


def test_an_unused_output_adds_no_nan():
    def fn(run, x):
        step = lambda h, x: ((h[0] + x, (h[1] * 0).sqrt()), h[0].sin())
        return run(step, (x[0] * 1, x[1] * 0), x)[1]

    x = randn(5, 4, requires_grad=True)
    compiled = compile_strict(functools.partial(fn, scanned))
    assert_same(
        run_with_gradients(compiled, [x]), run_with_gradients(functools.partial(fn, looped), [x])
    )
    assert recurrences_in(compiled)


@pytest.mark.parametrize("trains", [False, True])
def test_a_body_that_calls_aten_is_compiled_and_looped(trains):
    def program(run, n):
        step = lambda h, x: (torch.special.airy_ai(x.detach()) * h.sin() + x, h * 2)
        return lambda x: run(step, x[0] * 1, x), (randn(n, 6),)

    compiled = check_against_loop(program, scanned, 11, trains)
    bodies = [each for each in compiled.compilations if each.role == "body"]
    assert not recurrences_in(compiled) and bodies and all(x.plan.launches for x in bodies)


def test_a_random_body_draws_as_the_loop_does():
    def program(run, n):
        step = lambda h, x: (h * torch.rand_like(x) + x, h * x)
        return lambda x: run(step, x[0] * 1, x), (randn(n, 6),)

    assert check_against_loop(program, scanned, 4, trains=True).launches


def test_autocast_reaches_only_what_the_loop_would_cast():
    def program(run, n):
        def step(h, x):
            with torch.autocast("cpu", enabled=False):
                exact = h @ w
            return (exact + (x @ w).float()).tanh(), exact

        w = torch.eye(9) * 1.001
        return torch.autocast("cpu")(lambda x: run(step, x[0] * 1, x)), (randn(n, 2, 9),)

    fn, (x,) = program(scanned, 6)
    compiled = compile_strict(fn)
    assert_same(compiled(x), program(looped, 6)[0](x))
    assert recurrences_in(compiled)


def test_a_bad_index_in_a_step_raises():
    table = randn(5, 3)
    compiled = compile_strict(lambda i: scanned(lambda h, i: (h + table[i], h), table[:2] * 0, i))
    compiled(torch.randint(5, (9, 2)))
    assert recurrences_in(compiled)
    with pytest.raises(IndexError):
        compiled(torch.full((9, 2), 5))


@pytest.mark.skipif(IS_OLD_TORCH, reason="it refuses an empty sequence")
def test_an_empty_sequence_gives_the_first_carry():
    compiled = compile_strict(lambda h, x: scanned(lambda h, x: (h * x, h + x), h, x))
    h = randn(3, requires_grad=True)
    last, outputs = compiled(h, randn(0, 3))
    assert_same(
        (last, outputs, *torch.autograd.grad(last.sum(), h)), (h, randn(0, 3), torch.ones(3))
    )


def test_a_carry_that_changes_its_shape_is_named():
    with torch._subclasses.FakeTensorMode(), pytest.raises(ValueError, match="carry 0 of a scan"):
        loops.scanned(lambda h, x: [h[:2] + x], [randn(3)], [randn(4, 2)], [], 4)


def linear(early, late):
    return early[0] * late[0], early[1] * late[0] + late[1]


def linear_by_loop(a, b):
    return looped(lambda h, a, b: (h * a + b,) * 2, b[0] * 0, a, b)[1]


@pytest.mark.skipif(IS_OLD_TORCH, reason="it refuses the pointwise mode on a CPU")
@pytest.mark.parametrize("trains", [False, True])
def test_an_associative_scan_of_pairs(trains):
    compiled = compile_strict(
        lambda a, b: associative_scan(linear, (a, b), 0)[1], dynamic=not trains
    )
    for n in (21,) if trains else (21, 30):  # torch cannot trace its gradient with symbolic sizes
        args = rand(n, 40, requires_grad=trains), randn(n, 40, requires_grad=trains)
        expected = run_with_gradients(linear_by_loop, args)
        assert_same(run_with_gradients(compiled, args), expected, rtol=1e-4, atol=1e-4)
    assert compiled.dynamo_graphs == 1 and len(recurrences_in(compiled)) == 1 + trains


def test_an_associative_scan_in_chunks():
    a, b = rand(301, 2), randn(301, 2)
    found = loops.in_chunks(lambda *x: linear(x[:2], x[2:]), (a, b), [])
    assert_same(found[1], linear_by_loop(a, b), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("trips", [0, 5])
def test_a_while_loop_has_the_loops_gradient(trips):
    def fn(run, x, w, limit):
        start = torch.zeros((), dtype=torch.int64), x.sin()
        return run(lambda n, y: n < limit, lambda n, y: (n + 1, (y * w).cos()), start)[1] * 2

    def by_loop(test, step, state):
        while test(*state):
            state = step(*state)
        return state

    args = randn(7, requires_grad=True), randn(7, requires_grad=True), torch.tensor(trips)
    compiled = compile_strict(functools.partial(fn, while_loop))
    assert_same(
        run_with_gradients(compiled, args), run_with_gradients(functools.partial(fn, by_loop), args)
    )
    assert recurrences_in(compiled) and any(x.role == "body" for x in compiled.compilations)


def test_a_branch_is_compiled():
    fn = lambda x: torch.cond(x.sum() > 0, lambda a: a.sin() * 2, lambda a: a.cos() + a, (x.T,))
    compiled = compile_strict(fn)
    for x in (rand(4, 5), -rand(4, 5)):
        compare(compiled, fn, x)
    assert [len(x.plan.launches) for x in compiled.compilations if x.role == "body"] == [1, 1]


def test_map():
    compiled = compile_strict(lambda x, w: map(lambda x, w: (x @ w).softmax(-1), x, w))
    compare(
        compiled, lambda x, w: (x @ w).softmax(-1), randn(6, 3, 4, requires_grad=True), randn(4, 5)
    )
    assert compiled.launches and not compiled.fallbacks


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(5, 12, 2, batch_first=True, proj_size=7),
        lambda: nn.GRU(5, 12, bidirectional=True),
        lambda: nn.RNN(5, 12, 2, nonlinearity="relu", bias=False, dropout=0.3),
    ],
    ids=["lstm", "gru", "rnn"],
)
@pytest.mark.cpu_only
def test_recurrent_layers(layer):
    layer = layer()
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = compile_strict(layer)
        compare(compiled, layer, randn(9, 4, 5), rtol=1e-4, atol=1e-4)
    assert len(recurrences_in(compiled)) == 4


@pytest.mark.cpu_only
def test_a_slow_decay_gathers_no_more_error_than_in_eager():
    def fn(run, rates):
        return run(lambda h, rate: (h * rate.exp(),) * 2, torch.ones_like(rates[0]), rates)[0]

    rates = -rand(2000, 64) / 100
    exact = rates.double().sum(0).exp()
    compiled = compile_strict(functools.partial(fn, scanned))
    ours, eagers = ((x / exact - 1).abs().mean() for x in (compiled(rates), fn(looped, rates)))
    assert recurrences_in(compiled) and ours < 2 * eagers


def test_recurrent_layers_refuse_hidden_states_that_are_left_over():
    weights = [each.detach() for each in nn.GRU(3, 4).parameters()]
    fn = lambda x, h: torch.gru(x, h, weights, True, 1, 0.0, False, False, False)
    with pytest.raises(RuntimeError, match="hidden state"):
        compile_strict(fn)(randn(5, 2, 3), randn(2, 2, 4))
