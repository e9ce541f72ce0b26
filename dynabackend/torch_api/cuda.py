"""Private parts of torch's CUDA bindings. Each has a slower public route where it is missing."""

from collections.abc import Callable
from typing import Any

import torch

current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
# It binds a loaded function, its warps, its shared bytes, a letter for each argument's type and a
# number of null pointers to append. The result takes a grid, a stream and the arguments.
native_launcher: Callable[..., Any] | None = getattr(torch._C, "_FastCudaLauncher", None)
