"""What is decided and known of a graph's tensors before any region is formed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dynabackend.graph.graph import Graph, Node, Route, reachable, sources_of, tensors_in
from dynabackend.graph.values import Stored, Tensor
from dynabackend.ops.movement.groups import FromMemory
from dynabackend.ops.registry import Context
from dynabackend.planning.budget import Budget
from dynabackend.planning.decision import Choice, Decision
from dynabackend.planning.pairwise import Pairwise
from dynabackend.shapes.types import TensorType

if TYPE_CHECKING:
    from dynabackend.planning.chunks.choosing import Chunks


@dataclass
class Analysis:
    graph: Graph
    context: Context
    budget: Budget
    tensors: list[Tensor] = field(default_factory=list)  # in the order of their definitions
    required: dict[Tensor, str] = field(default_factory=dict)  # each with why it must be stored
    loaded: set[Tensor] = field(default_factory=set)  # no kernel both stores and uses these
    pairwise: Pairwise = field(default_factory=Pairwise)
    gemms: set[Tensor] = field(default_factory=set)  # products that get a tiled kernel
    scattered: set[Tensor] = field(default_factory=set)  # those of them that end in a scatter
    unpacked: set[Tensor] = field(default_factory=set)  # the operands that are made as they go
    # Products that are pairwise at some sizes, whichever route they take at these.
    outer_products: set[Tensor] = field(default_factory=set)
    absorbed: dict[Tensor, list[Node]] = field(default_factory=dict)  # other ops in its writes
    tabulated: set[Tensor | Node] = field(default_factory=set)  # products before their gathers
    former_types: dict[Tensor, TensorType] = field(default_factory=dict)  # of those laid out anew
    decisions: list[Decision] = field(default_factory=list)
    chunks: list[Chunks] = field(default_factory=list)  # the matrices that suit a loop over rows

    def adopt(self, decisions: Sequence[Decision]) -> None:
        """Record the decisions of a pass, which has redefined their subjects."""
        self.decisions += decisions
        if decisions:
            self.survey()

    def survey(self) -> None:
        """Find the tensors that must be stored, and all those that they need."""
        graph, required = self.graph, dict[Tensor, str]()
        for node in graph.calls:
            for tensor in tensors_in((node.args, node.kwargs)):
                required.setdefault(tensor.base, f"{node.op_name} reads it from memory")
        required |= {mutation.value: "it is an input's new value" for mutation in graph.mutations}
        required |= {tensor.base: "it is an output" for tensor in tensors_in(graph.outputs)}
        required |= dict.fromkeys(graph.checks, "it checks elements that may go unused")
        for tensor in (live := reachable(required, sources_of)):
            for source in sources_of(tensor) if isinstance(tensor, FromMemory) else ():
                required.setdefault(source, "a product over groups of rows reads it from memory")
        self.required, self.tensors = required, sorted(live, key=lambda tensor: tensor.serial)
        packed = self.unpacked.intersection(live)  # with all that is computed on the way to them
        for tensor in filter(packed.__contains__, reversed(self.tensors)):
            for source in {*sources_of(tensor)} - self.gemms:
                if source.reductions:
                    required.setdefault(source, "a tiled product takes no other reduction")
                elif source not in required:
                    packed.add(source)


def call_library(decision: Decision) -> None:
    """Turn a node into a call, if it is left to a library."""
    if decision.choice is Choice.LIBRARY and isinstance(node := decision.subject, Node):
        node.route = Route.LIBRARY
        for tensor in tensors_in(node.result):
            tensor.become(Stored(tensor.env, tensor.type))
            tensor.update = None
