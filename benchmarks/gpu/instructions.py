"""Counts the instructions in the loops of our kernels, beside those of kernels written by hand.

It compiles for an H100, needs no GPU, and times nothing.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.gpu import by_hand
from benchmarks.gpu.resources import largest_bytes, plans_of
from benchmarks.gpu.workloads import GpuWorkload, select
from benchmarks.gpu_counts import gpu_kernels, our_counts
from benchmarks.harness import sass
from benchmarks.harness.output import ABSENT, command_line, progress, publish, table
from dynabackend_codegen.gpu.ahead_of_time import Binary, binary_of
from dynabackend_codegen.gpu.arch import GpuArch
from dynabackend_codegen.gpu.schedule.extents import SizeClass
from dynabackend_codegen.gpu.schedule.hoisting import work_of
from dynabackend_codegen.gpu.schedule.stages import Stage
from dynabackend_codegen.ir.expr import Reduce, Scan

CARD = "cuda:90"
USUAL = (
    *("attention", "linear_cross_entropy_step", "contrastive_loss_step", "gaussian_matvec"),
    *("nbody", "sinkhorn_step", "nearest_neighbours", "softmax_long", "cross_entropy_step"),
    "long_cumsum",
)
_MINOR = 16  # a kernel with this many times less work than the busiest is left out of the loops
_TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64"}


@dataclass(frozen=True)
class Loops:
    """The loops of one kernel, without those that only take masked blocks."""

    programs: int
    instructions: list[float]  # in each loop, for each score, pair or element
    shuffles: int
    products: int = 0

    @staticmethod
    def of(binary: Binary, programs: int, step: int, has_edge: bool, products: int = 0) -> "Loops":
        loops = sass.loops_of(binary)
        loops = loops[len(loops) // 2 :] if has_edge else loops
        counts = [loop.total() * binary.threads / step for loop in loops]
        return Loops(programs, counts, sum(sass.count(x, "SHFL") for x in loops), products)


@dataclass(frozen=True)
class Counts:
    launches: int  # with calls of ATen
    largest_bytes: int  # of a tensor, or of a kernel's scratch memory
    spilled_bytes: int
    serialised: int  # the kernels in which each matrix instruction waits for the last
    ours: list[Loops]
    by_hand: list[Loops]


def counts_of(workload: GpuWorkload) -> Counts:
    plans = plans_of(workload, [CARD])[CARD]
    binaries, sizes = {}, {}
    for kernel in gpu_kernels(plans).values():
        firsts = [stages[0] for stages in kernel.schedule.launches]
        binaries |= zip(firsts, kernel.compile_ahead_of_time(), strict=True)
        sizes |= dict.fromkeys(firsts, SizeClass(kernel.kernel.hints))
    work = {stage: work_of(stage.nest.stores, sizes[stage]) for stage in binaries}
    busy = [stage for stage in binaries if work[stage] * _MINOR >= max(work.values())]
    # The assembler unrolls the loop over a scan's totals, whose count would then mean nothing.
    busy = [stage for stage in busy if any(isinstance(x, Scan) for x in stage.nodes)] or busy
    return Counts(
        our_counts(plans).launches,
        largest_bytes(plans),
        max(binary.spilled_bytes for binary in binaries.values()),
        sum(map(sass.has_serialised_products, binaries.values())),
        [_our_loops(stage, binaries[stage], sizes[stage]) for stage in busy],
        _loops_by_hand(workload),
    )


def _our_loops(stage: Stage, binary: Binary, sizes: SizeClass) -> Loops:
    longest = sorted(stage.axes(stage.mappings), key=sizes.ceiling)[-2:]
    # A short axis beside a single loop is outside it, as the totals of a scan's chunks are.
    sums = [x for x in stage.nest.nodes if isinstance(x, Reduce)]
    is_pair = any({*longest} <= {*x.free, *x.over} for x in sums)
    step = math.prod(stage.mappings[var].block for var in (longest if is_pair else longest[-1:]))
    programs = stage.programs({str(count): n for count, n in sizes.ceilings.items()})
    products = sum(map(stage.is_matrix_product, sums))
    loops = Loops.of(binary, programs, step, stage.interior is not None, products)
    is_nested = len(stage.loops(stage.axes(stage.mappings))) > 1  # then steps differ in size
    return replace(loops, instructions=[]) if is_nested else loops


def _loops_by_hand(workload: GpuWorkload) -> list[Loops]:
    launches: list[by_hand.Launch] = []
    if baseline := getattr(by_hand, workload.name, None):
        baseline(*workload.build("meta")[1], run=launches.append)
    distinct = {launch.kernel: launch for launch in launches if launch.step}.values()
    return [Loops.of(_compiled(x), x.programs, x.step, x.has_edge) for x in distinct]


def _compiled(launch: by_hand.Launch) -> Binary:
    named = dict(zip(launch.kernel.arg_names, launch.args, strict=True))
    constants = {name: x for name, x in named.items() if not isinstance(x, torch.Tensor)}
    signature = {n: "constexpr" if n in constants else _TYPES[x.dtype] for n, x in named.items()}
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(named) - len(constants))}
    source, arch = ASTSource(launch.kernel, signature, constants, aligned), GpuArch.parse(CARD)
    target = GPUTarget(arch.backend, int(arch.name), arch.warp_size)
    options = {"num_warps": launch.warps, "enable_fp_fusion": False}
    return binary_of(triton.compile(source, target=target, options=options), arch)


def _instructions(kernels: Sequence[Loops]) -> str:
    each = (" + ".join(f"{n:.1f}" for n in x.instructions) for x in kernels if x.instructions)
    return ", ".join(each) or ABSENT


def sections(found: dict[str, Counts]) -> list[str]:
    header = ["workload", "launches", "MiB", "programs", "products", "spilled bytes", "serialised"]
    rows = [
        [
            name,
            *map(str, (x.launches, -(-x.largest_bytes // 2**20))),
            str(min(each.programs for each in x.ours)),
            ", ".join(str(each.products) for each in x.ours if each.products) or ABSENT,
            *map(str, (x.spilled_bytes, x.serialised, sum(each.shuffles for each in x.ours))),
            *map(_instructions, (x.ours, x.by_hand)),
        ]
        for name, x in found.items()
    ]
    return [
        f"Static counts for {CARD} with Triton {triton.__version__}; nothing ran on a GPU.",
        table([*header, "shuffles", "instructions", "by hand"], rows),
    ]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command_line("benchmarks.gpu.instructions", __doc__, "gpu-instructions")
    parser.add_argument(
        "names", nargs="*", help=f"workloads or suites (default: {' '.join(USUAL)})"
    )
    options = parser.parse_args(arguments)
    try:
        workloads = select(options.names or USUAL)
    except ValueError as error:
        parser.error(str(error))
    found: dict[str, Counts] = {}
    for number, workload in enumerate(workloads, 1):
        progress(f"[{number}/{len(workloads)}] {workload.name}")
        found[workload.name] = counts_of(workload)
    data = {"workloads": {name: asdict(counts) for name, counts in found.items()}}
    publish(options.output, "Instructions in loops", sections(found), data)
    return 0


if __name__ == "__main__":
    sys.exit(main())
