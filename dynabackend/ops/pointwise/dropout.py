"""Dropout. Torch's generator draws the mask, and a fused kernel applies it."""

from __future__ import annotations

from typing import Any

import torch

from dynabackend.graph.values import Tensor
from dynabackend.ops.build import elementwise, scalar, widen
from dynabackend.ops.operands import require_dtype
from dynabackend.ops.promotion import Kind, Number, require
from dynabackend.ops.registry import TRACING_KERNELS, aten, decomposes, lowers
from dynabackend_codegen.ir.dtypes import F32
from dynabackend_codegen.ir.expr import where


@decomposes(aten.native_dropout)
def native_dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Split CPU dropout into a draw and a product. A GPU's draw cannot be made on its own."""
    if x.device.type != "cpu" or train is False or not x.is_floating_point():
        return NotImplemented
    dropped = torch.zeros_like(x, dtype=torch.bool)
    if p == 1:  # eager draws nothing
        return x * dropped, dropped
    # Eager draws in memory order. The draw reads only its operand's sizes, so that is one element.
    order = dropped.dim_order()
    sizes = dropped.new_zeros(()).expand([x.shape[dim] for dim in order])
    mask = aten.bernoulli.p(sizes, 1 - p).permute([order.index(dim) for dim in range(x.ndim)])
    result = aten.native_dropout_backward(x, mask, 1 / (1 - p))
    if result.dim_order() != order:  # tracing takes it for contiguous, and a later draw would too
        result = aten.copy(torch.empty_like(x), result)
    return result, mask


def _bernoulli_in_place(x: torch.Tensor, p: float = 0.5, *, generator: Any = None) -> torch.Tensor:
    """Draw in memory order, as eager does. The op's own functional form does not."""
    elements = x.permute(x.dim_order())
    sizes = x.detach().new_zeros(()).expand(elements.shape)
    elements.copy_(aten.bernoulli.p(sizes, p, generator=generator))
    return x


TRACING_KERNELS[aten.bernoulli_.float, "PythonTLSSnapshot"] = _bernoulli_in_place  # the first key


@lowers(aten.native_dropout_backward)
def apply_mask(x: Tensor, mask: Tensor, scale: Number) -> Tensor:
    require(Kind.FLOAT, x.dtype)
    require_dtype(mask, torch.bool)
    factor = scalar(scale, F32 if x.element.is_half else x.element)
    if x.device.type == "cpu" and isinstance(scale, float) and scale:
        # `torch.dropout` divides the mask by the chance of keeping, in the tensor's dtype.
        factor = widen((1 / scalar(1 / scale, factor.dtype)).to(x.element))
    return elementwise(lambda v, keep: (widen(v) * where(keep, factor, 0)).to(x.element), x, mask)
