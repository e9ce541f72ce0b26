"""Classifies points by their nearest neighbours. No table of distances is stored."""

import argparse

import torch
from torch import Tensor


def classify(queries: Tensor, points: Tensor, labels: Tensor) -> Tensor:
    """Return the class that most of each query's nine nearest points have, by the L1 metric."""
    nearest = (queries[:, None] - points[None]).abs().sum(-1).topk(9, largest=False).indices
    votes = labels[nearest][..., None] == torch.arange(10)
    return votes.sum(1).argmax(-1)


def main(points: int, queries: int) -> float:
    torch.manual_seed(0)
    centres, labels = 2 * torch.randn(10, 8), torch.randint(10, (points + queries,))
    known, asked = (centres[labels] + torch.randn(len(labels), 8)).split([points, queries])
    found = torch.compile(classify, backend="dynabackend")(asked, known, labels[:points])
    accuracy = (found == labels[points:]).float().mean().item()
    print(f"{accuracy:.1%} of the queries are classified correctly")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=200_000)
    parser.add_argument("--queries", type=int, default=10_000)
    main(**vars(parser.parse_args()))
