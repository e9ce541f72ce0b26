"""Assertions on tensors."""

from __future__ import annotations

import torch

from dynabackend.ops.registry import aten, decomposes


@decomposes(aten._assert_async.default)
def assert_async(condition: torch.Tensor) -> None:
    """Give the assertion eager's message, since tracing drops one that has none."""
    aten._assert_async.msg(condition, "Expected Tensor with single nonzero value, but got zero")
