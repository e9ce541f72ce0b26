"""Attention, losses and neighbour searches. A builder takes the size that memory grows with."""

import math

import torch
import torch.nn.functional as F
from torch import randn

from benchmarks.programs.registry import Program, workload

# At its two large sizes, each program's matrix would take 512 MiB and 4 GiB.


@workload("streaming", large_sizes=(11_586, 32_768))
def nearest_neighbours(n: int = 6000) -> Program:
    def fn(x, y):
        return (x[:, None] - y[None]).square().sum(-1).topk(16, largest=False).values

    return fn, (randn(n, 3), randn(n, 3))


@workload("streaming", large_sizes=(3_356, 26_844))
def retrieval(n: int = 512) -> Program:
    return lambda q, docs: (q @ docs.T).topk(10).values, (randn(n, 384), randn(40_000, 384))


@workload("streaming", large_sizes=(4_096, 11_586))
def softcap_attention(n: int = 2048) -> Program:
    def fn(q, k, v):
        scores = (q @ k.mT / 8 / 30).tanh() * 30
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        return scores.masked_fill(future, -math.inf).softmax(-1) @ v

    return fn, tuple(randn(1, 8, n, 64) for _ in range(3))


@workload("streaming", large_sizes=(5_793, 16_384))
def window_attention(n: int = 4096) -> Program:
    def fn(q, k, v):
        places = torch.arange(q.size(-2), device=q.device)
        behind = places[:, None] - places[None]
        is_near = (behind >= 0) & (behind < 256)
        return torch.where(is_near, q @ k.mT / 8, -math.inf).softmax(-1) @ v

    return fn, tuple(randn(1, 4, n, 64) for _ in range(3))


@workload("streaming_training", large_sizes=(4_195, 33_555))
def linear_cross_entropy(n: int = 1024) -> Program:
    def fn(hidden, weight, target):
        return F.cross_entropy(F.linear(hidden, weight), target)

    hidden, weight = randn(n, 512), randn(32_000, 512) / 23
    return fn, (hidden.requires_grad_(), weight.requires_grad_(), torch.randint(32_000, (n,)))


@workload("streaming_training", large_sizes=(11_586, 32_768))
def contrastive_loss(n: int = 4096) -> Program:
    def fn(image, text):
        logits = F.normalize(image) @ F.normalize(text).T * 14
        same = torch.arange(len(logits), device=logits.device)
        return F.cross_entropy(logits, same) + F.cross_entropy(logits.T, same)

    return fn, tuple(randn(n, 512, requires_grad=True) for _ in range(2))


@workload("streaming_training", large_sizes=(5_793, 16_384))
def biased_attention(n: int = 2048) -> Program:
    def fn(q, k, v, slopes):
        places = torch.arange(q.size(-2), device=q.device)
        ahead = places[None] - places[:, None]
        scores = q @ k.mT / 8 + slopes[:, None, None] * ahead
        return scores.masked_fill(ahead > 0, -math.inf).softmax(-1) @ v

    q, k, v = (randn(1, 4, n, 64, requires_grad=True) for _ in range(3))
    return fn, (q, k, v, 2 ** -torch.linspace(2, 8, 4))
