"""Turns a compilation into the plain values that a report shows."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from dynabackend.graph.graph import Node, Route, leaves, tensors_in
from dynabackend.graph.source_lines import source_lines
from dynabackend.graph.traced import by_name
from dynabackend.graph.values import Opaque, Tensor
from dynabackend.options import Options
from dynabackend.pipeline import Compilation
from dynabackend.planning.capturing import plan_capture
from dynabackend.planning.decision import Choice, Decision
from dynabackend.planning.plan import Launch
from dynabackend.report import advice, findings, traffic
from dynabackend.report.findings import Call, Cause, GraphReport, Input, Kernel, Step
from dynabackend.report.labels import label_of
from dynabackend.report.matrices import Matrices
from dynabackend.shapes.env import Scalar
from dynabackend.targets.selection import targets_for
from dynabackend.targets.target import CompiledKernel, Target
from dynabackend.torch_api.ops import schema_of
from dynabackend_codegen.ir.printing import format_kernel

_MOST_OPS_IN_A_NAME = 3
_TARGET_OF_LANGUAGE = {"llvm": "cpu", "triton": "cuda:90"}


@dataclass
class Origin:
    """Holds what Dynamo and AOTAutograd know of a graph and a `Compilation` does not record."""

    function: str
    options: Options
    none_arguments: list[str]
    input_names: Mapping[str, str]  # the user's name for each placeholder of the ATen graph
    state: set[str]  # those of the user's names that are parameters or buffers
    crossing: Cause | None = None  # why its results leave it, unless they are the program's own
    result_count: int | None = None  # a forward graph's later outputs are saved for backward


def describe(
    compilation: Compilation, origin: Origin, names: dict[Any, str], matrices: Matrices
) -> GraphReport:
    """Return the report on one compilation.

    `names` holds the names of the kernels seen so far, and gains those of new ones.
    """
    plan, role = compilation.plan, compilation.role
    graph = plan.graph
    outputs = graph.outputs[: origin.result_count] if role == "forward" else graph.outputs
    results = {tensor.base for tensor in tensors_in(outputs)}
    saved = {tensor.base for tensor in tensors_in(graph.outputs)} - results
    reasons = {**plan.reasons, **dict.fromkeys(saved, "it is saved for backward")}
    reasons |= dict.fromkeys(plan.destinations.values(), "it is an input, updated in place")

    inputs = []
    writers: dict[Any, Step | Input] = {}
    for placeholder, value in zip(graph.input_names, graph.inputs, strict=True):
        name = origin.input_names.get(placeholder, placeholder)
        is_state = "tangent" not in name if role == "backward" else name in origin.state
        inputs.append(Input(name, _type(value), is_state))
        if isinstance(value, Tensor):
            writers[value] = inputs[-1]
    state = {value for value, item in writers.items() if isinstance(item, Input) and item.is_state}

    steps: list[Step] = []
    routed: dict[object, float | None] = {each.subject: each.seconds for each in plan.decisions}
    for item, runs in plan.runs.items():
        if isinstance(item, Launch):
            steps.append(_kernel(item, compilation, origin.options, reasons, names))
        else:
            steps.append(_call(item))
        seconds = routed.get(item) or traffic.predicted_seconds(item, compilation)
        steps[-1].predicted = runs * seconds
        sources = (writers[x] for x in traffic.operands_of(item) if x in writers)
        steps[-1].reads = list(dict.fromkeys(sources))
        writers |= dict.fromkeys(traffic.results_of(item), steps[-1])

    scratch = sum(step.scratch_bytes for step in steps if isinstance(step, Kernel))
    tiled = (each.subject for each in plan.decisions if each.choice is Choice.GEMM)
    notable = sorted(filter(_is_notable, plan.decisions), key=lambda each: each.subject.serial)
    crossing = origin.crossing if role != "backward" else None
    return GraphReport(
        origin.function,
        role,
        inputs=inputs,
        symbols={str(symbol): graph.env.hints[symbol] for symbol in compilation.inputs.sources},
        none_arguments=origin.none_arguments if role != "backward" else [],
        none_operands=[text for node in graph.nodes if (text := _none_operands(node))],
        steps=steps,
        matrices=matrices.stored_by(compilation, results, state, crossing),
        tiled_products=[_call(x, findings.TILED_KERNEL) for x in tiled if isinstance(x, Node)],
        decisions=[*map(_decision, notable)],
        trials=compilation.trials,
        bytes_moved=traffic.moved_by_plan(plan),
        eager_bytes_moved=traffic.moved_by_eager(graph),
        temporary_bytes=traffic.temporary_bytes(plan, results) + scratch,
        cuda_graph=_cuda_graph(plan_capture(plan, role, origin.options)),
    )


def _cuda_graph(capture: object) -> str:
    if isinstance(capture, str):
        return f"not captured, because {capture}"
    return "captured at the second call" if capture else ""


def _kernel(
    launch: Launch,
    compilation: Compilation,
    options: Options,
    reasons: Mapping[Tensor, str],
    names: dict[Any, str],
) -> Kernel:
    kernel, compiled, buffers = launch.kernel, compilation.kernels[launch], []
    for buffer, tensor in zip(kernel.buffers, launch.tensors, strict=True):
        reason = reasons.get(tensor, "a later kernel reads it") if buffer in kernel.written else ""
        buffers.append(findings.Buffer(buffer.name, str(tensor.type), reason))
    words = [op.strip("_") for op in launch.ops[:_MOST_OPS_IN_A_NAME]] or ["copy"]
    key = (launch.fingerprint, tuple(launch.ops), tuple(buffers))
    return Kernel(
        names.setdefault(key, f"{'_'.join(words)}_{len(names)}"),
        launch.ops,
        format_kernel(kernel),
        tuple(buffers),
        {str(ours): str(size) for ours, size in zip(kernel.sizes, launch.sizes, strict=True)},
        traffic.moved_by_kernel(launch),
        compiled.scratch_bytes([*traffic.sizes_of(launch).values()]),
        functools.partial(_generate, launch, compiled, compilation.targets[launch], options),
        label=label_of(launch),
        lines=source_lines(launch.nodes),
    )


def _generate(
    launch: Launch, compiled: CompiledKernel, target: Target, options: Options, language: str | None
) -> str:
    if language is None or language == target.language:
        return compiled.source
    settings = replace(options, target=_TARGET_OF_LANGUAGE[language], dry_run=True, mode="default")
    other = targets_for(settings)(torch.device("cpu"))
    assert other is not None
    return other.compile(launch).source


def _call(node: Node, route: str = findings.ATEN) -> Call:
    shared: dict[str, Any] = {"label": label_of(node), "lines": source_lines([node])}
    if node.route is Route.LIBRARY or route == findings.TILED_KERNEL:
        return Call(node.op_name, _operands(node), route, **shared)
    name, way_out = replace(node, op=advice.called_op(node)).op_name, advice.for_fallback(node)
    return findings.Fallback(name, _operands(node), route, node.reason, way_out, **shared)


def _decision(decision: Decision) -> findings.DecisionReport:
    subject, choice = decision.subject, str(decision.choice)
    if isinstance(subject, Node):
        node, name = subject, f"{subject.op_name} of {_operands(subject)}"
    else:
        node, name = subject.origin, f"{subject.type} from {subject.origin.op_name}"
    rejected = {str(other): why for other, why in decision.rejected.items()}
    lines = source_lines([node])
    return findings.DecisionReport(name, choice, decision.seconds, decision.reason, rejected, lines)


def _is_notable(decision: Decision) -> bool:
    """Leave out the many tensors that are plainly inlined, or that must plainly be stored."""
    has_rival = any(isinstance(cost, float) for cost in decision.rejected.values())
    if decision.choice is Choice.INLINE:
        return isinstance(decision.rejected.get(Choice.STORE), str)
    return has_rival or decision.choice is not Choice.STORE


def _type(value: Any) -> str:
    if isinstance(value, Tensor):
        return str(value.type)
    if isinstance(value, Scalar):
        return value.kind.__name__
    return "opaque" if isinstance(value, Opaque) else str(value)


def _operands(node: Node) -> str:
    return ", ".join(map(_type, tensors_in((node.args, node.kwargs))))


def _none_operands(node: Node) -> str:
    """Name the optional operands that a lowered op was given as None, as in "clamp(min)"."""
    if node.route is not Route.LOWERED or not hasattr(node.op, "overloadpacket"):
        return ""
    given = by_name(node.op, node.args, node.kwargs)
    kinds = {each.name: str(each.type) for each in schema_of(node.op).arguments}
    operands = (name for name, kind in kinds.items() if "Tensor" in kind or "number" in kind)
    absent = [name for name in operands if any(x is None for x in leaves(given[name]))]
    return f"{node.op.overloadpacket.__name__}({', '.join(absent)})" if absent else ""
