"""Norms of half-precision inputs, traced in float32 where torch's fake kernels get dtypes wrong.

Beside float32 parameters, the CPU kernels return float32 statistics, while tracing promises the
input's dtype. Running statistics are promised in float32 whatever they are. The backward graph is
typed by those promises, so they have to be true. The casts that this adds fuse away.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from dynabackend.ops.registry import aten, decomposes

_HALVES = (torch.float16, torch.bfloat16)
_UPDATES_STATISTICS = aten._native_batch_norm_legit_functional.default


def _traced_in_float32(op: Any, x: torch.Tensor, *args: Any) -> Any:
    dtypes = {arg.dtype for arg in args if isinstance(arg, torch.Tensor)}
    is_mixed_on_cpu = dtypes == {torch.float32} and x.device.type == "cpu"
    updates_halves = dtypes == {x.dtype} and op is _UPDATES_STATISTICS
    if x.dtype not in _HALVES or not (is_mixed_on_cpu or updates_halves):
        return NotImplemented
    (dtype,) = dtypes
    saved = dtype if x.device.type == "cpu" else torch.float32
    widened = (arg.float() if isinstance(arg, torch.Tensor) else arg for arg in (x, *args))
    y, mean, rstd, *others = op(*widened)
    others = [t.to(dtype) if t.is_floating_point() else t for t in others]  # one is a workspace
    return y.to(x.dtype), mean.to(saved), rstd.to(saved), *others


for _op in (
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_no_training.default,
    aten._batch_norm_with_update_functional.default,
    _UPDATES_STATISTICS,
):
    decomposes(_op)(partial(_traced_in_float32, _op))
