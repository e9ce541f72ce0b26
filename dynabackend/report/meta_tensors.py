"""Has torch choose for meta tensors the ops that it would choose on a GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dynabackend.ops.registry import aten
from dynabackend.torch_api.ops import (
    composites_with_meta_kernels,
    faking_real_operands,
    python_kernels,
)

TARGET = "cuda:90"  # unless the user names another
_ATTENTION = aten.scaled_dot_product_attention.default
_WIDEST_FLASH_HEAD = 256


@contextmanager
def dispatching_as_on_a_gpu() -> Iterator[None]:
    # Kept whole, an op such as `nll_loss` would have no lowering and no gradient.
    removed = dict.fromkeys((op, "Meta") for op in composites_with_meta_kernels())
    kernels = {**removed, (_ATTENTION, "AutogradMeta"): _attention}
    # `torch.tensor` and a list of indices give a real meta tensor even while torch traces.
    with python_kernels(kernels), faking_real_operands():
        yield


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Call a fused kernel where a GPU has one. On meta tensors torch would store the scores."""
    operands, size = (query, key, value), query.size(-1)
    is_fused = all(x.ndim == 4 and x.size(0) == query.size(0) for x in operands)
    has_equal_heads = is_fused and query.size(1) == key.size(1) == value.size(1)
    is_flash = query.itemsize == 2 and attn_mask is None and size == value.size(-1)
    if is_fused and is_flash and size <= _WIDEST_FLASH_HEAD and (has_equal_heads or enable_gqa):
        flash = aten._scaled_dot_product_flash_attention
        return flash(*operands, dropout_p, is_causal, scale=scale)[0]
    if has_equal_heads and query.itemsize <= 4:
        if attn_mask is not None:
            if attn_mask.dtype is torch.bool:
                attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
            attn_mask = attn_mask.expand(*query.shape[:-1], key.size(-2))
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(*operands, attn_mask, trains, dropout_p, is_causal, scale=scale)[0]
    settings = {"scale": scale, "enable_gqa": enable_gqa}
    return _ATTENTION.decompose(*operands, attn_mask, dropout_p, is_causal, **settings)
