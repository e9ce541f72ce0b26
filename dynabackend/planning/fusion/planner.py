"""Decides for each tensor whether it is inlined, stored, or both.

Tensors are visited from the outputs back, so every use of one is known, with its indices and its
region, by the time that it is decided.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from dynabackend.graph.graph import Graph, Node, tensors_in
from dynabackend.graph.unknowns import unknowns_in
from dynabackend.graph.values import Assembled, Computed, Read, Tensor, Write
from dynabackend.ops.registry import Context, aten
from dynabackend.planning import costs
from dynabackend.planning.analysis import Analysis
from dynabackend.planning.contraction import Contraction
from dynabackend.planning.costs import has_long_reduction, points
from dynabackend.planning.decision import Choice, Decision, decide
from dynabackend.planning.freezing import FROZEN_EPOCH, frozen_values
from dynabackend.planning.fusion.inlining import Candidate, Inlining, Refusal
from dynabackend.planning.fusion.merging import try_merge
from dynabackend.planning.fusion.region import Region
from dynabackend.planning.ordering import ScheduleNode
from dynabackend.planning.patches import SMALL_SHARE
from dynabackend.planning.unrolling import unroll_small_matrices
from dynabackend.shapes.env import floor_divide
from dynabackend.shapes.layout import memory_order
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.expr import TRUE, Check, Const, Scan, looped
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.sizes import is_static
from dynabackend_codegen.ir.traversal import postorder

# A region is offered to at most this many others that read the same tensor.
_MERGE_ATTEMPTS = 4
_LEAST_GAIN_FROM_MEMORY = 1.3
_MASK_WORK = 16  # in simple instructions for each element

Uses = dict[Region, list[Read]]


@dataclass
class Layout:
    """What fusion decided."""

    regions: list[Region] = field(default_factory=list)
    calls: dict[Node, ScheduleNode] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)


def form_regions(graph: Graph, analysis: Analysis, context: Context) -> Layout:
    unroll_small_matrices(graph, analysis, context)
    layout = _Planner(graph, analysis, context).run()
    stored = [tensor for region in layout.regions for tensor in region.stores]
    stored += [tensor.base for tensor in tensors_in([node.result for node in graph.calls])]
    kept = graph.returned.union(tensors_in(graph.inputs), (x.value for x in graph.mutations))
    pairwise = (tensor for tensor in analysis.tensors if tensor in analysis.pairwise)
    temporaries = (tensor for tensor in stored if tensor not in kept)
    analysis.budget.guard(temporaries, [*pairwise, *analysis.outer_products])
    return layout


def _by_groups(tensor: Tensor, uses: Uses) -> Uses:
    """Keep one read of each group of a table, since inlining that defines the others too."""
    if not (table := tensor.table):
        return uses
    return {
        region: [*{(table.first(x.at) or x.at, x.mask): x for x in reads}.values()]
        for region, reads in uses.items()
    }


class _Planner:
    def __init__(self, graph: Graph, analysis: Analysis, context: Context) -> None:
        self.env = graph.env
        self.context = context
        self.analysis = analysis
        self.tensors = analysis.tensors
        self.layout = Layout(decisions=list(analysis.decisions))
        self.pending: dict[Tensor, list[tuple[Region, Read]]] = {}
        self.callers: dict[Tensor, list[ScheduleNode]] = {}
        for node in graph.calls:
            place = self.layout.calls[node] = ScheduleNode(node.epoch, node.serial, node)
            for tensor in tensors_in((node.args, node.kwargs)):
                self.callers.setdefault(tensor.base, []).append(place)
        self.from_memory: set[tuple[Tensor, Region]] = set()
        self.split_by_target: set[Region] = set()  # their rows stay whole, however few they are
        self.patch_of = {
            t.update.under: t for t in self.tensors if t.update and isinstance(t, Assembled)
        }
        self.binders = {unknown.name: node for node in graph.nodes for unknown in node.binds}
        self.new_values = {mutation.value for mutation in graph.mutations}
        self.frozen = frozen_values(graph, analysis)
        self.producers = costs.producer_costs(analysis)

    def run(self) -> Layout:
        # Calls keep their order: they may draw random numbers, communicate or raise.
        calls = list(self.layout.calls.values())
        later_call = None
        items: list[Tensor | ScheduleNode] = [*self.tensors, *calls]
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
        if not uses and tensor not in self.analysis.required:
            return
        producer: ScheduleNode | None
        if isinstance(tensor, Computed):
            producer = self._place(tensor, _by_groups(tensor, uses))
            if producer is None:
                return
        elif isinstance(tensor, Assembled):
            reason = self.analysis.required.get(tensor, "it is written piece by piece")
            self.layout.decisions.append(Decision(tensor, Choice.STORE, None, reason))
            producer = self._assemble(tensor)
        else:
            producer = self.layout.calls.get(tensor.origin)
        for region, reads in uses.items():
            if region.place is not producer:
                region.loads.setdefault(tensor, []).extend(reads)
        if producer:
            for user in self._users(tensor, uses):
                producer.precede(user)

    def _users(self, tensor: Tensor, uses: Uses) -> list[ScheduleNode]:
        return [*(region.place for region in uses), *self.callers.get(tensor, ())]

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
        # A region may also pick single elements, as a loss does.
        whole = {r: next(filter(r.covering_loops, own), own[0]) for r, own in uses.items()}
        for region, read in whole.items():
            if not any(
                try_merge(other, other.updated(whole[other]), region, read, self._machine(tensor))
                for other in reversed(kept[-_MERGE_ATTEMPTS:])
            ):
                kept.append(region)
        return uses if len(kept) == len(uses) else self._uses(tensor)

    def _place(self, tensor: Computed, uses: Uses) -> ScheduleNode | None:
        """Inline the tensor or store it. Return the node that stores it, if any does."""
        analysis, is_weighting = self.analysis, self._is_weighting(tensor, uses)
        is_weighting = is_weighting or self._normalises_long_rows(tensor, uses)
        is_streamed = is_weighting or self._is_streamed(tensor, uses)
        machine, refusal = self._machine(tensor), analysis.required.get(tensor)
        candidate = Candidate(tensor, self.producers[tensor], machine, analysis, is_streamed)
        plans: dict[Region, Inlining] = {}
        for region, reads in uses.items():
            try:
                self._check_boundaries(tensor, region)
                plans[region] = candidate.inlining(region, reads)
            except Refusal as reason:
                refusal = refusal or str(reason)
        copies = len(uses) if tensor.ranks else sum(map(len, uses.values()))
        if copies > 1 and has_long_reduction(tensor) and tensor not in analysis.pairwise:
            refusal = refusal or "it is a reduction with several uses"
        inlined = Choice.RECOMPUTE if copies > 1 else Choice.INLINE
        inlining = sum(plan.seconds for plan in plans.values())
        if is_streamed and tensor in analysis.pairwise.masked:
            inlining *= costs.UNMASKED_SHARE
        storing = candidate.storing_seconds(len(uses))
        options: dict[Choice, float | str] = {inlined: refusal or inlining, Choice.STORE: storing}
        if is_streamed and not refusal:
            is_boolean = not tensor.dtype.is_floating_point and not has_long_reduction(tensor)
            if is_weighting:
                options[Choice.STORE] = "a softmax finds its maximum and its sums in one pass"
            elif is_boolean or self._is_cheap_mask(tensor):
                options[Choice.STORE] = "a mask that stays in a kernel can shorten its loops"
            elif inlining <= storing * _LEAST_GAIN_FROM_MEMORY:
                options[Choice.STORE] = "storing it would spend memory and gain little or no time"
            elif not analysis.budget.allows(tensor):
                options[Choice.STORE] = "it is beyond the memory budget"
        decision = decide(tensor, f"place.{tensor.origin.name}", options, self.context.policy)
        self.layout.decisions.append(decision)
        if decision.choice is inlined:
            self.split_by_target.update(plans if is_weighting else ())
            for region, plan in plans.items():
                region.parallel = plan.axes
                for read in uses[region]:
                    self._inline(region, read, is_repeated=copies > 1)
            return None
        if is_streamed:
            analysis.budget.spend(tensor)
        for region in sorted(plans, key=lambda region: -region.place.height):
            if self._try_multi_output(tensor, region, plans[region].axes, uses):
                return region.place
        return self._start_region(tensor)

    def _is_streamed(self, tensor: Computed, uses: Uses) -> bool:
        """Return whether it is a pairwise value that could come to dominate memory."""
        is_large = (
            not is_static(tensor.type.numel)
            or costs.nbytes(tensor) > self._machine(tensor).cache_bytes
            or self._is_cheap_mask(tensor)
        )
        is_optional = tensor in self.analysis.pairwise and tensor not in self.analysis.required
        spans = ((region, region.live(read.free)) for region in uses for read in uses[region])
        return is_large and is_optional and not all(x.has_footprint_of({*v}) for x, v in spans)

    def _is_weighting(self, tensor: Computed, uses: Uses) -> bool:
        """Return whether it is a softmax of a fused product of few rows, which one product sums."""
        machine, reads = self._machine(tensor), [(r, read) for r in uses for read in uses[r]]
        if not (machine.matrix_units and len(reads) == 1) or tensor in self.analysis.pairwise:
            return False
        ((region, read),) = reads
        is_summed = read in region.inside_reductions and not read.free.issuperset(region.parallel)
        if region.is_closed or not is_summed or tensor.estimated_numel <= machine.serial_points:
            return False
        each, has_powers = tensor, False
        while each not in self.analysis.required and each not in self.analysis.gemms:
            if each.reductions:
                return has_powers and Contraction.of(each) is not None
            has_powers |= any(x.applies(prims.EXP) for x in each.nodes)
            sources = (x.tensor for x in each.reads if isinstance(x.tensor, Computed))
            source = max(sources, key=lambda x: (x.estimated_numel, x.dtype.itemsize), default=None)
            if source is None or source.estimated_numel != tensor.estimated_numel:
                break
            each = source
        return False

    def _normalises_long_rows(self, tensor: Computed, uses: Uses) -> bool:
        """Return whether it is inside a softmax whose few rows the target will divide."""
        machine, origin = self._machine(tensor), tensor.origin
        if not machine.matrix_units or origin.op is not aten._softmax.default:
            return False
        logits, dim = origin.args[:2]
        length = self.env.estimate(logits.shape[dim]) if logits.ndim else 1
        producer = self.producers.get(logits.base)
        return (
            tensor is not origin.result
            and machine.serial_points < logits.estimated_numel < machine.fewest_tasks * length
            and not (producer and producer.reduces)  # each pass would repeat that
            and len(uses) == 1
            and not any(region.is_closed for region in uses)
        )

    def _is_cheap_mask(self, tensor: Computed) -> bool:
        """Return whether a mask or bias would hold up matrix units more if it had to be loaded."""
        producer = self.producers[tensor]
        is_cheap = producer.work <= _MASK_WORK and not producer.reduces
        return is_cheap and self._machine(tensor).matrix_units

    def _check_boundaries(self, tensor: Computed, region: Region) -> None:
        if tensor in self.frozen and region.place.epoch != FROZEN_EPOCH:
            raise Refusal("it is computed once from frozen parameters")
        if tensor not in self.frozen and region.place.epoch != tensor.origin.epoch:
            raise Refusal("an in-place op stands between it and its use")
        if (tensor, region) in self.from_memory or tensor in self.analysis.loaded:
            raise Refusal("a matrix product reads it from memory")
        for patch in filter(None, (self.patch_of.get(read.tensor) for read in tensor.reads)):
            is_small = tensor.estimated_numel * SMALL_SHARE <= patch.estimated_numel
            if is_small and tensor.serial < patch.serial <= region.place.serial:
                raise Refusal("an in-place op overwrites what it reads")

    def _try_multi_output(
        self, tensor: Computed, region: Region, axes: list[Var], uses: Uses
    ) -> bool:
        """Has a region that uses the tensor compute it, and store it for the others."""
        read, *others = uses[region]
        dims = region.covering_loops(read)
        if others or dims is None or not (read.free.issuperset(axes) or region.is_epilogue(read)):
            return False
        if region.is_closed and (read.free != set(axes) or not self._stores_more(region, tensor)):
            return False
        users = self._users(tensor, uses)
        if any(user is not region.place and user.may_reach(region.place) for user in users):
            return False
        region.parallel = axes
        loops = [var for dim in memory_order(self.env, tensor.type) for var in dims[dim]]
        region.stores[tensor] = Write(tuple(loops), read.at, read)
        region.footprints.append(read.free)
        self._inline(region, read)
        return True

    def _stores_more(self, region: Region, tensor: Computed) -> bool:
        """Return whether a closed region can store a second tensor. Other writes might read it."""
        first = next(iter(region.stores))
        if not isinstance(first, Assembled):
            return True
        reading = [write for write in first.writes if not isinstance(write.value, Const)]
        return region.is_piece and len(reading) == 1 and tensor not in self.new_values

    def _start_region(self, tensor: Computed) -> ScheduleNode:
        epoch = FROZEN_EPOCH if tensor in self.frozen else tensor.origin.epoch
        place, periods = ScheduleNode(epoch, tensor.serial), tensor.periods
        over = [Var(floor_divide(*pair)) for pair in zip(tensor.shape, periods, strict=True)]
        loops = [over[dim] for dim in memory_order(self.env, tensor.type) if over[dim].extent != 1]
        region = Region(self.env, place, tensor, loops)
        self.layout.regions.append(region)
        read = Read(tensor, tuple(x.index * n for x, n in zip(over, periods, strict=True)), TRUE)
        region.stores[tensor] = Write(tuple(loops), read.at, read)
        self._wait_for_unknowns(tensor, place)
        if 0 not in tensor.shape:
            self._inline(region, read)
        return place

    def _assemble(self, tensor: Assembled) -> ScheduleNode:
        place = ScheduleNode(tensor.origin.epoch, tensor.serial)
        for write in tensor.writes:
            nodes = postorder(write.operands)
            loops = looped(write.over)
            region = Region(self.env, place, tensor, loops)
            region.unsplittable = {node.along for node in nodes if isinstance(node, Scan)}
            region.parallel = [var for var in loops if var not in region.unsplittable]
            region.is_closed = True
            if write.mode.combiner:  # its loops may far outnumber the elements that it writes
                region.footprints = []
            is_plain = write.mode is StoreMode.ONCE and not (region.unsplittable or tensor.update)
            region.is_piece = is_plain and len(tensor.writes) > 1
            region.can_fail = any(isinstance(node, Check) for node in nodes)
            region.stores[tensor] = Write(loops, write.at, write.value, write.mode)
            region.nodes = dict.fromkeys([*self.analysis.absorbed.get(tensor, ()), tensor.origin])
            self.layout.regions.append(region)
            for read in nodes:
                if isinstance(read, Read):
                    self.pending.setdefault(read.tensor, []).append((region, read))
        self._wait_for_unknowns(tensor, place)
        return place

    def _inline(self, region: Region, read: Read, is_repeated: bool = False) -> None:
        tensor = read.tensor
        assert isinstance(tensor, Computed)
        analysis, fixed_order = self.analysis, is_repeated or tensor.origin.replicated
        for source in region.inline(read, fixed_order, tensor in analysis.pairwise):
            self.pending.setdefault(source.tensor, []).append((region, source))
            if source.tensor in analysis.unpacked and tensor in analysis.gemms:
                region.packed.add(source)
            elif tensor in analysis.gemms:
                self.from_memory.add((source.tensor, region))
        region.is_closed |= tensor in analysis.gemms
        machine = self._machine(tensor)
        # The sum of a softmax keeps its rows, so that the maximum can join its pass.
        is_online = machine.matrix_units and tensor.origin.op is aten._softmax.default
        if (
            has_long_reduction(tensor)
            and not is_online
            and region.points > machine.serial_points
            and points(self.env, region.parallel) < machine.fewest_tasks
            and not (region.is_closed or region in self.split_by_target or region.sorts)
        ):
            region.take_axes_from(read, machine.fewest_tasks)
        self._wait_for_unknowns(tensor, region.place)

    def _wait_for_unknowns(self, tensor: Tensor, place: ScheduleNode) -> None:
        if self.binders:
            for unknown in unknowns_in(tensor):
                if unknown in self.binders:
                    self.layout.calls[self.binders[unknown]].precede(place)
