"""Leaves a graph to eager if it has no kernel, since wrappers could then only slow it down.

Graph breaks leave many such graphs: a few views, or one call of a library and its gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from dynabackend.graph.traced import calls_in, graphs_in, is_view, likely, tensors_of
from dynabackend.torch_api import core

ONLY_CALLS = "dynabackend_only_calls"  # a note on the output of a training graph that has no kernel
Limits = dict[int, int]  # the traced value of each argument that is a size


def limits_of_bypass(
    module: fx.GraphModule, examples: Sequence[Any], traced: Sequence[fx.GraphModule]
) -> Limits | None:
    """Return the sizes near which Dynamo's graph should run as it is. Far others may fuse."""
    nodes = [node for each in traced for node in each.graph.nodes]
    only_views = all(is_view(x) for x in nodes if x.op == "call_function" and tensors_of(x))
    if not (only_views or any(node.meta.get(ONLY_CALLS) for node in nodes)):
        return None
    # Our wrappers check custom ops, restore modes after an error, and replay CUDA graphs.
    is_plain = all(getattr(node.target, "namespace", "aten") == "aten" for node in nodes)
    is_plain &= all(x.is_cpu for node in nodes for x in tensors_of(node))
    modes = (core.set_grad_enabled, core.enter_autocast)
    is_plain &= len(graphs_in(module)) == 1 and not any(x.target in modes for x in calls_in(module))
    sizes = {n: likely(x) for n, x in enumerate(examples) if isinstance(x, torch.SymInt)}
    return sizes if is_plain else None


def bypassing(module: fx.GraphModule, limits: Limits, compiled: Any) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        for position, most in limits.items():
            if not most // 2 <= args[position] <= most:
                return compiled(*args)
        return module.forward(*args)

    return call
