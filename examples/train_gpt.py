"""Trains a small GPT twice from the same seed, eagerly and with dynabackend, and compares losses.

The model and the optimizer's step are both compiled. The text is Python's own `argparse.py`.
"""

import argparse
import inspect
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BYTES = 128


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTES, width)
        self.positions = nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads=4, dropout=0.1) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES, bias=False))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        logits = self.head(self.blocks(self.tokens(text[:, :-1]) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def train(
    compile: Callable[[Any], Any], steps: int, layers: int = 2, width: int = 128, context: int = 64
) -> list[float]:
    torch.manual_seed(0)
    text = torch.tensor(list(inspect.getsource(argparse).encode("ascii", "ignore")))
    windows = text.unfold(0, context + 1, 1)
    model = GPT(layers, width, context)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    loss_of, update = compile(model), compile(optimizer.step)
    losses = []
    for _ in range(steps):
        loss = loss_of(windows[torch.randint(len(windows), (16,))])
        loss.backward()
        update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    curves = []
    for name, compile in {
        "eager": lambda fn: fn,
        "dynabackend": lambda fn: torch.compile(fn, backend="dynabackend"),
    }.items():
        start = time.perf_counter()
        curves.append(train(compile, steps))
        print(f"{name}: {time.perf_counter() - start:.1f} s, any compiling included")
    print("step    eager  dynabackend")
    for step, (theirs, ours) in enumerate(zip(*curves, strict=True), 1):
        if step == 1 or step % 20 == 0:
            print(f"{step:4} {theirs:8.5f} {ours:12.5f}")
    print(f"largest difference: {max(abs(a - b) for a, b in zip(*curves, strict=True)):.1e}")


if __name__ == "__main__":
    main()
