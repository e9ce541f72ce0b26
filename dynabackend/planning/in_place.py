"""Lets a kernel write a tensor's new values straight over its old ones, where that is safe."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence

from dynabackend.graph.graph import Graph, Node, Route, may_alias, tensors_in
from dynabackend.graph.values import Assembled, Stored, Tensor
from dynabackend.ops.registry import Context, aten
from dynabackend.planning.costs import nbytes
from dynabackend.planning.fusion.planner import Layout
from dynabackend.planning.fusion.region import Region
from dynabackend.planning.ordering import ScheduleNode
from dynabackend.torch_api.ops import OperatorBase
from dynabackend_codegen.ir.expr import Arranged
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.traversal import postorder

_CHEAP_COPY_BYTES = 64 << 10
_NEVER_RAISE = (operator.add, operator.sub, operator.mul, operator.neg, operator.getitem)


def _is_arithmetic(call: Node) -> bool:
    return call.route is Route.PYTHON and not isinstance(call.op, OperatorBase)


def can_fail(call: Node) -> bool:
    """Return whether a call may raise for some values of its operands."""
    if _is_arithmetic(call):
        return call.op not in _NEVER_RAISE
    return call.route is Route.FALLBACK or call.op is aten._assert_scalar.default


def find_destinations(
    graph: Graph, layout: Layout, context: Context, spare: Sequence[Tensor] = ()
) -> Destinations:
    """Decide what is written in place, and add the order between kernels that this needs.

    With `graph.checks_all`, no input is written before a step that can fail, unless the call can
    still be repeated. Each of the `spare` temporaries may overwrite another that it is made from.
    """
    found = Destinations(graph, layout, context)
    final = {mutation.value for mutation in graph.mutations}
    for tensor in sorted(found.writers, key=lambda tensor: tensor.serial):
        # `verify` may go back to any earlier value.
        if isinstance(tensor, Assembled) and tensor.update and not context.options.verify:
            under = tensor.update.under
            if under not in final and under in found.writers[tensor][0].loads:
                found.try_overwriting(under, tensor)
    for old, new in itertools.combinations(spare, 2):
        is_read = any(old in region.loads for region in found.writers.get(new, ()))
        if is_read and old.type == new.type and new not in found.memory:
            found.try_overwriting(old, new, is_spare=True)
    for mutation in graph.mutations:
        if mutation.value not in found.memory and mutation.value not in found.tenant:
            old = found.tenant.get(mutation.target, mutation.target)
            found.try_overwriting(old, mutation.value)
    found.irreversible -= found.copied
    return found


class Destinations:
    def __init__(self, graph: Graph, layout: Layout, context: Context) -> None:
        self.context = context
        self.always_waits = graph.checks_all
        # Where each patch and each new value of an input is stored.
        self.memory: dict[Tensor, Tensor] = {}
        # The inputs whose old values are still needed to repeat the call, once they are written.
        self.irreversible: set[Tensor] = set()
        self.copied: set[Tensor] = set()  # the inputs that a failed call restores from a copy
        updates = (node.args for node in graph.nodes if node.op is aten.copy_.default)
        # For each input, the serial of its last update.
        self.times = {old: new.serial for old, new, *_ in updates if tensors_in(new)}
        self.tenant: dict[Tensor, Tensor] = {}  # the latest value in each destination
        self.returned = graph.returned
        self.final = {mutation.value: mutation.target for mutation in graph.mutations}
        self.mutated = set(self.final.values())
        self.writers: dict[Tensor, list[Region]] = defaultdict(list)
        self.readers: dict[Tensor, list[ScheduleNode]] = defaultdict(list)
        self.calls: dict[Tensor, list[Node]] = defaultdict(list)
        self.updated_loops: dict[Region, set[Var]] = {}
        for region in layout.regions:
            for tensor in region.stores:
                self.writers[tensor].append(region)
            for tensor in region.loads:
                self.readers[tensor].append(region.place)
        for node, place in layout.calls.items():
            for tensor in tensors_in((node.args, node.kwargs)):
                self.readers[tensor.base].append(place)
                self.calls[tensor.base].append(node)
        self.fallible = [place for node, place in layout.calls.items() if can_fail(node)]
        checking = [region for region in layout.regions if region.can_fail]
        if graph.checks_all:
            checking = [region for alone in graph.checks for region in self.writers[alone]]
        self.fallible += [region.place for region in checking]

    def try_overwriting(self, old: Tensor, new: Tensor, is_spare: bool = False) -> None:
        """Store `new` in the memory of `old`, if all that reads `old` can come first."""
        destination = self.memory.get(old, old)
        first, *later = self.writers[new]
        is_tenant = self.tenant.get(destination, destination) is old
        if not (is_tenant and self._may_reuse(old, destination, new)):
            return
        loops = set(first.live(first.stores[new].over))
        others = [place for place in self.readers[old] if place is not first.place]
        is_patch = isinstance(new, Assembled) and bool(new.update and new.update.under is old)
        # A write of values that owe nothing to the old ones can simply be made again.
        is_repeatable = (
            destination not in self.irreversible
            and not others
            and not any(region.stores[new].mode.combiner for region in later)
            and (old not in first.loads or is_patch)
        )
        is_copied = False
        if destination in self.mutated and not self.context.machine(new.device).writes_race:
            # Inputs are written after all that can fail, so that a failed call can be repeated
            # eagerly. That is worth a copy of a small input, and of a large one only if it must be.
            waits = [place for place in self.fallible if place is not first.place]
            blocked = [*filter(first.place.may_reach, waits)]
            is_small = nbytes(destination) <= _CHEAP_COPY_BYTES
            if is_small and blocked and all(x.call and _is_arithmetic(x.call) for x in blocked):
                is_copied = True  # beforehand, so that the kernel can still work in place
            elif is_small or not blocked:
                others += waits
            elif self.always_waits:
                time = self.times[destination]
                others += [place for place in waits if place.serial < time or not is_repeatable]
        if (
            (is_spare or not first.can_fail)  # eager would raise before it changed anything
            and _reads_only_what_it_writes(first, old, new)
            and not any(old in region.loads for region in later)
            and self.updated_loops.get(first, loops) == loops
            and not any(map(first.place.may_reach, others))
        ):
            self.memory[new], self.tenant[destination] = destination, new
            self.updated_loops[first] = loops
            if is_copied:
                self.copied.add(destination)
            elif not is_repeatable:
                self.irreversible.add(destination)
            for place in others:
                place.precede(first.place)

    def _may_reuse(self, old: Tensor, destination: Tensor, new: Tensor) -> bool:
        if destination in self.mutated:
            is_free = new not in self.returned and self.final.get(new, destination) is destination
        else:
            is_ours = not isinstance(old, Stored) or (old.origin and not may_alias(old.origin.op))
            is_free = is_ours and not (old in self.returned or old.is_frozen or new in self.final)
        is_exposed = new in self.calls or new in self.returned
        is_viewed = any(may_alias(node.op) for x in (old, new) for node in self.calls.get(x, ()))
        return is_free and (new.strides == destination.strides or not is_exposed) and not is_viewed


def _reads_only_what_it_writes(region: Region, old: Tensor, new: Tensor) -> bool:
    def final(at: tuple[Index, ...]) -> list[Index]:
        return [index.substitute(region.renames) for index in at]

    written = [final(write.at) for tensor, write in region.writes() if tensor is new]
    if not all(final(read.at) in written for read in region.loads.get(old, ())):
        return False
    # A sort may become a network, which reads its whole row for each element that it writes.
    nodes = postorder(region.definitions.values()) if old in region.loads else ()
    return not any(isinstance(node, Arranged) for node in nodes)
