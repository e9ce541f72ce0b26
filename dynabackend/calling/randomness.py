"""Gives a repeated forward call the random numbers of the first one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from dynabackend.calling.eager import calls_in
from dynabackend.calling.gradients import memory_order
from dynabackend.runtime.draws import is_draw
from dynabackend.torch_api.core import TorchDispatchMode
from dynabackend.torch_api.ops import OpOverload, is_mutating

aten = torch.ops.aten


def count_draws(forward: fx.GraphModule) -> int:
    """Return how many random ops a graph has, with those that it hands to higher-order ops."""
    return sum(
        is_draw(node.target, node.args, dict(node.kwargs))
        or any(isinstance(x, OpOverload) and is_draw(x, (), {}) for x in node.args)
        for node in calls_in(forward)
    )


class ReusingDraws(TorchDispatchMode):
    """Answers each random op with the next of the tensors that the compiled call drew."""

    supports_higher_order_operators = True

    def __init__(self, draws: Sequence[Tensor]) -> None:
        super().__init__()
        self._draws = iter(draws)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.native_dropout.default:
            x, p, train = args
            if train is False or p == 1:
                return op(*args)
            order = torch.empty_like(x).dim_order()  # the mask was drawn in memory order
            mask = self._next().permute([order.index(dim) for dim in range(x.ndim)])
            return aten.native_dropout_backward.default(x, mask, 1 / (1 - p)), mask
        if not is_draw(op, args, kwargs):
            return op(*args, **kwargs)
        if not is_mutating(op):
            return self._next().clone()
        # Tracing made this op functional, or drew a mask of bools in its place.
        drawn, target = self._next(), kwargs.get("out", args[0])
        elements = target.permute(memory_order(target))
        elements.copy_(drawn.permute(memory_order(drawn)).reshape(elements.shape))
        return target

    def _next(self) -> Tensor:
        if (drawn := next(self._draws, None)) is None:
            raise RuntimeError("dynabackend: eager makes a random draw that the traced graph lacks")
        return drawn


def generator_state(device: torch.device) -> Tensor:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


@contextlib.contextmanager
def rewound(device: torch.device, state: Tensor) -> Iterator[None]:
    """Draw from an earlier state, as torch's checkpoints do. It serves draws that are not kept."""

    def set_state(state: Tensor) -> None:
        if device.type in ("cpu", "meta"):
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)

    current = generator_state(device)
    set_state(state)
    try:
        yield
    finally:
        set_state(current)
