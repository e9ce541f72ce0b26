"""Ordinary programs on which a compiler easily loses to eager."""

import torch
import torch.nn.functional as F
from torch import randn

from benchmarks.programs.registry import Program, workload


@workload("size_changes", earlier=lambda: (randn(2, 3, 512),))
def linear_relu_after_a_tiny_call() -> Program:
    w, b = randn(512, 512) / 23, randn(512)
    return lambda x: F.linear(x, w, b).relu(), (randn(64, 120, 512),)


@workload("size_changes", earlier=lambda: (randn(2, 5, 256),))
def mlp_after_a_tiny_call() -> Program:
    up, down = randn(1024, 256) / 16, randn(256, 1024) / 32
    return lambda x: x + F.linear(F.gelu(F.linear(x, up)), down), (randn(32, 100, 256),)


@workload("size_changes", earlier=lambda: tuple(randn(2, 4, 7, 64) for _ in "qkv"))
def attention_after_a_tiny_call() -> Program:
    def fn(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    return fn, tuple(randn(8, 4, 200, 64) for _ in "qkv")


@workload("size_changes", earlier=lambda: (randn(40, 4),))
def diffusion_map_after_a_small_call() -> Program:
    def fn(x):
        p = (-(x[:, None] - x).abs().sum(-1)).softmax(-1)
        return p @ p @ p

    return fn, (randn(600, 4),)


@workload("pitfalls")
def tall_linear_relu() -> Program:
    def fn(x, w, b):
        return F.linear(x, w, b).relu()

    return fn, (randn(7680, 512), randn(512, 512) / 23, randn(512))


@workload("pitfalls")
def one_long_cumsum() -> Program:
    return lambda x: x.cumsum(0), (randn(2_000_000),)


@workload("pitfalls")
def halo_exchange() -> Program:
    def fn(grid):
        grid[0], grid[-1] = grid[-2], grid[1]
        grid[:, 0], grid[:, -1] = grid[:, -2], grid[:, 1]
        return grid[0].sum()

    return fn, (randn(2500, 2500),)


@workload("pitfalls")
def small_angles() -> Program:
    """It fits in the caches, so the sine's own instructions decide."""
    return lambda x, y: (x * 2 + 1).sin() * y - x.cos(), (randn(512, 512), randn(512, 512))


@workload("pitfalls_training")
def reflection_pad_training() -> Program:
    images = randn(4, 32, 96, 96, requires_grad=True)
    return lambda x: F.pad(x, (3, 3, 3, 3), mode="reflect"), (images,)


# On 64 elements a kernel takes almost no time, and the fixed cost of a call is left.


@workload("calls")
def short_chain() -> Program:
    return lambda x, y: ((x * y + 1).tanh() * x - y).relu() / 3, (randn(64), randn(64))


@workload("calls")
def short_update() -> Program:
    return lambda x, y: x.lerp_(y, 1e-6) * y, (randn(64), randn(64))


@workload("calls_training")
def short_step() -> Program:
    return lambda x, y: (x * y + 1).tanh(), tuple(randn(64, requires_grad=True) for _ in "xy")


@workload("pitfalls_training")
def lone_exp() -> Program:
    """Its backward pass reads the result, so only a second derivative would keep the input."""
    return lambda x: torch.exp(x), (randn(4096, 1024, requires_grad=True),)
