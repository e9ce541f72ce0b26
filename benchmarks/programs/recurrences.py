"""Recurrences, written with torch's `scan` and as Python loops. A builder takes their length."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randn
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.scan import scan

from benchmarks.programs.registry import Program, workload

# It takes the state and a slice of each sequence, and returns the next state and an output.
Step = Callable[..., tuple[Tensor, Tensor]]


def scanned(step: Step, state: Tensor, *sequences: Tensor) -> Tensor:
    return scan(lambda state, slices: step(state, *slices), state, sequences)[1]


def looped(step: Step, state: Tensor, *sequences: Tensor) -> Tensor:
    outputs = []
    for t in range(len(sequences[0])):
        state, output = step(state, *(each[t] for each in sequences))
        outputs.append(output)
    return torch.stack(outputs)


def delta_rule(run: Callable[..., Any], n: int, trains: bool = False) -> Program:
    def step(state, q, k, v, decay):
        state = state * decay[:, None, None]
        error = v - torch.einsum("hkv,hk->hv", state, k)
        state = state + k[:, :, None] * error[:, None, :]
        return state, torch.einsum("hkv,hk->hv", state, q)

    def fn(*sequences):
        return run(step, sequences[0].new_zeros(16, 64, 64), *sequences)

    args = *(F.normalize(randn(n, 16, 64), dim=-1) for _ in "qkv"), 1 - rand(n, 16) / 9
    return fn, tuple(each.requires_grad_(trains) for each in args)


def selective_state(run: Callable[..., Any], n: int, trains: bool = False) -> Program:
    def fn(x, dt, b, c, a):
        def step(h, x, dt, b, c):
            h = h * (dt[:, None] * a).exp() + torch.outer(dt * x, b)
            return h, (h * c).sum(-1)

        return run(step, torch.zeros_like(a), x, dt, b, c)

    args = randn(n, 1536), rand(n, 1536), randn(n, 16), randn(n, 16), -rand(1536, 16)
    return fn, tuple(each.requires_grad_(trains) for each in args)


@workload("recurrent")
def delta_rule_scan(n: int = 1024) -> Program:
    return delta_rule(scanned, n)


@workload("recurrent")
def selective_scan(n: int = 1024) -> Program:
    return selective_state(scanned, n)


@workload("recurrent")
def gated_cell_scan(n: int = 512) -> Program:
    def fn(xs, w):
        def step(h, x):
            gate, new = (x + h @ w).chunk(2, -1)
            h = torch.lerp(h, new.tanh(), gate.sigmoid())
            return h, h.clone()

        return scanned(step, xs.new_zeros(16, 128), xs)

    return fn, (randn(n, 16, 256), randn(128, 256) / 12)


@workload("recurrent")
def linear_recurrence(n: int = 4096) -> Program:
    def combine(early, late):
        return early[0] * late[0], early[1] * late[0] + late[1]

    def fn(a, b):
        return associative_scan(combine, (a.sigmoid(), b), 0)[1]

    return fn, (randn(n, 512), randn(n, 512))


@workload("recurrent_training", large_sizes=(4096,))
def delta_rule_scan_step(n: int = 512) -> Program:
    return delta_rule(scanned, n, trains=True)


@workload("recurrent_training", large_sizes=(10_923,))
def selective_scan_step(n: int = 512) -> Program:
    return selective_state(scanned, n, trains=True)


@workload("unrolled")
def delta_rule_loop(n: int = 96) -> Program:
    return delta_rule(looped, n)


@workload("unrolled_training")
def selective_loop_step(n: int = 64) -> Program:
    return selective_state(looped, n, trains=True)
