"""Replaces the steps of each loop by one scan, in a copy of Dynamo's graph."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from dynabackend.capture.nodes import name_of, value_of
from dynabackend.capture.rolling.finding import FEWEST_STEPS, Loop, find_loops
from dynabackend.capture.rolling.slices import Walk, slice_of
from dynabackend.ops.recurrence.loops import scanned
from dynabackend.torch_api.core import base_of, storage_of
from dynabackend.torch_api.repeats import copy_node, with_graph

_JOINS = (torch.stack, torch.cat)


def with_rolled_loops(module: fx.GraphModule) -> fx.GraphModule:
    """Return the module itself if it has no loop. Eager runs and the cache keep the original."""
    if len(module.graph.nodes) < 2 * FEWEST_STEPS or next(find_loops(module.graph), None) is None:
        return module
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        copies[node] = copy_node(graph, node, copies)
    rolled = with_graph(module, graph)
    for loop in find_loops(graph):
        _Roller(rolled, loop).run()
    rolled.recompile()
    return rolled


class _Roller:
    def __init__(self, module: fx.GraphModule, loop: Loop) -> None:
        self._module, self._graph, self._loop = module, module.graph, loop
        self._walks = list({repr(walk): walk for walk in loop.reads.values()}.values())
        self._places = {x: (n, p) for n, step in enumerate(loop.steps) for p, x in enumerate(step)}
        users = (user for node in self._places for user in node.users)
        self._users = dict.fromkeys(user for user in users if user not in self._places)
        # What only the last step hands on is carried along, and anything else is stacked.
        used = [self._places[x] for user in self._users for x in self._inner_operands(user)]
        early = {place for step, place in used if step < len(loop.steps) - 1}
        self._carried = [*dict.fromkeys([*loop.carries, *(p for _, p in used if p not in early)])]
        self._stacked = [*sorted(early), *loop.writes]

    def run(self) -> None:
        if not self._keeps_layouts():
            return
        loop, call = self._loop, self._call
        name = f"rolled_{loop.steps[0][0].name}"
        self._module.add_submodule(name, self._body())
        with self._graph.inserting_before(loop.steps[-1][-1].next):
            carries = [loop.carries.get(place) or self._zeros(place) for place in self._carried]
            sequences = [
                call(_by_time, x.first.source, x.dim, x.rising, x.positions.step < 0)
                for x in self._walks
            ]
            body = self._graph.get_attr(name)
            scan = call(scanned, body, carries, sequences, [*loop.captured], len(loop.steps))
            results = (call(operator.getitem, scan, n) for n in itertools.count())
            last = dict(zip(self._carried, results, strict=False))
            stacked = dict(zip(self._stacked, results, strict=False))
            for place, walk in loop.writes.items():
                self._write(walk, stacked[place])
            single = {}
            for user in self._users:
                if user.target in _JOINS and self._join(user, stacked):
                    continue
                for node in self._inner_operands(user):
                    step, place = self._places[node]
                    if node not in single:
                        is_last = place in last and step == len(loop.steps) - 1
                        value = last[place] if is_last else call(_step_of, stacked[place], step)
                        single[node], value.meta["example_value"] = value, value_of(node)
                    user.replace_input_with(node, single[node])
        self._erase()

    def _inner_operands(self, user: fx.Node) -> list[fx.Node]:
        return [x for x in user.all_input_nodes if x in self._places]

    def _call(self, function: Any, *args: Any) -> fx.Node:
        node = self._graph.call_function(function, args)
        node.meta = {k: v for k, v in self._loop.steps[0][0].meta.items() if "stack" in k}
        return node

    def _zeros(self, place: int) -> fx.Node:
        value = value_of(self._loop.steps[0][place])
        return self._graph.call_function(
            torch.zeros, (tuple(value.shape),), {"dtype": value.dtype, "device": value.device}
        )

    def _keeps_layouts(self) -> bool:
        """Return whether the results of a scan, which are new and contiguous, can stand in."""
        order = {node: n for n, node in enumerate(self._graph.nodes)}
        end, seen = order[self._loop.steps[-1][-1]], set()
        for user in self._users:
            used = self._inner_operands(user)
            if order[user] < end or not all(isinstance(value_of(x), Tensor) for x in used):
                return False
            if user.target in _JOINS and not user.kwargs.keys() - {"dim"}:
                if not value_of(user).is_contiguous():
                    return False
            else:
                seen.update(used)
        values = [*map(value_of, seen)]
        first = self._loop.steps[0]
        extra = (value_of(first[p]) for p in self._carried if p not in self._loop.carries)
        return (
            all(x.is_contiguous() and base_of(x) is None for x in values)
            and len({*map(storage_of, values)}) == len(values)
            and all(type(size) is int for x in extra for size in x.shape)
        )

    def _body(self) -> fx.GraphModule:
        """Return the graph of the second step, whose operands show where each step's come from."""
        loop, graph = self._loop, fx.Graph()
        known = {loop.steps[0][p]: graph.placeholder(f"carry{p}") for p in self._carried}
        slices = {repr(x): graph.placeholder(f"slice{n}") for n, x in enumerate(self._walks)}
        known |= {node: graph.placeholder(f"outer_{node.name}") for node in loop.captured}
        for place, node in enumerate(loop.steps[1]):
            numbers = itertools.count()

            def operand(source: fx.Node) -> Any:
                walk = loop.reads.get((place, next(numbers)))
                if walk is None:
                    return known.get(source)
                one = 0 if type(walk.first.entries[walk.entry]) is int else slice(0, 1)
                return graph.call_function(
                    _part, (slices[repr(walk)], walk.dim, walk.index_with(one))
                )

            if place in loop.writes:
                value = fx.map_arg(node.args, operand)[2]
                known[node] = graph.call_function(Tensor.to, (value, value_of(node.args[0]).dtype))
            else:
                known[node] = graph.node_copy(node, operand)
        graph.output([known[loop.steps[1][place]] for place in (*self._carried, *self._stacked)])
        return fx.GraphModule(torch.nn.Module(), graph)

    def _write(self, walk: Walk, stacked: fx.Node) -> None:
        is_kept = type(walk.first.entries[walk.entry]) is not int
        dim = sum(type(x) is not int for x in walk.first.entries[: walk.entry])
        index, is_falling = walk.index_with(walk.rising), walk.positions.step < 0
        self._call(_write_steps, walk.first.source, index, dim, is_kept, is_falling, stacked)

    def _join(self, user: fx.Node, stacked: dict[int, fx.Node]) -> bool:
        """Have a `stack` or a `cat` of every step's value take all of them at once."""
        if not user.args or user.kwargs.keys() - {"dim"}:
            return False
        items: Any = [*user.args[0]]  # type: ignore[misc]
        inside = [n for n, item in enumerate(items) if item in self._places]
        column = [step[self._places[items[inside[0]]][1]] for step in self._loop.steps]
        run = items[inside[0] : inside[-1] + 1]
        if run not in (column, column[::-1]):
            return False
        whole = stacked[self._places[run[0]][1]]
        dim = (*user.args[1:], user.kwargs.get("dim", 0))[0]
        sides = items[: inside[0]], items[inside[-1] + 1 :]
        is_only = not whole.users and sum(x.target in _JOINS for x in run[0].users) == 1
        if is_only and user.target is torch.stack and (items, dim) == (column, 0):
            user.target, user.args, user.kwargs = Tensor.contiguous, (whole,), {}  # with no copy
            return True
        user.args, user.kwargs = (user.target is torch.stack, *sides, whole, run != column, dim), {}
        user.target = _joined
        return True

    def _erase(self) -> None:
        operands = {x: None for node in self._places for x in node.all_input_nodes}
        for node in reversed(self._places):
            self._graph.erase_node(node)
        for node in (x for x in operands if x not in self._places and not x.users and slice_of(x)):
            source = node.args[0]
            self._graph.erase_node(node)
            if isinstance(source, fx.Node) and not source.users and name_of(source) == "unbind":
                self._graph.erase_node(source)


def _by_time(x: Tensor, dim: int, positions: slice, is_falling: bool) -> Tensor:
    taken = x.movedim(dim, 0)[positions]
    return taken.flip(0) if is_falling else taken


def _part(x: Tensor, dim: int, index: tuple[Any, ...]) -> Tensor:
    return x.unsqueeze(dim)[index]


def _step_of(stacked: Tensor, step: int) -> Tensor:
    return stacked[step].clone()


def _write_steps(
    x: Tensor, index: tuple[Any, ...], dim: int, is_kept: bool, is_falling: bool, values: Tensor
) -> None:
    """Write each step's value to its place, to which it may broadcast."""
    target = x[index].movedim(dim, 0)
    target = target.unsqueeze(dim + 1) if is_kept else target
    shape = [*[1] * target.ndim, *values.shape[1:]][values.ndim :]
    target.copy_((values.flip(0) if is_falling else values).reshape(len(values), *shape))


def _joined(
    is_stack: bool,
    before: Sequence[Tensor],
    after: Sequence[Tensor],
    stacked: Tensor,
    is_falling: bool,
    dim: int,
) -> Tensor:
    dim %= stacked.ndim - (not is_stack)
    middle = (stacked.flip(0) if is_falling else stacked).movedim(0, dim)
    if is_stack:
        before, after = ([x.unsqueeze(dim) for x in side] for side in (before, after))
    else:
        middle = middle.flatten(dim, dim + 1)
    return torch.cat([*before, middle, *after], dim)
