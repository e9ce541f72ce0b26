"""The type of a tensor."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from dynabackend_codegen.ir import dtypes
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.sizes import Size, product

Shape = tuple[Size, ...]

KERNEL_DTYPES: dict[torch.dtype, DType] = {
    torch.bool: dtypes.BOOL,
    torch.uint8: dtypes.U8,
    torch.int8: dtypes.I8,
    torch.int16: dtypes.I16,
    torch.int32: dtypes.I32,
    torch.int64: dtypes.I64,
    torch.float16: dtypes.F16,
    torch.bfloat16: dtypes.BF16,
    torch.float32: dtypes.F32,
    torch.float64: dtypes.F64,
}
TORCH_DTYPES = {kernel: dtype for dtype, kernel in KERNEL_DTYPES.items()}


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return product((self.numel, self.dtype.itemsize))

    def __str__(self) -> str:
        name = KERNEL_DTYPES.get(self.dtype) or str(self.dtype).removeprefix("torch.")
        return f"{name}[{', '.join(map(str, self.shape))}]"
