"""Attention with a soft cap, a bias and a mask of documents, which skips the masked scores."""

import argparse
import math

import torch
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, documents: Tensor) -> Tensor:
    """Each token attends to the earlier ones of its own document, and less to distant ones."""
    places = torch.arange(q.size(-2))
    behind = places[:, None] - places[None]
    scores = (q @ k.mT / math.sqrt(q.size(-1)) / 30).tanh() * 30 - slopes[:, None, None] * behind
    is_seen = (behind >= 0) & (documents[:, None] == documents[None])
    return scores.masked_fill(~is_seen, -math.inf).softmax(-1) @ v


def main(tokens: int, heads: int = 4) -> float:
    """Return the largest difference from eager in the first document, which eager has room for."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(heads, tokens, 64) for _ in range(3))
    slopes, documents = 2 ** -torch.linspace(2, 8, heads), torch.arange(tokens) // 500
    result = torch.compile(attention, backend="dynabackend")(q, k, v, slopes, documents)
    first = attention(q[:, :500], k[:, :500], v[:, :500], slopes, documents[:500])
    difference = (result[:, :500] - first).abs().max().item()
    print(f"{tokens:,} tokens; the first document differs from eager by {difference:.1e}")
    return difference


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=20_000)
    main(**vars(parser.parse_args()))
