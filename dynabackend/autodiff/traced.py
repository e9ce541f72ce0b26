"""Reads the values that tracing recorded. Only `hold_if_true` adds a guard to their sizes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from dynabackend.graph.traced import tensors_of
from dynabackend.torch_api.symbols import hint_of
from dynabackend_codegen.ir.sizes import UNKNOWN_SIZE_ESTIMATE


def estimated_numel(tensor: torch.Tensor) -> int:
    return math.prod(map(estimated_size, tensor.shape))


def estimated_bytes(node: fx.Node) -> int:
    return sum(estimated_numel(tensor) * tensor.dtype.itemsize for tensor in tensors_of(node))


def symbolic_bytes(node: fx.Node) -> Any:
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors_of(node))


def hold_if_true(condition: Any) -> bool:
    """Return whether this call meets a condition. If so, Dynamo traces again for one that fails."""
    return condition if isinstance(condition, bool) else bool(hint_of(condition) and condition)


def estimated_size(size: int | torch.SymInt) -> int:
    hint = size if isinstance(size, int) else hint_of(size)
    return UNKNOWN_SIZE_ESTIMATE if hint is None else hint
