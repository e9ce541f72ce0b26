"""Runs kernels in the reference interpreter, to tell a lowering's bugs from a target's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dynabackend.planning.plan import Launch
from dynabackend.targets import memory
from dynabackend.targets.target import CompiledKernel, Target
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir.expr import Expr
from dynabackend_codegen.ir.interpreter import interpret
from dynabackend_codegen.ir.kernel import Kernel
from dynabackend_codegen.ir.printing import format_kernel
from dynabackend_codegen.ir.sizes import estimate


@dataclass(frozen=True)
class ReferenceTarget(Target):
    machine: Machine  # another target's, so that both get the same plan

    def build(self, launch: Launch) -> InterpretedKernel:
        return InterpretedKernel(launch.kernel)


class InterpretedKernel(CompiledKernel):
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    @property
    def source(self) -> str:
        return format_kernel(self._kernel)

    @property
    def schedule(self) -> str:
        return "Each value is computed whole, as a numpy array."

    def scratch_bytes(self, sizes: Sequence[int]) -> int:
        """Return the bytes of all values of the largest loop nest, without numpy's own copies."""
        values = dict(zip(self._kernel.sizes, sizes, strict=True))

        def held(node: Expr) -> int:
            return node.dtype.itemsize * math.prod(estimate(v.extent, values) for v in node.free)

        return max((sum(map(held, nest.nodes)) for nest in self._kernel.nests), default=0)

    def space(self, sizes: Sequence[int]) -> None:
        return None

    def run(
        self, tensors: Sequence[torch.Tensor], sizes: Sequence[int], scalars: Sequence[float]
    ) -> int:
        return interpret(self._kernel, [_as_array(tensor) for tensor in tensors], sizes, scalars)


def _as_array(tensor: torch.Tensor) -> Any:
    flat = memory.span(tensor.detach())
    return (flat.view(torch.uint16) if flat.dtype == torch.bfloat16 else flat).numpy()
