"""Reads FX graphs, and the values that tracing has recorded in them. Nothing here adds a guard."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from dynabackend.graph.graph import leaves, may_alias, reachable
from dynabackend.torch_api.ops import schema_of
from dynabackend.torch_api.symbols import expr_of, hint_of


def graphs_in(module: fx.GraphModule) -> list[fx.GraphModule]:
    """Return a graph and its subgraphs."""
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def nodes_in(module: fx.GraphModule) -> list[fx.Node]:
    return [node for each in graphs_in(module) for node in each.graph.nodes]


def calls_in(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in nodes_in(module) if node.op.startswith("call")]


def module_of(function: Callable[..., Any], input_count: int) -> fx.GraphModule:
    """Wrap a function as Dynamo would hand it over. Tracing looks inside the one call."""
    graph = fx.Graph()
    inputs = tuple(graph.placeholder(f"x{n}") for n in range(input_count))
    graph.output(graph.call_function(function, inputs))
    return fx.GraphModule(torch.nn.Module(), graph)


def span_of(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """Return how many elements of memory lie from a tensor's first to its last, if it has any."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def empty_at(shape: Sequence[Any], strides: Sequence[Any], offset: Any, like: Any) -> torch.Tensor:
    """Return a tensor with a storage of its own, in which it starts at `offset`."""
    if type(offset) is int and offset == 0:
        return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
    length = offset + (0 if 0 in map(likely, shape) else span_of(shape, strides))
    storage = torch.empty(length, dtype=like.dtype, device=like.device)
    return storage.as_strided(shape, strides, offset).detach()


def ancestors(
    roots: Iterable[Any], follows: Callable[[fx.Node], bool] = lambda node: True
) -> set[fx.Node]:
    """Return the nodes among `roots` and their ancestors, through nodes that `follows` accepts."""
    nodes = (root for root in roots if isinstance(root, fx.Node))
    return set(reachable(nodes, lambda node: node.all_input_nodes if follows(node) else ()))


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    is_op = hasattr(node.target, "overloadpacket")
    return is_op and node.target is not torch.ops.aten.copy_.default and may_alias(node.target)


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [value for value in leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument of a call of an ATen op, with the defaults filled in."""
    given = {each.name: each.default_value for each in schema_of(op).arguments}
    return given | dict(zip(given, args, strict=False)) | dict(kwargs)


def likely(size: int | torch.SymInt) -> int:
    """Return a size's value in tracing, or a stand-in if it depends on data."""
    hint = size if isinstance(size, int) else hint_of(size)
    if hint is None:
        expr = expr_of(size)  # type: ignore[arg-type]
        return int(expr.xreplace(dict.fromkeys(expr.free_symbols, 2)))
    return hint
