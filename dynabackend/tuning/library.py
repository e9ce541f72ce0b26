"""Finds the rival of a step: ATen's ops for a kernel's region, or a graph for a library's call."""

from __future__ import annotations

import operator
from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from dynabackend.graph.graph import Node, made_by, map_leaves, may_alias, tensors_in
from dynabackend.graph.values import Assembled, Tensor
from dynabackend.ops.registry import LIBRARY_OPS
from dynabackend.planning.decision import Choice
from dynabackend.planning.plan import Launch, Plan
from dynabackend.runtime.aten_graph import TracedGraph
from dynabackend.runtime.replay import Replay, producers_and_results
from dynabackend.targets.memory import size_in_bytes
from dynabackend.tuning.trials import Rejected
from dynabackend_codegen.ir.sizes import Size, estimate, normal


class Rival(NamedTuple):
    replay: Replay
    # Only the heaviest ops move, so that the rest still fuse. Those get a trial of their own.
    products: list[str]
    others: list[str]
    excess: Size  # the bytes that count against the memory budget


class Rivals:
    def __init__(self, plan: Plan, is_training: bool, budget: int) -> None:
        self._env, self._is_training, self._budget = plan.graph.env, is_training, budget
        producers, self._results = producers_and_results(plan.graph)
        # Views, and ops whose work planning has rewritten, belong to no launch.
        owned = {node for launch in plan.launches for node in launch.nodes}
        self._made: dict[Node | None, dict[Tensor, tuple[Node, str]]] = defaultdict(dict)
        for tensor, producer in producers.items():
            self._made[producer[0] if producer[0] in owned else None][tensor] = producer
        self._tenants: dict[Tensor, list[Tensor]] = defaultdict(list)
        for value, destination in plan.destinations.items():
            self._tenants[destination].append(value)
        own = (each for each in plan.decisions if each.choice in (Choice.FUSE, Choice.GEMM))
        self._routes = {each.subject: each.rejected[Choice.LIBRARY] for each in own}

    def is_pinned(self, node: Node) -> bool:
        """Return whether another graph computes the op, or attention's scores, again."""
        is_attention = LIBRARY_OPS.get(node.op) == "attention_library"
        return node.replicated or (self._is_training and is_attention)

    def of(
        self, launch: Launch, tensors: Sequence[torch.Tensor], variables: Mapping[str, Any]
    ) -> Rival:
        """Return the rival of a launch on `tensors`, or raise `Rejected` if it may have none."""
        if launch.kernel.recurrence:
            raise Rejected("ATen has no kernel for a recurrence")
        replay, results = self._replay(launch, tensors, variables)
        whole = [node for node in replay.nodes if not may_alias(node.op)]
        # An op that this graph repeats may move, since all its uses then read one result.
        nodes = [node for node in whole if not self.is_pinned(node)]
        products = [node for node in nodes if node in self._routes]
        for reason in map(self._routes.get, products):
            if isinstance(reason, str):
                raise Rejected(reason)
        others = [] if products else [*filter(_is_heavy, nodes)]
        if not (products or others) and len(nodes) < len(whole):
            raise Rejected("a value is recomputed elsewhere, and must have the same bits there")
        if not (products or others) and (self._is_training or not nodes):
            why = "the other pass may recompute its values" if nodes else "it only moves elements"
            raise Rejected(why)
        temporaries = {x.base for x in tensors_in([node.result for node in whole])}
        temporaries -= {x.base for x in results}
        largest = max(map(size_in_bytes, launch.tensors), key=self._env.estimate)
        excess = normal(sum(map(size_in_bytes, temporaries)) - largest)
        if (planned := self._env.hint(excess)) is None:
            raise Rejected("the sizes of its temporaries depend on data")
        now = estimate(excess, {x: variables.get(x.name, n) for x, n in self._env.hints.items()})
        if max(planned, now) > self._budget:
            raise Rejected("its temporaries are beyond the memory budget")
        moved = [] if products else others or nodes
        return Rival(replay, [x.name for x in products], [x.name for x in moved], excess)

    def _replay(
        self, launch: Launch, tensors: Sequence[torch.Tensor], variables: Mapping[str, Any]
    ) -> tuple[Replay, list[Tensor]]:
        stored, written = {}, launch.written
        made: list[Tensor] = []
        for memory, real in zip(launch.tensors, tensors, strict=True):
            for value in (memory, *self._tenants[memory]):
                if memory in written and value.origin in launch.nodes:
                    made.append(value)
                else:
                    stored[value] = real
        if len(made) < len(written):
            raise Rejected("the kernel does not do the work of any op")
        producers = ChainMap(*(self._made[node] for node in (*launch.nodes, None)))
        replay = Replay(producers, stored, variables)
        results = [result for value in made for result in self._counterparts(value)]
        try:
            for result in results:
                replay.add_result(result)
        except KeyError:
            raise Rejected("its ops take a number that depends on data") from None
        return replay, results

    def _counterparts(self, value: Tensor) -> list[Tensor]:
        """Return what ATen must compute in place of a tensor, which may be a part of an op."""
        node = value.origin
        if value in self._results:
            return [self._results[value]]
        reduces = any(getattr(part, "reductions", ()) for part in made_by(node, value))
        is_padded_operand = node in self._routes and not reduces
        return tensors_in(node.args if is_padded_operand else node.result)


def _is_heavy(node: Node) -> bool:
    """Return whether an op reduces, scans or scatters."""
    return any(isinstance(x, Assembled) or x.reductions for x in made_by(node))


def graph_of_call(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TracedGraph:
    """Return the graph of one call, with that call's tensors as its examples."""
    graph, inputs = fx.Graph(), list[torch.Tensor]()

    def placeholder(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        inputs.append(value.detach())
        return graph.placeholder(f"x{len(inputs)}")

    arguments = map_leaves(placeholder, (args, kwargs))
    results = [call := graph.call_function(node.op, *arguments)]
    if not isinstance(node.result, Tensor):
        places = (n for n, result in enumerate(node.result) if isinstance(result, Tensor))
        results = [graph.call_function(operator.getitem, (call, n)) for n in places]
    graph.output(results)
    frozen = [n for n, x in enumerate(tensors_in((node.args, node.kwargs))) if x.base.is_frozen]
    return TracedGraph("inference", frozen, fx.GraphModule(torch.nn.Module(), graph), inputs)
