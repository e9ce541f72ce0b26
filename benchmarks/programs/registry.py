"""The table of workloads, which the modules that define them fill."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Program = tuple[Callable[..., Any], tuple[Any, ...]]
Builder = Callable[..., Program]
T = TypeVar("T", bound=Any)


@dataclass(frozen=True)
class Workload:
    name: str
    suite: str
    builder: Builder
    seed: int = 0
    # With this, it is compiled with `dynamic=True` and first called on the arguments that it makes.
    earlier: Callable[[], tuple[Any, ...]] | None = None
    is_second_order: bool = False
    traces_autograd: bool = False  # Dynamo traces `autograd.grad`, and makes one graph of the step
    large_sizes: tuple[int, ...] = ()  # arguments of `builder` at which memory is measured

    @property
    def trains(self) -> bool:
        return self.suite.endswith("training")

    def build(self, *size: int) -> Program:
        """A fresh function and arguments: equal to every other build, sharing nothing with it."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            return self.builder(*size)


WORKLOADS: dict[str, Workload] = {}


def workload(suite: str, **traits: Any) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        WORKLOADS[builder.__name__] = Workload(builder.__name__, suite, builder, **traits)
        return builder

    return register


def chosen(names: Sequence[str], table: Mapping[str, T]) -> list[T]:
    """Return the workloads of `table` that `names` name, directly or by their suite."""
    suites = dict.fromkeys(each.suite for each in table.values())
    if unknown := [name for name in names if name not in suites and name not in table]:
        raise ValueError(
            f"unknown name {', '.join(unknown)}; the suites are {', '.join(suites)}, "
            f"and the workloads are {', '.join(table)}"
        )
    return [each for each in table.values() if each.name in names or each.suite in names]
