"""Has tracing follow, or else refuse, the kernels that a user has registered for torch's ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from dynabackend.errors import LeftToEager
from dynabackend.ops.registry import TRACING_KERNELS
from dynabackend.torch_api.registrations import overridden_kernels


def tracing_kernels(examples: Sequence[Any]) -> dict[tuple[Any, str], Any]:
    """Return the Python kernels to trace with, given the user's own kernels for torch's ops.

    Tracing runs those of composite ops, once torch's shortcuts for these are out of the way. It
    would miss any other, or the program would run it a second time.
    """
    kernels, tensors = dict(TRACING_KERNELS), (x for x in examples if isinstance(x, Tensor))
    devices = {"cpu", *(x.device.type for x in tensors)} & {"cpu", "cuda"}
    own = {"Autograd", "CompositeImplicitAutograd", *(f"Autograd{x.upper()}" for x in devices)}
    for op, key in overridden_kernels():
        is_composite = op.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
        is_composite &= not any(op.has_kernel_for_dispatch_key(x.upper()) for x in devices)
        if is_composite and key in own:
            kernels |= {(op, name): None for name in own}
        elif key in own or key.lower() in devices or key.startswith(("Composite", "ADInplace")):
            kernels[op, "PythonTLSSnapshot"] = functools.partial(_refuse_override, op)
    return kernels


def _refuse_override(op: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise LeftToEager(f"a kernel of yours is registered for {op}")
