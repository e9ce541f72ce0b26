"""Entropic optimal transport between two point clouds. Neither cost nor plan is ever stored."""

import argparse
import math

import torch
from torch import Tensor

EPSILON = 0.01


def scaled_cost(x: Tensor, y: Tensor) -> Tensor:
    return (x[:, None] - y[None]).square().sum(-1) / EPSILON


@torch.compile(backend="dynabackend")
def sinkhorn_step(x: Tensor, y: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The plan is `exp(f[i] + g[j] - cost[i, j])`. Its marginals are made uniform in turn."""
    cost = scaled_cost(x, y)
    f = -math.log(len(x)) - torch.logsumexp(g[None] - cost, dim=1)
    g = -math.log(len(y)) - torch.logsumexp(f[:, None] - cost, dim=0)
    return f, g


@torch.compile(backend="dynabackend")
def destinations(x: Tensor, y: Tensor, g: Tensor) -> Tensor:
    """Where the plan sends each point of `x`, on average."""
    return torch.softmax(g[None] - scaled_cost(x, y), dim=1) @ y


def transport(x: Tensor, y: Tensor, tolerance: float = 1e-3, most_steps: int = 1000) -> Tensor:
    g = y.new_zeros(len(y))
    for _ in range(most_steps):
        previous, (_, g) = g, sinkhorn_step(x, y, g)
        if (g - previous).abs().max() < tolerance:
            break
    return destinations(x, y, g)


def main(points: int) -> float:
    """The best way to move a square onto a shifted square is to shift every point."""
    torch.manual_seed(0)
    shift = torch.tensor([0.5, 0.25])
    x, y = torch.rand(points, 2), torch.rand(points, 2) + shift
    error = (transport(x, y) - x - shift).norm(dim=1).mean().item()
    print(f"{points} points: their moves differ from the true shift by {error:.3f} on average")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=10_000)
    main(parser.parse_args().points)
