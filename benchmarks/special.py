"""This script measures the errors of digamma and the Bessel functions, beside eager's.

python -m benchmarks.special [--points N] [FUNCTION ...]
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from mpmath import mp

from benchmarks.ulp import ulp_errors

Real = Any  # an mpmath number


def _scaled(function: Callable[..., Real], sign: int, order: int, x: Real) -> Real:
    return function(order, x) * mp.exp(sign * abs(x))


# These are the true functions, under their names in `torch.special`.
FUNCTIONS: dict[str, Callable[[Real], Real]] = {"digamma": mp.digamma} | {
    name.format(order): partial(function, order)
    for name, function in {
        "i{}": mp.besseli,
        "i{}e": partial(_scaled, mp.besseli, -1),
        "modified_bessel_i{}": mp.besseli,
        "modified_bessel_k{}": mp.besselk,
        "scaled_modified_bessel_k{}": partial(_scaled, mp.besselk, 1),
        "bessel_j{}": mp.besselj,
        "bessel_y{}": mp.bessely,
    }.items()
    for order in (0, 1)
}


def sample(name: str, dtype: torch.dtype, count: int) -> torch.Tensor:
    """Draw operands from the whole domain, and thickly from where the formulas change."""
    random, limits, share = np.random.default_rng(0), torch.finfo(dtype), count // 8
    overflow = math.log(limits.max)
    sizes = np.concatenate(
        [
            np.exp(random.uniform(math.log(limits.tiny * limits.eps), overflow, share)),
            2 ** random.uniform(-12, 20, 2 * share),
            random.uniform(0, 3, 2 * share),
            random.uniform(0, 12, 2 * share),
            overflow * random.uniform(0.95, 1.05, share),
        ]
    )
    is_signed = "_k" not in name and "_y" not in name
    x = torch.tensor(sizes * random.choice([-1, 1] if is_signed else [1], len(sizes))).to(dtype)
    return x[(x > 0) | (x != x.round())]  # digamma has poles at the others


def _envelope(name: str, x: float) -> float:
    """Where a function swings through zero, errors count against the size of its swings."""
    if name == "digamma":
        return max(1, math.log(1 - x)) if x < 0 else 0
    swings = name.startswith("bessel") and abs(x) > 0.5
    return math.sqrt(2 / math.pi / max(abs(x), 1)) if swings else 0


def worst_errors(name: str, x: torch.Tensor, *results: torch.Tensor) -> list[float]:
    """Return the largest error of each of the results, in ULP."""
    near, shortfall = np.empty(len(x)), np.zeros(len(x))
    with mp.workprec(80):
        for n, operand in enumerate(x.tolist()):
            exact = mp.re(FUNCTIONS[name](mp.mpf(operand)))
            near[n] = float(exact)
            if x.dtype == torch.float64 and math.isfinite(near[n]):
                shortfall[n] = (exact - near[n].item()) / math.ulp(near[n])
    envelope = np.array([_envelope(name, operand) for operand in x.tolist()])
    weight = 2.0 ** np.minimum(np.frexp(near)[1] - np.frexp(envelope)[1], 0)
    weight[envelope == 0] = 1
    return [(ulp_errors(r.numpy(), (near, shortfall)) * weight).max() for r in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", help="all of them by default")
    parser.add_argument("--points", type=int, default=2000, help="samples of each type")
    options = parser.parse_args()
    print("| Function | f32 | f32 eager | f64 | f64 eager |\n| --- |" + " ---: |" * 4)
    for name in options.functions or FUNCTIONS:
        function, cells = getattr(torch.special, name), []
        for dtype in (torch.float32, torch.float64):
            torch._dynamo.reset()
            x = sample(name, dtype, options.points)
            ours = torch.compile(function, backend="dynabackend", options={"strict": True})(x)
            theirs = function(x)
            # Eager overflows early in places. Its error is that of its other results.
            cells += worst_errors(name, x, ours, torch.where(theirs.isfinite(), theirs, ours))
        print(f"| `{name}` |", " | ".join(f"{cell:.3g}" for cell in cells), "|", flush=True)


if __name__ == "__main__":
    main()
