"""Kernel ridge regression by conjugate gradients. The N x N kernel matrix is never stored."""

import argparse

import torch
from torch import Tensor


def kernel_product(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    return torch.exp(-(x[:, None] - y[None]).square().sum(-1)) @ weights


def conjugate_gradient_step(
    x: Tensor, ridge: float, weights: Tensor, residual: Tensor, direction: Tensor
) -> Tensor:
    """Updates the last three arguments, and returns the norm of the new residual."""
    image = kernel_product(x, x, direction) + ridge * direction
    before = residual @ residual
    length = before / (direction @ image)
    weights += length * direction
    residual -= length * image
    after = residual @ residual
    direction.mul_(after / before).add_(residual)
    return after.sqrt()


def fit(x: Tensor, targets: Tensor, ridge: float = 0.1, tolerance: float = 1e-3) -> Tensor:
    """The weights for which `(K + ridge * I) @ weights` is `targets`."""
    step = torch.compile(conjugate_gradient_step, backend="dynabackend")
    weights, residual, direction = torch.zeros_like(targets), targets.clone(), targets.clone()
    for _ in range(len(x)):
        if step(x, ridge, weights, residual, direction) < tolerance * targets.norm():
            break
    return weights


def surface(x: Tensor) -> Tensor:
    return torch.sin(2 * x[:, 0]) * torch.cos(x[:, 1]) + 0.5 * x[:, 2]


def main(points: int) -> float:
    torch.manual_seed(0)
    x, unseen = 4 * torch.rand(points, 3) - 2, 4 * torch.rand(500, 3) - 2
    weights = fit(x, surface(x) + 0.1 * torch.randn(points))
    predict = torch.compile(kernel_product, backend="dynabackend")
    error = (predict(unseen, x, weights) - surface(unseen)).square().mean().sqrt().item()
    print(f"{points} points with noise 0.1: the error on unseen points is {error:.3f}")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=20_000)
    main(parser.parse_args().points)
