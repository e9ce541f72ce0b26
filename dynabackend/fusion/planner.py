"""Decides for each tensor whether it is inlined, stored, or both.

Tensors are visited from the outputs back, so every use of one is known, with its indices and its
region, by the time that it is decided.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from dynabackend.fusion import costs
from dynabackend.fusion.costs import Machine, has_long_reduction, nbytes, points
from dynabackend.fusion.freezing import FROZEN_EPOCH, frozen_values
from dynabackend.fusion.merging import try_merge
from dynabackend.fusion.region import Region
from dynabackend.fusion.rows import can_narrow, evaluations, narrowed
from dynabackend.fusion.units import Unit
from dynabackend.graph.graph import Graph, Node, tensors_in
from dynabackend.graph.unknowns import unknowns_in
from dynabackend.graph.values import Assembled, Computed, Read, Tensor, Write
from dynabackend.ops.registry import Context
from dynabackend.shapes.layout import memory_order
from dynabackend_codegen.index import Var
from dynabackend_codegen.ir import TRUE, Scan
from dynabackend_codegen.traversal import postorder

# A region is offered to at most this many others that read the same tensor.
_MERGE_ATTEMPTS = 4

Uses = dict[Region, list[Read]]


@dataclass
class Layout:
    """What fusion decided."""

    regions: list[Region] = field(default_factory=list)
    calls: dict[Node, Unit] = field(default_factory=dict)
    reasons: dict[Tensor, str] = field(default_factory=dict)  # why each tensor is stored


@dataclass(frozen=True)
class Inlining:
    cost: float
    rows: list[Var]


class Refusal(Exception):
    """Why a tensor is not inlined into a region."""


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
        return costs.GPU if self.context.runs_on_gpu(tensor.device) else costs.CPU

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
        must_inline = (
            tensor not in reasons
            and costs.is_too_large_to_store(tensor)
            and not all(
                region.has_footprint_of(set(region.live(read.free)))
                for region, reads in uses.items()
                for read in reads
            )
        )
        plans: dict[Region, Inlining] = {}
        for region, reads in uses.items():
            try:
                plans[region] = self._plan_inlining(tensor, region, reads, must_inline)
            except Refusal as refusal:
                reasons.setdefault(tensor, str(refusal))
        copies = sum(map(len, uses.values()))
        if copies > 1 and has_long_reduction(tensor) and not tensor.is_pairwise:
            reasons.setdefault(tensor, "it is a reduction with several uses")
        if tensor not in reasons:
            if must_inline or sum(p.cost for p in plans.values()) <= self._storing_cost(
                tensor, uses
            ):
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

    def _plan_inlining(
        self, tensor: Computed, region: Region, reads: list[Read], must: bool
    ) -> Inlining:
        machine, cone, env = self._machine(tensor), self.cones[tensor], self.env
        if tensor in self.frozen and region.unit.epoch != FROZEN_EPOCH:
            raise Refusal("it is computed once from frozen parameters")
        if tensor not in self.frozen and region.unit.epoch != tensor.origin.epoch:
            raise Refusal("an in-place op stands between it and its use")
        if (tensor, region) in self.from_memory:
            raise Refusal("a matrix product reads it from memory")
        if region.size + len(tensor.nodes) * len(reads) > costs.LARGEST_REGION * (4 if must else 1):
            raise Refusal("the kernel that uses it is large enough already")
        if tensor.dense_product:
            self._check_epilogue(region, reads)
        reduces = has_long_reduction(tensor)
        if reduces and region.is_closed and not must:
            raise Refusal("a scatter, scan or matrix product takes no other reduction")
        rows, cost = region.rows, 0.0
        for read in reads:
            used = set(region.live(read.free))
            count = least = points(env, used)
            work = least * cone.work if reduces else 0
            if region.is_epilogue(read):
                self._check_sibling(tensor, region, work, machine)
            elif not used.issuperset(rows):
                count = evaluations(env, rows, used)
                is_wasteful = (count - least) * cone.work > least + machine.launch / 16
                if (reduces or cone.reduces or is_wasteful) and not region.is_closed:
                    total = int(max(region.points, work))
                    kept = self._rows_for(tensor, rows, used, total, must)
                    if region.reduced_rows and not must and kept and kept[0] is not rows[0]:
                        kept = None
                    rows, count = (rows, count) if kept is None else (kept, least)
                if reduces and not used.issuperset(rows) and not must:
                    raise Refusal("its uses need it whole, or across their rows")
            is_few = region.reduced_rows or points(env, rows) < machine.fewest_rows
            is_per_point = tensor.reduces_pairs and not tensor.is_pairwise
            if (
                is_few
                and is_per_point
                and read in region.inside_reductions
                and work > machine.launch * 16
            ):
                raise Refusal("a kernel of its own may share its pass with others")
            share = min(1.0, least / max(tensor.estimated_numel, 1))
            cost += count * cone.work + machine.traffic(cone.bytes_read) * share
        return Inlining(cost, rows)

    def _rows_for(
        self, tensor: Computed, rows: list[Var], used: set[Var], work: int, must: bool
    ) -> list[Var] | None:
        machine = self._machine(tensor)
        kept = narrowed(self.env, rows, used, work, machine)
        # Other rows change the order in which memory is walked, which only more can pay for.
        if kept is None and (self.cones[tensor].reduces or nbytes(tensor) > machine.cache_bytes):
            scattered = [var for var in rows if var in used]
            if (must and scattered) or can_narrow(self.env, rows, scattered, work, machine):
                return scattered
        return kept

    @staticmethod
    def _check_sibling(tensor: Computed, region: Region, work: float, machine: Machine) -> None:
        extents = [var.extent for node in tensor.reductions for var in node.over]
        if work > machine.serial_work and extents != [var.extent for var in region.reduced_rows]:
            raise Refusal("it shares no loop with the reduction beside it")

    @staticmethod
    def _check_epilogue(region: Region, reads: list[Read]) -> None:
        dims = region.covering_loops(reads[0])
        in_step = dims is not None and [var for loops in dims for var in loops] == region.rows
        if len(reads) > 1 or region.reductions or region.is_closed or not in_step:
            raise Refusal("only elementwise ops in its own layout join a matrix product")

    def _storing_cost(self, tensor: Computed, uses: Uses) -> float:
        machine, cone = self._machine(tensor), self.cones[tensor]
        once = tensor.estimated_numel * cone.work + machine.traffic(cone.bytes_read)
        # With several regions, the first stores what it computes anyway.
        launch = machine.launch if len(uses) == 1 else 0
        return once + launch + machine.traffic(nbytes(tensor)) * max(len(uses), 2)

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
        for source in region.inline(read, ordered=is_repeated or tensor.origin.replicated):
            self.pending.setdefault(source.tensor, []).append((region, source))
            if tensor.dense_product:
                self.from_memory.add((source.tensor, region))
        region.is_closed |= tensor.dense_product
        machine = self._machine(tensor)
        if (
            has_long_reduction(tensor)
            and region.points > machine.serial_work
            and points(self.env, region.rows) < machine.fewest_rows
            and not region.is_closed
        ):
            region.take_rows_from(read, machine.fewest_rows)
        self._wait_for_unknowns(tensor, region.unit)

    def _wait_for_unknowns(self, tensor: Tensor, unit: Unit) -> None:
        if self.binders:
            for unknown in unknowns_in(tensor):
                if unknown in self.binders:
                    self.layout.calls[self.binders[unknown]].precede(unit)
