"""Grows one size of a program at a time, to show that time per unit of work has no cliffs."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, randn

from benchmarks.harness.contestants import CONTESTANTS
from benchmarks.harness.output import command_line, duration, progress, publish, ratio, table
from benchmarks.harness.race import race_alike
from benchmarks.workloads import Program, Workload

STEEPEST_RISE = 1.4


@dataclass(frozen=True)
class Sweep:
    build: Callable[[int], Program]
    sizes: Sequence[int]
    power: int = 1  # the work grows with this power of the size


def int8_rows(rows: int) -> Program:
    weight = torch.randint(-127, 128, (2048, 2048), dtype=torch.int8)
    fn = lambda x, weight, scale: F.linear(x, weight.to(x.dtype)) * scale
    return fn, (randn(rows, 2048), weight, torch.rand(2048))


def reduced_features(features: int) -> Program:
    fn = lambda x, weight, target: F.cross_entropy(F.linear(x, weight), target)
    return fn, (randn(512, features), randn(4096, features) / 16, torch.randint(4096, (512,)))


def reused_points(points: int) -> Program:
    def fn(x: Tensor, v: Tensor) -> Tensor:
        kernel = (-(x[:, None] - x[None]).square().sum(-1)).exp()
        for _ in range(12):
            v = kernel @ v
            v = v / v.norm()
        return v

    return fn, (randn(points, 3), torch.rand(points))


def softmax_columns(columns: int) -> Program:
    def fn(x: Tensor, y: Tensor, values: Tensor) -> Tensor:
        return (-(x[:, None] - y[None]).square().sum(-1)).softmax(-1) @ values

    return fn, (randn(2048, 3), randn(2048, 3), randn(2048, columns))


def attention_keys(keys: int) -> Program:
    fn = lambda q, k, v: F.scaled_dot_product_attention(q, k, v)
    return fn, tuple(randn(1, 8, n, 64) for n in (256, keys, keys))


SWEEPS = {
    "int8_rows": Sweep(int8_rows, (1, 2, 4, 8, 9, 12, 16, 32, 64, 65, 128)),
    "reduced_features": Sweep(reduced_features, (8, 9, 32, 64, 128, 256, 264, 512, 1024)),
    "reused_points": Sweep(reused_points, (512, 720, 730, 1024, 1450, 2040, 2060, 2900, 4096), 2),
    "softmax_columns": Sweep(softmax_columns, (1, 2, 4, 8, 9, 16, 32, 64, 256, 264)),
    "attention_keys": Sweep(attention_keys, (64, 128, 256, 512, 520, 1024, 2048, 4096, 4200, 8192)),
}


def timed(name: str, seconds: float) -> list[float]:
    """Return the time of a call at each size."""
    workloads = (
        Workload(name, "sweep", partial(SWEEPS[name].build, n)) for n in SWEEPS[name].sizes
    )
    return race_alike(workloads, CONTESTANTS["dynabackend"], seconds)


def rises(sweep: Sweep, times: Sequence[float]) -> list[float]:
    """Return how much the time per unit of work grows from each size to the next."""
    units = [time / size**sweep.power for time, size in zip(times, sweep.sizes, strict=True)]
    return [later / earlier for earlier, later in pairwise(units)]


def main() -> int:
    parser = command_line("benchmarks.sweep", __doc__, "sweep")
    parser.add_argument("names", nargs="*", help=f"from {', '.join(SWEEPS)} (default: all)")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each sweep (default: 3)")
    options = parser.parse_args()
    if unknown := set(options.names) - SWEEPS.keys():
        parser.error(f"unknown sweep {min(unknown)}")
    rows, data, steepest = [], {}, 0.0
    for name in options.names or SWEEPS:
        progress(name)
        sweep, data[name] = SWEEPS[name], timed(name, options.seconds)
        found = rises(sweep, data[name])
        at = found.index(max(found))
        times = ", ".join(
            f"{n}: {duration(t)}" for n, t in zip(sweep.sizes, data[name], strict=True)
        )
        rows.append([name, ratio(found[at]), f"{sweep.sizes[at]} to {sweep.sizes[at + 1]}", times])
        steepest = max(steepest, found[at])
    header = ["sweep", "steepest rise", "between", "time at each size"]
    publish(options.output, "Time per unit of work", [table(header, rows)], data)
    return int(steepest > STEEPEST_RISE)


if __name__ == "__main__":
    sys.exit(main())
