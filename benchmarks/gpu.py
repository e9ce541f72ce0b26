"""On a GPU: races eager, Inductor and dynabackend with device events."""

import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.gpu_counts import elements, megabytes
from benchmarks.harness.accuracy import Reference
from benchmarks.harness.contestants import CONTESTANTS
from benchmarks.harness.output import (
    ABSENT,
    command_line,
    duration,
    progress,
    publish,
    ratio,
    table,
)
from benchmarks.harness.race import describe
from benchmarks.harness.step import Step, in_float64, modules_of
from benchmarks.workloads import WORKLOADS, Program, Workload, select
from dynabackend.targets.gpu import TritonKernel
from dynabackend.targets.gpu_tuning import device_seconds

RACED = ("eager", "inductor", "dynabackend")
DEFAULT_SUITES = ("elementwise", "reduction", "outer", "training")
ROUNDS = 20

# The usual sizes fit in a GPU's cache. For each argument that grows, the factor on each of its
# leading dimensions.
GROWTH: dict[str, Sequence[Sequence[int]]] = {
    "bias_gelu": [[16]],
    "swiglu": [[4], [4]],
    "lstm_gates": [[64], [64]],
    "adam_step": [[16]] * 4,
    "transposed_add": [[4, 4]] * 2,
    "softmax": [[16]],
    "residual_layer_norm": [[16], [16]],
    "rms_norm": [[16]],
    "cross_entropy": [[8], [8]],
    "column_statistics": [[8], [8]],
    "rope": [[16]],
    "alibi_softmax": [[16], [16]],
    "adafactor_update": [[4, 4], [4], [4]],
    "delta_rule_step": [[32]] * 6,
    "rank1_updates": [[4, 4], [4], [4]],
    "gaussian_matvec": [[4]] * 3,
    "nbody": [[4]] * 2,
    "sinkhorn_step": [[4]] * 3,
    "decoder_layer": [[8], [8]],
    "gated_norm": [[8], [8]],
    "kernel_mmd": [[4]] * 2,
}


@dataclass(frozen=True)
class KernelTime:
    name: str
    bytes_moved: int  # by all of its stages, counted statically
    seconds: float


@dataclass
class Outcome:
    workload: str
    suite: str
    kernels: list[KernelTime] = field(default_factory=list)  # dynabackend's, in order
    seconds: dict[str, float] = field(default_factory=dict)  # on the device alone
    wall_seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def speedup(self, over: str) -> float | None:
        has_both = {over, "dynabackend"} <= self.seconds.keys()
        return self.seconds[over] / self.seconds["dynabackend"] if has_both else None


def enlarged(workload: Workload, device: torch.device) -> Workload:
    """The workload on `device`, with its arguments repeated up to a size that fills a GPU."""

    def grown(arg: Any, factors: Sequence[int]) -> Any:
        if not isinstance(arg, Tensor):
            return arg
        repeats = [*factors, *[1] * (arg.dim() - len(factors))]
        return arg.detach().to(device).repeat(repeats).requires_grad_(arg.requires_grad)

    def build() -> Program:
        fn, args = workload.builder()
        for module in modules_of(fn):
            module.to(device)
        growth = [*GROWTH.get(workload.name, ()), *[()] * len(args)]
        return fn, tuple(map(grown, args, growth))

    return Workload(workload.name, workload.suite, build)


def time_kernels(
    step: Callable[[], object], device: torch.device, timer: Callable[..., float]
) -> list[KernelTime]:
    """Times each kernel that `step` launches on its own, where it runs and on its real data."""
    run = TritonKernel.run
    rounds: list[list[KernelTime]] = []

    def timed_run(
        compiled: TritonKernel,
        tensors: Sequence[Tensor],
        sizes: Sequence[int],
        scalars: Sequence[float],
    ) -> int:
        faults = []
        seconds = timer(lambda: faults.append(run(compiled, tensors, sizes, scalars)), device)
        lengths = [elements(tensor.shape, tensor.stride()) for tensor in tensors]
        moved = compiled.kernel.bytes_moved(sizes, lengths)
        rounds[-1].append(KernelTime(compiled.kernel.name, moved, seconds))
        return faults[0]

    with mock.patch.object(TritonKernel, "run", timed_run):
        for _ in range(ROUNDS):
            rounds.append([])
            step()
    return [
        replace(times[0], seconds=statistics.median(each.seconds for each in times))
        for times in zip(*rounds, strict=True)
    ]


def wall_seconds(fn: Callable[..., Any], args: Sequence[Any], device: torch.device) -> float:
    """The time per call of calls in a row, which the slower of the host and the device sets."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(ROUNDS):
        fn(*args)
    synchronize(device)
    return (time.perf_counter() - start) / ROUNDS


def race(
    workload: Workload, device: torch.device, timer: Callable[..., float] = device_seconds
) -> Outcome:
    """Checks each contestant's results against float64, then times them in turns."""
    outcome = Outcome(workload.name, workload.suite)
    torch.compiler.reset()
    with torch.set_grad_enabled(workload.trains):
        eager = Step(workload.build(), workload.trains)
        exact = Step(in_float64(workload.build()), workload.trains)
        reference = Reference(eager.results() | eager.inputs, exact.results() | exact.inputs)
        calls = {}
        for contestant in (CONTESTANTS[name] for name in RACED):
            try:
                with contestant.first_call():
                    step = Step(workload.build(), workload.trains, contestant.compile)
                    results = step.results()
                reference.check(results | step.inputs, contestant.leeway)
                calls[contestant.name] = step.timed_call()
            except Exception as failure:  # a compiler can fail in any way; the others race on
                traceback.print_exc()
                outcome.failures[contestant.name] = describe(failure)
        rounds = [
            {name: timer(lambda: fn(*args), device) for name, (fn, args) in calls.items()}
            for _ in range(ROUNDS)
        ]
        for name, (fn, args) in calls.items():
            outcome.wall_seconds[name] = min(wall_seconds(fn, args, device) for _ in range(3))
        if "dynabackend" in calls:
            fn, args = calls["dynabackend"]
            outcome.kernels = time_kernels(lambda: fn(*args), device, timer)
    outcome.seconds = {name: statistics.median(each[name] for each in rounds) for name in calls}
    return outcome


def copy_bandwidth(device: torch.device, size: int = 1 << 30) -> float:
    """Bytes read and written per second."""
    source, target = torch.rand(2, size // 4, device=device)
    return 2 * size / min(device_seconds(lambda: target.copy_(source), device) for _ in range(10))


def sections(outcomes: Sequence[Outcome], bandwidth: float) -> list[str]:
    def times(seconds: dict[str, float]) -> list[str]:
        return [duration(seconds[name]) if name in seconds else ABSENT for name in RACED]

    def row(outcome: Outcome) -> list[str]:
        speedups = [ratio(outcome.speedup(name)) for name in RACED[:2]]
        return [outcome.workload, *times(outcome.seconds), *speedups]

    def kernel_row(workload: str, kernel: KernelTime) -> list[str]:
        moved, seconds = kernel.bytes_moved, kernel.seconds
        share = f"{moved / seconds / bandwidth:.0%}"
        return [workload, kernel.name, megabytes(moved), duration(seconds), share]

    def mean(suite: str) -> list[str]:
        speedups = [each.speedup("inductor") for each in outcomes if each.suite == suite]
        known = [speedup for speedup in speedups if speedup]
        is_complete = len(known) == len(speedups)
        return [suite, ratio(math.prod(known) ** (1 / len(known)) if is_complete else None)]

    header = ["device time", *RACED, "over eager", "over Inductor"]
    kernels = [kernel_row(each.workload, kernel) for each in outcomes for kernel in each.kernels]
    suites = dict.fromkeys(outcome.suite for outcome in outcomes)
    failures = [
        f"- {each.workload}, {name}: {reason}"
        for each in outcomes
        for name, reason in each.failures.items()
    ]
    return [
        table(header, [*map(row, outcomes)]),
        table(["suite", "geometric mean over Inductor"], [*map(mean, suites)]),
        table(["wall time", *RACED], [[x.workload, *times(x.wall_seconds)] for x in outcomes]),
        table(["workload", "kernel", "MB moved", "time", "of copy bandwidth"], kernels),
        *(["\n".join(failures)] if failures else []),
    ]


def race_on_gpu(name: str) -> Outcome:
    device = torch.device("cuda", torch.cuda.current_device())
    return race(enlarged(WORKLOADS[name], device), device)


def report(
    stem: Path, outcomes: Sequence[Outcome], card: str, bandwidth: float, quiet: bool = False
) -> None:
    summary = (
        f"{card}, copying at {bandwidth / 1e9:.0f} GB/s. Device times are medians of {ROUNDS} "
        "cold-cache runs, without the host's time. Wall times are those of calls in a row, with it."
    )
    data = {"gpu": card, "copy_bandwidth": bandwidth, "outcomes": [*map(asdict, outcomes)]}
    publish(stem, "Speed on a GPU", [summary, *sections(outcomes, bandwidth)], data, quiet)


def main() -> int:
    parser = command_line("benchmarks.gpu", __doc__, "gpu")
    parser.add_argument("names", nargs="*", default=DEFAULT_SUITES, help="workloads or suites")
    options = parser.parse_args()
    try:
        workloads = select(options.names)
    except ValueError as unknown:
        parser.error(str(unknown))
    if not torch.cuda.is_available():
        parser.error("this needs a GPU; `python -m benchmarks.gpu_counts` does not")

    bandwidth = copy_bandwidth(torch.device("cuda"))
    outcomes = []
    for number, workload in enumerate(workloads, 1):
        progress(f"[{number}/{len(workloads)}] {workload.name}")
        outcomes.append(race_on_gpu(workload.name))
    report(options.output, outcomes, torch.cuda.get_device_name(), bandwidth)
    return int(any(outcome.failures for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
