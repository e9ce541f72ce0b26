"""Lets a kernel write an input's new value straight over the old one, where that is safe."""

from __future__ import annotations

from dynabackend.graph.graph import Graph, Mutation, Node, Route, may_alias, tensors_in
from dynabackend.graph.values import Stored, Tensor
from dynabackend.ops.registry import aten
from dynabackend.planning.costs import nbytes
from dynabackend.planning.fusion.planner import Layout
from dynabackend.planning.fusion.region import Region
from dynabackend.planning.ordering import Unit
from dynabackend_codegen.ir.index import Index, Var

_ASSERTIONS = (aten._assert_scalar.default,)
_CHEAP_COPY_BYTES = 64 << 10


def can_fail(call: Node) -> bool:
    """Return whether a call may raise for some values of its operands."""
    return call.route is Route.FALLBACK or call.op in _ASSERTIONS


def find_destinations(graph: Graph, layout: Layout) -> dict[Tensor, Stored]:
    """The input in whose memory each new value can be stored. Adds the order that this needs."""
    if not graph.mutations:
        return {}
    writers: dict[Tensor, list[Region]] = {}
    readers: dict[Tensor, list[Unit]] = {}
    calls: dict[Tensor, list[Node]] = {}
    for region in layout.regions:
        for tensor in region.stores:
            writers.setdefault(tensor, []).append(region)
        for tensor in region.loads:
            readers.setdefault(tensor, []).append(region.unit)
    for node, unit in layout.calls.items():
        for tensor in tensors_in((node.args, node.kwargs)):
            readers.setdefault(tensor.base, []).append(unit)
            calls.setdefault(tensor.base, []).append(node)

    fallible = [unit for node, unit in layout.calls.items() if can_fail(node)]
    fallible += [region.unit for region in layout.regions if region.can_fail]
    destinations: dict[Tensor, Stored] = {}
    updated_loops: dict[Region, set[Var]] = {}
    for mutation in graph.mutations:
        target, value = mutation.target, mutation.value
        first, *later = writers[value]
        loops = set(first.live(first.stores[value].over))
        others = [unit for unit in readers.get(target, ()) if unit is not first.unit]
        # Inputs are written after all that can fail, so that a failed call can be repeated eagerly.
        # That is worth a copy of a small input, and not of a large one.
        waits = [
            unit for unit in fallible if unit is not first.unit and target.device.type == "cpu"
        ]
        if nbytes(target) <= _CHEAP_COPY_BYTES or not any(map(first.unit.may_reach, waits)):
            others += waits
        if (
            not any(may_alias(node.op) for node in (*calls.get(target, ()), *calls.get(value, ())))
            and (value not in calls or value.strides == target.strides)
            and not first.can_fail  # eager would raise before it changed anything
            and _reads_only_what_it_writes(first, mutation)
            and not any(target in region.loads for region in later)
            and updated_loops.get(first, loops) == loops
            and not any(first.unit.may_reach(unit) for unit in others)
        ):
            destinations[value] = target
            updated_loops[first] = loops
            for unit in others:
                unit.precede(first.unit)
    return destinations


def _reads_only_what_it_writes(region: Region, mutation: Mutation) -> bool:
    def final(at: tuple[Index, ...]) -> list[Index]:
        return [index.substitute(region.renames) for index in at]

    written = final(region.stores[mutation.value].at)
    return all(final(read.at) == written for read in region.loads.get(mutation.target, ()))
