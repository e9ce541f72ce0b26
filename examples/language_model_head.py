"""Trains the head of a language model. Logits beyond the memory budget are never stored."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy that ignores padding, with a z-loss that keeps the logits small."""
    logits = F.linear(hidden, weight)
    loss = F.cross_entropy(logits, targets, ignore_index=-100, label_smoothing=0.05)
    return loss + 1e-4 * logits.logsumexp(-1).square().mean()


def main(tokens: int, vocabulary: int, steps: int = 8, budget: int = 256 << 20) -> list[float]:
    torch.manual_seed(0)
    targets = torch.randint(vocabulary, (tokens,))
    hidden = torch.randn(vocabulary, 64)[targets]
    targets[::10] = -100
    weight = nn.Parameter(torch.zeros(vocabulary, 64))
    loss_of = torch.compile(head_loss, backend="dynabackend", options={"memory_budget": budget})
    optimizer, history = torch.optim.Adam([weight], lr=0.02), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(hidden, weight, targets)
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    print(f"loss: {history[0]:.2f} at first, {history[-1]:.2f} at the end")
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--vocabulary", type=int, default=32_000)
    main(**vars(parser.parse_args()))
