"""The peak memory of a call, apart from that of compiling it; and the kernel-matrix product."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from benchmarks.harness.accuracy import Reference
from benchmarks.harness.contestants import Contestant
from benchmarks.harness.host import proc_bytes
from benchmarks.harness.isolation import peak_resident_bytes, settled_resident_bytes
from benchmarks.harness.race import seconds_per_call
from benchmarks.harness.step import Step, cotangent
from benchmarks.workloads import Program, cloud, gaussian_product

LEGEND = (
    "Memory is the peak resident size during a call after the first, over the size just before "
    "that call.\nIn brackets is the same peak over the size before compiling, which also counts "
    "whatever was kept:\ngenerated code, the tracer's caches, packed weights, pooled buffers. "
    "The compiler is loaded beforehand, on a small program."
)


@dataclass(frozen=True)
class Footprint:
    call_bytes: int
    with_kept_bytes: int
    seconds: float
    result_bytes: int
    held_bytes: int = 0  # of its arguments, which a forward pass keeps alive for the backward one

    def memory(self) -> str:
        return f"{self.call_bytes / 2**20:,.1f} ({self.with_kept_bytes / 2**20:,.1f}) MiB"


def footprint(
    contestant: Contestant,
    program: Program,
    trains: bool,
    between_calls: Callable[[], Any] = lambda: None,
) -> tuple[Footprint, Step, dict[str, Tensor]]:
    """Compiles `program` and measures its second call, whose step and results are returned too."""
    torch.compiler.reset()
    before_compiling = settled_resident_bytes()
    with torch.set_grad_enabled(trains):
        with contestant.first_call():
            step = Step(program, trains, contestant.compile)
            step.results()
        between_calls()
        before_call = settled_resident_bytes()
        start = time.perf_counter()
        peak, results = peak_resident_bytes(step.results)
        seconds = time.perf_counter() - start
    peaks = max(0, peak - before_call), max(0, peak - before_compiling)
    return Footprint(*peaks, seconds, sum(x.nbytes for x in results.values())), step, results


def held_bytes(step: Step) -> int:
    """Return how much of its arguments a forward pass keeps alive, when the caller drops them."""
    args = [arg.clone() for arg in step.args]
    memory = [(StorageWeakRef(arg.untyped_storage()), arg.nbytes) for arg in args]
    outputs = step.fn(*args)
    del args
    held = sum(size for storage, size in memory if not storage.expired())
    del outputs
    return held


@torch.no_grad()
def growth(
    contestant: Contestant, fn: Callable[..., Any], requests: Sequence[Sequence[Any]]
) -> tuple[int, int, float]:
    """Return the resident bytes that the first call and all calls add, and the later ones' time."""
    compiled, resident = contestant.compile(fn), partial(proc_bytes, "self/status", "VmRSS")
    before = resident()
    seconds, sizes = zip(
        *((seconds_per_call(compiled, x), resident()) for x in requests), strict=True
    )
    return sizes[0] - before, max(sizes) - before, sum(seconds[1:])


def kernel_product(
    points: int, features: int, trains: bool = False, fn: Callable[..., Any] = gaussian_product
) -> Program:
    """The program of `gaussian_matvec`, at any size."""
    torch.manual_seed(0)
    args = cloud(points, features), cloud(points, features), torch.randn(points, 4)
    return fn, tuple(arg.requires_grad_(trains) for arg in args)


def check_kernel_product(step: Step, results: dict[str, Tensor], leeway: float) -> None:
    """Checks a sample of rows and columns, since eager has no room for the whole matrix."""
    sample = torch.linspace(0, len(step.args[0]) - 1, 32).long()

    def sampled(dtype: torch.dtype) -> dict[str, Tensor]:
        x, y, b = (arg.detach().to(dtype) for arg in step.args)
        some_x, some_y, some_b = (arg[sample].requires_grad_() for arg in (x, y, b))
        rows = gaussian_product(some_x, y, b)
        found = [rows.detach()]
        if step.trains:
            weights = cotangent(results["output 0"]).to(dtype)
            columns = gaussian_product(x, some_y, some_b)
            found += torch.autograd.grad(rows, some_x, weights[sample])
            found += torch.autograd.grad(columns, (some_y, some_b), weights)
        return dict(zip(results, found, strict=True))

    reference = Reference(sampled(torch.float32), sampled(torch.float64))
    reference.check({name: value[sample] for name, value in results.items()}, leeway)


def kernel_product_bytes(name: str, points: int, features: int, trains: bool = False) -> int:
    """About how much the contestant `name` will need, to skip what would exhaust the host."""
    if name.startswith(("dynabackend", "keops")):
        return 0
    if name.startswith("inductor"):
        matrices = 2 * features if trains else 1
    else:
        matrices = (4 if trains else 2) * features
    return 4 * points**2 * matrices
