"""Reduce, update by a rank-1 term, reduce again: as few passes as the data flow allows."""

import pytest
import torch
import torch.nn.functional as F
from torch import rand, randn

from tests.planning.plans import check_fused, is_in_place, largest_temporary, passes_over


def assert_passes(compiled, state, passes):
    assert passes_over(compiled, state.numel()) == passes
    assert largest_temporary(compiled) < state.numel() // 8
    assert is_in_place(compiled)


def delta_rule(state, q, k, v, gate):
    state.mul_(gate[..., None, None])
    error = v - torch.einsum("bhkv,bhk->bhv", state, k)
    state.add_(torch.einsum("bhk,bhv->bhkv", k, error))
    return torch.einsum("bhkv,bhk->bhv", state, q)


def delta_rule_by_products(state, q, k, v, gate):
    error = v.unsqueeze(-2) - k.unsqueeze(-2) @ state
    state = state + k.unsqueeze(-1) @ (error * gate[..., None, None])
    return q.unsqueeze(-2) @ state, state


def linear_attention(state, q, k, v, gate):
    state += (F.elu(k) + 1)[..., :, None] * v[..., None, :]
    return ((F.elu(q) + 1)[..., None] * state).sum(-2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("step", [delta_rule, delta_rule_by_products, linear_attention])
def test_a_recurrent_step_is_one_pass(step, dynamic):
    state, q, k, v = randn(3, 5, 48, 64), randn(3, 5, 48), randn(3, 5, 48), randn(3, 5, 64)
    assert_passes(check_fused(step, state, q, k, v, rand(3, 5), dynamic=dynamic), state, 1)


def selective_step(state, x, dt, a, b, c, skip, gate, dt_bias):
    dt = F.softplus(dt if dt_bias is None else dt + dt_bias)
    decay = torch.exp(torch.einsum("bd,dn->bdn", dt, a))
    state.copy_(state * decay + torch.einsum("bd,bn->bdn", dt, b) * x[..., None])
    y = torch.einsum("bdn,bn->bd", state, c)
    y = y if skip is None else y + skip * x
    return y if gate is None else y * F.silu(gate)


@pytest.mark.parametrize("has_optionals", [False, True])
def test_a_selective_state_space_step_is_one_pass(has_optionals):
    state = randn(4, 300, 16)
    optional = (randn(300), randn(4, 300), randn(300)) if has_optionals else (None,) * 3
    args = randn(4, 300), randn(4, 300), -rand(300, 16), randn(4, 16), randn(4, 16)
    assert_passes(check_fused(selective_step, state, *args, *optional), state, 1)


def bfgs(h, s, y):
    rho, hy = 1 / (y @ s), h @ y
    h.addr_(s, s * (rho * rho * (y @ hy) + rho)).addr_(hy * rho, s, alpha=-1)
    h.addr_(s, hy * rho, alpha=-1)
    return -h @ y


def recursive_least_squares(p, x, y):
    gain = p @ x
    p -= torch.outer(gain, x @ p) / (1 + x @ gain)


@pytest.mark.parametrize("step", [bfgs, recursive_least_squares])
def test_an_update_that_needs_a_whole_product_first_is_two_passes(step):
    state = rand(600, 600)
    assert_passes(check_fused(step, state, rand(600), rand(600)), state, 2)


def test_adafactor_is_three_passes_and_stores_no_update():
    def step(weight, grad, row, column):
        square = grad * grad + 1e-30
        row.lerp_(square.mean(1), 0.1)
        column.lerp_(square.mean(0), 0.1)
        update = grad * torch.outer(row / row.mean(), column).rsqrt()
        weight.sub_(update / update.square().mean().sqrt().clamp(min=1.0), alpha=0.01)

    weight = randn(1100, 1000)
    compiled = check_fused(step, weight, randn(1100, 1000), rand(1100), rand(1000))
    assert passes_over(compiled, weight.numel()) == 3
    assert largest_temporary(compiled) <= 1100
