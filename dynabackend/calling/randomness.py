"""Gives a repeated forward call the random numbers of the first one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from dynabackend.runtime.draws import is_draw
from dynabackend.torch_api.core import TorchDispatchMode
from dynabackend.torch_api.ops import OpOverload, is_mutating

aten = torch.ops.aten

States = Sequence[tuple[torch.device, Tensor]]  # of generators


def count_draws(calls: Sequence[fx.Node]) -> int:
    """Return how many calls are of random ops, or hand one to a higher-order op."""
    return sum(
        is_draw(node.target, node.args, dict(node.kwargs))
        or any(isinstance(x, OpOverload) and is_draw(x, (), {}) for x in node.args)
        for node in calls
    )


class ReusingDraws(TorchDispatchMode):
    """Answers each random op with the next tensor that the compiled call drew, if one is left."""

    supports_higher_order_operators = True

    def __init__(self, draws: Sequence[Tensor]) -> None:
        super().__init__()
        self._draws = list(reversed(draws))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._draws:
            return op(*args, **kwargs)
        if op is aten.native_dropout.default:
            x, p, train = args
            if train is False or p == 1:
                return op(*args)
            order = torch.empty_like(x).dim_order()  # the mask was drawn in memory order
            mask = self._draws.pop().permute([order.index(dim) for dim in range(x.ndim)])
            return aten.native_dropout_backward.default(x, mask, 1 / (1 - p)), mask
        if not is_draw(op, args, kwargs):
            return op(*args, **kwargs)
        if not is_mutating(op):
            return self._draws.pop().clone()
        # Tracing made this op functional, or drew a mask of bools in its place.
        drawn, target = self._draws.pop(), kwargs.get("out", args[0])
        elements = target.permute(target.dim_order())
        elements.copy_(drawn.permute(drawn.dim_order()).reshape(elements.shape))
        return target


def generator_state(device: torch.device) -> Tensor:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_generator_state(device: torch.device, state: Tensor) -> None:
    if device.type in ("cpu", "meta"):
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def rewound(states: States) -> Iterator[None]:
    """Draw from earlier states, as torch's checkpoints do. It serves draws that are not kept."""
    with contextlib.ExitStack() as stack:
        for device, state in states:
            stack.callback(_set_generator_state, device, generator_state(device))
            _set_generator_state(device, state)
        yield
