"""Static counts for the GPU target beside Inductor's. It needs no GPU, and times nothing.

Both sides' kernels are compiled for an H100 and their machine code is compared.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch

from benchmarks.harness.gpu_inductor import Counts, compile_kernel, counting_backend
from benchmarks.harness.machine_code import MachineCode
from benchmarks.harness.output import command_line, progress, publish, table
from benchmarks.harness.step import Step
from benchmarks.workloads import Workload, select
from dynabackend.backend import backend
from dynabackend.graph.graph import tensors_in
from dynabackend.graph.values import Tensor
from dynabackend.pipeline import Compilation
from dynabackend.planning.plan import Launch
from dynabackend.targets.gpu import TritonKernel
from dynabackend_codegen.gpu.ahead_of_time import binary_of
from dynabackend_codegen.gpu.arch import GpuArch
from dynabackend_codegen.gpu.target import GpuKernel

COUNTED_TARGET = "cuda:90"
SUITES = ("elementwise", "reduction", "outer", "training", "streaming", "streaming_training")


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


def elements(tensor: Tensor) -> int:
    """How many a tensor has in memory: broadcast dimensions do not count."""
    sizes = (n for n, step in zip(tensor.shape, tensor.strides, strict=True) if step != 0)
    return math.prod(map(tensor.env.estimate, sizes))


def our_counts(compilations: Sequence[Compilation]) -> Counts:
    counts = Counts()
    kernels = gpu_kernels(compilations)
    for plan in (each.plan for each in compilations):
        for step, runs in plan.runs.items():
            if isinstance(step, Launch):
                kernel, sizes = kernels[step], [*map(plan.graph.env.estimate, step.sizes)]
                lengths = [elements(tensor) for tensor in step.tensors]
                counts.launches += runs * kernel.launch_count
                counts.bytes += runs * kernel.bytes_moved(sizes, lengths)
            else:
                operands = tensors_in((step.args, step.result))
                counts.launches += runs
                counts.bytes += runs * sum(elements(x) * x.dtype.itemsize for x in operands)
    return counts


def inductor_counts(workload: Workload) -> Counts:
    counts = Counts()
    run_once(workload, counting_backend(counts))
    return counts


def our_code(compilations: Sequence[Compilation]) -> MachineCode:
    kernels = dict.fromkeys(gpu_kernels(compilations).values())
    return MachineCode.of([each for kernel in kernels for each in kernel.compile_ahead_of_time()])


def inductor_code(counts: Counts) -> MachineCode:
    arch, compiled = (
        GpuArch.parse(COUNTED_TARGET),
        map(compile_kernel, dict.fromkeys(counts.sources)),
    )
    return MachineCode.of([binary_of(each, arch) for each in compiled])


def cells(counts: Counts, code: MachineCode) -> list[object]:
    used = code.registers, code.spilled_bytes, -(-code.shared_bytes // 1024)
    return [
        counts.launches,
        megabytes(counts.bytes),
        *used,
        code.load_bits,
        code.matrix_instructions,
    ]


def megabytes(count: int) -> str:
    return f"{count / 1e6:.3f}"


def main() -> int:
    parser = command_line("benchmarks.gpu_counts", __doc__, "gpu-counts")
    parser.add_argument("names", nargs="*", default=SUITES, help="workloads or suites")
    options = parser.parse_args()
    try:
        workloads = select(options.names)
    except ValueError as unknown:
        parser.error(str(unknown))

    counted, data = [], {}
    for workload in workloads:
        progress(workload.name)
        plans, theirs = compilations_of(workload, COUNTED_TARGET), inductor_counts(workload)
        sides = {
            "dynabackend": (our_counts(plans), our_code(plans)),
            "inductor": (theirs, inductor_code(theirs)),
        }
        pairs = zip(*(cells(*side) for side in sides.values()), strict=True)
        counted.append([workload.name, *(f"{left} / {right}" for left, right in pairs)])
        data[workload.name] = {
            name: {"launches": counts.launches, "bytes": counts.bytes, **asdict(code)}
            for name, (counts, code) in sides.items()
        }

    header = ["workload", "launches", "MB moved", "registers", "spilled bytes", "shared KiB"]
    sections = [
        f"Static counts for {COUNTED_TARGET}, as ours / Inductor's; nothing ran on a GPU.",
        table([*header, "load bits", "MMA"], counted),
    ]
    publish(options.output, "GPU launches and traffic", sections, {"workloads": data})
    return 0


if __name__ == "__main__":
    sys.exit(main())
