"""Training on forces against eager, and the peak memory of that and of the complex pairwise sums.

Inductor has no second derivatives, so it is not raced. Measuring memory needs Linux with glibc.
"""

from dataclasses import asdict
from functools import partial

import torch
from torch import nn, rand, randn

from benchmarks.harness.contestants import CONTESTANTS, NO_COMPILE_WORKERS
from benchmarks.harness.footprint import LEGEND, Footprint, footprint
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.output import command_line, duration, publish, ratio, table
from benchmarks.harness.race import race
from benchmarks.programs.registry import Program, Workload
from benchmarks.programs.science import fourier_sum, helmholtz_sum

PEERS = ("eager", "dynabackend")


def force_loss(energy: torch.Tensor, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    (slope,) = torch.autograd.grad(energy, x, create_graph=True)
    return (slope + target).square().mean()


def pairwise_forces(n: int = 2000) -> Program:
    """A screened Coulomb energy, whose charges and range are learnt."""

    def fn(x, charges, screening, target):
        r = ((x[:, None] - x[None]).square().sum(-1) + 0.01).sqrt()
        energy = (charges[:, None] * charges[None] * (-screening * r).exp() / r).sum() / 2
        return force_loss(energy, x, target)

    leaves = rand(n, 3) * 10, randn(n), torch.tensor(0.5)
    return fn, (*(leaf.requires_grad_() for leaf in leaves), randn(n, 3))


def mlp_forces(n: int = 8192) -> Program:
    """The energy of each sample comes from a network with three hidden layers of 64."""
    hidden = (layer for size in (3, 64, 64) for layer in (nn.Linear(size, 64), nn.SiLU()))
    model = nn.Sequential(*hidden, nn.Linear(64, 1, bias=False))

    def fn(x, target):
        return force_loss(model(x).sum(), x, target)

    return fn, (randn(n, 3, requires_grad=True), randn(n, 3))


def shooting(n: int = 1000) -> Program:
    """Landmarks follow a geodesic for three steps, each with the gradients of a Hamiltonian."""

    def fn(q, p, target):
        for _ in range(3):
            kernel = (-(q[:, None] - q[None]).square().sum(-1)).exp()
            energy = (p * (kernel @ p)).sum() / 2
            by_q, by_p = torch.autograd.grad(energy, (q, p), create_graph=True)
            q, p = q + 0.1 * by_p, p - 0.1 * by_q
        return (q - target).square().mean()

    return fn, (randn(n, 3, requires_grad=True), (randn(n, 3) / 10).requires_grad_(), randn(n, 3))


# Each with whether Dynamo traces `autograd.grad`, which makes one graph of the whole step.
RACED = {
    "pairwise_forces": (pairwise_forces, False),
    "mlp_forces": (mlp_forces, False),
    "mlp_forces, 1,024 samples": (partial(mlp_forces, 1024), False),
    "mlp_forces, traced": (mlp_forces, True),
    "shooting, traced": (shooting, True),
}
MEASURED = {each.__name__: each for each in (pairwise_forces, fourier_sum, helmholtz_sum)}


def peak_memory(name: str, points: int) -> Footprint:
    ours, trains = CONTESTANTS["dynabackend"], name == "pairwise_forces"
    footprint(ours, MEASURED[name](300), trains)
    return footprint(ours, MEASURED[name](points), trains)[0]


def main() -> None:
    parser = command_line("benchmarks.science", __doc__, "science")
    parser.add_argument("--seconds", type=float, default=3.0, help="timing for each workload")
    parser.add_argument(
        "--points", nargs="*", type=int, default=[20_000], help="the sizes for peak memory"
    )
    options = parser.parse_args()
    contestants, speeds, outcomes = [CONTESTANTS[name] for name in PEERS], [], []
    for name, (builder, traces) in RACED.items():
        with torch._dynamo.config.patch({"trace_autograd_ops": True} if traces else {}):
            outcome = race(Workload(name, "training", builder), contestants, options.seconds)
        if outcome.failures:
            raise SystemExit(f"{outcome.workload}: {outcome.failures}")
        eager, ours = (outcome.timings[name].seconds for name in PEERS)
        speeds.append([outcome.workload, duration(eager), duration(ours), ratio(eager / ours)])
        outcomes.append(asdict(outcome))
    peaks = {
        f"{name}, {points:,} points": in_fresh_process(
            peak_memory, name, points, environment=NO_COMPILE_WORKERS
        )
        for name in MEASURED
        for points in options.points
    }
    rows = [[label, found.memory(), duration(found.seconds)] for label, found in peaks.items()]
    sections = [table(["training step", *PEERS, "speed"], speeds)]
    sections += [table(["program", "peak memory", "time"], rows), LEGEND] if rows else []
    data = {"outcomes": outcomes, "memory": {label: asdict(x) for label, x in peaks.items()}}
    publish(options.output, "Forces and complex sums", sections, data)


if __name__ == "__main__":
    main()
