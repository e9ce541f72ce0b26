"""Private parts of torch's CUDA bindings. The public routes to them are slower."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from dynabackend.torch_api import required

current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
# It binds a loaded function, its warps, its shared bytes, a letter for each argument's type and a
# number of null pointers to append. The result takes a grid, a stream and the arguments.
native_launcher: Callable[..., Any] | None = getattr(torch._C, "_FastCudaLauncher", None)

with required():
    _C: Any = torch._C
    _precision = _C._get_fp32_precision_getter
    _SWITCHES = attrgetter(
        "_get_deterministic_algorithms",
        "_get_cudnn_enabled",
        "_get_cudnn_benchmark",
        "_get_cudnn_deterministic",
        "_get_cublas_allow_fp16_accumulation",
        "_get_cublas_allow_fp16_reduced_precision_reduction",
        "_get_cublas_allow_bf16_reduced_precision_reduction",
    )(_C)


def allows_tf32() -> bool:
    """Return whether matrix products may round float32 factors to tf32."""
    return _precision("cuda", "matmul") == "tf32"


def library_settings() -> list[Any]:
    """Return the settings by which cuBLAS and cuDNN choose their kernels at each call."""
    precisions = [_precision("cuda", op) for op in ("matmul", "conv", "rnn")]
    return precisions + [get() for get in _SWITCHES]
