"""Private parts of Dynamo's graphs and of AOTAutograd, for tracing a graph in pieces."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from dynabackend.torch_api import replacing, require, required

with required():
    from torch._functorch._aot_autograd import graph_compile

    # They return nothing, and change nothing on which the trace of an inference call depends.
    HARMLESS_CALLS = (
        torch._C._set_grad_enabled,
        torch._C._log_api_usage_once,
        torch._check,
        torch.ops.aten._assert_scalar.default,
    )

require(graph_compile, "tensorify_python_scalars")


def starts_a_transform(target: Any) -> bool:
    """Return whether a call may belong to `torch.func` or to forward-mode autograd."""
    name = f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"
    return "functorch" in name or "dual" in name


@contextmanager
def leaving_floats_alone() -> Iterator[None]:
    """Skip the pass that makes Dynamo start again for each float that a graph does not use."""
    with replacing(graph_compile, tensorify_python_scalars=lambda *_: None):
        yield


def copy_node(graph: fx.Graph, node: fx.Node, copies: Mapping[fx.Node, fx.Node]) -> fx.Node:
    copy: Any = graph.node_copy(node, copies.__getitem__)
    if hasattr(node, "_dynamo_source"):  # from it, AOTAutograd makes guards on aliased inputs
        copy._dynamo_source = node._dynamo_source
    return copy


def with_graph(module: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    """Return a module that AOTAutograd takes for Dynamo's, with another graph."""
    other = fx.GraphModule(module, graph)
    other.meta.update(module.meta)
    if hasattr(module, "_param_name_to_source"):
        other._param_name_to_source = module._param_name_to_source
    return other
