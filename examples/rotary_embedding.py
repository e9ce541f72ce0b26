"""A rotary position embedding written with complex numbers, which compiles to one kernel."""

import torch
from torch import Tensor


@torch.compile(backend="dynabackend")
def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each pair of features of `x`, which is batch by position by head by feature."""
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns[:, None]).flatten(-2)


def main(length: int = 512, features: int = 64) -> float:
    """After the rotation, the score of a query and a key depends only on how far apart they are."""
    torch.manual_seed(0)
    angles = torch.outer(torch.arange(length), 1e4 ** -torch.linspace(0, 1, features // 2))
    turns = torch.polar(torch.ones_like(angles), angles)
    query, key = rotate(torch.randn(2, 1, 1, features).repeat(1, length, 1, 1), turns)
    scores = (query[5:] * key[:-5]).sum(-1)
    spread = (scores.max() - scores.min()).item()
    print(f"The scores of all pairs 5 positions apart lie within {spread:.1e}")
    return spread


if __name__ == "__main__":
    main()
