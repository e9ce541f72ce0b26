"""Turns a compilation into the plain values that a report shows."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from dynabackend.graph.graph import Node, Route, leaves, tensors_in
from dynabackend.graph.source_lines import source_lines
from dynabackend.graph.values import Opaque, Tensor
from dynabackend.options import Options
from dynabackend.pipeline import Compilation
from dynabackend.planning.capturing import plan_capture
from dynabackend.planning.decision import Choice, Decision
from dynabackend.planning.plan import Launch, Plan
from dynabackend.report import advice, traffic
from dynabackend.report.findings import (
    ATEN,
    TILED_KERNEL,
    Buffer,
    Cause,
    DecisionReport,
    Fallback,
    GraphReport,
    Input,
    Kernel,
    LibraryCall,
    Step,
)
from dynabackend.report.labels import label_of
from dynabackend.report.matrices import Matrices
from dynabackend.report.prediction import predicted_seconds
from dynabackend.shapes.env import Scalar
from dynabackend.targets.selection import targets_for
from dynabackend.targets.target import CompiledKernel, Target
from dynabackend.torch_api.ops import schema_of
from dynabackend_codegen.ir.printing import fingerprint, format_kernel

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


def shown_steps(plan: Plan) -> list[Launch | Node]:
    """Return the steps of a plan that its report has, in the same order."""
    return [
        step
        for step in plan.steps
        if isinstance(step, Launch) or (isinstance(step, Node) and step.route is not Route.PYTHON)
    ]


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

    reads: dict[Step, list[Step | Input]] = {}
    for item in shown_steps(plan):
        step: Step
        if isinstance(item, Launch):
            step = _kernel(item, compilation, origin.options, reasons, names)
            operands, written = item.tensors, item.written
        else:
            step = _call(item)
            operands, written = tensors_in((item.args, item.kwargs)), tensors_in(item.result)
        reads[step] = list(dict.fromkeys(writers[t.base] for t in operands if t.base in writers))
        writers |= dict.fromkeys(written, step)

    scratch = sum(step.scratch_bytes for step in reads if isinstance(step, Kernel))
    items, predicted = (
        dict(zip(reads, shown_steps(plan), strict=True)),
        predicted_seconds(compilation),
    )
    crossing = origin.crossing if role != "backward" else None
    return GraphReport(
        origin.function,
        role,
        inputs=inputs,
        symbols={str(symbol): graph.env.hints[symbol] for symbol in compilation.inputs.sources},
        none_arguments=origin.none_arguments if role != "backward" else [],
        none_operands=[text for node in graph.nodes if (text := _none_operands(node))],
        steps=list(reads),
        reads=reads,
        labels={step: label_of(item) for step, item in items.items()},
        predicted={step: predicted.get(item, 0.0) for step, item in items.items()},
        matrices=matrices.stored_by(compilation, results, state, crossing),
        tiled_products=[
            LibraryCall(node.op_name, TILED_KERNEL, _operands(node), source_lines([node]))
            for node in (each.subject for each in plan.decisions if each.choice is Choice.GEMM)
            if isinstance(node, Node)
        ],
        decisions=[
            *map(
                _decision,
                sorted(filter(_is_notable, plan.decisions), key=lambda d: d.subject.serial),
            )
        ],
        trials=compilation.trials,
        bytes_moved=traffic.moved_by_plan(plan),
        eager_bytes_moved=traffic.moved_by_eager(graph),
        temporary_bytes=traffic.temporary_bytes(plan, results) + scratch,
        seconds=dict(compilation.seconds),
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
    kernel, buffers = launch.kernel, []
    for buffer, tensor in zip(kernel.buffers, launch.tensors, strict=True):
        reason = reasons.get(tensor, "a later kernel reads it") if buffer in kernel.written else ""
        buffers.append(Buffer(buffer.name, str(tensor.type), reason, advice.for_boundary(reason)))
    words = [op.strip("_") for op in launch.ops[:_MOST_OPS_IN_A_NAME]] or ["copy"]
    key = (fingerprint(kernel), tuple(launch.ops), tuple(buffers))
    env, compiled = compilation.plan.graph.env, compilation.kernels[launch]
    return Kernel(
        names.setdefault(key, f"{'_'.join(words)}_{len(names)}"),
        launch.ops,
        format_kernel(kernel),
        tuple(buffers),
        {str(ours): str(size) for ours, size in zip(kernel.sizes, launch.sizes, strict=True)},
        source_lines(launch.nodes),
        traffic.moved_by_kernel(launch, env),
        compiled.scratch_bytes([env.estimate(size) for size in launch.sizes]),
        functools.partial(_generate, launch, compiled, compilation.targets[launch], options),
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


def _call(node: Node) -> LibraryCall | Fallback:
    operands, lines = _operands(node), source_lines([node])
    if node.route is Route.LIBRARY:
        return LibraryCall(node.op_name, ATEN, operands, lines)
    name = replace(node, op=advice.called_op(node)).op_name
    return Fallback(name, node.reason, advice.for_fallback(node), operands, lines)


def _decision(decision: Decision) -> DecisionReport:
    subject = decision.subject
    if isinstance(subject, Node):
        node, name = subject, f"{subject.op_name} of {_operands(subject)}"
    else:
        node, name = subject.origin, f"{subject.type} from {subject.origin.op_name}"
    rejected = {str(choice): why for choice, why in decision.rejected.items()}
    return DecisionReport(
        name,
        str(decision.choice),
        decision.seconds,
        decision.reason,
        rejected,
        source_lines([node]),
    )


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
    parameters = schema_of(node.op).arguments
    given = {p.name: value for p, value in zip(parameters, node.args, strict=False)} | node.kwargs
    absent = [
        parameter.name
        for parameter in parameters
        if ("Tensor" in str(parameter.type) or "number" in str(parameter.type))
        and any(v is None for v in leaves(given.get(parameter.name, parameter.default_value)))
    ]
    return f"{node.op.overloadpacket.__name__}({', '.join(absent)})" if absent else ""
