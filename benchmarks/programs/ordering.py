"""Programs that sort, select and search."""

import torch
import torch.nn.functional as F
from torch import randn

from benchmarks.programs.registry import Program, workload


@workload("ordering")
def sliced_wasserstein(n: int = 4_099) -> Program:
    def fn(x, y, directions):
        return ((x @ directions).sort(0).values - (y @ directions).sort(0).values).square().mean()

    return fn, (randn(n, 24), randn(n, 24) + 1, F.normalize(randn(24, 50), dim=0))


@workload("ordering")
def image_median() -> Program:
    def fn(image):
        windows = F.pad(image, (2, 2, 2, 2), "reflect").unfold(2, 5, 1).unfold(3, 5, 1)
        return windows.flatten(-2).median(-1).values

    return fn, (randn(1, 3, 181, 217),)


@workload("ordering", large_sizes=(20_000,))
def trimmed_distances(n: int = 1_501) -> Program:
    def fn(x, y):
        distances = (x[:, None] - y).square().sum(-1).sqrt().sort().values
        return distances[:, len(y) // 10 : -(len(y) // 10)].mean(1)

    return fn, (randn(n, 3), randn(n, 3))


@workload("ordering")
def quantile_normalisation(n: int = 20_011) -> Program:
    def fn(samples):
        ordered, order = samples.sort(stable=True)
        return ordered.mean(0)[order.argsort()]

    return fn, (randn(23, n),)


@workload("ordering")
def sparsemax(n: int = 1_003) -> Program:
    def fn(x):
        sums = x.sort(descending=True).values.cumsum(-1) - 1
        threshold = (sums / torch.arange(1, n + 1, device=x.device)).amax(-1, keepdim=True)
        return (x - threshold).relu()

    return fn, (randn(500, n),)
