"""Checks the contestants on one workload, then times them in turns."""

import gc
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.accuracy import Reference, WrongResult
from benchmarks.harness.contestants import Contestant, NotCompiled, graphs_compiled
from benchmarks.harness.step import Step, in_float64
from benchmarks.workloads import Program, Workload

MIN_ROUNDS = 5
TURN_SECONDS = 0.02
# A turn starts with an untimed call, to take the caches back from the previous contestant.
# A call longer than this does so in a negligible part of its own time.
SELF_WARMING_SECONDS = 0.1
# Among millions of activations, rounding often puts one on the other side of a ReLU's kink, which
# changes every gradient before it. A fault in the compiler would show with any other values too.
TRAINING_DRAWS = 5


@dataclass(frozen=True)
class Timing:
    seconds: float  # of one call: the median of `rounds`
    rounds: list[float]
    error: float


@dataclass
class Outcome:
    workload: str
    suite: str
    bytes_moved: int
    timings: dict[str, Timing] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def seconds_per_call(fn: Callable[..., Any], args: Sequence[Any], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        fn(*args)
    return (time.perf_counter() - start) / calls


def describe(failure: BaseException) -> str:
    failure = getattr(failure, "inner_exception", failure)  # Dynamo wraps what a backend raises
    return f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}"


class Runner:
    """A contestant whose result was right, with its own copy of the workload."""

    def __init__(self, step: Step, error: float, initial: Mapping[str, Tensor]) -> None:
        self.step, self.error, self.initial = step, error, initial
        self.rounds: list[float] = []
        self._fn, self._args = step.timed_call()
        self._latest = seconds_per_call(self._fn, self._args)

    def take_turn(self) -> None:
        # Repeated in-place updates would otherwise drift towards infinity or slow denormals.
        with torch.no_grad():
            for name, value in self.initial.items():
                self.step.inputs[name].copy_(value)
        if self._latest < SELF_WARMING_SECONDS:
            self._fn(*self._args)
        calls = max(1, round(TURN_SECONDS / self._latest))
        self._latest = seconds_per_call(self._fn, self._args, calls)
        self.rounds.append(self._latest)

    def timing(self) -> Timing:
        for name in self.initial:
            if _has_drifted(self.step.inputs[name]):
                raise WrongResult(f"{name} became denormal or non-finite while it was timed")
        return Timing(statistics.median(self.rounds), self.rounds, self.error)


def _has_drifted(value: Tensor) -> bool:
    if not value.is_floating_point():
        return False
    denormal = (value != 0) & (value.abs() < torch.finfo(value.dtype).tiny)
    return bool((denormal | ~value.isfinite()).any())


def reference_for(workload: Workload) -> tuple[Reference, dict[str, Tensor], int]:
    """The right results, the first values of the inputs that change, and the least traffic."""
    eager = Step(workload.build(), workload.trains)
    before = {name: value.detach().clone() for name, value in eager.inputs.items()}
    results = eager.results()
    initial = {
        name: value for name, value in before.items() if not torch.equal(value, eager.inputs[name])
    }
    written = [*results.values(), *(eager.inputs[name] for name in initial)]
    written_bytes = sum({value.data_ptr(): value.nbytes for value in written}.values())
    read_bytes = sum(value.nbytes for value in before.values())
    exact = Step(in_float64(workload.build()), workload.trains)
    reference = Reference(results | eager.inputs, exact.results() | exact.inputs)
    return reference, initial, read_bytes + written_bytes


def _started(
    workload: Workload, contestant: Contestant, program: Program
) -> tuple[Step, dict[str, Tensor]]:
    """Compile and run once. Return the step, and its results with its inputs after the call."""
    compile = (replace(contestant, dynamic=True) if workload.earlier else contestant).compile
    with torch._dynamo.config.patch(trace_autograd_ops=workload.traces_autograd):
        step = Step(program, workload.trains, compile)
        if workload.earlier:
            step.fn(*workload.earlier())
        return step, step.results() | step.inputs


def checked_step(
    workload: Workload, contestant: Contestant, reference: Reference
) -> tuple[Step, float, float]:
    """The contestant's step if its results are right, their error, and its first call's seconds."""
    program = workload.build()
    gc.collect()  # a full collection takes as long as a small first call
    start = time.perf_counter()
    with contestant.first_call():
        step, results = _started(workload, contestant, program)
    seconds = time.perf_counter() - start
    if contestant.is_floor:
        return step, 0.0, seconds
    for seed in range(1, TRAINING_DRAWS if workload.trains else 0):
        with suppress(WrongResult):
            return step, reference.check(results, contestant.leeway), seconds
        redrawn = replace(workload, seed=seed)
        results, reference = (
            _started(redrawn, contestant, redrawn.build())[1],
            reference_for(redrawn)[0],
        )
    return step, reference.check(results, contestant.leeway), seconds


@contextmanager
def undisturbed() -> Iterator[None]:
    """Surrounds timed calls: no garbage is collected, and nothing may be compiled."""
    graphs = graphs_compiled()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
    if graphs_compiled() != graphs:
        raise NotCompiled("Dynamo compiled again while the contestants were timed")


def take_turns(
    turns: Sequence[Callable[[], object]], seconds: float, least_rounds: int = MIN_ROUNDS
) -> None:
    """Rotates the order from round to round, so that the host's drift falls on all alike."""
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < least_rounds or time.perf_counter() < deadline:
        first = rounds % len(turns)
        for turn in (*turns[first:], *turns[:first]):
            turn()
        rounds += 1


def median_seconds(
    calls: Sequence[Callable[[], object]],
    rounds: int,
    turn_seconds: float = TURN_SECONDS,
    in_a_row: int = 1,
) -> list[float]:
    """Time calls that need no check, in turns. Each sample is the mean of `in_a_row` calls."""
    samples: list[list[float]] = [[] for _ in calls]

    def turn(call: Callable[[], object], times: list[float]) -> None:
        end = time.perf_counter() + turn_seconds
        times.append(seconds_per_call(call, (), in_a_row))
        while time.perf_counter() < end:
            times.append(seconds_per_call(call, (), in_a_row))

    take_turns([partial(turn, *each) for each in zip(calls, samples, strict=True)], 0, rounds)
    return [*map(statistics.median, samples)]


def race_alike(
    workloads: Iterable[Workload], contestant: Contestant, seconds: float
) -> list[float]:
    """Return one contestant's time on each workload. They take turns, after a check of each."""
    torch.compiler.reset()
    runners = []
    for workload in workloads:
        reference, initial, _ = reference_for(workload)
        step, error, _ = checked_step(workload, contestant, reference)
        runners.append(Runner(step, error, initial))
    with undisturbed():
        take_turns([runner.take_turn for runner in runners], seconds)
    return [runner.timing().seconds for runner in runners]


def race(
    workload: Workload,
    contestants: Sequence[Contestant],
    seconds: float,
    progress: Callable[[str], None] = lambda stage: None,
) -> Outcome:
    """A contestant that fails or is wrong is recorded under `failures`, and is not timed."""
    torch.compiler.reset()
    with torch.set_grad_enabled(workload.trains):
        reference, initial, bytes_moved = reference_for(workload)
        outcome = Outcome(workload.name, workload.suite, bytes_moved)
        runners = {}
        for contestant in (each for each in contestants if each.enters(workload)):
            progress(contestant.name)
            try:
                step, error, _ = checked_step(workload, contestant, reference)
                runners[contestant.name] = Runner(step, error, initial)
            except Exception as failure:  # a compiler can fail in any way; the others race on
                traceback.print_exc()
                outcome.failures[contestant.name] = describe(failure)
        del reference
        if runners:
            progress("timing")
            with undisturbed():
                take_turns([runner.take_turn for runner in runners.values()], seconds)
        outcome.timings = {name: runner.timing() for name, runner in runners.items()}
    return outcome
