"""Decoding with a selective state-space layer: each token is one pass over the state, in place."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor


def decode_step(
    state: Tensor,  # batch, channels, modes
    x: Tensor,  # batch, channels
    dt: Tensor,  # batch, channels
    a: Tensor,  # channels, modes
    b: Tensor,  # batch, modes
    c: Tensor,  # batch, modes
    skip: Tensor | None = None,  # channels
    gate: Tensor | None = None,  # batch, channels
) -> Tensor:
    dt = F.softplus(dt)
    state.mul_(torch.exp(dt[..., None] * a)).add_(torch.einsum("bd,bn->bdn", dt * x, b))
    y = torch.einsum("bdn,bn->bd", state, c)
    if skip is not None:
        y = y + skip * x
    return y if gate is None else y * F.silu(gate)


def main(batch: int, channels: int, modes: int = 16, tokens: int = 50) -> float:
    """Decodes with and without the compiler. Every other token goes without a gate."""
    torch.manual_seed(0)
    compiled = torch.compile(decode_step, backend="dynabackend")
    a, skip = -torch.rand(channels, modes), torch.randn(channels)
    ours, theirs = (torch.zeros(batch, channels, modes) for _ in range(2))
    difference = 0.0
    for token in range(tokens):
        x, dt, gate = (torch.randn(batch, channels) for _ in range(3))
        b, c = torch.randn(batch, modes), torch.randn(batch, modes)
        args = x, dt, a, b, c, skip, gate if token % 2 else None
        actual, expected = compiled(ours, *args), decode_step(theirs, *args)
        difference = max(difference, ((actual - expected).norm() / expected.norm()).item())
    print(f"{tokens} tokens: the largest relative difference from eager is {difference:.1e}")
    return difference


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--channels", type=int, default=4096)
    main(**vars(parser.parse_args()))
