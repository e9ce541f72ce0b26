"""What is decided and known of a graph's tensors before any region is formed.

Fusion and the partitioner both start from this, so they agree on what is stored anyway.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from dynabackend.graph.graph import Graph, Node, Route, tensors_in
from dynabackend.graph.values import Assembled, Computed, Stored, Tensor
from dynabackend.ops.registry import Context
from dynabackend.planning.budget import Budget
from dynabackend.planning.calls import choose_calls
from dynabackend.planning.decision import Choice, Decision
from dynabackend.planning.packing import pack_operands
from dynabackend.planning.pairwise import Pairwise
from dynabackend.planning.patches import make_patches
from dynabackend.planning.routes import Router


@dataclass
class Analysis:
    budget: Budget
    tensors: list[Tensor] = field(default_factory=list)  # in the order of their definitions
    required: dict[Tensor, str] = field(default_factory=dict)  # each with why it must be stored
    pairwise: Pairwise = field(default_factory=Pairwise)
    gemms: set[Tensor] = field(default_factory=set)  # products that get a tiled kernel
    unpacked: set[Tensor] = field(default_factory=set)  # their operands that are made as they go
    decisions: list[Decision] = field(default_factory=list)


def analyse(graph: Graph, context: Context) -> Analysis:
    """Decide the patches and the routes of `graph`, and change it to match them."""
    found = Analysis(Budget(context.options.memory_budget))
    _survey(graph, found)
    for decision in choose_calls(found.tensors, found.required, context):
        found.decisions.append(decision)
        if decision.choice is Choice.LIBRARY and isinstance(decision.subject, Node):
            _call_library(decision.subject)
    if found.decisions:
        _survey(graph, found)
    found.decisions += make_patches(graph, found.tensors, context)
    _survey(graph, found)
    router = Router(found.tensors, set(found.required), found.pairwise, found.budget, context)
    routed: set[Node] = set()
    for tensor in found.tensors:
        node = tensor.origin
        if node in router.contractions and node not in routed:
            routed.add(node)
            found.decisions.append(router.route(node))
            if found.decisions[-1].choice is Choice.LIBRARY:
                _call_library(node)
            elif found.decisions[-1].choice is Choice.GEMM:
                (contraction,) = router.contractions[node]
                found.gemms.add(contraction.tensor)
                operands = (read.tensor for read in contraction.operands)
                largest = max(operands, key=lambda operand: operand.estimated_numel)
                if isinstance(largest, Computed) and router.is_unpacked(largest):
                    found.unpacked.add(largest)
                pack_operands(contraction, context.machine(tensor.device))
        if isinstance(tensor, Computed) and tensor not in found.gemms:
            found.pairwise.add(tensor)
    if routed:
        _survey(graph, found)
    return found


def _survey(graph: Graph, found: Analysis) -> None:
    """Find the tensors that must be stored, and all those that they need."""
    required: dict[Tensor, str] = {}
    for node in graph.calls:
        for tensor in tensors_in((node.args, node.kwargs)):
            required.setdefault(tensor.base, f"{node.op_name} reads it from memory")
    required |= {mutation.value: "it is an input's new value" for mutation in graph.mutations}
    required |= {tensor.base: "it is an output" for tensor in tensors_in(graph.outputs)}
    live, pending = set(required), list(required)
    while pending:
        tensor = pending.pop()
        if isinstance(tensor, Computed | Assembled):
            sources = {read.tensor for read in tensor.reads} - live
            live |= sources
            pending += sources
    found.required, found.tensors = required, sorted(live, key=lambda tensor: tensor.serial)


def _call_library(node: Node) -> None:
    node.route = Route.LIBRARY
    for tensor in tensors_in(node.result):
        tensor.become(Stored(tensor.env, tensor.type))
        tensor.update = None
