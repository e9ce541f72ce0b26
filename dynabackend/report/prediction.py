"""The time that the estimator predicts for each step of a compiled graph."""

from __future__ import annotations

from dynabackend.graph.graph import Node, Route, tensors_in
from dynabackend.pipeline import Compilation
from dynabackend.planning.costs import call_work
from dynabackend.planning.plan import Launch
from dynabackend.report.traffic import moved_by_kernel, moved_by_op
from dynabackend_codegen.cost.estimate import LAUNCH, arithmetic, reading, seconds
from dynabackend_codegen.cost.work import Estimator


def predicted_seconds(compilation: Compilation) -> dict[Launch | Node, float]:
    """Return the estimate of each kernel and call. Calls on a device with no target get none."""
    plan, env = compilation.plan, compilation.plan.graph.env
    routed = {decision.subject: decision.seconds for decision in plan.decisions}
    found: dict[Launch | Node, float] = {}
    for step in plan.steps:
        if isinstance(step, Launch) and not step.is_frozen:
            kernel, own = step.kernel, compilation.targets[step].machine
            sizes = Estimator(dict(zip(kernel.sizes, map(env.estimate, step.sizes), strict=True)))
            work = arithmetic((node for nest in kernel.nests for node in nest.nodes), sizes, own)
            parts = work, reading(moved_by_kernel(step, env))  # the two run side by side
            found[step] = max(seconds(LAUNCH + part, own) for part in parts)
        elif isinstance(step, Node) and step.route is not Route.PYTHON:
            devices = (tensor.device for tensor in tensors_in((step.result, step.args)))
            if machine := next(map(compilation.machine_for, devices), None):
                work = call_work(step) + reading(moved_by_op(step))
                found[step] = routed.get(step) or seconds(work, machine)
    return {step: found[step] * runs for step, runs in plan.runs.items() if step in found}
