"""The result of fusion: kernels and calls in the order in which they run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from dynabackend.graph.graph import Graph, Node, Route
from dynabackend.graph.values import Stored, Tensor
from dynabackend.ops.registry import Context, aten
from dynabackend.planning.analysis import analyse
from dynabackend.planning.chunks.loop import WRITING, ChunkLoop
from dynabackend.planning.decision import Choice, Decision
from dynabackend.planning.freezing import FROZEN_EPOCH
from dynabackend.planning.fusion.planner import Layout, form_regions
from dynabackend.planning.fusion.region import Region
from dynabackend.planning.in_place import Destinations, can_fail, find_destinations
from dynabackend.planning.joining import Joiner
from dynabackend.planning.nests import nests_of, regions_by_place
from dynabackend.planning.ordering import in_running_order
from dynabackend.planning.recurrences import plan_recurrence
from dynabackend_codegen.ir.expr import Buffer
from dynabackend_codegen.ir.kernel import Kernel
from dynabackend_codegen.ir.printing import fingerprint
from dynabackend_codegen.ir.sizes import Size
from dynabackend_codegen.passes.canonical import Invocation, canonicalize


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of a kernel. `tensors`, `sizes` and `scalars` match its parameters."""

    kernel: Kernel
    tensors: list[Tensor]
    sizes: list[Size]
    scalars: list[str]
    nodes: list[Node]  # the ops whose work it does
    device: torch.device
    is_frozen: bool = False  # it need run only once

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.kernel)

    @property
    def written(self) -> list[Tensor]:
        pairs = zip(self.kernel.buffers, self.tensors, strict=True)
        return [tensor for buffer, tensor in pairs if buffer in self.kernel.written]

    @property
    def ops(self) -> list[str]:
        """The ops' names without namespace or overload, each once."""
        names = (node.op_name.split(".") for node in self.nodes)
        return list(dict.fromkeys(parts[min(1, len(parts) - 1)] for parts in names))


@dataclass(frozen=True)
class Allocation:
    """A tensor that needs memory and nothing else, since it has no elements."""

    tensor: Tensor


@dataclass(frozen=True)
class Bracket:
    """The start or the end of the steps that a `ChunkLoop` repeats."""

    call: Node
    opens: bool
    regions: tuple[Region, ...] = ()  # those of the body


Step = Launch | Allocation | Bracket | Node


@dataclass(frozen=True)
class Plan:
    graph: Graph
    steps: list[Step]
    destinations: dict[Tensor, Tensor]  # for each tensor that is written in place, whose memory
    decisions: list[Decision]
    # A step that can fail may run once an input's old values are lost, so no call is repeated.
    fails_after_updating: bool
    restored: tuple[int, ...]  # the positions of the inputs that a failed call puts back

    @property
    def reasons(self) -> dict[Tensor, str]:
        """Why each tensor that a kernel writes is stored."""
        stored = (each for each in self.decisions if each.choice is Choice.STORE)
        return {each.subject: each.reason for each in stored if isinstance(each.subject, Tensor)}

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def runs(self) -> dict[Launch | Node, int]:
        """The kernels, and the calls that are more than Python, with how often each is made."""
        found, trips = dict[Launch | Node, int](), 1
        for step in self.steps:
            if isinstance(step, Bracket):
                trips = step.call.op.trips if step.opens else 1
            elif (
                isinstance(step, Launch) or getattr(step, "route", Route.PYTHON) is not Route.PYTHON
            ):
                found[step] = trips  # type: ignore[index]
        return found


def make_plan(graph: Graph, layout: Layout, found: Destinations, context: Context) -> Plan:
    """Turn each region into a kernel, and put kernels and calls in order."""
    regions = regions_by_place(layout)
    steps: list[Step] = []
    destinations, decisions = found.memory, [*layout.decisions]
    joiner = Joiner(regions, destinations, context)
    for places in in_running_order([*layout.calls.values(), *regions], joiner.companions):
        if (call := places[0].call) and isinstance(call.op, ChunkLoop):
            body = _plan_of_loop(call, context)
            steps += body.steps
            destinations, decisions = destinations | body.destinations, decisions + body.decisions
        elif call:
            steps += _loop_steps(context, call) if call.route is Route.LOOP else [call]
        else:
            joined = [region for place in places for region in regions[place]]
            steps += _kernel_steps(context, joined, destinations)
    lost = found.irreversible.intersection(mutation.target for mutation in graph.mutations)
    restored = tuple(n for n, x in enumerate(graph.inputs) if x in found.copied)
    fails = _fails_after(steps, lost, graph)
    return Plan(graph, steps, destinations, decisions, fails, restored)


def _plan_of_loop(call: Node, context: Context) -> Plan:
    """Plan one trip, whose steps find their windows first, and write their results into those."""
    loop: ChunkLoop = call.op
    graph, ranges = loop.body, context.env.ranges
    results, updates = graph.outputs, graph.mutations
    graph.outputs = [*results, *loop.stored]
    analysis = analyse(graph, replace(context, is_training=False))
    analysis.required |= dict.fromkeys(loop.stored, "a loop stores some of its rows at a time")
    analysis.loaded = {*loop.stored}
    layout = form_regions(graph, analysis, context)
    graph.outputs, context.env.ranges = results, ranges
    graph.mutations = [each for each in updates if not isinstance(each.value, Stored)]
    found = find_destinations(graph, layout, context, loop.matrices)
    found.memory.update(
        loop.written | {x.value: x.target for x in updates if x not in graph.mutations}
    )
    plan = make_plan(graph, layout, found, context)
    steps: list[Step] = [*map(Allocation, call.result), Bracket(call, True, (*layout.regions,))]
    steps += [
        Node("window", aten.detach.default, (outer,), {}, Route.PYTHON, inner)
        for inner, outer in loop.windows.items()
    ]
    for step in plan.steps:
        if isinstance(step, Node) and step.result in found.memory:
            kwargs = {**step.kwargs, "out": found.memory[step.result]}
            step = replace(step, op=WRITING[step.op], kwargs=kwargs)
        steps.append(step)
    copies = ((x.target, x.value) for x in updates if x.value not in found.memory)
    steps += [Node("total", aten.copy_.default, pair, {}, Route.PYTHON) for pair in copies]
    return replace(plan, steps=[*steps, Bracket(call, False)])


def _fails_after(steps: list[Step], inputs: set[Tensor], graph: Graph) -> bool:
    """Return whether a step can fail once one of `inputs` or a mutating op's operand is written."""
    checks, has_written = set(graph.checks), False
    for step in steps:
        if isinstance(step, Launch):
            has_written |= not inputs.isdisjoint(step.written)
            is_first = not graph.checks_all or not checks.isdisjoint(step.written)
            if has_written and step.kernel.faults and is_first:
                return True
        elif isinstance(step, Node):
            has_written |= step.epoch > 0
            if has_written and can_fail(step):
                return True
    return False


def _kernel_steps(
    context: Context, regions: list[Region], destinations: dict[Tensor, Tensor]
) -> list[Step]:
    nests, tensors = nests_of(regions, destinations, context)
    stored = dict.fromkeys(tensor for region in regions for tensor in region.stores)
    steps: list[Step] = [Allocation(t) for t in stored if 0 in t.shape and t not in destinations]
    if nests:
        nodes = sorted({n for region in regions for n in region.nodes}, key=lambda n: n.serial)
        launch = _launch(canonicalize(nests, context.env.estimates), tensors, nodes)
        steps.append(replace(launch, is_frozen=regions[0].place.epoch == FROZEN_EPOCH))
    return steps


def _loop_steps(context: Context, node: Node) -> list[Step]:
    call, tensors, inner = plan_recurrence(node.op, context)
    launches = [_launch(call, tensors, [node, *inner])] if call else []
    written = {tensor for launch in launches for tensor in launch.written}
    return [*(Allocation(tensor) for tensor in node.result if tensor not in written), *launches]


def _launch(call: Invocation, tensors: dict[Buffer, Tensor], nodes: list[Node]) -> Launch:
    operands = [tensors[buffer] for buffer in call.buffers]
    scalars = [argument.name for argument in call.arguments]
    return Launch(call.kernel, operands, call.sizes, scalars, nodes, operands[-1].device)
