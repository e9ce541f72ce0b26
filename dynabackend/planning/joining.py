"""Picks the independent kernels that share a launch, on targets whose launches are dear."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from dynabackend.graph.graph import Node
from dynabackend.graph.values import Tensor
from dynabackend.ops.registry import Context
from dynabackend.planning.costs import SHORT_EXTENT, nbytes
from dynabackend.planning.fusion.region import Region
from dynabackend.planning.ordering import ScheduleNode
from dynabackend_codegen.ir.sizes import is_static

_TINY_BYTES = 16 << 10  # results of this size may be made long before their turn


@dataclass(frozen=True)
class _Candidate:
    device: torch.device
    tensors: frozenset[Tensor]
    nodes: frozenset[Node]
    new_bytes: float  # of the results that need memory of their own


class Joiner:
    def __init__(
        self,
        regions: Mapping[ScheduleNode, Sequence[Region]],
        in_place: Container[Tensor],
        context: Context,
    ) -> None:
        self._context = context
        self._candidates: dict[ScheduleNode, _Candidate] = {}
        for place, own in regions.items():
            stored = {tensor for region in own for tensor in region.stores}
            fresh = [tensor for tensor in stored if tensor not in in_place]
            tensors = frozenset(fresh).union(*(region.loads for region in own))
            largest = max(tensor.estimated_numel for tensor in (*tensors, *stored))
            # A kernel with far more work than memory has a schedule and a launch of its own.
            is_light = all(r.points <= largest * SHORT_EXTENT and not r.can_fail for r in own)
            if is_light and context.machine(own[0].device).joined_tensors:
                is_bounded = all(is_static(tensor.type.numel) for tensor in fresh)
                new_bytes = sum(map(nbytes, fresh)) if is_bounded else math.inf
                nodes = frozenset(node for region in own for node in region.nodes)
                self._candidates[place] = _Candidate(own[0].device, tensors, nodes, new_bytes)

    def companions(
        self, first: ScheduleNode, ready: Sequence[ScheduleNode]
    ) -> Iterator[ScheduleNode]:
        """Yield the kernels that join `first`. They must not raise the peak of memory by much."""
        if (own := self._candidates.get(first)) is None:
            return
        machine = self._context.machine(own.device)
        tensors, room = set(own.tensors), float(machine.cache_bytes)
        due = min((later.serial for later in first.successors), default=math.inf)
        for place in ready:
            other = self._candidates.get(place)
            if other is None or (place.epoch, other.device) != (first.epoch, own.device):
                room = 0
                continue
            # The results of one op, such as a `_foreach_` op, are all alive at once in eager too.
            is_free = other.new_bytes <= _TINY_BYTES or not own.nodes.isdisjoint(other.nodes)
            is_next = other.new_bytes <= room and place.serial < due
            if not (is_free or is_next):
                room = 0
            elif len(tensors | other.tensors) > machine.joined_tensors:
                return
            else:
                tensors |= other.tensors
                room -= 0 if is_free else other.new_bytes
                due = min([due, *(later.serial for later in place.successors)])
                yield place
