"""The steps of a program, kernels and calls, and the order that they must keep."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from dynabackend.graph.graph import Node

# A search for a path gives up, and reports one, after this many units. That keeps fusion linear.
_SEARCH_BUDGET = 256


class Unit:
    """A call if it has a node, else a kernel."""

    def __init__(self, epoch: int, serial: int, call: Node | None = None) -> None:
        self.epoch = epoch
        self.serial = serial  # where it stands in the user's program
        self.call = call
        self.successors: dict[Unit, None] = {}
        self.predecessors: dict[Unit, None] = {}
        self.height = 0  # greater than that of every successor

    def precede(self, later: Unit) -> None:
        if later is not self:
            self.successors[later] = later.predecessors[self] = None
            self._raise_to(later.height + 1)

    def _raise_to(self, height: int) -> None:
        pending = [(self, height)]
        while pending:
            unit, height = pending.pop()
            if unit.height < height:
                unit.height = height
                pending += [(earlier, height + 1) for earlier in unit.predecessors]

    def may_reach(self, goal: Unit) -> bool:
        """False only if `goal` certainly need not come after this unit."""
        pending, seen = [self], {self}
        while pending:
            unit = pending.pop()
            if unit.height > goal.height:
                if goal in unit.successors or len(seen) > _SEARCH_BUDGET:
                    return True
                pending += [later for later in unit.successors if later not in seen]
                seen.update(unit.successors)
        return False

    def absorb(self, other: Unit) -> None:
        self.serial = max(self.serial, other.serial)
        for later in other.successors:
            del later.predecessors[other]
            self.precede(later)
        for earlier in other.predecessors:
            del earlier.successors[other]
            earlier.precede(self)


def in_running_order(units: Iterable[Unit]) -> list[Unit]:
    """The order closest to the user's own that respects all dependencies."""
    waiting = {unit: len(unit.predecessors) for unit in units}
    number = {unit: n for n, unit in enumerate(waiting)}

    def entry(unit: Unit) -> tuple[int, int, int, Unit]:
        return unit.epoch, unit.serial, number[unit], unit

    ready = sorted(entry(unit) for unit, count in waiting.items() if count == 0)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[-1])
        for later in order[-1].successors:
            waiting[later] -= 1
            if waiting[later] == 0:
                heapq.heappush(ready, entry(later))
    if len(order) < len(waiting):
        raise AssertionError("fusion made a cycle")
    return order
