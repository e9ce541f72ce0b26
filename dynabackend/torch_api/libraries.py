"""Where torch keeps its native code, and what its CPU libraries report that they support."""

import functools
import sys
from pathlib import Path
from typing import Any

import torch

from dynabackend.torch_api import required
from dynabackend.torch_api.core import without_dispatch_modes

_MKLDNN: Any = torch.backends.mkldnn


def torch_libraries() -> list[Path]:
    names = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
    name = names.get(sys.platform, "libtorch_cpu.so")
    # Some distributions keep it elsewhere. Its bare name then finds the copy that is loaded.
    return [Path(torch.__file__).parent / "lib" / name, Path(name)]


def product_precision() -> str:
    """Return the precision that float32 products on a CPU are allowed to keep to."""
    return _MKLDNN.matmul.fp32_precision


def has_fast_products(dtype: torch.dtype) -> bool:
    """Return whether oneDNN takes the products of a half or an integer type."""
    return bool(_MKLDNN.is_available() and _MKLDNN.enabled and _has(dtype))


@functools.cache
def _has(dtype: torch.dtype) -> bool:
    names = {
        torch.float16: "_is_mkldnn_fp16_supported",
        torch.bfloat16: "_is_mkldnn_bf16_supported",
    }
    with required(), without_dispatch_modes():
        return dtype not in names or getattr(torch.ops.mkldnn, names[dtype])()
