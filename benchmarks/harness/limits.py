"""Sets the hardware's limit beside the time of each workload that is mostly linear layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness.host import copy_bandwidth
from benchmarks.harness.output import duration, ratio, table
from benchmarks.harness.race import Outcome, seconds_per_call
from benchmarks.harness.standings import STATIC
from benchmarks.workloads import WORKLOADS, Program
from dynabackend.shapes.types import KERNEL_DTYPES
from dynabackend.targets.surveys import survey_of_cpu
from dynabackend_codegen.cpu.host import native_host
from dynabackend_codegen.cpu.units import WHOLE, dot_probe

SUITES = ("half_language",)


def read_bandwidth(size: int = 256 << 20) -> float:
    """Bytes per second from memory: the better of a sum and a copy."""
    values = torch.ones(size // 4)
    return max(copy_bandwidth(size), *(size / seconds_per_call(values.sum, []) for _ in range(8)))


def peak(dtype: torch.dtype) -> float:
    """Multiply-adds per second on all threads, by the quickest instruction or by the library."""
    seconds, element = survey_of_cpu(native_host()).seconds, KERNEL_DTYPES[dtype]
    times = (seconds[name] for name in (WHOLE, dot_probe(element), str(element)) if name in seconds)
    return torch.get_num_threads() / min(times, default=float("nan"))


def least_seconds(program: Program, bandwidth: float) -> tuple[float, float]:
    """Return the time of reading the weights of a program's products, and that of multiplying."""
    reading = multiplying = 0.0

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            nonlocal reading, multiplying
            if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
                x, weight = args[-2:]
                reading += weight.nbytes / bandwidth
                multiplying += len(x) * weight.numel() / peak(weight.dtype)
            return op(*args, **kwargs or {})

    with torch.no_grad(), Counting():
        program[0](*program[1])
    return reading, multiplying


def sections(outcomes: Sequence[Outcome], data: dict[str, Any]) -> list[str]:
    """Return the table of limits, if any outcome has one, and add its figures to `data`."""
    timed = [each for each in outcomes if each.suite in SUITES and STATIC in each.timings]
    if not timed:
        return []
    bandwidth, rows = read_bandwidth(), []
    for outcome in timed:
        limits = least_seconds(WORKLOADS[outcome.workload].build(), bandwidth)
        data.setdefault("limits", {})[outcome.workload] = max(limits)
        ours = outcome.timings[STATIC].seconds
        rows.append([outcome.workload, *map(duration, (*limits, ours)), ratio(ours / max(limits))])
    header = ["workload", "reading", "multiplying", STATIC, "over the limit"]
    legend = (
        f"The limit is the longer of reading the weights at {bandwidth / 1e9:.1f} GB/s "
        "and multiplying at the host's peak for their dtype."
    )
    return [table(header, rows), legend]
