"""Recurrences as steps. `scanned` runs one with torch's operator, and `looped` as a Python loop."""

import torch
import torch.nn.functional as F
from torch import rand, randn
from torch._higher_order_ops.scan import scan
from torch.utils._pytree import tree_leaves, tree_map

from tests.support import assert_same, compile_strict, run_with_gradients


def scanned(step, state, *sequences, reverse=False):
    def body(state, slices):
        return tree_map(torch.clone, step(state, *slices))  # torch forbids aliases

    return scan(body, state, sequences, reverse=reverse)


def looped(step, state, *sequences, reverse=False):
    outputs = {}
    for t in range(len(sequences[0]))[:: -1 if reverse else 1]:
        state, outputs[t] = step(state, *(each[t] for each in sequences))
    return state, torch.stack([outputs[t] for t in sorted(outputs)])


def delta_rule(run, n, heads=3, size=32):
    def step(state, q, k, v, decay):
        state = state * decay[:, None, None]
        error = v - torch.einsum("hkv,hk->hv", state, k)
        state = state + k[:, :, None] * error[:, None, :]
        return state, torch.einsum("hkv,hk->hv", state, q)

    q, k, v = (F.normalize(randn(n, heads, size), dim=-1) for _ in range(3))
    fn = lambda *xs: run(step, xs[0].new_zeros(heads, size, size), *xs)
    return fn, (q, k, v, 1 - rand(n, heads) / 9)


def selective_state(run, n, width=70, size=8):
    def fn(x, dt, b, c, a):
        def step(h, x, dt, b, c):
            h = h * (dt[:, None] * a).exp() + torch.outer(dt * x, b)
            return h, (h * c).sum(-1)

        return run(step, torch.zeros_like(a), x, dt, b, c)

    return fn, (randn(n, width), rand(n, width), randn(n, size), randn(n, size), -rand(width, size))


def gated_cell(run, n, batch=5, size=24):
    def fn(xs, h, from_input, from_state):
        def step(h, x):
            gate, new = (x @ from_input + F.linear(h, from_state * 0.2)).chunk(2, -1)
            h = torch.lerp(h, new.tanh(), gate.sigmoid())
            return h, h

        return run(step, h, xs, reverse=True)

    return fn, (randn(n, batch, 7), randn(batch, size), randn(7, 2 * size), randn(2 * size, size))


def kalman_filter(run, n, batch=50):
    def fn(readings, motion, sensor):
        def step(state, reading):
            mean, spread = state[0] @ turned, motion @ state[1] @ turned + torch.eye(3) * 0.1
            gain = spread @ sensor / ((spread @ sensor) @ sensor + 0.5)[:, None]
            mean = mean + gain * (reading - mean @ sensor)[:, None]
            return (mean, spread - gain[:, :, None] * (sensor @ spread)[:, None]), mean

        turned = motion.T.clone()  # torch 2.11 refuses a step that captures aliases
        start = readings.new_zeros(batch, 3), torch.eye(3).repeat(batch, 1, 1)
        return run(step, start, readings)

    return fn, (randn(n, batch), torch.eye(3) * 0.9 + randn(3, 3) / 20, randn(3))


class Spike(torch.autograd.Function):
    """A step, with the slope of a smooth one."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].square())


def spiking(run, n, neurons=100):
    def step(potential, current):
        potential = potential * 0.9 + current
        spikes = Spike.apply(potential - 1)
        return potential * (1 - spikes.detach()), spikes

    return lambda x: run(step, torch.zeros_like(x[0]), x), (rand(n, neurons),)


def forward_algorithm(run, n, states=12):
    def fn(emissions, moves):
        def step(scores, emitted):
            scores = (scores[:, :, None] + moves).logsumexp(1) + emitted
            return scores, scores.amax(-1)

        return run(step, emissions[0] * 0, emissions)

    return fn, (randn(n, 4, states), randn(states, states))


PROGRAMS = (delta_rule, selective_state, gated_cell, kalman_filter, spiking, forward_algorithm)


def recurrences_in(compiled):
    return [launch for launch in compiled.launches if launch.kernel.recurrence]


def check_against_loop(program, run, n, trains=False, compiled=None, tolerance=2e-4, **options):
    """Compares a compiled program with the Python loop, in which eager has no faults."""
    torch.manual_seed(n)
    fn, args = program(run, n)
    args = [x.requires_grad_(trains) for x in args]
    compiled = compiled or compile_strict(fn, **options)
    expected = run_with_gradients(program(looped, n)[0], args)
    for got, want in zip(
        *map(tree_leaves, (run_with_gradients(compiled, args), expected)), strict=True
    ):
        assert_same(
            got,
            want,
            rtol=tolerance,
            atol=tolerance * float(want.detach().abs().max()),
            strides=False,
        )
    return compiled
