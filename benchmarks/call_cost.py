"""The fixed cost of a compiled call, beside that of a backend that does nothing."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.harness.output import command_line, publish, table
from benchmarks.harness.race import seconds_per_call
from dynabackend.torch_api.core import empty_on_cpu

ROUNDS = 300
CALLS_PER_ROUND = 50
COLUMNS = ("eager", "do nothing", "only allocate", "dynabackend", "over doing nothing")


def chain(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return ((x * y + 1).tanh() * x - y).relu() / 3


def update(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x.lerp_(y, 1e-6) * y


# Each program, and whether its sizes are dynamic.
CASES = {
    "inference": (chain, False),
    "inference, dynamic sizes": (chain, True),
    "mutated input": (update, False),
    "mutated input, dynamic sizes": (update, True),
}


def doing_nothing(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """A backend whose function returns a ready result, so that only Dynamo's cost is left."""
    results = [torch.zeros(64) for _ in module.graph.output_node().args[0]]
    return lambda *args: results


def allocating(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """A backend whose function only allocates a result, in the cheapest way that torch has."""
    dtype = torch.float32
    return lambda *args: (empty_on_cpu((64,), (1,), dtype),)


def contestants(fn: Callable[..., Any], dynamic: bool) -> list[Callable[..., Any]]:
    def copy() -> Callable[..., Any]:
        """Dynamo tries in turn all that it has compiled for one code object."""
        return type(fn)(fn.__code__.replace(), fn.__globals__)

    ours = torch.compile(copy(), backend="dynabackend", dynamic=dynamic, options={"strict": True})
    floors = [
        torch.compile(copy(), backend=b, dynamic=dynamic) for b in (doing_nothing, allocating)
    ]
    return [fn, *floors, ours]


def median_seconds(functions: Sequence[Callable[..., Any]]) -> list[float]:
    x, y = torch.randn(64), torch.randn(64)
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(ROUNDS):
        for function, samples in zip(functions, times, strict=True):
            function(x, y)
            samples.append(seconds_per_call(function, (x, y), CALLS_PER_ROUND))
    return [*map(statistics.median, times)]


def main() -> None:
    options = command_line("benchmarks.call_cost", __doc__, "call_cost").parse_args()
    found, rows = {}, []
    for name, case in CASES.items():
        seconds = median_seconds(contestants(*case))
        found[name] = dict(zip(COLUMNS, [*seconds, seconds[-1] - seconds[1]], strict=True))
        rows.append([name, *(f"{s * 1e6:.1f} us" for s in found[name].values())])
    header = ["graph", *COLUMNS]
    publish(options.output, "The fixed cost of a call", [table(header, rows)], found)


if __name__ == "__main__":
    main()
