"""Runs the kernels of frozen values once for each set of parameters, and keeps their results."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any, NoReturn

import torch

from dynabackend.fusion.plan import Launch, Plan
from dynabackend.graph.graph import Graph, Node, Route, tensors_in
from dynabackend.graph.values import Stored
from dynabackend.runtime.program import Program, Run
from dynabackend.shapes.env import SizeEnv


class _FrozenValues:
    """Dynamo shares one graph among modules of one class, so there may be many sets."""

    def __init__(self, compute: Run) -> None:
        self._compute = compute
        self._results: dict[tuple[int, ...], tuple[Any, list[Any]]] = {}

    def __call__(self, *parameters: torch.Tensor) -> Any:
        key, results = tuple(map(id, parameters)), self._results
        if key not in results:
            watchers = [weakref.ref(p, lambda _: results.pop(key, None)) for p in parameters]
            results[key] = self._compute(list(parameters)), watchers
        return results[key][0]


def _unguarded(args: list[Any]) -> NoReturn:
    raise AssertionError("frozen values have static sizes")


def with_frozen_values(program: Program) -> Program:
    """Replaces the plan's frozen steps by one call that looks their results up."""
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
    graph = Graph(SizeEnv(), parameters, [""] * len(parameters), outputs=results)
    prologue = Program(Plan(graph, list(once), {}, {}), program.kernels, {}, checks_inputs=False)
    look_up = _FrozenValues(prologue.function(otherwise=_unguarded))
    call = Node("frozen", look_up, tuple(parameters), {}, Route.PYTHON, results)
    return replace(program, plan=replace(plan, steps=[call, *steps]))
