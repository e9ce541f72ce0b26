"""Runs kernels in the reference interpreter, to tell faults of lowering from those of a target."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from dynabackend.fusion.plan import Launch
from dynabackend.options import Options
from dynabackend.runtime import memory
from dynabackend_codegen.interpreter import interpret
from dynabackend_codegen.ir import Expr
from dynabackend_codegen.kernel import Kernel
from dynabackend_codegen.printing import format_kernel
from dynabackend_codegen.sizes import estimate


def settings(launch: Launch, options: Options) -> None:
    return None


def compile_kernel(launch: Launch, options: Options, fingerprint: str) -> InterpretedKernel:
    return InterpretedKernel(launch.kernel)


class InterpretedKernel:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    @property
    def source(self) -> str:
        return format_kernel(self._kernel)

    def scratch_bytes(self, sizes: Sequence[int]) -> int:
        """The interpreter holds every value of a nest whole. Numpy's own copies are left out."""
        values = dict(zip(self._kernel.sizes, sizes, strict=True))

        def held(node: Expr) -> int:
            return node.dtype.itemsize * math.prod(estimate(v.extent, values) for v in node.free)

        return max((sum(map(held, nest.nodes)) for nest in self._kernel.nests), default=0)

    def run(
        self, tensors: Sequence[torch.Tensor], sizes: Sequence[int], scalars: Sequence[float]
    ) -> int:
        return interpret(self._kernel, [_as_array(tensor) for tensor in tensors], sizes, scalars)


def _as_array(tensor: torch.Tensor) -> Any:
    flat = memory.span(tensor.detach())
    return (flat.view(torch.uint16) if flat.dtype == torch.bfloat16 else flat).numpy()
