"""What being ready for a second derivative costs a training step that takes none."""

import contextlib
import statistics
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import randn
from torch.multiprocessing.reductions import StorageWeakRef

from benchmarks.harness.output import command_line, duration, publish, table
from benchmarks.harness.race import seconds_per_call
from benchmarks.harness.step import Step
from benchmarks.workloads import Program, select

ROUNDS = 100
SECONDS_PER_ROUND = 0.01


def tiny() -> Program:
    return lambda x, y: (x * y + 1).tanh(), tuple(randn(64, requires_grad=True) for _ in range(2))


def lone_exp() -> Program:
    """The worst case for memory: the backward graph reads the result, and not the input."""
    return lambda x: x.exp(), (randn(4096, 1024, requires_grad=True),)


def compiled_step(build: Callable[[], Program], ready: bool) -> Step:
    def backend(module: Any, examples: Any) -> Any:  # a new one, so that Dynamo compiles again
        return torch._dynamo.lookup_backend("dynabackend")(module, examples)

    step = Step(build(), True, lambda fn: torch.compile(fn, backend=backend))
    without = mock.patch("dynabackend.calling.wrapping.complete")
    with contextlib.nullcontext() if ready else without:
        step.results()
    return step


def held_bytes(step: Step) -> int:
    """How much of its arguments a forward pass keeps alive, when the caller drops them."""
    args = [arg.clone() for arg in step.args]
    memory = [(StorageWeakRef(arg.untyped_storage()), arg.nbytes) for arg in args]
    outputs = step.fn(*args)
    del args
    held = sum(size for storage, size in memory if not storage.expired())
    del outputs
    return held


def median_seconds(steps: list[Step]) -> list[float]:
    calls = max(1, int(SECONDS_PER_ROUND / seconds_per_call(*steps[0].timed_call())))
    times: dict[Step, list[float]] = {step: [] for step in steps}
    for number in range(ROUNDS):
        for step in steps[:: 1 if number % 2 else -1]:
            times[step].append(seconds_per_call(*step.timed_call(), calls))
    return [*map(statistics.median, times.values())]


def main() -> None:
    options = command_line("benchmarks.second_order", __doc__, "second_order").parse_args()
    builders = {"tiny": tiny, "lone_exp": lone_exp} | {
        w.name: w.build for w in select(["training"])
    }
    found, rows = {}, []
    for name, build in builders.items():
        steps = [compiled_step(build, ready) for ready in (False, True)]
        seconds, held = median_seconds(steps), [*map(held_bytes, steps)]
        found[name] = {"seconds": seconds, "held_bytes": held}
        rows.append([name, *map(duration, seconds), *(f"{n / 2**20:.2f} MiB" for n in held)])
    header = [
        "workload",
        "step, without",
        "step, with",
        "inputs kept, without",
        "inputs kept, with",
    ]
    publish(options.output, "Readiness for second derivatives", [table(header, rows)], found)


if __name__ == "__main__":
    main()
