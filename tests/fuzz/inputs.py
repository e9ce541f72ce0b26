"""Makes the inputs of random programs from short descriptions, so that a failure can print them."""

import math
import random

import torch

EXTREME_FILLS = ["huge", "near overflow", "tiny", "constant rows", "offset", "mixed rows", "masked"]
_SPECIALS = [math.nan, math.inf, -math.inf, -0.0]


def tensor(shape, dtype, fill, seed, *, order=None, steps=None, specials=False, grad=False):
    """Returns a tensor whose dims lie in memory in `order`, with every `steps`-th element used.

    `fill` is "whole" for small integers, "normal", one of `EXTREME_FILLS`, or a range of integers.
    """
    order, steps = order or range(len(shape)), steps or [1] * len(shape)
    memory = torch.zeros([shape[dim] * steps[dim] for dim in order], dtype=dtype)
    memory.fill_(
        math.nan if dtype.is_floating_point or dtype.is_complex else 1
    )  # a read of a gap stands out
    x = memory.permute([order.index(dim) for dim in range(len(shape))])
    x = x[tuple(slice(None, None, step) for step in steps)]
    choices = random.Random(seed)
    values = _values(shape, dtype, fill, torch.Generator().manual_seed(seed), choices)
    if specials and values.numel():
        for _ in range(3):
            values.view(-1)[choices.randrange(values.numel())] = choices.choice(_SPECIALS)
    return x.copy_(values).detach().requires_grad_(grad)


def _values(shape, dtype, fill, generator, choices):
    if dtype.is_complex:
        return torch.view_as_complex(
            _values([*shape, 2], dtype.to_real(), fill, generator, choices)
        )
    if fill == "whole" or isinstance(fill, range):
        span = range(-3, 4) if fill == "whole" else fill
        return torch.randint(span.start, span.stop, shape, generator=generator).to(dtype)
    limits = torch.finfo(dtype)
    normal = torch.randn(shape, dtype=torch.float64, generator=generator)
    rows = torch.rand([*shape[:-1], 1][: len(shape)], dtype=torch.float64, generator=generator)
    match fill:
        case "normal":
            return normal
        case "huge":  # its squares fit or nearly fit, and their sum does not
            return normal * math.sqrt(limits.max) * choices.choice([1e-3, 0.05, 0.2, 30])
        case "near overflow":
            return choices.choice([normal.tanh(), normal.tanh().abs()]) * (limits.max / 2)
        case "tiny":
            return normal * limits.tiny ** choices.choice([0.5, 0.55, 1, 1.05])
        case "constant rows":
            scale = choices.choice([1, 1000.1, math.sqrt(limits.max), limits.max / 4])
            return (rows * scale).expand(shape).contiguous()
        case "offset":
            return normal + choices.choice([-100, 1000.1, 0.1 / limits.eps])
        case "mixed rows":
            return normal * limits.max ** (1.2 * rows - 0.6)
        case "masked":
            hidden = torch.rand(shape, generator=generator) < 1.2 * rows
            return normal.masked_fill(hidden, choices.choice([-math.inf, limits.min]))
    raise ValueError(f"there is no fill named {fill!r}")
