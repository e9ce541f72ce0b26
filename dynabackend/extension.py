"""Lets users have their own ops fused."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dynabackend.ops.registry import Function, decomposes, overloads
from dynabackend.torch_api.ops import OpOverload, OpOverloadPacket, is_mutating, unwrap_custom_op


def register_decomposition(op: Any) -> Callable[[Function], Function]:
    """A decorator for a function of torch ops that graphs compiled from now on use for `op`.

    `op` is what `torch.library.custom_op` returns, or something like `torch.ops.mylib.myop`. The
    function takes the op's arguments. It may return NotImplemented to keep a call as it is.
    """
    op = unwrap_custom_op(op)
    if not isinstance(op, OpOverload | OpOverloadPacket):
        raise TypeError(f"expected a torch.library op, such as torch.ops.mylib.myop, not {op!r}")
    found = overloads(op)
    if not found or any(map(is_mutating, found)):
        raise ValueError(f"{op} must return tensors and mutate no argument to be decomposed")
    return decomposes(*found)
