"""Products of half floats whose results stay in float32, which only GPUs have."""

from __future__ import annotations

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.products.contractions import product
from dynabackend.ops.registry import Context, aten, lowers


@lowers(aten.bmm.dtype, context=True)
def bmm(context: Context, a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
    is_widened = a.element.is_half and a.dtype is b.dtype and out_dtype is torch.float32
    if not (is_widened and a.ndim == b.ndim == 3 and context.machine(a.device).matrix_units):
        raise Unsupported("only batches of half floats on GPUs may give a float32 product")
    return product(a, b)
