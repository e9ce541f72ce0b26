"""Traces one sample of each distinct call, all in one run of AOTAutograd."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import fx, is_tensor

from dynabackend.autodiff.joint import has_effect, is_size
from dynabackend.capture.nodes import tensors_of, value_of
from dynabackend.capture.repeats.calls import Call, type_of
from dynabackend.graph.graph import leaves
from dynabackend.graph.traced import empty_at
from dynabackend.importing.signature import expression
from dynabackend.ops.registry import DECOMPOSITIONS
from dynabackend.runtime.draws import is_draw
from dynabackend.torch_api import aot, core
from dynabackend.torch_api.floats import leaving_floats_alone
from dynabackend.torch_api.ops import HigherOrderOperator
from dynabackend.torch_api.wrappers import OutputType, from_tracing

_TAG = "dynabackend_sample"


class Mismatch(Exception):
    """The samples do not fit the graph after all, so it has to be traced whole."""


@dataclass
class Sample:
    """The ATen nodes that one call is traced to. Those that compute sizes are left out."""

    inputs: list[fx.Node]
    outputs: list[Any]  # a node for each tensor among the call's results, and None for the others
    is_view: bool  # some result shares memory with an operand
    nodes: list[fx.Node] = field(default_factory=list)


def trace_samples(calls: Mapping[fx.Node, Call]) -> dict[Hashable, Sample]:
    """Return a sample for each key, but for calls that mutate, draw or need more than types."""
    chosen = list({call.key: (node, call) for node, call in calls.items()}.values())
    module, examples, places = _sample_graph(chosen)
    traced, metadata = _trace(module, examples)
    if metadata.tokens or metadata.num_mutated_inp_runtime_indices:
        raise Mismatch("some call has an effect")
    inputs = traced.graph.find_nodes(op="placeholder")
    outputs = iter(zip(leaves(traced.graph.output_node().args), metadata.output_info, strict=True))
    samples = []
    for (node, call), own in zip(chosen, places, strict=True):
        results = [next(outputs) if is_tensor(x) else None for x in leaves(value_of(node))]
        is_view = any(x and x[1].output_type is not OutputType.non_alias for x in results)
        samples.append(Sample([inputs[n] for n in own], [x and x[0] for x in results], is_view))
        if call.consumes:
            first = samples[-1].inputs[0]
            clones = (user for user in first.users if user.target is torch.ops.aten.clone.default)
            samples[-1].inputs[0] = next(clones, first)
    for each in traced.graph.nodes:
        number = each.meta.get("custom", {}).get(_TAG)
        if number is not None and each.op not in ("placeholder", "output") and not is_size(each):
            samples[number].nodes.append(each)
    return {
        call.key: sample
        for (node, call), own, sample in zip(chosen, places, samples, strict=True)
        if not any(metadata.input_info[n].mutates_data for n in own) and _stands_for(sample, node)
    }


def _sample_graph(
    chosen: Sequence[tuple[fx.Node, Call]],
) -> tuple[fx.GraphModule, list[Any], list[list[int]]]:
    """Return the graph, its example inputs, and for each call the positions of its own tensors."""
    graph, examples, places, results = fx.Graph(), list[Any](), [], []
    sizes: dict[Any, fx.Node] = {}

    def placeholder(example: Any) -> fx.Node:
        examples.append(example)
        return graph.placeholder(f"x{len(examples)}")

    def size(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(size, value))
        if type(expr := expression(value)) is not int and expr not in sizes:
            sizes[expr] = placeholder(value)
        return sizes.get(expr, expr)

    for number, (node, call) in enumerate(chosen):
        places.append(list(range(len(examples), len(examples) + len(call.operands))))
        own = {operand: placeholder(_fresh_like(value_of(operand))) for operand in call.operands}
        if call.consumes:  # an update of an input would be traced otherwise
            own[call.operands[0]] = graph.call_method("clone", (own[call.operands[0]],))
        args = fx.map_arg((node.args, node.kwargs), lambda x: own.get(x) or size(value_of(x)))
        copy = graph.create_node(node.op, node.target, *args)
        copy.meta["custom"] = {_TAG: number}
        value = value_of(node)
        picked = [] if is_tensor(value) else [n for n, x in enumerate(value) if is_tensor(x)]
        results += [graph.call_function(operator.getitem, (copy, n)) for n in picked] or [copy]
    graph.output(tuple(results))
    return fx.GraphModule(torch.nn.Module(), graph), examples, places


def _fresh_like(value: torch.Tensor) -> torch.Tensor:
    with from_tracing("fake_mode"), core.enable_python_dispatcher(), torch.no_grad():
        offset = value.storage_offset() if expression(value.storage_offset()) != 0 else 0
        fresh = empty_at(value.shape, value.stride(), offset, value)
    return fresh.requires_grad_(value.requires_grad)


def _trace(module: fx.GraphModule, examples: list[Any]) -> Any:
    def stop(traced: fx.GraphModule, _: Any) -> NoReturn:
        raise _Traced(traced, aot.traced_metadata())

    settings: Any = {"decompositions": DECOMPOSITIONS, "keep_inference_input_mutations": True}
    try:
        with leaving_floats_alone():
            aot.aot_module_simplified(module, examples, stop, **settings)  # type: ignore[arg-type]
    except _Traced as done:
        return done.args


class _Traced(Exception):
    """Stops AOTAutograd once it has the graph and its metadata."""


def _stands_for(sample: Sample, call: fx.Node) -> bool:
    """Return whether a copy of the sample does all that the call does, and needs nothing else."""
    known = {*sample.inputs, *sample.nodes}
    outputs = [*filter(None, sample.outputs)]
    used = [*outputs, *(operand for node in sample.nodes for operand in node.all_input_nodes)]
    values = [node.meta["val"] for node in outputs]
    expected, storages = tensors_of(call), {*map(core.storage_of, values)}
    is_fresh = len(storages) == len(values) and not any(
        expression(value.storage_offset()) != 0 or value.requires_grad for value in expected
    )
    return (
        all(node in known or is_size(node) for node in used)
        and all(map(_is_pure, sample.nodes))
        and type_of(values) == type_of(expected)
        and (sample.is_view or is_fresh)
    )


def _is_pure(node: fx.Node) -> bool:
    results = leaves(node.meta.get("val"))
    return (
        node.op == "call_function"
        and not isinstance(node.target, HigherOrderOperator)
        and not is_draw(node.target, node.args, node.kwargs)
        and not (has_effect(node) or node.meta.get("unbacked_bindings"))
        and all(value is None or isinstance(value, torch.Tensor | int) for value in results)
    )
