"""The result of fusion: kernels and calls in the order in which they run."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from dynabackend.graph.graph import Graph, Node
from dynabackend.graph.values import Read, Tensor
from dynabackend.ops.registry import Context
from dynabackend.planning.decision import Choice, Decision
from dynabackend.planning.freezing import FROZEN_EPOCH
from dynabackend.planning.fusion.planner import Layout
from dynabackend.planning.fusion.region import Region
from dynabackend.planning.in_place import Destinations, can_fail
from dynabackend.planning.joining import Joiner
from dynabackend.planning.matrix_units import with_routes_fixed, without_needless_disguise
from dynabackend.planning.ordering import ScheduleNode, in_running_order
from dynabackend_codegen.ir.expr import Buffer, Expr, load
from dynabackend_codegen.ir.index import dot
from dynabackend_codegen.ir.kernel import Kernel, Nest, Store
from dynabackend_codegen.ir.printing import fingerprint
from dynabackend_codegen.ir.sizes import Size
from dynabackend_codegen.ir.traversal import Rewriter
from dynabackend_codegen.passes.algebra import reassociated, with_shared_squares
from dynabackend_codegen.passes.canonical import canonicalize
from dynabackend_codegen.passes.conditions import with_index_conditions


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


Step = Launch | Allocation | Node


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


def make_plan(graph: Graph, layout: Layout, found: Destinations, context: Context) -> Plan:
    """Turn each region into a kernel, and put kernels and calls in order."""
    regions: dict[ScheduleNode, list[Region]] = {}
    for region in layout.regions:
        regions.setdefault(region.place, []).append(region)
    steps: list[Step] = []
    destinations = found.memory
    joiner = Joiner(regions, destinations, context)
    for places in in_running_order([*layout.calls.values(), *regions], joiner.companions):
        if places[0].call:
            steps.append(places[0].call)
        else:
            joined = [region for place in places for region in regions[place]]
            steps += _kernel_steps(context, joined, destinations)
    lost = found.irreversible.intersection(mutation.target for mutation in graph.mutations)
    restored = tuple(n for n, x in enumerate(graph.inputs) if x in found.copied)
    fails = _fails_after(steps, lost, graph)
    return Plan(graph, steps, destinations, layout.decisions, fails, restored)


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
    tensors: dict[Buffer, Tensor] = {}
    has_matrix_units = context.machine(regions[0].device).matrix_units

    def locate(tensor: Tensor) -> tuple[Buffer, Tensor]:
        destination = destinations.get(tensor, tensor)
        buffer = Buffer(f"t{destination.serial}", destination.element)
        tensors[buffer] = destination
        return buffer, destination

    def to_load(node: Expr) -> Expr:
        if not isinstance(node, Read):
            return without_needless_disguise(node) if has_matrix_units else node
        buffer, destination = locate(node.tensor)
        return load(buffer, dot(node.at, destination.strides), node.mask)

    nests = []
    for region in regions:
        definitions = (with_routes_fixed if has_matrix_units else dict)(region.definitions)
        resolve = Rewriter(region.renames, to_load, definitions=definitions)
        stores = []
        for tensor, write in sorted(region.stores.items(), key=lambda item: item[0].serial):
            if 0 in tensor.shape or any(var.extent == 0 for var in write.over):
                continue
            buffer, destination = locate(tensor)
            index = dot([resolve.index(index) for index in write.at], destination.strides)
            value = resolve.expr(write.value)
            if write.mode.combiner or value is not load(buffer, index):
                stores.append(Store(buffer, index, value, resolve.bound(write.over), write.mode))
        if stores:
            nest = with_shared_squares(Nest(tuple(stores), tuple(region.parallel)))
            nest = with_index_conditions(nest)
            nests.append(reassociated(nest) if context.options.reassociate else nest)
    stored = dict.fromkeys(tensor for region in regions for tensor in region.stores)
    steps: list[Step] = [Allocation(t) for t in stored if 0 in t.shape and t not in destinations]
    if nests:
        call = canonicalize(nests, context.env.estimates)
        nodes = sorted({n for region in regions for n in region.nodes}, key=lambda n: n.serial)
        operands = [tensors[buffer] for buffer in call.buffers]
        scalars = [argument.name for argument in call.arguments]
        device, is_frozen = regions[0].device, regions[0].place.epoch == FROZEN_EPOCH
        steps.append(Launch(call.kernel, operands, call.sizes, scalars, nodes, device, is_frozen))
    return steps
