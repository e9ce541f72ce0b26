"""Spells `flex_attention` out as ordinary ops, which fuse like attention written by hand."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from dynabackend.torch_api.ops import dense_flex_attention, flex_attention


def spell_out_flex_attention(module: fx.GraphModule) -> None:
    nodes = module.graph.find_nodes(op="call_function", target=flex_attention)
    for node in nodes:
        node.target = _spelled_out
    if nodes:
        module.recompile()


def _spelled_out(query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    # Autocast has a rule for the whole op, which differs from those of its parts.
    is_whole = torch.is_autocast_enabled(query.device.type)
    return (flex_attention if is_whole else dense_flex_attention)(query, *args, **kwargs)
