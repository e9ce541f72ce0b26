"""Runs the kernels of frozen values once for each set of parameters, and keeps their results."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from dynabackend.graph.graph import Node, Route, tensors_in
from dynabackend.graph.values import Stored, Tensor
from dynabackend.planning.plan import Launch
from dynabackend.runtime.program import Program, raise_fault
from dynabackend.targets import memory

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


class _FrozenValues:
    """Caches frozen results per set of parameters, since modules of one class share a graph."""

    def __init__(self, compute: Callable[..., Any]) -> None:
        self._compute = compute
        self._results: dict[tuple[int, ...], tuple[Any, list[Any]]] = {}

    def __call__(self, *parameters: torch.Tensor) -> Any:
        key, results = tuple(map(id, parameters)), self._results
        if key not in results:
            watchers = [weakref.ref(p, lambda _: results.pop(key, None)) for p in parameters]
            results[key] = self._compute(*parameters), watchers
        return results[key][0]


def with_frozen_values(program: Program) -> Program:
    """Replace the plan's frozen steps by one call that looks up their cached results."""
    plan = program.plan
    once = [step for step in plan.steps if isinstance(step, Launch) and step.is_frozen]
    if not once:
        return program
    steps = [step for step in plan.steps if not (isinstance(step, Launch) and step.is_frozen)]
    used = {tensor for step in steps if isinstance(step, Launch) for tensor in step.tensors}
    used.update(t.base for node in plan.graph.calls for t in tensors_in((node.args, node.kwargs)))
    operands = dict.fromkeys(tensor for launch in once for tensor in launch.tensors)
    parameters = [tensor for tensor in operands if isinstance(tensor, Stored)]
    results = [tensor for launch in once for tensor in launch.written if tensor in used]
    last_use = {tensor: launch for launch in once for tensor in launch.tensors}

    def compute(*arguments: torch.Tensor) -> list[torch.Tensor]:
        """Run one kernel at a time, so that a duplicate is freed before the next is made."""
        values: dict[Tensor, torch.Tensor] = dict(zip(parameters, arguments, strict=True))
        for launch in once:
            values |= {tensor: memory.empty_like(tensor) for tensor in launch.written}
            code = program.kernels[launch].run([values[t] for t in launch.tensors], (), ())
            if code:
                raise_fault([launch.kernel.faults], code)
            values |= {t: _interned(values[t]) for t in launch.written if t in used}
            for tensor in launch.tensors:
                if last_use[tensor] is launch and tensor not in used:
                    del values[tensor]
        return [values[tensor] for tensor in results]

    look_up = _FrozenValues(compute)
    call = Node("frozen", look_up, tuple(parameters), {}, Route.PYTHON, results)
    return replace(program, plan=replace(plan, steps=[call, *steps]))
