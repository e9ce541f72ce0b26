"""Races one workload on the device, in a worker of `scripts/gpu-check`.

`prepare` compiles, while other processes do so too. `measure` then has the device to itself.
"""

import functools
import statistics
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.gpu import card
from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.harness.accuracy import Reference
from benchmarks.harness.contestants import Contestant
from benchmarks.harness.jobs import Result
from benchmarks.harness.race import describe, take_turns, undisturbed
from benchmarks.harness.step import Step, in_float64, modules_of
from dynabackend.targets.gpu import TritonKernel

SPECIALIST = "specialist"
_STRICT = {"strict": True, "target": card.TARGET}
# Inductor would need a C++ compiler for the tensors of a rehearsal.
_PEER = Contestant("inductor", "aot_eager" if card.IS_REHEARSAL else "inductor")
OURS = (
    Contestant("dynabackend", "dynabackend", _STRICT),
    Contestant("reduce-overhead", "dynabackend", _STRICT | {"mode": "reduce-overhead"}),
)
CONTESTANTS = (*OURS, _PEER, Contestant(SPECIALIST), Contestant("eager"))
# With CUDA graphs, the third call is the first that only replays.
WARMING_CALLS, ROUNDS, CALLS_IN_A_ROW, SECONDS = (0, 1, 1, 0) if card.IS_REHEARSAL else (2, 5, 5, 1)


@dataclass
class Entry:
    """What is known of one contestant."""

    failure: str | None = None
    error: float | None = None  # against float64
    device_seconds: float | None = None
    wall_seconds: float | None = None
    peak_bytes: int | None = None


@dataclass
class Outcome:
    entries: dict[str, Entry]
    # The least that the program must do: bytes under "copy", and products' operations by dtype.
    work: dict[str, float] = field(default_factory=dict)
    kernels: list[tuple[str, float]] = field(default_factory=list)  # ours, with their seconds


class Race:
    def __init__(self, name: str) -> None:
        self.workload = WORKLOADS[name]
        # No workload changes its arguments, so all contestants share them.
        self.program = self.workload.build(card.DEVICE, card.IS_REHEARSAL)
        self.contestants = {
            each.name: each
            for each in CONTESTANTS
            if each.name != SPECIALIST or self.workload.specialist
        }
        self.steps: dict[str, Step] = {}
        self.outcome = Outcome({name: Entry() for name in self.contestants})

    def prepare(self) -> None:
        for name in [*self.contestants][:-1]:  # eager has nothing to compile
            # Other processes may hold the memory now. `measure` tries again.
            with suppress(torch.OutOfMemoryError), self._entry(name):
                self._step(name)
            card.release_memory()

    def measure(self) -> None:
        reference = self._reference()
        card.release_memory()
        calls = {}
        for name, contestant in self.contestants.items():
            if self.outcome.entries[name].failure:
                continue
            with self._entry(name) as entry:
                step = self._step(name)
                fn, args = step.timed_call()
                call = functools.partial(fn, *args)
                for _ in range(WARMING_CALLS):
                    call()
                if contestant is not _PEER or not self.workload.is_random:  # it has its own draws
                    entry.error = reference.check(_seeded_results(step), contestant.leeway)
                if "mode" not in contestant.options:  # a graph's memory is not that of live tensors
                    entry.peak_bytes = card.peak_bytes(call)
                calls[name] = call
        del reference
        self._time(calls)
        if ours := calls.get(OURS[0].name):
            with self._entry(OURS[0].name):
                self.outcome.kernels = time_kernels(ours)
                assert self.outcome.kernels, "no kernel of ours ran"

    @contextmanager
    def _entry(self, name: str) -> Iterator[Entry]:
        """Note a contestant's failure, after which the others race on."""
        try:
            yield self.outcome.entries[name]
        except Exception as failure:  # a compiler can fail in any way
            if isinstance(
                cause := getattr(failure, "inner_exception", failure), torch.OutOfMemoryError
            ):
                raise cause from None
            traceback.print_exc()
            self.outcome.entries[name].failure = describe(failure)
            if card.is_lost():
                raise RuntimeError(f"{name} lost the device: {describe(failure)}") from failure

    def _step(self, name: str) -> Step:
        if name not in self.steps:
            contestant, (fn, args) = self.contestants[name], self.program
            with contestant.first_call():
                if name == SPECIALIST and self.workload.specialist:
                    fn = self.workload.specialist(_PEER.compile, *args)
                step = Step((fn, args), self.workload.trains, contestant.compile)
                step.results()
            self.steps[name] = step
        return self.steps[name]

    def _reference(self) -> Reference:
        step, counter = self._step("eager"), _ProductCounter()
        with nullcontext() if self.workload.scans else counter:
            eager = _seeded_results(step)
        weights = [x for module in modules_of(self.program[0]) for x in module.parameters()]
        moved = sum(x.nbytes for x in (*step.inputs.values(), *weights, *eager.values()))
        products = {dtype: n * self.workload.unmasked for dtype, n in counter.operations.items()}
        self.outcome.work = {"copy": moved, **products}
        if self.workload.is_random:  # the draws depend on the dtype
            return Reference(eager, {name: value.double() for name, value in eager.items()})
        exact = in_float64(self.workload.build(card.DEVICE, card.IS_REHEARSAL))
        return Reference(eager, Step(exact, self.workload.trains).results())

    def _time(self, calls: dict[str, card.Work]) -> None:
        rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}

        def turn(name: str) -> None:
            call = calls[name]
            rounds[name].append(
                (card.device_seconds(call), card.wall_seconds(call, CALLS_IN_A_ROW))
            )

        with undisturbed():
            take_turns([functools.partial(turn, name) for name in calls], SECONDS, ROUNDS)
        for name, times in rounds.items():
            device, wall = map(statistics.median, zip(*times, strict=True))
            entries = self.outcome.entries
            entries[name] = replace(entries[name], device_seconds=device, wall_seconds=wall)


def _seeded_results(step: Step) -> dict[str, Tensor]:
    torch.manual_seed(0)
    return step.results()


class _ProductCounter(TorchDispatchMode):
    """Counts the operations of eager's matrix products, convolutions and attention, by dtype."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if count := flop_registry.get(op.overloadpacket):
            with suppress(AssertionError):  # torch 2.11 cannot count attention with shared heads
                self.operations[str(args[0].dtype)] += count(*args, **kwargs or {}, out_val=result)
        return result


def time_kernels(
    step: card.Work, timer: Callable[[card.Work], float] = card.device_seconds
) -> list[tuple[str, float]]:
    """Time each kernel that `step` launches on its own, where it runs and on its real data."""
    run, found = TritonKernel.run, []

    def timed_run(compiled: TritonKernel, tensors: Sequence[Tensor], *others: Any) -> int:
        faults = []
        seconds = timer(lambda: faults.append(run(compiled, tensors, *others)))
        found.append((compiled.kernel.name, seconds))
        return faults[0]

    with mock.patch.object(TritonKernel, "run", timed_run):
        step()
    return found


_race = functools.cache(Race)


def prepare(name: str) -> Result:
    with suppress(torch.OutOfMemoryError), torch.set_grad_enabled(WORKLOADS[name].trains):
        _race(name).prepare()
    card.release_memory()
    return Result("passed")


def measure(name: str) -> Result:
    """A race fails only if we do. A peer's failure is noted."""
    try:
        with torch.set_grad_enabled(WORKLOADS[name].trains):
            _race(name).measure()
    except torch.OutOfMemoryError:
        traceback.print_exc()
        return Result("skipped", "it does not fit in the card's free memory")
    outcome = _race(name).outcome
    failures = {who: entry.failure for who, entry in outcome.entries.items() if entry.failure}
    has_failed = any(each.name in failures for each in OURS)
    detail = "; ".join(f"{who}: {failure}" for who, failure in failures.items())
    return Result("failed" if has_failed else "passed", detail, asdict(outcome))
