"""Compiles each distinct kernel once for its target. A target is imported only when needed."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from dynabackend.fusion.plan import Launch
from dynabackend.options import Options


class CompiledKernel(Protocol):
    @property
    def source(self) -> str: ...

    def scratch_bytes(self, sizes: Sequence[int]) -> int:
        """The most memory that a run with `sizes` holds for itself, beside its tensors."""

    def run(
        self, tensors: Sequence[torch.Tensor], sizes: Sequence[int], scalars: Sequence[float]
    ) -> int:
        """Returns 0, or the position of a fault in `Kernel.faults` plus one."""


# A kernel lives as long as some program that uses it.
_compiled: weakref.WeakValueDictionary[Any, CompiledKernel] = weakref.WeakValueDictionary()


def compile_kernel(launch: Launch, options: Options) -> CompiledKernel:
    target = options.generator_for(launch.device.type)
    if target == "cpu":
        from dynabackend.runtime import cpu as module
    elif target == "reference":
        from dynabackend.runtime import reference as module  # type: ignore[no-redef]
    else:
        from dynabackend.runtime import gpu as module  # type: ignore[no-redef]
    text = launch.fingerprint
    key = (target, module.settings(launch, options), text)
    kernel = _compiled.get(key)
    if kernel is None:
        kernel = _compiled[key] = module.compile_kernel(launch, options, text)
    return kernel
