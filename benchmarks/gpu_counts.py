"""Static counts for the GPU target beside Inductor's. It needs no GPU, and times nothing.

Also compiles every kernel for each architecture, and reports its registers and spills.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from benchmarks.harness.gpu_inductor import Counts, counting_backend
from benchmarks.harness.output import ABSENT, command_line, progress, publish, ratio, table
from benchmarks.harness.step import Step
from benchmarks.workloads import SUITES, Workload, select
from dynabackend.backend import backend
from dynabackend.graph.graph import tensors_in
from dynabackend.pipeline import Compilation
from dynabackend.planning.plan import Launch
from dynabackend.targets.gpu import TritonKernel
from dynabackend_codegen.gpu.target import GpuKernel

COUNTED_TARGET = "cuda:90"
TARGETS = ("cuda:80", "cuda:90", "cuda:100", "hip:gfx942")


@dataclass(frozen=True)
class Resources:
    functions: int
    most_registers: int
    spilling: list[str]


def run_once(workload: Workload, compiler: Callable[..., Any]) -> None:
    torch.compiler.reset()
    compile = lambda fn: torch.compile(fn, backend=compiler, dynamic=False)
    with torch.set_grad_enabled(workload.trains):
        Step(workload.build(), workload.trains, compile).results()


def compilations_of(workload: Workload, target: str) -> list[Compilation]:
    found: list[Compilation] = []
    options = {"strict": True, "target": target, "dry_run": True}
    run_once(workload, lambda *graph: backend(*graph, options=options, observer=found.append))
    return found


def gpu_kernels(compilations: Sequence[Compilation]) -> dict[Launch, GpuKernel]:
    return {
        launch: compiled.kernel
        for compilation in compilations
        for launch, compiled in compilation.kernels.items()
        if isinstance(compiled, TritonKernel)
    }


def elements(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many a tensor has in memory: broadcast dimensions do not count."""
    return math.prod(n for n, step in zip(shape, strides, strict=True) if step)


def our_counts(compilations: Sequence[Compilation]) -> Counts:
    counts = Counts()
    for launch, kernel in gpu_kernels(compilations).items():
        counts.launches += kernel.launch_count
        lengths = [elements(tensor.shape, tensor.strides) for tensor in launch.tensors]
        counts.bytes += kernel.bytes_moved(launch.sizes, lengths)
    for compilation in compilations:
        for call in compilation.plan.graph.calls:
            operands = tensors_in((call.args, call.kwargs, call.result))
            counts.launches += 1
            counts.bytes += sum(elements(t.shape, t.strides) * t.dtype.itemsize for t in operands)
    return counts


def inductor_counts(workload: Workload) -> Counts:
    counts = Counts()
    run_once(workload, counting_backend(counts))
    return counts


def resources(compilations: Sequence[Compilation]) -> Resources:
    kernels = dict.fromkeys(gpu_kernels(compilations).values())
    binaries = [binary for kernel in kernels for binary in kernel.compile_ahead_of_time()]
    registers = max((binary.registers for binary in binaries), default=0)
    return Resources(len(binaries), registers, [b.name for b in binaries if b.spilled_bytes])


def megabytes(count: int) -> str:
    return f"{count / 1e6:.3f}"


def main() -> int:
    parser = command_line("benchmarks.gpu_counts", __doc__, "gpu-counts")
    parser.add_argument("names", nargs="*", default=SUITES, help="workloads or suites")
    parser.add_argument(
        "--targets",
        nargs="*",
        default=TARGETS,
        help=f"to compile for (default: {' '.join(TARGETS)})",
    )
    options = parser.parse_args()
    try:
        workloads = select(options.names)
    except ValueError as unknown:
        parser.error(str(unknown))

    counted, compiled, data = [], [], {}
    for workload in workloads:
        progress(workload.name)
        plans = {t: compilations_of(workload, t) for t in {COUNTED_TARGET, *options.targets}}
        ours, theirs = our_counts(plans[COUNTED_TARGET]), inductor_counts(workload)
        used = {target: resources(plans[target]) for target in options.targets}
        launches = map(str, (ours.launches, theirs.launches))
        moved = [megabytes(ours.bytes), megabytes(theirs.bytes), ratio(theirs.bytes / ours.bytes)]
        counted.append([workload.name, *launches, *moved])
        cells = (f"{r.most_registers}, {len(r.spilling) or ABSENT}" for r in used.values())
        compiled.append([workload.name, *cells])
        data[workload.name] = {"dynabackend": asdict(ours), "inductor": asdict(theirs)}
        data[workload.name] |= {target: asdict(each) for target, each in used.items()}

    header = ["workload", "launches", "Inductor's", "MB moved", "Inductor's", "Inductor / ours"]
    sections = [
        f"Static counts for {COUNTED_TARGET}; nothing ran on a GPU.",
        table(header, counted),
    ]
    if options.targets:
        sections.append("The most registers per thread, and how many Triton functions spill:")
        sections.append(table(["workload", *options.targets], compiled))
    publish(options.output, "GPU launches and traffic", sections, {"workloads": data})
    return 0


if __name__ == "__main__":
    sys.exit(main())
