"""Lets a kernel write a tensor's new values straight over its old ones, where that is safe."""

from __future__ import annotations

from collections import defaultdict

from dynabackend.graph.graph import Graph, Node, Route, may_alias, tensors_in
from dynabackend.graph.values import Assembled, Stored, Tensor
from dynabackend.ops.registry import Context, aten
from dynabackend.planning.costs import nbytes
from dynabackend.planning.fusion.planner import Layout
from dynabackend.planning.fusion.region import Region
from dynabackend.planning.ordering import ScheduleNode
from dynabackend_codegen.ir.index import Index, Var

_CHEAP_COPY_BYTES = 64 << 10


def can_fail(call: Node) -> bool:
    """Return whether a call may raise for some values of its operands."""
    return call.route is Route.FALLBACK or call.op is aten._assert_scalar.default


def find_destinations(graph: Graph, layout: Layout, context: Context) -> dict[Tensor, Tensor]:
    """Return the tensor in whose memory each patch and each new value of an input is stored.

    This also adds the order between kernels that those writes need.
    """
    finder = _Finder(graph, layout, context)
    final = {mutation.value for mutation in graph.mutations}
    for tensor in sorted(finder.writers, key=lambda tensor: tensor.serial):
        # `verify` may go back to any earlier value.
        if isinstance(tensor, Assembled) and tensor.update and not context.options.verify:
            under = tensor.update.under
            if under not in final and under in finder.writers[tensor][0].loads:
                finder.try_overwriting(under, tensor)
    for mutation in graph.mutations:
        if mutation.value not in finder.destinations and mutation.value not in finder.tenant:
            finder.try_overwriting(
                finder.tenant.get(mutation.target, mutation.target), mutation.value
            )
    return finder.destinations


class _Finder:
    def __init__(self, graph: Graph, layout: Layout, context: Context) -> None:
        self.context = context
        self.destinations: dict[Tensor, Tensor] = {}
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
        self.fallible += [region.place for region in layout.regions if region.can_fail]

    def try_overwriting(self, old: Tensor, new: Tensor) -> None:
        """Store `new` in the memory of `old`, if all that reads `old` can come first."""
        destination = self.destinations.get(old, old)
        first, *later = self.writers[new]
        if self.tenant.get(destination, destination) is not old or not self._may_reuse(
            old, destination, new
        ):
            return
        loops = set(first.live(first.stores[new].over))
        others = [place for place in self.readers[old] if place is not first.place]
        if destination in self.mutated and not self.context.machine(new.device).writes_race:
            # Inputs are written after all that can fail, so that a failed call can be repeated
            # eagerly. That is worth a copy of a small input, and not of a large one.
            waits = [place for place in self.fallible if place is not first.place]
            if nbytes(destination) <= _CHEAP_COPY_BYTES or not any(
                map(first.place.may_reach, waits)
            ):
                others += waits
        if (
            not first.can_fail  # eager would raise before it changed anything
            and _reads_only_what_it_writes(first, old, new)
            and not any(old in region.loads for region in later)
            and self.updated_loops.get(first, loops) == loops
            and not any(map(first.place.may_reach, others))
        ):
            self.destinations[new], self.tenant[destination] = destination, new
            self.updated_loops[first] = loops
            for place in others:
                place.precede(first.place)

    def _may_reuse(self, old: Tensor, destination: Tensor, new: Tensor) -> bool:
        if destination in self.mutated:
            is_free = new not in self.returned and self.final.get(new, destination) is destination
        else:
            is_ours = not isinstance(old, Stored) or (old.origin and not may_alias(old.origin.op))
            is_free = is_ours and not (old in self.returned or old.is_frozen or new in self.final)
        is_exposed = new in self.calls or new in self.returned
        return (
            is_free
            and (new.strides == destination.strides or not is_exposed)
            and not any(
                may_alias(node.op) for node in (*self.calls.get(old, ()), *self.calls.get(new, ()))
            )
        )


def _reads_only_what_it_writes(region: Region, old: Tensor, new: Tensor) -> bool:
    def final(at: tuple[Index, ...]) -> list[Index]:
        return [index.substitute(region.renames) for index in at]

    written = final(region.stores[new].at)
    return all(final(read.at) == written for read in region.loads.get(old, ()))
