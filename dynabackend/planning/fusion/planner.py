"""Decides for each tensor whether it is inlined, stored, or both.

Tensors are visited from the outputs back, so every use of one is known, with its indices and its
region, by the time that it is decided.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from dynabackend.graph.graph import Graph, Node, tensors_in
from dynabackend.graph.unknowns import unknowns_in
from dynabackend.graph.values import Assembled, Computed, Read, Tensor, Write
from dynabackend.ops.registry import Context
from dynabackend.planning import costs
from dynabackend.planning.costs import has_long_reduction, points
from dynabackend.planning.freezing import FROZEN_EPOCH, frozen_values
from dynabackend.planning.fusion.inlining import Candidate, Inlining, Refusal
from dynabackend.planning.fusion.merging import try_merge
from dynabackend.planning.fusion.region import Region
from dynabackend.planning.ordering import Unit
from dynabackend.shapes.layout import memory_order
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir.expr import TRUE, Check, Scan
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.traversal import postorder

# A region is offered to at most this many others that read the same tensor.
_MERGE_ATTEMPTS = 4

Uses = dict[Region, list[Read]]


@dataclass
class Layout:
    """What fusion decided."""

    regions: list[Region] = field(default_factory=list)
    calls: dict[Node, Unit] = field(default_factory=dict)
    reasons: dict[Tensor, str] = field(default_factory=dict)  # why each tensor is stored


def form_regions(graph: Graph, context: Context) -> Layout:
    return _Planner(graph, context).run()


class _Planner:
    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph = graph
        self.env = graph.env
        self.context = context
        self.layout = Layout()
        self.pending: dict[Tensor, list[tuple[Region, Read]]] = {}
        self.callers: dict[Tensor, list[Unit]] = {}
        self.from_memory: set[tuple[Tensor, Region]] = set()
        self.binders = {unknown.name: node for node in graph.nodes for unknown in node.binds}
        self.tensors = self._find_tensors()
        self.frozen = frozen_values(graph, self.tensors)
        self.cones = costs.find_cones(self.tensors, set(self.layout.reasons))

    def _find_tensors(self) -> list[Tensor]:
        reasons, calls = self.layout.reasons, self.layout.calls
        for node in self.graph.calls:
            calls[node] = Unit(node.epoch, node.serial, node)
            for tensor in tensors_in((node.args, node.kwargs)):
                reasons.setdefault(tensor.base, f"{node.op_name} reads it from memory")
                self.callers.setdefault(tensor.base, []).append(calls[node])
        reasons |= {m.value: "it is an input's new value" for m in self.graph.mutations}
        reasons |= {t.base: "it is an output" for t in tensors_in(self.graph.outputs)}
        found, pending = set(reasons), list(reasons)
        while pending:
            tensor = pending.pop()
            if isinstance(tensor, Computed | Assembled):
                sources = {read.tensor for read in tensor.reads} - found
                found |= sources
                pending += sources
        return sorted(found, key=lambda tensor: tensor.serial)

    def run(self) -> Layout:
        # Calls keep their order: they may draw random numbers, communicate or raise.
        calls = list(self.layout.calls.values())
        later_call = None
        items: list[Tensor | Unit] = [*self.tensors, *calls]
        for item in sorted(items, key=lambda item: -item.serial):
            if isinstance(item, Tensor):
                self._visit(item)
            else:
                if later_call:
                    item.precede(later_call)
                later_call = item
        self.layout.regions = [r for r in self.layout.regions if r.merged_into is None]
        return self.layout

    def _machine(self, tensor: Tensor) -> Machine:
        return self.context.machine(tensor.device)

    def _visit(self, tensor: Tensor) -> None:
        uses = self._merged_uses(tensor)
        if not uses and tensor not in self.layout.reasons:
            return
        producer: Unit | None
        if isinstance(tensor, Computed):
            producer = self._place(tensor, uses)
            if producer is None:
                return
        elif isinstance(tensor, Assembled):
            self.layout.reasons.setdefault(tensor, "it is written piece by piece")
            producer = self._assemble(tensor)
        else:
            producer = self.layout.calls.get(tensor.origin)
        for region, reads in uses.items():
            if region.unit is not producer:
                region.loads.setdefault(tensor, []).extend(reads)
        if producer:
            for user in self._users(tensor, uses):
                producer.precede(user)

    def _users(self, tensor: Tensor, uses: Uses) -> list[Unit]:
        return [*(region.unit for region in uses), *self.callers.get(tensor, ())]

    def _uses(self, tensor: Tensor) -> Uses:
        raw: Uses = {}
        for region, read in self.pending.get(tensor, ()):
            raw.setdefault(region.current(), []).append(read)
        uses: Uses = {}
        for region, reads in raw.items():
            # Updating one read may split a variable of an earlier one.
            while (updated := list(dict.fromkeys(map(region.updated, reads)))) != reads:
                reads = updated
            uses[region] = reads
        self.pending[tensor] = [(region, read) for region in uses for read in uses[region]]
        return uses

    def _merged_uses(self, tensor: Tensor) -> Uses:
        uses = self._uses(tensor)
        kept: list[Region] = []
        for region, (read, *_) in uses.items():
            if not any(
                try_merge(other, other.updated(uses[other][0]), region, read, self._machine(tensor))
                for other in reversed(kept[-_MERGE_ATTEMPTS:])
            ):
                kept.append(region)
        return uses if len(kept) == len(uses) else self._uses(tensor)

    def _place(self, tensor: Computed, uses: Uses) -> Unit | None:
        """Inlines the tensor or stores it. Returns the unit that stores it, if any does."""
        reasons = self.layout.reasons
        is_too_large = tensor not in reasons and self._would_dominate_memory(tensor, uses)
        candidate = Candidate(tensor, self.cones[tensor], self._machine(tensor), is_too_large)
        plans: dict[Region, Inlining] = {}
        for region, reads in uses.items():
            try:
                self._check_boundaries(tensor, region)
                plans[region] = candidate.inlining(region, reads)
            except Refusal as refusal:
                reasons.setdefault(tensor, str(refusal))
        copies = sum(map(len, uses.values()))
        if copies > 1 and has_long_reduction(tensor) and not tensor.is_pairwise:
            reasons.setdefault(tensor, "it is a reduction with several uses")
        if tensor not in reasons:
            cost = sum(plan.cost for plan in plans.values())
            if is_too_large or cost <= candidate.storing_cost(len(uses)):
                for region, plan in plans.items():
                    region.rows = plan.rows
                    for read in uses[region]:
                        self._inline(region, read, is_repeated=copies > 1)
                return None
            reasons[tensor] = "storing it costs less than computing it again for each use"
        for region in sorted(plans, key=lambda region: -region.unit.height):
            if self._try_hosting(tensor, region, plans[region].rows, uses):
                return region.unit
        return self._start_region(tensor)

    @staticmethod
    def _would_dominate_memory(tensor: Computed, uses: Uses) -> bool:
        return costs.is_too_large_to_store(tensor) and not all(
            region.has_footprint_of(set(region.live(read.free)))
            for region, reads in uses.items()
            for read in reads
        )

    def _check_boundaries(self, tensor: Computed, region: Region) -> None:
        if tensor in self.frozen and region.unit.epoch != FROZEN_EPOCH:
            raise Refusal("it is computed once from frozen parameters")
        if tensor not in self.frozen and region.unit.epoch != tensor.origin.epoch:
            raise Refusal("an in-place op stands between it and its use")
        if (tensor, region) in self.from_memory:
            raise Refusal("a matrix product reads it from memory")

    def _try_hosting(self, tensor: Computed, region: Region, rows: list[Var], uses: Uses) -> bool:
        """Has a region that uses the tensor compute it, and store it for the others."""
        read, *others = uses[region]
        dims = region.covering_loops(read)
        if others or dims is None or not (read.free.issuperset(rows) or region.is_epilogue(read)):
            return False
        if region.is_closed and (
            read.free != set(rows) or isinstance(next(iter(region.stores)), Assembled)
        ):
            return False
        users = self._users(tensor, uses)
        if any(user is not region.unit and user.may_reach(region.unit) for user in users):
            return False
        region.rows = rows
        loops = [var for dim in memory_order(self.env, tensor.type) for var in dims[dim]]
        region.stores[tensor] = Write(tuple(loops), read.at, read)
        region.footprints.append(read.free)
        self._inline(region, read)
        return True

    def _start_region(self, tensor: Computed) -> Unit:
        unit = Unit(FROZEN_EPOCH if tensor in self.frozen else tensor.origin.epoch, tensor.serial)
        over = [Var(size) for size in tensor.shape]
        loops = [over[dim] for dim in memory_order(self.env, tensor.type) if over[dim].extent != 1]
        region = Region(self.env, unit, tensor, loops)
        self.layout.regions.append(region)
        read = Read(tensor, tuple(var.index for var in over), TRUE)
        region.stores[tensor] = Write(tuple(loops), read.at, read)
        self._wait_for_unknowns(tensor, unit)
        if 0 not in tensor.shape:
            self._inline(region, read)
        return unit

    def _assemble(self, tensor: Assembled) -> Unit:
        unit = Unit(tensor.origin.epoch, tensor.serial)
        for write in tensor.writes:
            nodes = postorder(write.operands)
            loops = tuple(var for var in write.over if var.extent != 1)
            region = Region(self.env, unit, tensor, loops)
            region.unsplittable = {node.along for node in nodes if isinstance(node, Scan)}
            region.rows = [var for var in loops if var not in region.unsplittable]
            region.is_closed = True
            region.can_fail = any(isinstance(node, Check) for node in nodes)
            region.stores[tensor] = Write(loops, write.at, write.value, write.mode)
            region.nodes[tensor.origin] = None
            self.layout.regions.append(region)
            for read in nodes:
                if isinstance(read, Read):
                    self.pending.setdefault(read.tensor, []).append((region, read))
        self._wait_for_unknowns(tensor, unit)
        return unit

    def _inline(self, region: Region, read: Read, is_repeated: bool = False) -> None:
        tensor = read.tensor
        assert isinstance(tensor, Computed)
        for source in region.inline(read, fixed_order=is_repeated or tensor.origin.replicated):
            self.pending.setdefault(source.tensor, []).append((region, source))
            if tensor.dense_product:
                self.from_memory.add((source.tensor, region))
        region.is_closed |= tensor.dense_product
        machine = self._machine(tensor)
        if (
            has_long_reduction(tensor)
            and region.points > machine.serial_points
            and points(self.env, region.rows) < machine.fewest_tasks
            and not region.is_closed
        ):
            region.take_rows_from(read, machine.fewest_tasks)
        self._wait_for_unknowns(tensor, region.unit)

    def _wait_for_unknowns(self, tensor: Tensor, unit: Unit) -> None:
        if self.binders:
            for unknown in unknowns_in(tensor):
                if unknown in self.binders:
                    self.layout.calls[self.binders[unknown]].precede(unit)
