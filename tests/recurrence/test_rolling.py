"""A Python loop that Dynamo has unrolled becomes a scan again, unless its steps differ."""

import pytest
import torch
from torch import randn

from tests.recurrence import programs
from tests.recurrence.programs import check_against_loop, looped, recurrences_in
from tests.support import check


@pytest.mark.parametrize("program", [programs.gated_cell, programs.kalman_filter])
def test_a_loop_and_its_gradient_are_one_kernel_each(program):
    assert len(recurrences_in(check_against_loop(program, looped, 12, trains=True))) == 2


def written(x, w):
    h, out = x[:, 0], torch.zeros(3, 14, 2, 5)
    for t in range(1, x.shape[1]):
        h = (h * w + x[:, t]).tanh()
        out[:, t + 1] = h[:, None]
    return out


def zipped(x, w):
    h, outputs = w, [x[:, 0]]
    for a, b in zip(x.unbind(1), x.cos().transpose(0, 1), strict=True):
        h = h * b + a
        outputs.append(h.sin())
    return torch.stack(outputs, -1), h


def backwards_by_windows(x, w):
    h, outputs = x.new_ones(3, 1, 5), []
    for t in reversed(range(12)):
        h = h * w + x[..., t : t + 1, :]
        outputs.insert(0, h * 2)
    return torch.cat(outputs, 1), outputs[3]


def with_a_last_value(x, w):
    h = x[:, 0]
    for t in range(12):
        y = (h * x[:, t]).mul_(2)
        h = (y * w).abs().sqrt()  # the last of these is unused, and infinitely steep at 0
    return y


def closed(x, w):
    for _ in range(70):
        x = (x * w).cos()
    return x


@pytest.mark.parametrize("fn", [written, zipped, backwards_by_windows, closed])
def test_ways_to_write_a_loop(fn):
    x, w = randn(3, 12, 5, requires_grad=True), randn(5) / 2
    assert len(recurrences_in(check(fn, x, w, rtol=1e-4, atol=1e-4))) == 2


def test_an_unused_last_carry_stays_out_of_the_gradient():
    x = torch.rand(3, 12, 5) + 1
    x[:, -1] = 0
    assert recurrences_in(check(with_a_last_value, x.requires_grad_(), randn(5) / 2))


def with_changing_numbers(x):
    h = x[0]
    for t in range(12):
        h = h * (t / 12) + x[t]
    return h


def reading_what_it_wrote(x):
    out = x.clone()
    h = x[0]
    for t in range(1, 12):
        h = h + out[t - 1] * 0.5
        out[t] = h
    return out


def updating_its_input(x):
    h = x[0]
    for t in range(1, 12):
        h += x[t]
    return h * 2


def looking_two_steps_back(x):
    states = [x[0], x[1]]
    for t in range(2, 12):
        states.append(states[-1] * 0.5 + states[-2] * x[t])
    return torch.stack(states)


@pytest.mark.parametrize(
    "fn", [with_changing_numbers, reading_what_it_wrote, updating_its_input, looking_two_steps_back]
)
def test_other_loops_stay_unrolled(fn):
    assert not recurrences_in(check(fn, randn(12, 5)))


def test_a_loop_over_a_pairwise_matrix_still_streams_it():
    def fn(x, steps):
        kernel, v = (x[:, None] - x).square().neg().exp(), x
        for step in steps:
            v = kernel @ v / 2000 + step
        return v

    assert not recurrences_in(check(fn, randn(1500), randn(8), rtol=1e-4, atol=1e-4))


def test_a_state_that_is_read_backwards():
    def fn(h, xs):
        tops = []
        for x in xs:
            h = h.flip(0) * 0.9 + x
            tops.append(h.amax(1))
        return torch.stack(tops)

    h, xs = randn(5, 7, requires_grad=True), randn(20, 5, 7, requires_grad=True)
    assert recurrences_in(check(fn, h, xs, rtol=1e-4, atol=1e-4))


def test_a_sum_across_tasks_keeps_its_sign_beside_an_infinite_factor():
    def fn(h, xs, scale):
        totals = []
        for x in xs:
            h = h * 0.9 + x
            totals.append(h.sum(0) * scale)
        return torch.stack(totals)

    scale = torch.tensor([1, torch.inf, 0, -torch.inf, 2])
    assert recurrences_in(check(fn, randn(9001, 5), randn(20, 9001, 5), scale, rtol=0, atol=0.01))
