"""Reads FX graphs, and the values that tracing has recorded in them. Nothing here adds a guard."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from dynabackend.graph.graph import leaves, reachable
from dynabackend.torch_api.ops import schema_of
from dynabackend.torch_api.symbols import expr_of, hint_of


def nodes_in(module: fx.GraphModule) -> list[fx.Node]:
    """Return the nodes of a graph and of its subgraphs."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def ancestors(
    roots: Iterable[Any], follows: Callable[[fx.Node], bool] = lambda node: True
) -> set[fx.Node]:
    """Return the nodes among `roots` and their ancestors, through nodes that `follows` accepts."""
    nodes = (root for root in roots if isinstance(root, fx.Node))
    return set(reachable(nodes, lambda node: node.all_input_nodes if follows(node) else ()))


def tensors_of(node: fx.Node, key: str = "val") -> list[torch.Tensor]:
    """Return the fake tensors of a node. Dynamo's own have the key "example_value"."""
    return [value for value in leaves(node.meta.get(key)) if isinstance(value, torch.Tensor)]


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
