"""The table of workloads, which the modules that define them fill."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Program = tuple[Callable[..., Any], tuple[Any, ...]]
Builder = Callable[[], Program]


@dataclass(frozen=True)
class Workload:
    name: str
    suite: str
    builder: Builder
    seed: int = 0

    @property
    def trains(self) -> bool:
        return self.suite.endswith("training")

    def build(self) -> Program:
        """A fresh function and arguments: equal to every other build, sharing nothing with it."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            return self.builder()


WORKLOADS: dict[str, Workload] = {}


def workload(suite: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        WORKLOADS[builder.__name__] = Workload(builder.__name__, suite, builder)
        return builder

    return register
