"""Lloyd's k-means. The distances from points to centroids are never stored."""

import argparse

import torch
from torch import Tensor


def lloyd_step(x: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """The new centroids, and the mean squared distance to the old ones."""
    distances, labels = (x[:, None] - centroids[None]).square().sum(-1).min(1)
    sums = torch.zeros_like(centroids).index_add_(0, labels, x)
    counts = x.new_zeros(len(centroids)).index_add_(0, labels, x.new_ones(len(x)))[:, None]
    return torch.where(counts > 0, sums / counts, centroids), distances.mean()


def main(points: int, clusters: int, steps: int = 20) -> list[float]:
    torch.manual_seed(0)
    centres = 3 * torch.randn(clusters, 16)
    x = centres[torch.randint(clusters, (points,))] + torch.randn(points, 16)
    step = torch.compile(lloyd_step, backend="dynabackend")
    centroids, history = x[:clusters].clone(), []
    for _ in range(steps):
        centroids, inertia = step(x, centroids)
        history.append(inertia.item())
    print(f"mean squared distance: {history[0]:.1f} at first, {history[-1]:.1f} at the end")
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=200_000)
    parser.add_argument("--clusters", type=int, default=256)
    main(**vars(parser.parse_args()))
