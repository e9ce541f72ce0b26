"""Traces the body of a loop to a functional ATen graph, and cuts such graphs into parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from dynabackend.graph.traced import ancestors
from dynabackend.ops.registry import DECOMPOSITIONS
from dynabackend.torch_api.loops import outside_tracing
from dynabackend.torch_api.ops import is_mutating


def trace_body(function: Callable[..., Any], examples: Sequence[Any]) -> fx.GraphModule:
    """Trace a function of tensors and sizes like `examples`. It must return a flat sequence."""
    with outside_tracing(examples) as faked:
        fresh = faked(examples)
        body = make_fx(lambda *args: [*function(*args)], DECOMPOSITIONS)(*fresh)
        if any(is_mutating(node.target) for node in body.graph.nodes):
            body = make_fx(torch.func.functionalize(body), DECOMPOSITIONS)(*fresh)
    return body


def slices_like(tensors: Sequence[torch.Tensor], dims: int = 1) -> list[torch.Tensor]:
    """Return contiguous examples of what is left of each tensor without its first `dims` dims."""
    with outside_tracing(tensors):
        return [torch.empty(x.shape[dims:], dtype=x.dtype, device=x.device) for x in tensors]


def inputs_of(body: fx.GraphModule) -> list[fx.Node]:
    return body.graph.find_nodes(op="placeholder")


def outputs_of(body: fx.GraphModule) -> list[Any]:
    return [*body.graph.output_node().args[0]]  # type: ignore[misc]


def part_of(
    body: fx.GraphModule, inputs: Sequence[fx.Node], outputs: Sequence[Any]
) -> fx.GraphModule:
    """Return the graph that computes `outputs` from `inputs`, which may be any of its nodes."""
    graph, given = fx.Graph(), set(inputs)
    needed = ancestors(outputs, lambda node: node not in given)
    copies: dict[fx.Node, fx.Node] = {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in body.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg([*outputs], copies.__getitem__))
    return fx.GraphModule(body, graph)


def split(items: Sequence[Any], *counts: int) -> list[list[Any]]:
    """Cut a sequence into runs of these lengths, and the rest."""
    rest = iter(items)
    return [*([next(rest) for _ in range(count)] for count in counts), [*rest]]
