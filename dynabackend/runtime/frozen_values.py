"""Runs the kernels of frozen values once for each set of parameters, and keeps their results."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dynabackend.runtime.executable import raise_fault
from dynabackend.shapes.types import TensorType
from dynabackend.targets import memory
from dynabackend.targets.target import CompiledKernel
from dynabackend_codegen.ir.expr import Fault

# Each shape has a graph of its own, and all of them share one copy of each frozen value.
_shared: weakref.WeakValueDictionary[Any, torch.Tensor] = weakref.WeakValueDictionary()
_SAMPLES = 64


def _interned(tensor: torch.Tensor) -> torch.Tensor:
    """Return an earlier frozen tensor with the same layout and bits, or else this one."""
    if tensor.device.type != "cpu" and not tensor.is_cuda:
        return tensor
    bits = memory.span(tensor).view(torch.uint8)
    sample = bits[:: len(bits) // _SAMPLES | 1].tolist()
    key = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, *sample)
    earlier = _shared.setdefault(key, tensor)
    is_same = earlier is tensor or torch.equal(memory.span(earlier).view(torch.uint8), bits)
    return earlier if is_same else tensor


class FrozenStep(NamedTuple):
    """One launch, with its tensors given by number. The parameters have the first numbers."""

    kernel: CompiledKernel
    faults: list[Fault]
    operands: list[int]
    written: dict[int, TensorType]
    dead: list[int]  # afterwards


class FrozenValues:
    """Caches frozen results per set of parameters, since modules of one class share a graph."""

    def __init__(self, steps: Sequence[FrozenStep], wanted: Sequence[int]) -> None:
        self._steps = steps
        self._wanted = wanted
        self._results: dict[tuple[int, ...], tuple[Any, list[Any]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenValues, (self._steps, self._wanted)

    def __call__(self, *parameters: torch.Tensor) -> Any:
        key, results = tuple(map(id, parameters)), self._results
        if key not in results:
            watchers = [weakref.ref(p, lambda _: results.pop(key, None)) for p in parameters]
            results[key] = self._compute(parameters), watchers
        return results[key][0]

    def _compute(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run one kernel at a time, so that a duplicate is freed before the next is made."""
        values = dict(enumerate(parameters))
        for step in self._steps:
            values |= {n: memory.empty_like(kind) for n, kind in step.written.items()}  # type: ignore[arg-type]
            if code := step.kernel.run([values[n] for n in step.operands], (), ()):
                raise_fault([step.faults], code)
            values |= {n: _interned(values[n]) for n in step.written if n in self._wanted}
            for n in step.dead:
                del values[n]
        return [values[n] for n in self._wanted]
