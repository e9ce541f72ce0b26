"""Lets attention's backward pass run uncaptured after a forward pass that was a CUDA graph.

Torch's memory-efficient attention keeps the seed of its dropout on the device during a capture, and
on the host otherwise. Its backward pass assumes the same of its own call, and crashes if wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from dynabackend.graph.traced import by_name

Run = Callable[[list[Any]], Any]


def seed_inputs(module: fx.GraphModule) -> tuple[int, ...]:
    """Return the positions of the inputs that are such seeds."""
    seeds = set()
    for node in module.graph.nodes:
        if "efficient_attention_backward" in str(node.target) and node.op == "call_function":
            given = by_name(node.target, node.args, node.kwargs)
            seeds |= {given["philox_seed"], given["philox_offset"]}
    inputs = module.graph.find_nodes(op="placeholder")
    return tuple(n for n, node in enumerate(inputs) if node in seeds)


def with_seeds_on_host(run: Run, seeds: Sequence[int]) -> Run:
    """Return a function that moves the inputs `seeds` to the host, unless it is being captured."""

    def moving(args: list[Any]) -> Any:
        for n in seeds:
            if args[n].is_cuda and not torch.cuda.is_current_stream_capturing():
                args[n] = args[n].cpu()
        return run(args)

    return moving if seeds else run
