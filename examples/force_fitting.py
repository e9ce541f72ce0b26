"""Fits energies to forces. Each loss holds a gradient, so training takes second derivatives."""

import argparse
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn


@torch.compile(backend="dynabackend")
def pair_energy(x: Tensor, strength: Tensor, width: Tensor) -> Tensor:
    """Neither this nor any of its derivatives stores a matrix of pairs."""
    squares = (x[:, None] - x[None]).square().sum(-1)
    return strength * (-squares / width**2).exp().sum() / len(x)


def forces(energy: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(energy(x).sum(), x, create_graph=True)
    return -slope


def fit(
    energy: Callable[[Tensor], Tensor],
    parameters: Iterable[Tensor],
    x: Tensor,
    target: Tensor,
    steps: int,
) -> float:
    """Return the last error of the forces, relative to the first."""
    optimizer, losses = torch.optim.Adam(parameters, lr=0.03, betas=(0.7, 0.99)), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (forces(energy, x) - target).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses[-1] / losses[0]


def fit_pair_potential(points: int, steps: int = 100) -> float:
    torch.manual_seed(0)
    x = torch.randn(points, 3)
    true, learnt = (
        [torch.tensor(value, requires_grad=True) for value in values]
        for values in ((1.5, 0.8), (1.0, 1.2))
    )
    target = forces(lambda x: pair_energy(x, *true), x).detach()
    left = fit(lambda x: pair_energy(x, *learnt), learnt, x, target, steps)
    print(f"{points} points: strength {learnt[0]:.2f} of 1.5, and width {learnt[1]:.2f} of 0.8")
    return left


def fit_network(samples: int, steps: int = 100) -> float:
    torch.manual_seed(0)
    layers = nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1)
    network, x = nn.Sequential(*layers), torch.randn(samples, 2)
    compiled = torch.compile(network, backend="dynabackend")
    left = fit(compiled, network.parameters(), x, -x.sin(), steps)
    print(f"{samples} samples: the network leaves {left:.1%} of the squared error")
    return left


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=5000)
    points = parser.parse_args().points
    fit_pair_potential(points)
    fit_network(points)
