"""Matrix products of 8-bit and 4-bit integers."""

from __future__ import annotations

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import elementwise, widen
from dynabackend.ops.movement import views
from dynabackend.ops.operands import require_shape
from dynabackend.ops.products.contractions import product
from dynabackend.ops.promotion import same_dtype
from dynabackend.ops.registry import Context, aten, library, lowers
from dynabackend.shapes.layout import is_contiguous
from dynabackend_codegen.ir.dtypes import BF16, F16, F32, F64, I32, I64

library(aten._int_mm, kind="integer_library")
library(aten._weight_int8pack_mm, kind="quantised_library")
# How these pack their weights depends on the processor, and is ATen's own affair.
library(aten._weight_int4pack_mm, aten._weight_int4pack_mm_for_cpu, kind="quantised_library")

_EXACT_TERMS = 1024  # float32 holds every sum of this many products of int8 values


@lowers(aten._int_mm.default, context=True)
def int_mm(context: Context, a: Tensor, b: Tensor) -> Tensor:
    """Without dot instructions, floating point is quicker than integers, and exact here."""
    if (a.ndim, b.ndim) != (2, 2) or same_dtype(a, b) is not torch.int8:
        raise Unsupported("it takes matrices of int8")
    if context.machine(a.device).integer_dots:
        return elementwise(lambda x: x, product(a, b, dtype=I32))
    is_short = a.env.at_most(a.shape[1], _EXACT_TERMS, if_unknown=False)
    totals = product(a, b, dtype=F32 if is_short else F64)
    return elementwise(lambda x: (x if is_short else x.to(I64)).to(I32), totals)


@lowers(aten._weight_int8pack_mm)
def weight_int8_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    same_dtype(x, scales)
    is_dense = all(each.ndim == 2 and is_contiguous(x.env, each.type) for each in (x, weight))
    if not is_dense or weight.dtype is not torch.int8 or x.element not in (F16, BF16, F32):
        raise Unsupported("it takes contiguous matrices, of floats and of int8")
    require_shape(scales, weight.shape[:1])
    totals = product(x, views.transpose(weight, 0, 1), dtype=F32)
    return elementwise(lambda total, scale: (total * widen(scale)).to(x.element), totals, scales)
