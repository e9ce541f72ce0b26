"""What it costs to compute a tensor inside a region that uses it, against storing it."""

from __future__ import annotations

from dataclasses import dataclass

from dynabackend.graph.values import Computed, Read
from dynabackend.planning import costs
from dynabackend.planning.costs import Cone, is_short, nbytes, points
from dynabackend.planning.fusion.parallel_axes import can_narrow, evaluations, narrowed
from dynabackend.planning.fusion.region import Region
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir.index import LONGEST_INDEX, Var


class Refusal(Exception):
    """Why a tensor is not inlined into a region."""


@dataclass(frozen=True)
class Inlining:
    cost: float
    rows: list[Var]  # the region's, afterwards


@dataclass(frozen=True)
class Candidate:
    tensor: Computed
    cone: Cone
    machine: Machine
    is_too_large: bool  # it is inlined at almost any cost

    def storing_cost(self, users: int) -> float:
        machine, tensor = self.machine, self.tensor
        once = tensor.estimated_numel * self.cone.work + machine.traffic(self.cone.bytes_read)
        # With several regions, the first stores what it computes anyway.
        launch = machine.launch if users == 1 else 0
        return once + launch + machine.traffic(nbytes(tensor)) * max(users, 2)

    def inlining(self, region: Region, reads: list[Read]) -> Inlining:
        """Raises a `Refusal` if the region cannot take it."""
        tensor, machine, env = self.tensor, self.machine, self.tensor.env
        self._check_room(region, reads)
        rows, cost = region.rows, 0.0
        for read in reads:
            used = set(region.live(read.free))
            count = needed = points(env, used)
            work = needed * self.cone.work if costs.has_long_reduction(tensor) else 0
            if region.is_epilogue(read):
                self._check_sibling(region, work)
            elif not used.issuperset(rows):
                rows = self._rows_for(region, rows, used, work)
                count = evaluations(env, rows, used)
            if read in region.inside_reductions:
                self._check_nesting(region, rows, work)
            share = min(1.0, needed / max(tensor.estimated_numel, 1))
            cost += count * self.cone.work + machine.traffic(self.cone.bytes_read) * share
        return Inlining(cost, rows)

    def _check_room(self, region: Region, reads: list[Read]) -> None:
        tensor = self.tensor
        limit = costs.LARGEST_REGION * (4 if self.is_too_large else 1)
        if region.size + len(tensor.nodes) * len(reads) > limit:
            raise Refusal("the kernel that uses it is large enough already")
        outer = max(sum(index.length for index in read.at) for read in reads)
        inner = max((index.length for node in tensor.nodes for index in node.indices), default=0)
        if outer > LONGEST_INDEX or outer * inner > LONGEST_INDEX * 8:
            raise Refusal("the index arithmetic of its use would be too long")
        if tensor.dense_product:
            dims = region.covering_loops(reads[0])
            in_step = dims is not None and [var for loops in dims for var in loops] == region.rows
            if len(reads) > 1 or region.reductions or region.is_closed or not in_step:
                raise Refusal("only elementwise ops in its own layout join a matrix product")
        if costs.has_long_reduction(tensor) and region.is_closed and not self.is_too_large:
            raise Refusal("a scatter, scan or matrix product takes no other reduction")

    def _check_sibling(self, region: Region, work: float) -> None:
        extents = [var.extent for node in self.tensor.reductions for var in node.over]
        if work > self.machine.serial_points and extents != [v.extent for v in region.reduced_rows]:
            raise Refusal("it shares no loop with the reduction beside it")

    def _check_nesting(self, region: Region, rows: list[Var], work: float) -> None:
        """Row and column results of one matrix can share a pass only as kernels of their own."""
        tensor, machine = self.tensor, self.machine
        has_few_results = region.reduced_rows or points(tensor.env, rows) < machine.fewest_tasks
        is_per_point = tensor.reduces_pairs and not tensor.is_pairwise
        if has_few_results and is_per_point and work > machine.launch * 16:
            raise Refusal("a kernel of its own may share its pass with others")

    def _rows_for(self, region: Region, rows: list[Var], used: set[Var], work: float) -> list[Var]:
        """For a use that lacks some rows: fewer rows, if computing it just once is worth that."""
        env, reduces = self.tensor.env, costs.has_long_reduction(self.tensor)
        needed = points(env, used)
        waste = (evaluations(env, rows, used) - needed) * self.cone.work
        kept = None
        if not region.is_closed and (
            self.cone.reduces or waste > needed + self.machine.launch / 16
        ):
            kept = self._fewer_rows(rows, used, int(max(region.points, work)))
        if kept and region.reduced_rows and kept[0] is not rows[0] and not self.is_too_large:
            kept = None
        if kept is None and reduces and not self.is_too_large:
            raise Refusal("its uses need it whole, or across their rows")
        return rows if kept is None else kept

    def _fewer_rows(self, rows: list[Var], used: set[Var], work: int) -> list[Var] | None:
        env, machine = self.tensor.env, self.machine
        kept = narrowed(env, rows, used, work, machine)
        if not (
            self.is_too_large or self.cone.reduces or nbytes(self.tensor) > machine.cache_bytes
        ):
            # Storing it is cheap, so it may not cost the region any threads.
            is_free = kept is not None and is_short(var for var in rows if var not in kept)
            return kept if is_free or points(env, kept or ()) >= machine.ample_tasks else None
        if kept is not None:
            return kept
        scattered = [var for var in rows if var in used]  # memory is then walked in another order
        is_forced = self.is_too_large and scattered
        return scattered if is_forced or can_narrow(env, rows, scattered, work, machine) else None
