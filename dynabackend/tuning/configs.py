"""Searches the schedules of one kernel for the quickest that gives the default's results."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from dynabackend.planning.plan import Launch
from dynabackend.runtime.verify import gaps_beyond_rounding
from dynabackend.targets.memory import private_copy, span
from dynabackend.targets.target import CompiledKernel, Target
from dynabackend.torch_api.core import without_dispatch_modes
from dynabackend.tuning.clocks import Clock, Work, wins
from dynabackend.tuning.trials import DEFAULT, Rejected, Trial
from dynabackend_codegen.choices import Config

SHORTEST_TUNED = 10e-6  # the time of a shorter kernel is mostly that of its launch
_MOST_CONFIGS = 20
_MOST_SECONDS = 10.0
_JITTERED_RUNS = 8


def require_same(
    actual: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    function: Callable[..., Any],
    inputs: Sequence[torch.Tensor],
) -> None:
    """Reject `actual` unless rounding can take `function`, which gave `expected`, as far."""
    if not all(map(torch.equal, actual, expected)):
        gaps = gaps_beyond_rounding(actual, expected, function, inputs, _JITTERED_RUNS)
        if count := sum(int(gap.count_nonzero()) for gap in gaps):
            raise Rejected(f"{count} elements of its results differ by more than rounding explains")


class Bench:
    """Runs kernels on the real operands of a launch, with copies of those that it writes."""

    def __init__(
        self,
        launch: Launch,
        tensors: Sequence[torch.Tensor],
        sizes: Sequence[int],
        scalars: Sequence[float],
        fresh: Collection[Any],
    ) -> None:
        """`fresh` holds the graph's tensors whose memory has no contents yet."""
        self.launch, self.sizes, self._scalars = launch, sizes, scalars
        self._real = [tensor.detach() for tensor in tensors]
        self._written = [launch.tensors.index(tensor) for tensor in launch.written]
        self._updated = [n for n in self._written if launch.tensors[n] not in fresh]
        for n in {*self._written} - {*self._updated}:  # old memory may hold the right result
            span(tensors[n]).fill_(math.nan if tensors[n].is_floating_point() else 1)
        self._copies = self._copied()

    def work(self, name: str, kernel: CompiledKernel) -> Work:
        def restore() -> None:
            for n in self._updated:
                span(self._copies[n]).copy_(span(self._real[n]))

        return Work(name, lambda: self._run(kernel, self._copies), restore)

    def compare(self, kernel: CompiledKernel, default: CompiledKernel) -> None:
        def again(*jittered: torch.Tensor) -> list[torch.Tensor]:
            with without_dispatch_modes():
                results = self._run(default, jittered) if jittered else expected
            return [result.clone() for result in results]  # which jitters them too

        actual, expected = (self._run(each, self._copied()) for each in (kernel, default))
        require_same(actual, expected, again, [] if self._checks_floats() else self._real)

    def _checks_floats(self) -> bool:
        """Return whether jitter could make the kernel fail, which a GPU would not survive."""
        kernel = self.launch.kernel
        whole = (node for nest in kernel.nests for node in nest.nodes if not node.dtype.is_float)
        return bool(kernel.faults) and any(x.dtype.is_float for n in whole for x in n.operands)

    def _copied(self) -> list[torch.Tensor]:
        return [private_copy(x) if n in self._written else x for n, x in enumerate(self._real)]

    def _run(self, kernel: CompiledKernel, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if kernel.run(tensors, self.sizes, self._scalars):
            raise Rejected("it reports a fault")
        return [tensors[n] for n in self._written]


def search(
    trial: Trial,
    bench: Bench,
    target: Target,
    default: CompiledKernel,
    clock: Clock,
    budget: int,
    deadline: float,
) -> Work:
    """Move one choice at a time for as long as that gains, and return the best kernel's work."""
    best = bench.work(DEFAULT, default)
    trial.seconds[DEFAULT] = min(clock(best), clock(best))
    deadline = min(deadline, time.monotonic() + _MOST_SECONDS)
    space = default.space(bench.sizes)
    if not space or trial.seconds[DEFAULT] < SHORTEST_TUNED or time.monotonic() > deadline:
        return best
    most_scratch = max(default.scratch_bytes(bench.sizes), budget)
    tried, kinds = set(space.default().items()), Counter[str]()

    def kind_of(change: tuple[str, str]) -> str:
        return next(kind for kind in space.kinds if kind in change[0].split("."))

    def turn(change: tuple[str, str]) -> int:
        """Every kind of choice gets its turns, and a weightier one gets more."""
        return (kinds[kind_of(change)] + 1) * (space.kinds.index(kind_of(change)) + 1)

    def changes_of(config: Config) -> list[tuple[str, str]]:
        return [x for each in space.neighbours(config) for x in each.items() if x not in tried]

    changes = changes_of({})
    while changes and kinds.total() < _MOST_CONFIGS and time.monotonic() < deadline:
        changes.remove(change := min(changes, key=turn))
        tried.add(change)
        kinds[kind_of(change)] += 1
        config = dict([*trial.config.items(), change])
        name = " ".join(map("=".join, config.items()))
        with trial.trying(name):  # it may fail, as when its tiles do not fit the card
            kernel = target.with_config(config, bench.sizes).compile(bench.launch)
            if kernel.scratch_bytes(bench.sizes) > most_scratch:
                raise Rejected("its scratch memory is beyond the memory budget")
            if wins(trial, clock, best, work := bench.work(name, kernel)):
                bench.compare(kernel, default)
                changes, best = changes_of(config), work
                trial.winner, trial.config = name, config
    return best
