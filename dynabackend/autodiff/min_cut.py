"""Finds by a minimum cut which values to save and which to recompute, at the least total cost."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

Value = TypeVar("Value", bound=Hashable)

NEVER = 1 << 128  # a cost above any sum of real ones


@dataclass(frozen=True)
class Choice(Generic[Value]):
    saving: int
    recomputing: int
    operands: tuple[Value, ...] = ()


def cheapest_cut(
    needed: Iterable[Value], choices: Mapping[Value, Choice[Value]]
) -> tuple[set[Value], set[Value]]:
    """Return the values to save and those to recompute. Of two equal costs, saving wins."""
    needed = list(needed)
    # Vertex 2n stands for needing value n, and 2n + 1 for recomputing it.
    vertex = {value: 2 * number for number, value in enumerate(choices)}
    network = _Network()
    for value, choice in choices.items():
        network.connect(vertex[value], vertex[value] + 1, choice.saving)
        network.connect(vertex[value] + 1, _DRAIN, choice.recomputing)
        for operand in choice.operands:
            network.connect(vertex[value] + 1, vertex[operand], NEVER * NEVER)
    for value in needed:
        network.saturate(vertex[value])

    saved: set[Value] = set()
    recomputed: set[Value] = set()
    while needed:
        value = needed.pop()
        if vertex[value] + 1 not in network.cut_off:
            saved.add(value)
        elif value not in recomputed:
            recomputed.add(value)
            needed += choices[value].operands
    return saved, recomputed


_DRAIN = -1


class _Network:
    """Computes a maximum flow by shortest augmenting paths, one source at a time.

    A vertex that is cut off from the drain stays so, and no later search enters it. That keeps
    the searches local, and the whole close to linear.
    """

    def __init__(self) -> None:
        self.room: dict[int, dict[int, int]] = defaultdict(dict)
        self.cut_off: set[int] = set()

    def connect(self, start: int, end: int, capacity: int) -> None:
        self.room[start][end] = capacity
        self.room[end].setdefault(start, 0)

    def saturate(self, source: int) -> None:
        while source not in self.cut_off:
            previous = self._search(source)
            if _DRAIN not in previous:
                self.cut_off.update(previous)
                return
            path, end = [], _DRAIN
            while end != source:
                path.append((previous[end], end))
                end = previous[end]
            flow = min(self.room[start][end] for start, end in path)
            for start, end in path:
                self.room[start][end] -= flow
                self.room[end][start] += flow

    def _search(self, source: int) -> dict[int, int]:
        previous, queue = {source: source}, deque([source])
        while queue and _DRAIN not in previous:
            start = queue.popleft()
            for end, room in self.room[start].items():
                if room and end not in previous and end not in self.cut_off:
                    previous[end] = start
                    queue.append(end)
        return previous
