"""The steps of a program, kernels and calls, and the order that they must keep."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction

from dynabackend.graph.graph import Node

# A search for a path gives up, and reports one, after this many nodes. That keeps fusion linear.
_SEARCH_BUDGET = 256


class ScheduleNode:
    """A call if it has a node, else a kernel."""

    def __init__(self, epoch: int, serial: int | Fraction, call: Node | None = None) -> None:
        self.epoch = epoch
        self.serial = serial  # where it stands in the user's program
        self.call = call
        self.successors: dict[ScheduleNode, None] = {}
        self.predecessors: dict[ScheduleNode, None] = {}
        self.height = 0  # greater than that of every successor

    def precede(self, later: ScheduleNode) -> None:
        if later is not self:
            self.successors[later] = later.predecessors[self] = None
            self._raise_to(later.height + 1)

    def _raise_to(self, height: int) -> None:
        pending = [(self, height)]
        while pending:
            node, height = pending.pop()
            if node.height < height:
                node.height = height
                pending += [(earlier, height + 1) for earlier in node.predecessors]

    def may_reach(self, goal: ScheduleNode) -> bool:
        """False only if `goal` certainly need not come after this node."""
        pending, seen = [self], {self}
        while pending:
            node = pending.pop()
            if node.height > goal.height:
                if goal in node.successors or len(seen) > _SEARCH_BUDGET:
                    return True
                pending += [later for later in node.successors if later not in seen]
                seen.update(node.successors)
        return False

    def absorb(self, other: ScheduleNode) -> None:
        self.serial = max(self.serial, other.serial)
        for later in other.successors:
            del later.predecessors[other]
            self.precede(later)
        for earlier in other.predecessors:
            del earlier.successors[other]
            earlier.precede(self)


Companions = Callable[[ScheduleNode, Sequence[ScheduleNode]], Iterable[ScheduleNode]]


def in_running_order(
    nodes: Iterable[ScheduleNode], companions: Companions = lambda node, ready: ()
) -> list[list[ScheduleNode]]:
    """The order closest to the user's own that respects all dependencies, in groups.

    A group is a node and the `companions` that it picks from the others that could run by then.
    """
    waiting = {node: len(node.predecessors) for node in nodes}
    number = {node: n for n, node in enumerate(waiting)}

    def key(node: ScheduleNode) -> tuple[int, int | Fraction, int]:
        return node.epoch, node.serial, number[node]

    ready = sorted((node for node, count in waiting.items() if count == 0), key=key)
    groups = []
    while ready:
        first = ready.pop(0)
        others = list(companions(first, ready))
        for node in others:
            ready.remove(node)
        groups.append([first, *others])
        for later in (later for node in groups[-1] for later in node.successors):
            waiting[later] -= 1
            if waiting[later] == 0:
                bisect.insort(ready, later, key=key)
    if sum(map(len, groups)) < len(waiting):
        raise AssertionError("fusion made a cycle")
    return groups
