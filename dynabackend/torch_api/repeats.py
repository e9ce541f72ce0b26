"""Private parts of Dynamo's graphs, for tracing one in pieces or with its loops rolled up."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from dynabackend.torch_api import required

with required():
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis as Arithmetic

    # They return nothing, and change nothing on which the trace of an inference call depends.
    HARMLESS_CALLS = (
        torch._C._set_grad_enabled,
        torch._C._log_api_usage_once,
        torch._check,
        torch.ops.aten._assert_scalar.default,
    )


def starts_a_transform(target: Any) -> bool:
    """Return whether a call may belong to `torch.func` or to forward-mode autograd."""
    name = f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"
    return "functorch" in name or "dual" in name


def copy_node(graph: fx.Graph, node: fx.Node, copies: Mapping[fx.Node, fx.Node]) -> fx.Node:
    """Copy a node with its source, from which AOTAutograd makes guards on aliased inputs."""
    copy = graph.node_copy(node, copies.__getitem__)
    vars(copy).update({name: x for name, x in vars(node).items() if name.startswith("_dynamo")})
    return copy


def with_graph(module: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    """Return a module that AOTAutograd takes for Dynamo's, with another graph."""
    other = fx.GraphModule(module, graph)
    vars(other).update({name: x for name, x in vars(module).items() if name not in vars(other)})
    other.meta = module.meta
    return other
