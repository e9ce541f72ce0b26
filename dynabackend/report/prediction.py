"""The time that the cost model predicts for each step of a compiled graph."""

from __future__ import annotations

import math

from dynabackend.graph.graph import Node, Route, tensors_in
from dynabackend.ops.registry import LIBRARY_OPS
from dynabackend.pipeline import Compilation
from dynabackend.planning.plan import Launch
from dynabackend.report.traffic import moved_by_op
from dynabackend_codegen.cost.machine import Machine


def predicted_seconds(compilation: Compilation) -> dict[Launch | Node, float]:
    """Return the estimate of each kernel and call. Calls on a device with no target get none."""
    plan = compilation.plan
    routed = {decision.subject: decision.seconds for decision in plan.decisions}
    found: dict[Launch | Node, float] = {}
    for step in plan.steps:
        if isinstance(step, Launch) and not step.is_frozen:
            sizes = [*map(plan.graph.env.estimate, step.sizes)]
            found[step] = compilation.targets[step].seconds(step, sizes)
        elif isinstance(step, Node) and step.route is not Route.PYTHON:
            devices = (tensor.device for tensor in tensors_in((step.result, step.args)))
            if machine := next(map(compilation.machine_for, devices), None):
                found[step] = routed.get(step) or _call_seconds(step, machine)
    return found


def _call_seconds(node: Node, machine: Machine) -> float:
    """Estimate a call that has no lowering, and so no formula to count the work of."""
    seconds = machine.call + machine.traffic(moved_by_op(node))
    operands = [x.estimated_numel for x in tensors_in(node.args) if x.ndim > 1]
    results = tensors_in(node.result)
    if node.op in LIBRARY_OPS and len(operands) > 1 and results:
        # For matrices, the product of the three sizes is the square of the number of terms.
        terms = math.sqrt(operands[0] * operands[1] * results[0].estimated_numel)
        rate = getattr(machine.products(results[0].element), LIBRARY_OPS[node.op])
        seconds += terms * rate * machine.operation
    return seconds
