"""Replaces torch's higher-order operators by our own, which fuse and have right derivatives."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from dynabackend.graph.traced import graphs_in
from dynabackend.torch_api.ops import HigherOrderOperator, dense_flex_attention, flex_attention

_LAYERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_LOOPS = ("scan", "associative_scan", "map_impl", "while_loop")


def _inlined(body: Any, identifier: str, *operands: Any) -> Any:
    """Inline a nested compile region."""
    run = fx.Interpreter(body).run if isinstance(body, fx.GraphModule) else body
    return run(*operands)


def _spelled_out(query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Compute `flex_attention` by ordinary ops, which fuse like attention written by hand."""
    # Autocast has a rule for the whole op, which differs from those of its parts.
    is_whole = torch.is_autocast_enabled(query.device.type)
    return (flex_attention if is_whole else dense_flex_attention)(query, *args, **kwargs)


_STAND_INS = {"invoke_subgraph": _inlined, "flex_attention": _spelled_out}


def is_loop(target: Any) -> bool:
    """Return whether a call is to one of our replacements that take any function as a body."""
    name = getattr(target, "__name__", None)
    return target is _inlined or name in {f"torch_{loop}" for loop in _LOOPS}


def take_over_operators(root: fx.GraphModule, takes_layers: bool = False) -> None:
    """Change the graph and its subgraphs in place. Recurrent layers are only worth compiling."""
    for module in graphs_in(root):
        for node in module.graph.nodes:
            name = node.target.name() if isinstance(node.target, HigherOrderOperator) else ""
            if name in _STAND_INS:
                node.target = _STAND_INS[name]
            elif name in _LOOPS:
                from dynabackend.ops.recurrence import loops  # a warm start imports no ops

                node.target = getattr(loops, f"torch_{name}")
            elif takes_layers and node.target in _LAYERS:
                from dynabackend.ops.recurrence.cells import recurrent_layers

                node.target, node.args = recurrent_layers, (node.target.__name__, *node.args)
            else:
                continue
            module.recompile()
