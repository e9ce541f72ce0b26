"""The layers of `nn.RNN`, `nn.GRU` and `nn.LSTM`, as scans over their cells."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dynabackend.ops.recurrence.bodies import split
from dynabackend.ops.recurrence.loops import scanned

# It takes the state, what the input adds to the gates, what the state adds, and a projection.
Cell = Callable[[Sequence[Tensor], Tensor, Tensor, Sequence[Tensor]], list[Tensor]]


def _lstm(state: Sequence[Tensor], x: Tensor, h: Tensor, projection: Sequence[Tensor]) -> Any:
    enter, forget, new, leave = (x + h).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return [functools.reduce(F.linear, projection, leave.sigmoid() * memory.tanh()), memory]


def _gru(state: Sequence[Tensor], x: Tensor, h: Tensor, _: Sequence[Tensor]) -> Any:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = x.chunk(3, -1), h.chunk(3, -1)
    new = (x_new + h_new * (x_reset + h_reset).sigmoid()).tanh()
    return [(state[0] - new) * (x_update + h_update).sigmoid() + new]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda _, x, h, __: [(x + h).tanh()],
    "rnn_relu": lambda _, x, h, __: [(x + h).relu()],
}


def recurrent_layers(name: str, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Stand in for `torch.lstm` and its siblings, which `name` picks from."""
    is_packed = not isinstance(args[2], bool)
    if is_packed or not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return getattr(torch, name)(x, *args)
    start, weights, has_biases, layers, dropout, is_training, is_both_ways, is_batch_first = args
    start, ways = [start] if isinstance(start, Tensor) else start, 1 + is_both_ways
    if any(len(h) != layers * ways for h in start):
        raise RuntimeError(f"{name} takes a hidden state for each layer and direction")
    x, each = x.transpose(0, 1) if is_batch_first else x, len(weights) // (layers * ways)

    def step(*args: Tensor) -> list[Tensor]:
        old, (gates,), linear, projection = split(args, len(start), 1, 1 + has_biases)
        new = _CELLS[name](old, gates, F.linear(old[0], *linear), projection)
        return [*new, new[0]]

    last = []
    for layer in range(layers):
        if layer and dropout and is_training:
            x = F.dropout(x, dropout)
        outputs = []
        for way, number in enumerate(range(layer * ways, (layer + 1) * ways)):
            own, state = weights[number * each :][:each], [h[number] for h in start]
            (from_input, from_state), biases, projection = split(own, 2, 2 * has_biases)
            gates = F.linear(x, from_input, *biases[:1])
            captured = [from_state, *biases[1:], *projection]
            *state, output = scanned(step, state, [gates], captured, x.shape[0], reverse=way == 1)
            last.append(state)
            outputs.append(output)
        x = torch.cat(outputs, -1) if is_both_ways else outputs[0]
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*last, strict=True))
