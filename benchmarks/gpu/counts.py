"""What a workload's plan for an H100 launches and stores, and what its machine code holds."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.gpu import by_hand
from benchmarks.gpu.resources import plans_of
from benchmarks.gpu.workloads import GpuWorkload
from benchmarks.gpu_counts import elements, gpu_kernels, our_counts
from benchmarks.harness import sass
from dynabackend.graph.graph import tensors_in
from dynabackend.graph.values import Tensor
from dynabackend_codegen.gpu.ahead_of_time import Binary, binary_of
from dynabackend_codegen.gpu.arch import GpuArch
from dynabackend_codegen.gpu.schedule.extents import SizeClass, ceil_div
from dynabackend_codegen.gpu.schedule.stages import Stage
from dynabackend_codegen.gpu.target import GpuKernel
from dynabackend_codegen.ir.expr import loops_of

CARD = "cuda:90"
_MINOR = 16  # a kernel with this many times less work than the busiest is left out of the loops
_TERMS_OF_A_PRODUCT = 16  # that take as long as one of any other reduction
_WIDEST = 256  # a weight may be this many times the size of the logits that it makes
_TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64"}


@dataclass(frozen=True)
class Loops:
    """The loops of one kernel, without those that only take masked blocks."""

    instructions: list[float]  # in each loop, for each score, pair or element
    shuffles: int
    divisions: int  # those that check their operands' range

    @staticmethod
    def of(binary: Binary, step: int, has_edge: bool, most: int | None = None) -> "Loops":
        loops = sass.loops_of(binary)
        loops = loops[len(loops) // 2 * has_edge :][:most]
        counts = (sum(sass.count(x, opcode) for x in loops) for opcode in ("SHFL", "FCHK"))
        return Loops([loop.total() * binary.threads / step for loop in loops], *counts)


@dataclass(frozen=True, eq=False)
class Launch:
    role: str
    kernel: GpuKernel
    number: int  # among the kernel's launches

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.kernel.schedule.launches[self.number]

    @cached_property
    def sizes(self) -> dict[str, int]:
        hints = {str(symbol): size for symbol, size in self.kernel.kernel.hints.items()}
        return self.kernel.schedule.at_last_chunks(hints)

    @cached_property
    def programs(self) -> int:
        return eval(self.kernel.functions[self.number].grid, {}, self.sizes)

    @cached_property
    def products(self) -> int:
        return sum(sum(map(x.is_matrix_product, x.nest.reductions)) for x in self.stages)

    @cached_property
    def work(self) -> int:
        """The terms of its reductions and the elements that it stores, in one step of time."""
        symbols = (s for stage in self.stages for v in stage.mappings for s in _symbols(v.extent))
        points, work = SizeClass({s: self.sizes[s.name] for s in symbols}).estimator.points, 0
        for stage in self.stages:
            work += sum(points(store.over) for store in stage.nest.stores)
            for node in {node.picking(0) for node in stage.nest.reductions}:
                share = _TERMS_OF_A_PRODUCT if stage.is_matrix_product(node) else 1
                work += points(loops_of(node)) // share
        return work * (self.programs if self.stages[-1].time else 1)

    @cached_property
    def binary(self) -> Binary:
        return self.kernel.compile_ahead_of_time(self.number)[0]

    @cached_property
    def loops(self) -> Loops:
        stage = self.stages[0]
        axes, sizes = stage.axes(stage.mappings), SizeClass(self.kernel.kernel.hints)
        longest = sorted(axes, key=sizes.ceiling)[-2:]
        # A short axis beside a single loop is outside it, as the totals of a scan's chunks are.
        is_pair = any({*longest} <= loops_of(node) for node in stage.nest.reductions)
        step = math.prod(stage.mappings[var].block for var in longest[not is_pair :] or longest)
        # The assembler writes out the one masked block of a row that is stored.
        stored = {var for store in stage.nest.stores for var in store.over}
        has_edge = stage.interior is not None and stage.interior.var not in stored
        has_outer = len(stage.loops(axes)) > 1 and not self.products  # which loops over no pairs
        loops = Loops.of(self.binary, step, has_edge, 1 if has_outer else None)
        is_nested = len(set(stage.loops(stage.mappings)) - (stored - {*axes})) > 1
        return replace(loops, instructions=[]) if is_nested else loops  # steps differ in size


def _symbols(size: object) -> set:
    return getattr(size, "free_symbols", set())


class Counts:
    """Kernels are compiled only when something asks for their machine code."""

    def __init__(self, workload: GpuWorkload) -> None:
        self.workload, self.plans = workload, plans_of(workload, [CARD])[CARD]
        self.launches = [
            Launch(plan.role, kernel, number)
            for plan in self.plans
            for kernel in dict.fromkeys(gpu_kernels([plan]).values())
            for number in range(len(kernel.schedule.launches))
        ]

    def launch_count(self, *roles: str) -> int:
        """Count the launches and the calls of ATen, in some passes or in all."""
        return our_counts([x for x in self.plans if x.role in roles or not roles]).launches

    def products(self, role: str) -> list[int]:
        """Return the products of each kernel that has any. A call of ATen counts as one."""
        calls = [1 for plan in self.plans if plan.role == role for _ in plan.plan.graph.calls]
        return calls + [x.products for x in self.launches if x.role == role and x.products]

    @cached_property
    def stored(self) -> list[Tensor]:
        written = [launch.written for plan in self.plans for launch in plan.kernels]
        return tensors_in([written, [x.result for p in self.plans for x in p.plan.graph.calls]])

    @cached_property
    def reads(self) -> list[int]:
        """How often the forward pass reads each tensor that has a long row or many keys."""
        found: Counter[Tensor] = Counter()
        for step, kernel in gpu_kernels(self.plans[:1]).items():
            tensors = dict(zip(kernel.kernel.buffers, step.tensors, strict=True))
            for launch in (x for x in self.launches if x.kernel is kernel):
                text = kernel.functions[launch.number].text
                for buffer, tensor in tensors.items():
                    found[tensor] += _passes(launch, buffer.name, text)
        largest = max(map(elements, found))
        return [count for x, count in found.items() if elements(x) * _WIDEST > largest]

    @cached_property
    def busiest(self) -> list[Launch]:
        busy = [x for x in self.launches if x.work * _MINOR >= max(y.work for y in self.launches)]
        # The assembler unrolls the loop over a scan's totals, whose count would then mean nothing.
        tiled = [x for x in busy if x.products or x.stages[0].nest.scans]
        return tiled or busy

    @cached_property
    def by_hand(self) -> list[Loops]:
        launches: list[by_hand.Launch] = []
        if baseline := getattr(by_hand, self.workload.name, None):
            baseline(*self.workload.build("meta")[1], run=launches.append)
        distinct = {launch.kernel: launch for launch in launches if launch.step}.values()
        return [Loops.of(_compiled(x), x.step, x.has_edge) for x in distinct]


def _passes(launch: Launch, buffer: str, text: str) -> int:
    """Count the loops that load a buffer, times the programs that load the same elements."""
    loads = [(s, x) for s in launch.stages for x in s.nest.loads if x.buffer.name == buffer]
    if not loads:
        return 0
    stage, load = max(loads, key=lambda each: len(each[1].free))
    parts = {stage.mappings[var].part for var in load.free}
    sizes = SizeClass(launch.kernel.kernel.hints)
    others = (var for var in stage.grid if var not in load.free and var not in parts)
    repeats = math.prod(ceil_div(sizes.ceiling(var), stage.mappings[var].block) for var in others)
    count = len(re.findall(rf"tl\.load\(\s*{buffer}_ptr\b", text))
    return repeats * ceil_div(count, 2 if stage.interior else 1)


def _compiled(launch: by_hand.Launch) -> Binary:
    named = dict(zip(launch.kernel.arg_names, launch.args, strict=True))
    constants = {name: x for name, x in named.items() if not isinstance(x, torch.Tensor)}
    signature = {n: "constexpr" if n in constants else _TYPES[x.dtype] for n, x in named.items()}
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(named) - len(constants))}
    source, arch = ASTSource(launch.kernel, signature, constants, aligned), GpuArch.parse(CARD)
    target = GPUTarget(arch.backend, int(arch.name), arch.warp_size)
    options = {"num_warps": launch.warps, "enable_fp_fusion": False}
    return binary_of(triton.compile(source, target=target, options=options), arch)
