"""Finds a run of nodes that repeats, and what each repetition takes from the one before it."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from dynabackend.capture.nodes import name_of, tensors_of, value_of, written_by
from dynabackend.capture.rolling.slices import Walk, slice_of
from dynabackend.graph.graph import leaves
from dynabackend.graph.traced import likely
from dynabackend.importing.signature import is_plain
from dynabackend.torch_api.core import storage_of

FEWEST_STEPS = 8
# A loop that only updates its state fuses well as it stands, until its length slows compiling.
_FEWEST_CLOSED_STEPS = 64
_MOST_PERIODS = 24
# A step with a larger value is long enough to be planned alone, with libraries and streaming.
_LARGEST_VALUE = 4 << 20
_LARGEST_SEQUENCE = 256 << 20
_SEE_MEMORY = ("stride", "data_ptr", "storage", "contiguous_", "set_", "requires_grad", "hook")


@dataclass
class Loop:
    """The steps of a loop. Nodes are named by their place in a step, and read as in the second."""

    steps: list[list[fx.Node]]
    carries: dict[int, fx.Node] = field(default_factory=dict)  # each with its first value
    reads: dict[tuple[int, int], Walk] = field(default_factory=dict)  # by place and operand
    writes: dict[int, Walk] = field(default_factory=dict)
    captured: dict[fx.Node, None] = field(default_factory=dict)

    @property
    def nodes(self) -> set[fx.Node]:
        return {node for step in self.steps for node in step}


def operands_of(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


def find_loops(graph: fx.Graph) -> Iterator[Loop]:
    """Yield loops in order. The graph may be changed meanwhile, in the nodes of those so far."""
    slices = {node: found for node in graph.nodes if (found := slice_of(node))}
    counts = Counter(each.form for each in slices.values())
    walked = {node for node, each in slices.items() if counts[each.form] >= FEWEST_STEPS}
    # Reads are left out, since a loop over `zip(xs, ys)` makes all of them before its first step.
    nodes = [
        node
        for node in graph.nodes
        if node.op.startswith("call") and (node not in walked or node.target is operator.setitem)
    ]
    numbers: dict[Any, int] = {}
    keys = [numbers.setdefault(_key(node, node in walked), len(numbers)) for node in nodes]
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    start, failed = 0, dict[int, int]()  # for each period, where a run that is no loop ends
    while start < len(nodes):
        later = places[keys[start]] = [place for place in places[keys[start]] if place > start]
        is_frequent, loop = len(later) >= FEWEST_STEPS - 1, None
        periods = [place - start for place in later[:_MOST_PERIODS] if is_frequent]
        for period in (period for period in periods if failed.get(period, 0) <= start):
            end = start + period
            while keys[end : end + period] == keys[start : start + period]:
                end += period
            steps = [nodes[first : first + period] for first in range(start, end, period)]
            if len(steps) >= FEWEST_STEPS and not (loop := _best_loop(steps)):
                failed[period] = end - period * (FEWEST_STEPS - 1)
            if loop:
                start = nodes.index(loop.steps[-1][-1], start)
                yield loop
                break
        start += 1


def _key(node: fx.Node, is_write: bool) -> Any:
    """Return what a node has in common with the same node of another step."""
    args = node.args[2:] if is_write else (node.args, node.kwargs)
    kinds = [(x.shape, x.dtype, x.device) for x in tensors_of(node)]
    return node.op, node.target, repr(fx.map_arg(args, lambda _: "node")), repr(kinds)


def _best_loop(steps: list[list[fx.Node]]) -> Loop | None:
    """The first step may start from other kinds of values, and the last may leave some unused."""
    for first in (0, 1):
        if (loop := _connected(steps[first:])) and _wastes_last_step(loop):
            loop = _connected(steps[first:-1])
        if loop and _is_self_contained(loop) and _is_light(loop):
            return loop
    return None


def _connected(steps: list[list[fx.Node]]) -> Loop | None:
    """Return the loop, if each operand comes from the same place in every step."""
    loop = Loop(steps)
    places = {node: (n, place) for n, step in enumerate(steps) for place, node in enumerate(step)}
    for place, column in enumerate(zip(*steps, strict=True)):
        if column[0].target is operator.setitem and column[0].args[0] not in places:
            if not (walk := Walk.of([*map(slice_of, column)])) or None in walk.first.entries:
                return None
            loop.writes[place] = walk
        for number, operands in enumerate(zip(*map(operands_of, column), strict=True)):
            origins = [places.get(x) for x in operands]
            source = origins[1][1] if origins[1] else -1
            if origins == [(n, source) for n in range(len(steps))]:
                continue
            if origins == [None, *((n, source) for n in range(len(steps) - 1))]:
                first = loop.carries.setdefault(source, operands[0])
                if first is not operands[0] or not _is_like(first, operands[1]):
                    return None
            elif any(origins):
                return None
            elif len(set(operands)) == 1:
                loop.captured |= {} if place in loop.writes and not number else {operands[0]: None}
            elif (walk := Walk.of([*map(slice_of, operands)])) and walk.first.source not in places:
                loop.reads[place, number] = walk
            else:
                return None
    return loop if loop.carries and len(steps) >= FEWEST_STEPS else None


def _is_like(a: fx.Node, b: fx.Node) -> bool:
    x, y = value_of(a), value_of(b)
    is_tensor = isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)
    return is_tensor and repr((x.shape, x.dtype, x.device)) == repr((y.shape, y.dtype, y.device))


def _wastes_last_step(loop: Loop) -> bool:
    """Return whether a last carry is unused. Its gradient of zero could make another NaN."""
    inside, needed = loop.nodes, set[fx.Node]()
    for node in reversed(loop.steps[-1]):
        is_read = any(user in needed or user not in inside for user in node.users)
        needed.update([node] if is_read or node.target is operator.setitem else [])
    last = (loop.steps[-1][place] for place in loop.carries)
    return any(node not in needed and value_of(node).requires_grad for node in last)


def _is_self_contained(loop: Loop) -> bool:
    """Return whether steps change only their own values, and pass nothing on but tensors."""
    given = [*loop.carries.values(), *loop.captured, *(x.first.source for x in loop.reads.values())]
    outer = {storage_of(x) for x in tensors_of(given) if is_plain(x)}
    written = [storage_of(value_of(walk.first.source)) for walk in loop.writes.values()]
    carried = {storage_of(x) for place in loop.carries for x in tensors_of(loop.steps[0][place])}
    kinds = torch.Tensor | torch.SymInt
    for place, node in enumerate(loop.steps[1]):
        values = [*leaves(value_of(node))]
        if place in loop.writes or node.target is operator.setitem:
            values = [value_of(node.args[2])]
        changed = [] if place in loop.writes else map(storage_of, written_by(node))
        if (
            any(part in name_of(node) for part in _SEE_MEMORY)
            or not all(isinstance(x, kinds) for x in values)
            or has_free_unbacked_symbols(values)
            or not (outer | carried).isdisjoint(changed)
        ):
            return False
    return (
        all(map(is_plain, tensors_of([given, loop.steps[0]])))
        and all(isinstance(value_of(node), kinds) for node in loop.captured)
        and len({*written} - outer) == len(written)
    )


def _is_light(loop: Loop) -> bool:
    """Return whether one kernel suits the loop. What it reads from outside has to be stored."""

    def largest(nodes: Any) -> int:
        return max((likely(x.numel()) * x.itemsize for x in tensors_of([*nodes])), default=0)

    inside = loop.nodes
    has_outputs = any(user not in inside for node in loop.steps[1] for user in node.users)
    is_closed = not (loop.reads or loop.writes or has_outputs)
    made = [node for node in loop.captured if node.op != "placeholder"]
    walked = (walk.first.source for walk in loop.reads.values())
    return (
        len(loop.steps) >= (_FEWEST_CLOSED_STEPS if is_closed else FEWEST_STEPS)
        and largest([*made, *loop.steps[0]]) <= _LARGEST_VALUE
        and largest(node for node in walked if node.op != "placeholder") <= _LARGEST_SEQUENCE
    )
