"""Compiles the GPU workloads at full size for each card, and shows what their kernels use.

It needs no GPU and times nothing. It exits with 1 if a kernel fails to compile or exceeds its card.
"""

import copy
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx

from benchmarks.gpu.workloads import GpuWorkload, select
from benchmarks.gpu_counts import gpu_kernels, our_counts
from benchmarks.harness.output import command_line, progress, publish, table
from benchmarks.harness.race import describe
from dynabackend.autodiff.partition import partition
from dynabackend.capture.tracing import trace
from dynabackend.graph.graph import Node, Route, tensors_in
from dynabackend.importing.importer import FIRST_SAVED
from dynabackend.options import Options
from dynabackend.pipeline import Compilation, Pipeline
from dynabackend.planning.costs import nbytes
from dynabackend.report.meta_tensors import dispatching_as_on_a_gpu
from dynabackend.runtime.aten_graph import TracedGraph
from dynabackend_codegen.gpu.arch import GpuArch

CARDS = tuple(f"cuda:{capability}" for capability in (75, 80, 86, 89, 90, 100, 120))


@dataclass
class Usage:
    """What a forward and a backward pass take on one card."""

    launches: int = 0  # with calls of ATen
    registers: int = 0  # this and the next three are the most of any kernel
    spilled_bytes: int = 0
    shared_bytes: int = 0
    largest_bytes: int = 0  # of a tensor, or of a kernel's scratch memory
    fallbacks: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def plans_of(workload: GpuWorkload, cards: Sequence[str]) -> dict[str, list[Compilation]]:
    """Trace the workload once, on meta tensors, and partition and plan it for each card."""
    plans: dict[str, list[Compilation]] = {card: [] for card in cards}
    pipelines = [
        Pipeline(Options(strict=True, dry_run=True, target=card), found.append)
        for card, found in plans.items()
    ]

    def plan(pipeline: Pipeline, module: fx.GraphModule, role: str) -> None:
        examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        pipeline.variants(TracedGraph(role, (), _copied(module), examples)).first()

    def plan_joint(joint: fx.GraphModule, results: int) -> tuple[fx.GraphModule, fx.GraphModule]:
        for pipeline in pipelines:
            forward, backward = partition(_copied(joint), results, pipeline._analyse_joint)
            forward.graph.output_node().meta[FIRST_SAVED] = results
            plan(pipeline, forward, "forward")
            plan(pipeline, backward, "backward")
        return forward, backward

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        inference = trace(module, examples, plan_joint, freezes=False).graphs.get("inference")
        for pipeline in pipelines if inference else ():
            plan(pipeline, inference.module, "inference")
        return module.forward

    torch.compiler.reset()
    fn, args = workload.build("meta")
    with torch.set_grad_enabled(workload.trains), dispatching_as_on_a_gpu():
        torch.compile(fn, backend=backend, dynamic=False)(*args)
    return plans


def _copied(module: fx.GraphModule) -> fx.GraphModule:
    graph = copy.deepcopy(module.graph)
    graph.output_node().meta = dict(module.graph.output_node().meta)
    return fx.GraphModule(module, graph)


def largest_bytes(compilations: Sequence[Compilation]) -> int:
    """Return the size of the largest tensor, or of a kernel's scratch memory."""
    sizes = [0]
    for each in compilations:
        plan, size = each.plan, each.plan.graph.env.estimate
        calls = [step for step in plan.runs if isinstance(step, Node)] + plan.graph.calls
        tensors = tensors_in([[x.tensors for x in plan.launches], [x.result for x in calls]])
        sizes += [nbytes(x.base) for x in tensors]
        sizes += [k.scratch_bytes([*map(size, x.sizes)]) for x, k in each.kernels.items()]
    return int(max(sizes))


def usage_of(compilations: Sequence[Compilation], card: str) -> Usage:
    calls = [call for each in compilations for call in each.plan.graph.calls]
    kernels, usage = gpu_kernels(compilations), Usage()
    usage.launches = our_counts(compilations).launches
    usage.fallbacks = sorted({call.op_name for call in calls if call.route is Route.FALLBACK})
    usage.largest_bytes = largest_bytes(compilations)
    for kernel in dict.fromkeys(kernels.values()):
        try:
            binaries = kernel.compile_ahead_of_time()
        except Exception as failure:  # Triton can fail in any way; the other kernels still count
            traceback.print_exc()
            usage.failures.append(f"{kernel.name}: {describe(failure)}")
            continue
        for binary in binaries:
            usage.registers = max(usage.registers, binary.registers)
            usage.spilled_bytes = max(usage.spilled_bytes, binary.spilled_bytes)
            usage.shared_bytes = max(usage.shared_bytes, binary.shared_bytes)
            if lacking := binary.lacks_on(GpuArch.parse(card)):
                usage.failures.append(f"{binary.name} needs more {lacking} than the card has")
    return usage


def usages_of(workload: GpuWorkload, cards: Sequence[str]) -> dict[str, Usage]:
    try:
        plans = plans_of(workload, cards)
    except Exception as failure:  # the other workloads still count
        traceback.print_exc()
        return {card: Usage(failures=[describe(failure)]) for card in cards}
    return {card: usage_of(plan, card) for card, plan in plans.items()}


def sections(found: dict[str, dict[str, Usage]], earlier: dict[str, Any]) -> list[str]:
    rows, notes = [], []
    for name, usages in found.items():
        for card, usage in usages.items():
            used = usage.launches, usage.registers, usage.spilled_bytes
            sizes = -(-usage.shared_bytes // 2**10), -(-usage.largest_bytes // 2**20)
            rows.append([name, card, *map(str, used + sizes), ", ".join(usage.fallbacks)])
            notes += [f"- {name}, {card}: {failure}" for failure in usage.failures]
            before = earlier.get(name, {}).get(card, asdict(usage))
            for key in ("launches", "spilled_bytes"):
                if (now := getattr(usage, key)) > before[key]:
                    notes.append(f"- {name}, {card}: {key} rose from {before[key]} to {now}")
    header = ["workload", "card", "launches", "registers", "spilled bytes", "shared KiB"]
    return [
        "Static counts; nothing ran on a GPU. Launches include calls of ATen.",
        table([*header, "largest tensor, MiB", "fallbacks"], rows),
        "\n".join(notes) or "Every kernel fits its card.",
    ]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command_line("benchmarks.gpu.resources", __doc__, "gpu-resources")
    add = parser.add_argument
    add("names", nargs="*", help="workloads or suites (default: all)")
    add("--cards", nargs="+", default=CARDS, help=f"default: {' '.join(CARDS)}")
    add("--against", type=Path, metavar="JSON", help="list launches and spills gained since a run")
    options = parser.parse_args(arguments)
    try:
        workloads, cards = select(options.names), [str(GpuArch.parse(x)) for x in options.cards]
        earlier = json.loads(options.against.read_text())["workloads"] if options.against else {}
    except (OSError, ValueError) as error:
        parser.error(str(error))

    found: dict[str, dict[str, Usage]] = {}
    for number, workload in enumerate(workloads, 1):
        progress(f"[{number}/{len(workloads)}] {workload.name}")
        found[workload.name] = usages_of(workload, cards)
        data = {name: {c: asdict(x) for c, x in each.items()} for name, each in found.items()}
        report = sections(found, earlier), {"workloads": data}
        publish(options.output, "Resources on each GPU", *report, quiet=number < len(workloads))
    return int(any(usage.failures for each in found.values() for usage in each.values()))


if __name__ == "__main__":
    sys.exit(main())
