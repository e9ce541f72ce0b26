"""Counts the bytes that steps move and allocate, and predicts their times.

Each step is taken to read and write each of its tensors once.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from dynabackend.graph.graph import Graph, Node, Route, may_alias, tensors_in
from dynabackend.graph.values import Computed, Tensor
from dynabackend.pipeline import Compilation
from dynabackend.planning.costs import call_work, nbytes, points
from dynabackend.planning.plan import Launch, Plan
from dynabackend.torch_api.ops import is_mutating
from dynabackend_codegen.cost.estimate import LAUNCH, arithmetic, reading, seconds
from dynabackend_codegen.cost.work import Estimator
from dynabackend_codegen.ir.expr import Buffer, Load
from dynabackend_codegen.ir.sizes import estimate


def nodes_of(step: Launch | Node) -> list[Node]:
    return step.nodes if isinstance(step, Launch) else [step]


def operands_of(step: Launch | Node) -> list[Tensor]:
    given = step.tensors if isinstance(step, Launch) else tensors_in((step.args, step.kwargs))
    return [tensor.base for tensor in given]


def results_of(step: Launch | Node) -> list[Tensor]:
    return step.written if isinstance(step, Launch) else tensors_in(step.result)


def sizes_of(launch: Launch) -> dict[Any, int]:
    """Return the estimate for each of a kernel's sizes."""
    estimates = map(launch.tensors[0].env.estimate, launch.sizes)
    return dict(zip(launch.kernel.sizes, estimates, strict=True))


def moved_by_kernel(launch: Launch) -> int:
    kernel, sizes = launch.kernel, sizes_of(launch)
    tensors = dict(zip(kernel.buffers, launch.tensors, strict=True))
    loaded, stored = Counter[Buffer](), Counter[Buffer]()
    size = lambda extent: estimate(extent, sizes)
    for nest, rounds in zip(kernel.nests, kernel.rounds(size), strict=True):
        for load in (node for node in nest.nodes if isinstance(node, Load)):
            loaded[load.buffer] += rounds * math.prod(size(var.extent) for var in load.free)
        for store in nest.stores:
            stored[store.buffer] += rounds * math.prod(size(var.extent) for var in store.over)
    return sum(
        min(count * buffer.dtype.itemsize, nbytes(tensors[buffer]))
        for buffer, count in (*loaded.items(), *stored.items())
        if buffer in tensors  # the state of a recurrence stays in cache
    )


def moved_by_op(node: Node) -> int:
    """Return the bytes that an op reads and writes when it runs on its own, as in eager."""
    if node.route is Route.PYTHON or is_view(node):
        return 0
    results = tensors_in(node.result)
    gathered = {
        read.tensor: points(result.env, read.free) * read.dtype.itemsize
        for result in results
        if isinstance(result, Computed) and result.origin is node
        for read in result.reads
        if any(index.values for index in read.at)
    }
    operands = dict.fromkeys(tensors_in((node.args, node.kwargs)))
    read = sum(min(nbytes(t), nbytes(t.base), gathered.get(t.base, nbytes(t))) for t in operands)
    return read + sum(map(nbytes, results))


def moved_by_plan(plan: Plan) -> int:
    copies = (each.value for each in plan.graph.mutations if each.value not in plan.destinations)
    moved = lambda x: moved_by_op(x) if isinstance(x, Node) else moved_by_kernel(x)
    return 2 * sum(map(nbytes, copies)) + sum(moved(x) * runs for x, runs in plan.runs.items())


def moved_by_eager(graph: Graph) -> int:
    # The copy that ends an input's life stands for an in-place op, which is counted already.
    return sum(moved_by_op(node) for node in graph.nodes if node.op_name != "aten.copy_.default")


def temporary_bytes(plan: Plan, results: set[Tensor]) -> int:
    """Return the total size of the plan's buffers that are neither inputs nor among `results`."""
    buffers = {tensor for launch in plan.launches for tensor in launch.written}
    for node in (*plan.graph.calls, *(step for step in plan.steps if isinstance(step, Node))):
        if node.route is Route.PYTHON:  # it may open a window on another tensor
            buffers.difference_update(tensors_in(node.result))
        elif not _declares_alias(node):
            buffers.update(tensors_in(node.result))
    return sum(map(nbytes, buffers - results - set(tensors_in(plan.graph.inputs))))


def _declares_alias(node: Node) -> bool:
    return hasattr(node.op, "overloadpacket") and may_alias(node.op)


def is_view(node: Node) -> bool:
    return _declares_alias(node) and not is_mutating(node.op)


def predicted_seconds(step: Launch | Node, compilation: Compilation) -> float:
    """Return the estimate of one run. A call on a device with no target gets none."""
    if isinstance(step, Launch):
        own = compilation.targets[step].machine
        nodes = (node for nest in step.kernel.nests for node in nest.nodes)
        work = arithmetic(nodes, Estimator(sizes_of(step)), own)
        parts = work, reading(moved_by_kernel(step))  # the two run side by side
        return 0.0 if step.is_frozen else max(seconds(LAUNCH + part, own) for part in parts)
    devices = (tensor.device for tensor in tensors_in((step.result, step.args)))
    machine = next(map(compilation.machine_for, devices), None)
    return seconds(call_work(step) + reading(moved_by_op(step)), machine) if machine else 0.0
