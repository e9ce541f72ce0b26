"""Reads the values that tracing recorded, without adding guards to their sizes."""

from __future__ import annotations

import math

import torch
from torch import fx

from dynabackend.graph.graph import leaves
from dynabackend.torch_api.symbols import hint_of
from dynabackend_codegen.ir.sizes import UNKNOWN_SIZE_ESTIMATE


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [value for value in leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def estimated_numel(tensor: torch.Tensor) -> int:
    return math.prod(map(_estimate, tensor.shape))


def estimated_bytes(node: fx.Node) -> int:
    return sum(estimated_numel(tensor) * tensor.dtype.itemsize for tensor in tensors_of(node))


def _estimate(size: int | torch.SymInt) -> int:
    hint = size if isinstance(size, int) else hint_of(size)
    return UNKNOWN_SIZE_ESTIMATE if hint is None else hint
