"""Programs on batches of small matrices and on windows, at awkward sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor, randn
from torch.distributions import MultivariateNormal

from benchmarks.programs.recurrences import scanned
from benchmarks.programs.registry import Program, workload


def covariances(count: int, size: int) -> Tensor:
    root = randn(count, size, size)
    return root @ root.mT / size + torch.eye(size)


def rotations(quaternions: Tensor) -> Tensor:
    w, x, y, z = F.normalize(quaternions, dim=-1).unbind(-1)
    rows = (
        (0.5 - y * y - z * z, x * y - w * z, x * z + w * y),
        (x * y + w * z, 0.5 - x * x - z * z, y * z - w * x),
        (x * z - w * y, y * z + w * x, 0.5 - x * x - y * y),
    )
    return 2 * torch.stack([each for row in rows for each in row], -1).view(-1, 3, 3)


@workload("matrices")
def splat_covariances(n: int = 100_003) -> Program:
    def fn(quaternions, scales, centres, camera):
        shape = rotations(quaternions) * scales.exp()[:, None]
        x, y, z = (centres @ camera.T).unbind(-1)
        depth, zero = z.abs() + 1, torch.zeros_like(z)
        slopes = [1 / depth, zero, -x / depth**2, zero, 1 / depth, -y / depth**2]
        projection = torch.stack(slopes, -1).view(-1, 2, 3) @ camera
        flat = projection @ shape @ shape.mT @ projection.mT + 0.3 * torch.eye(2, device=z.device)
        return torch.linalg.inv(flat), torch.linalg.det(flat).sqrt()

    return fn, (randn(n, 4), randn(n, 3) / 3, randn(n, 3), rotations(randn(1, 4))[0])


@workload("matrices")
def gaussian_mixture(n: int = 20_011) -> Program:
    def fn(x, means, spreads):
        parts = MultivariateNormal(means, spreads, validate_args=False)
        return parts.log_prob(x[:, None]).logsumexp(1)

    return fn, (randn(n, 5), randn(33, 5), covariances(33, 5))


@workload("matrices")
def kalman_filter(n: int = 1003, steps: int = 50, run=scanned) -> Program:
    def fn(readings, mean, spread, motion, sensor, drift, noise):
        def step(state, reading):
            mean, spread = state[0] @ motion.t(), motion @ state[1] @ motion.t() + drift
            expected = sensor @ spread @ sensor.t() + noise
            gain = torch.linalg.solve(expected, sensor @ spread).mT
            mean = mean + (gain @ (reading - mean @ sensor.t())[..., None])[..., 0]
            return (mean, spread - gain @ expected @ gain.mT), mean.clone()

        return run(step, (mean, spread), readings)

    model = torch.eye(4) + 0.1 * torch.eye(4).roll(2, 1).triu(), randn(2, 4)
    noises = 0.1 * torch.eye(4), torch.eye(2)
    return fn, (randn(steps, n, 2), randn(n, 4), covariances(n, 4), *model, *noises)


@workload("matrices")
def local_attention(height: int = 57, width: int = 61) -> Program:
    def fn(q, k, v):
        k, v = (F.unfold(x, 5, padding=2).unflatten(1, (-1, 25)) for x in (k, v))
        weights = (q.flatten(2)[:, :, None] * k).mean(1, keepdim=True).softmax(2)
        return (weights * v).sum(2).view(q.shape)

    return fn, tuple(randn(2, 24, height, width) for _ in "qkv")
