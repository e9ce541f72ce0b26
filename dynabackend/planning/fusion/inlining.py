"""What it costs to compute a tensor inside a region that uses it, against storing it."""

from __future__ import annotations

from dataclasses import dataclass

from dynabackend.graph.values import Computed, Read
from dynabackend.planning import costs
from dynabackend.planning.analysis import Analysis
from dynabackend.planning.costs import ProducerCost, is_short, nbytes, points
from dynabackend.planning.fusion.parallel_axes import can_narrow, evaluations, narrowed
from dynabackend.planning.fusion.region import Region
from dynabackend.planning.fusion.sorting import Refusal, crosses_sorted_rows, sorted_rows
from dynabackend.shapes.layout import memory_order
from dynabackend_codegen.cost.estimate import LAUNCH, NOTHING, Work, reading, round_trip, seconds
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir.index import LONGEST_INDEX, Var


@dataclass(frozen=True)
class Inlining:
    seconds: float
    axes: list[Var]  # the region's parallel axes afterwards


@dataclass(frozen=True)
class Candidate:
    tensor: Computed
    producer: ProducerCost
    machine: Machine
    analysis: Analysis
    is_streamed: bool  # it is a large pairwise value, for which a region gives up nearly anything

    @property
    def work(self) -> float:
        """The work of one read, which computes a whole group of a table."""
        return self.producer.work * costs.group_size(self.tensor)

    def storing_seconds(self, users: int) -> float:
        # With several regions, the first stores what it computes anyway.
        once = Work(self.tensor.estimated_numel * self.producer.work, launches=users == 1)
        once += reading(self.producer.bytes_read)
        return seconds(once + round_trip(nbytes(self.tensor), max(users - 1, 1)), self.machine)

    def inlining(self, region: Region, reads: list[Read]) -> Inlining:
        """Return the cost of computing the tensor in `region`, or raise a `Refusal`."""
        tensor, machine, env = self.tensor, self.machine, self.tensor.env
        self._check_room(region, reads)
        if tensor.ranks:
            rows = sorted_rows(tensor, region, reads, self.is_streamed)
            once = Work(tensor.estimated_numel * self.producer.work)
            return Inlining(seconds(once + reading(self.producer.bytes_read), machine), rows)
        pairwise = self.analysis.pairwise
        if tensor in pairwise.reductions and crosses_sorted_rows(tensor, pairwise):
            raise Refusal("it adds up rows that are sorted a chunk at a time")
        axes, spent = region.parallel, NOTHING
        for read in reads:
            used = set(region.live(read.free))
            count = needed = points(env, used)
            work = needed * self.work if costs.has_long_reduction(tensor) else 0
            if region.is_epilogue(read):
                self._check_sibling(region, work)
            elif not used.issuperset(axes) and read not in region.packed:
                axes = self._axes_for(region, axes, used, work)
                count = evaluations(env, axes, used)
            if read in region.inside_reductions:
                self._check_nesting(region, axes, work)
            share = min(1.0, needed * costs.group_size(tensor) / max(tensor.estimated_numel, 1))
            # Packing hides a little arithmetic behind its wait for memory.
            spent += Work(count * self.work * (read not in region.packed))
            spent += reading(self.producer.bytes_read) * share
        return Inlining(seconds(spent, machine), axes)

    def _check_room(self, region: Region, reads: list[Read]) -> None:
        tensor = self.tensor
        limit = max(region.largest_size, costs.LARGEST_REGION * (4 if self.is_streamed else 1))
        if table := tensor.table:
            limit = costs.LARGEST_UNROLLED_REGION
            is_grouped = all(table.first(read.at) is not None for read in reads)
            if (region.is_closed or not is_grouped) and not self.is_streamed:
                raise Refusal("its elements are computed together, and used one by one")
        if region.size + len(tensor.nodes) * len(reads) > limit:
            raise Refusal("the kernel that uses it is large enough already")
        outer = max(sum(index.length for index in read.at) for read in reads)
        inner = max((index.length for node in tensor.nodes for index in node.indices), default=0)
        if outer > LONGEST_INDEX or outer * inner > LONGEST_INDEX * 8:
            raise Refusal("the index arithmetic of its use would be too long")
        if tensor in self.analysis.gemms:
            dims = region.covering_loops(reads[0])
            order = memory_order(tensor.env, tensor.type)
            in_step = dims is not None and [v for n in order for v in dims[n]] == region.parallel
            is_open = region.is_piece or tensor in self.analysis.scattered or not region.is_closed
            is_taken = region.reductions or not is_open
            if len(reads) > 1 or is_taken or not in_step:
                raise Refusal("only elementwise ops in its own layout join a matrix product")
        elif costs.has_long_reduction(tensor) and region.is_closed and not self.is_streamed:
            raise Refusal("a scatter, scan or matrix product takes no other reduction")

    def _check_sibling(self, region: Region, work: float) -> None:
        extents = [var.extent for node in self.tensor.reductions for var in node.over]
        if work > self.machine.serial_points and extents != [v.extent for v in region.reduced_axes]:
            raise Refusal("it shares no loop with the reduction beside it")

    def _check_nesting(self, region: Region, axes: list[Var], work: float) -> None:
        """Row and column results of one matrix can share a pass only as kernels of their own."""
        tensor, machine, pairwise = self.tensor, self.machine, self.analysis.pairwise
        has_few_results = region.reduced_axes or points(tensor.env, axes) < machine.fewest_tasks
        is_per_point = tensor in pairwise.reductions and tensor not in pairwise
        if has_few_results and is_per_point and self._outweighs(work, LAUNCH * 16):
            raise Refusal("a kernel of its own may share its pass with others")

    def _axes_for(self, region: Region, axes: list[Var], used: set[Var], work: float) -> list[Var]:
        """Return fewer axes for a use that lacks some, if computing it just once is worth that."""
        env = self.tensor.env
        needed = points(env, used)
        waste = (evaluations(env, axes, used) - needed) * self.work - needed
        kept = None
        matters = waste * 8 > region.points and self._outweighs(waste * 16, LAUNCH)
        if not region.is_closed and (self.producer.reduces or matters):
            kept = self._fewer_axes(axes, used, int(max(region.points, work)))
        if kept and region.reduced_axes and kept[0] is not axes[0] and not self.is_streamed:
            kept = None
        if kept and not self.is_streamed and self._spreads_a_weight(region, kept):
            kept = None
        if kept is None and costs.has_long_reduction(self.tensor) and not self.is_streamed:
            raise Refusal("its uses need it whole, or across their rows")
        return axes if kept is None else kept

    def _outweighs(self, operations: float, other: Work) -> bool:
        return seconds(Work(operations), self.machine) > seconds(other, self.machine)

    def _spreads_a_weight(self, region: Region, kept: list[Var]) -> bool:
        """Return whether each of a few rows would read all of a product's large factor."""
        factors = (x for node in region.reductions if len(node.args) > 1 for x in node.args)
        spans = (region.live(factor.free) for factor in factors if is_short(kept))
        sizes = (points(region.env, span) for span in spans if set(kept).isdisjoint(span))
        return max(sizes, default=0) * 4 > self.machine.local_bytes

    def _fewer_axes(self, axes: list[Var], used: set[Var], work: int) -> list[Var] | None:
        env, machine = self.tensor.env, self.machine
        kept = narrowed(env, axes, used, work, machine)
        is_cached = nbytes(self.tensor) <= machine.cache_bytes
        if is_cached and not (self.is_streamed or self.producer.reduces):
            # Storing it is cheap, so it may not cost the region any threads.
            is_free = kept is not None and is_short(var for var in axes if var not in kept)
            return kept if is_free or points(env, kept or ()) >= machine.ample_tasks else None
        if kept is not None:
            return kept
        scattered = [var for var in axes if var in used]  # memory is then read in another order
        is_forced = self.is_streamed and scattered
        return scattered if is_forced or can_narrow(env, axes, scattered, work, machine) else None
