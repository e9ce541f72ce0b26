"""Takes the kernels of frozen values out of a plan, to be run once for each set of parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from dynabackend.graph.graph import Node, Route, tensors_in
from dynabackend.graph.values import Stored
from dynabackend.planning.plan import Launch, Plan
from dynabackend.runtime.frozen_values import FrozenStep, FrozenValues
from dynabackend.targets.target import CompiledKernel


def with_frozen_values(plan: Plan, kernels: Mapping[Launch, CompiledKernel]) -> Plan:
    """Replace the plan's frozen steps by one call that looks up their cached results."""
    once = [step for step in plan.steps if isinstance(step, Launch) and step.is_frozen]
    if not once:
        return plan
    steps = [step for step in plan.steps if not (isinstance(step, Launch) and step.is_frozen)]
    used = {tensor for step in steps if isinstance(step, Launch) for tensor in step.tensors}
    used.update(t.base for node in plan.graph.calls for t in tensors_in((node.args, node.kwargs)))
    operands = dict.fromkeys(tensor for launch in once for tensor in launch.tensors)
    parameters = [tensor for tensor in operands if isinstance(tensor, Stored)]
    results = [tensor for launch in once for tensor in launch.written if tensor in used]
    last_use = {tensor: launch for launch in once for tensor in launch.tensors}
    numbers = {tensor: n for n, tensor in enumerate(dict.fromkeys([*parameters, *operands]))}

    def step_of(launch: Launch) -> FrozenStep:
        written = {numbers[tensor]: tensor.type for tensor in launch.written}
        dead = [numbers[t] for t in launch.tensors if last_use[t] is launch and t not in used]
        tensors = [numbers[tensor] for tensor in launch.tensors]
        return FrozenStep(kernels[launch], launch.kernel.faults, tensors, written, dead)

    look_up = FrozenValues([*map(step_of, once)], [numbers[tensor] for tensor in results])
    call = Node("frozen", look_up, tuple(parameters), {}, Route.PYTHON, results)
    return replace(plan, steps=[call, *steps])
