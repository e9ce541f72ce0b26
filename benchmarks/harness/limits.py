"""Sets the hardware's limit beside the time of each workload that is mostly linear layers."""

import functools
import math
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
from dynabackend_codegen.cpu.units import WHOLE, dot_probe, unit_loops

SUITES = ("half_language",)


def read_bandwidth(size: int = 256 << 20) -> float:
    """Bytes per second from memory: the better of a sum and a copy."""
    values = torch.ones(size // 4)
    return max(copy_bandwidth(size), *(size / seconds_per_call(values.sum, []) for _ in range(8)))


@functools.cache
def peak(dtype: torch.dtype) -> float:
    """Multiply-adds per second on all threads, by the quickest instruction or by the library."""
    host, element = native_host(), KERNEL_DTYPES[dtype]
    library = survey_of_cpu(host).seconds.get(str(element), math.inf)
    with unit_loops(host) as loops:  # the survey's few rounds may have met a busy core
        own = (loops[name] for name in (WHOLE, dot_probe(element)) if name in loops)
        times = [seconds_per_call(run, []) / count for run, count in own for _ in range(200)]
    return torch.get_num_threads() / min(library, *times)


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
