"""Keeps an input of a forward call, in case a second derivative is asked for."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dynabackend.importing.signature import is_plain
from dynabackend.torch_api.core import version_of

Hooks = tuple[Callable[[Tensor], object], Callable[[object], Tensor]]

_unsafe_view = torch.ops.aten._unsafe_view.default
# Letting go of a smaller tensor saves too little to be worth the time.
_SMALLEST_RELEASED = 1 << 14


class Held:
    """Keeps a tensor's values and its place in the autograd graph, but not the tensor itself.

    After `x += f(x)`, the tensor `x` refers to the node of `f`. Were that node to refer to `x`,
    neither would ever be freed.
    """

    __slots__ = ("history", "layout", "strides", "unpack", "values", "version", "witness")

    def __init__(self, tensor: Tensor, matters: bool, copies: bool, hooks: Hooks | None) -> None:
        """Hold `tensor`. `matters` says whether any gradient depends on its values."""
        self.history = _history(tensor) if tensor.requires_grad else None
        self.unpack = self.layout = self.strides = None
        self.values: object = None
        self.witness: Tensor | None = None  # it shares the tensor's version counter
        if not (matters or tensor.numel() < _SMALLEST_RELEASED) and is_plain(tensor):
            self.layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        elif copies or hooks:
            values = tensor.detach().clone() if copies else tensor.detach()
            self.values, self.unpack = (hooks[0](values), hooks[1]) if hooks else (values, None)
            if not tensor.is_nested and tensor.layout is torch.strided:
                self.strides = tensor.stride()  # a copy or a hook may give others
            if matters and not (copies or tensor.is_inference()):
                self.witness = _without_memory(tensor.detach())
        else:  # the usual case
            self.values = values = tensor.detach()
            if matters and not tensor.is_inference():
                self.witness, self.version = values, version_of(values)
            return
        self.version = None if self.witness is None else version_of(self.witness)
        if self.history is not None and self.history is not tensor:
            _without_memory(self.history)  # gradients are checked against its node

    @property
    def is_intact(self) -> bool:
        return self.witness is None or self.version == version_of(self.witness)

    def restore(self) -> Tensor:
        if self.layout:
            shape, strides, dtype, device = self.layout
            values = torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
        else:
            values = self.unpack(self.values) if self.unpack else self.values  # type: ignore[assignment]
        return values if self.history is None else rejoined(values, self.history)


def rejoined(values: Tensor, history: Tensor) -> Tensor:
    """Return a tensor with the values of one tensor and the autograd history of another."""
    return _Rejoin.apply(values.detach(), history)


def _without_memory(alias: Tensor) -> Tensor:
    if is_plain(alias):
        alias.data = alias.new_empty(())
    return alias


def _history(tensor: Tensor) -> Tensor:
    if tensor.is_leaf or not is_plain(tensor):
        return tensor
    with torch.enable_grad():
        return _unsafe_view(tensor, tensor.shape)  # an ordinary view would refer to its base


class _Rejoin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, values: Tensor, history: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        return None, gradient
