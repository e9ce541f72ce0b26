"""Replaces torch's loops and nested regions by our own, which fuse and have right derivatives."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from dynabackend.torch_api.ops import HigherOrderOperator

_LAYERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_OPERATORS = ("scan", "associative_scan", "map_impl", "while_loop", "invoke_subgraph")


def is_loop(target: Any) -> bool:
    """Return whether a call is to one of our replacements for an operator."""
    return getattr(target, "__name__", None) in {f"torch_{name}" for name in _OPERATORS}


def torch_invoke_subgraph(body: Any, identifier: str, *operands: Any) -> Any:
    """Inline a nested compile region, so that its ops fuse."""
    run = fx.Interpreter(body).run if isinstance(body, fx.GraphModule) else body
    return run(*operands)


def take_over_loops(root: fx.GraphModule, takes_layers: bool = False) -> None:
    """Change the graph and its subgraphs in place. Recurrent layers are only worth compiling."""
    for module in (each for each in root.modules() if isinstance(each, fx.GraphModule)):
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        layers = [node for node in calls if takes_layers and node.target in _LAYERS]
        operators = [
            node
            for node in calls
            if isinstance(node.target, HigherOrderOperator) and node.target.name() in _OPERATORS
        ]
        if not (layers or operators):
            continue
        from dynabackend.ops.recurrence import cells, loops  # a warm start imports no ops

        for node in operators:
            name = f"torch_{node.target.name()}"  # type: ignore[union-attr]
            node.target = globals().get(name) or getattr(loops, name)
        for node in layers:
            node.target, node.args = cells.recurrent_layers, (node.target.__name__, *node.args)  # type: ignore[union-attr]
        module.recompile()
