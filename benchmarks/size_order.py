"""Times a call that follows calls of other sizes, against a fresh compile for its own size."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, randn

from benchmarks.harness.contestants import CONTESTANTS
from benchmarks.harness.output import command_line, progress, publish, ratio, table
from benchmarks.harness.race import Runner, reference_for, take_turns, undisturbed
from benchmarks.harness.step import Step
from benchmarks.workloads import Program, Workload
from dynabackend.planning.ranges import reach_of

SLOWEST = 1.25
_OURS = CONTESTANTS["dynabackend-dynamic"]


@dataclass(frozen=True)
class Family:
    build: Callable[[int], Program]
    sizes: Sequence[int]
    suite: str = "sizes"


def _linear_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias).relu()


def _mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return x + F.linear(F.gelu(F.linear(x, up)), down)


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT / 8).softmax(-1) @ v


def _diffusion_map(x: Tensor) -> Tensor:
    steps = (-(x[:, None] - x).abs().sum(-1)).softmax(-1)
    return steps @ steps @ steps


def _nearest(x: Tensor, y: Tensor) -> Tensor:
    return (x[:, None] - y).square().sum(-1).topk(4, largest=False).values


def _normalise(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.softmax(-1), x.var(0)


def _weight(*shape: int) -> Tensor:
    return torch.nn.Parameter(randn(shape) / shape[-1] ** 0.5)


def linear_relu(rows: int) -> Program:
    return _linear_relu, (randn(rows, 512), _weight(512, 512), _weight(512))


def mlp(rows: int) -> Program:
    return _mlp, (randn(rows, 256), _weight(1024, 256), _weight(256, 1024))


def attention(length: int) -> Program:
    return _attention, tuple(randn(4, length, 64) for _ in range(3))


def attention_training(length: int) -> Program:
    return _attention, tuple(x.requires_grad_() for x in attention(length)[1])


def decoding(length: int) -> Program:
    return _attention, (randn(16, 1, 64), randn(16, length, 64), randn(16, length, 64))


def diffusion_map(points: int) -> Program:
    return _diffusion_map, (randn(points, 4),)


def nearest(queries: int) -> Program:
    return _nearest, (randn(queries, 3), randn(20000, 3))


def normalise(columns: int) -> Program:
    return _normalise, (randn(1000, columns),)


def _ladder(least: int, most: int) -> list[int]:
    """Return sizes of which each is the longest that the last one's plan suits, or one more."""
    longest = max(reach_of(least)[1], least + 1)
    return [least] + (_ladder(longest, most) if longest <= most else [])


FAMILIES = {
    "linear_relu": Family(linear_relu, _ladder(2, 3000)),
    "mlp": Family(mlp, _ladder(2, 1000)),
    "attention": Family(attention, _ladder(2, 1000)),
    "attention_training": Family(attention_training, _ladder(2, 1000), "training"),
    "decoding": Family(decoding, _ladder(2, 3000)),
    "diffusion_map": Family(diffusion_map, _ladder(2, 1000)),
    "nearest": Family(nearest, _ladder(2, 1000)),
    "normalise": Family(normalise, _ladder(2, 3000)),
}


def histories(sizes: Sequence[int]) -> Iterator[tuple[str, Iterable[int], int]]:
    """Yield each order's kind, the sizes that come first, and the size that is timed."""
    yield "growing", [sizes[0]], sizes[-1]
    yield "shrinking", [sizes[-1]], sizes[0]
    for first in sizes:  # the worst later calls are at the ends of what its plan still serves
        least, most = reach_of(first)
        if first < most <= sizes[-1]:
            yield "growing", [first], most
        if least >= 2:
            yield "shrinking", [first], least
    for later in (24, 100, sizes[-1]):
        steps = range(100)
        yield "creeping", [round(sizes[0] * (later / sizes[0]) ** (n / 100)) for n in steps], later


def slowdown(family: Family, earlier: Iterable[int], later: int, seconds: float) -> float:
    """Return the time of a call after the `earlier` ones, over its time after none."""
    workload = Workload("", family.suite, partial(family.build, later))
    reference, initial, _ = reference_for(workload)
    runners = []
    for history in ([], earlier):
        program = workload.build()
        # Dynamo keeps what it compiled on the code object, so each history gets its own.
        source = program[0]
        own = type(source)(source.__code__.replace(), source.__globals__)
        compiled: Any = _OURS.compile(own)
        for size in dict.fromkeys(history):
            Step((compiled, family.build(size)[1]), workload.trains).results()
        step = Step((compiled, program[1]), workload.trains)
        runners.append(Runner(step, reference.check(step.results() | step.inputs, 1), initial))
    with undisturbed():
        take_turns([runner.take_turn for runner in runners], seconds)
    fresh, late = (runner.timing().seconds for runner in runners)
    return late / fresh


def main() -> int:
    parser = command_line("benchmarks.size_order", __doc__, "size_order")
    parser.add_argument("names", nargs="*", help=f"from {', '.join(FAMILIES)} (default: all)")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each pair (default: 0.5)")
    options = parser.parse_args()
    if unknown := set(options.names) - FAMILIES.keys():
        parser.error(f"unknown program {min(unknown)}")
    rows, data = [], {}
    for name in options.names or FAMILIES:
        progress(name)
        family, found = FAMILIES[name], []
        for kind, earlier, later in histories(family.sizes):
            torch.compiler.reset()
            with torch.set_grad_enabled(family.suite == "training"):
                factor = slowdown(family, earlier, later, options.seconds)
            found.append((factor, kind, next(iter(earlier)), later))
        data[name] = found
        worst = (max(x for x in found if x[1] == kind) for kind in _KINDS)
        rows.append([name, *(f"{ratio(x)} ({first} to {later})" for x, _, first, later in worst)])
    title = "The slowest later call, against a fresh compile"
    publish(options.output, title, [table(["program", *_KINDS], rows)], data)
    return int(any(factor > SLOWEST for found in data.values() for factor, *_ in found))


_KINDS = ("growing", "shrinking", "creeping")

if __name__ == "__main__":
    sys.exit(main())
