"""Programs that gather, scatter, sort or factorise."""

import torch
import torch.nn.functional as F
from torch import randn

from benchmarks.programs.registry import Program, workload


@workload("indexed")
def edge_network(n: int = 200_000) -> Program:
    def fn(x, source, target, w1, w2):
        messages = F.silu(torch.cat((x[source], x[target]), -1) @ w1) @ w2
        return torch.zeros_like(x).index_add_(0, target, messages)

    nodes, edges = randn(10_000, 32), torch.randint(10_000, (2, n))
    return fn, (nodes, *edges, randn(64, 64) / 8, randn(64, 32) / 8)


@workload("indexed")
def experts(n: int = 256) -> Program:
    def fn(x, router, up, down):
        weight, chosen = (x @ router).softmax(-1).topk(2)
        hidden = F.silu(torch.einsum("td,tkhd->tkh", x, up[chosen]))
        return torch.einsum("tkh,tkdh,tk->td", hidden, down[chosen], weight)

    return fn, (randn(n, 256), randn(256, 8) / 16, randn(8, 512, 256) / 16, randn(8, 256, 512) / 23)


@workload("indexed")
def top_p_filter() -> Program:
    def fn(logits):
        ordered, order = logits.softmax(-1).sort(descending=True, stable=True)
        kept = ordered * ((0.9 - ordered.cumsum(-1) + ordered) * 1e3).clamp(0, 1)
        return torch.zeros_like(logits).scatter(-1, order, kept)

    return fn, (randn(16, 50_257) * 3,)


@workload("indexed")
def small_gaussians(n: int = 100_000) -> Program:
    def fn(root, offset):
        factor = torch.linalg.cholesky(root @ root.mT + torch.eye(3, device=root.device))
        whitened = torch.linalg.solve_triangular(factor, offset[..., None], upper=False)
        return whitened.square().sum((-1, -2)) + 2 * factor.diagonal(0, -2, -1).log().sum(-1)

    return fn, (randn(n, 3, 3), randn(n, 3))


@workload("indexed")
def patch_filter() -> Program:
    def fn(x):
        return F.fold(F.unfold(x, 8, stride=2).relu(), (128, 128), 8, stride=2)

    return fn, (randn(4, 8, 128, 128),)
