"""What is decided and known of a graph's tensors before any region is formed.

Fusion and the partitioner both start from this, so they agree on what is stored anyway.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from dynabackend.graph.graph import Graph, Node, Route, reachable, sources_of, tensors_in
from dynabackend.graph.values import Computed, Stored, Tensor
from dynabackend.ops.movement.groups import FromMemory
from dynabackend.ops.operands import without_checks
from dynabackend.ops.registry import Context
from dynabackend.planning.budget import Budget
from dynabackend.planning.calls import choose_calls
from dynabackend.planning.chunks.choosing import Chunks, choose_chunks
from dynabackend.planning.chunks.loop import build_loop
from dynabackend.planning.contraction import Contraction
from dynabackend.planning.decision import Choice, Decision
from dynabackend.planning.dots import allow_dots
from dynabackend.planning.grouping import group_products
from dynabackend.planning.layouts import move_channels, set_type
from dynabackend.planning.packing import pack_operands
from dynabackend.planning.pairwise import Pairwise
from dynabackend.planning.patches import copy_pieces, make_patches
from dynabackend.planning.ranges import suited_ranges
from dynabackend.planning.routes import Router
from dynabackend.planning.scattering import join_scatters
from dynabackend.planning.sparse import follow_selections
from dynabackend.planning.tabulating import tabulate_products
from dynabackend.shapes.types import TensorType


@dataclass
class Analysis:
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


def analyse(graph: Graph, context: Context, makes_loops: bool = False) -> Analysis:
    """Decide the layouts, patches and routes of `graph`, and change it to match them.

    Without `makes_loops`, matrices that should run in chunks are only listed.
    """
    found = Analysis(Budget(graph.env, context.options.memory_budget))
    _survey(graph, found)
    graph.env.ranges = suited_ranges(graph.env, found.tensors)
    if grouped := group_products(found.tensors, found.required, found.absorbed, context):
        found.decisions += grouped
        _survey(graph, found)
    for tensor in found.tensors[::-1]:
        is_new = not any(tensor in (*x.rows.members, *x.rows.totals) for x in found.chunks)
        if is_new and (chunks := choose_chunks(tensor, found.tensors, found.required, context)):
            found.chunks.append(chunks)
            if makes_loops and build_loop(graph, found.tensors, chunks):
                found.decisions.append(chunks.decision)
                found.loaded |= chunks.rows.shared
                _survey(graph, found)
    if tables := tabulate_products(found.tensors, context):
        found.decisions += tables
        found.tabulated = {each.subject for each in tables}
        _survey(graph, found)
    copy_pieces(found.tensors, found.required, context)
    # Calls are priced against kernels in their best layouts, which a call then constrains.
    found.former_types = move_channels(found.tensors, found.required, context)
    rewritten = found.tabulated | {x.origin for x in found.tensors if isinstance(x, FromMemory)}
    as_lowered = [x for x in found.tensors if x.origin not in rewritten]
    found.decisions += choose_calls(as_lowered, found.required, context)
    if _call_libraries(found.decisions):
        _survey(graph, found)
    if patches := make_patches(graph, found.tensors, context):
        found.decisions += patches
        _survey(graph, found)
    if sparse := follow_selections(found.tensors, found.required, context):
        found.decisions += sparse
        _survey(graph, found)
    tiled = _route(graph, found, context)
    if any(x in found.required or isinstance(x, Stored) for x in found.former_types):
        for tensor, kind in found.former_types.items():
            set_type(tensor, kind)
        found.former_types = move_channels(found.tensors, found.required, context)
    for contraction in tiled:
        pack_operands(contraction, context.machine(contraction.tensor.device))
    if tiled:
        _survey(graph, found)
    allow_dots(found.tensors, context)
    products = (each.tensor for each in tiled if not each.is_convolution)
    found.scattered.update(
        join_scatters(products, found.tensors, found.required, found.absorbed, context)
    )
    if found.scattered:
        found.gemms |= found.scattered
        _survey(graph, found)
    return found


def _route(graph: Graph, found: Analysis, context: Context) -> list[Contraction]:
    """Decide each product in order, and return those that get a tiled kernel."""
    router = Router(found.tensors, set(found.required), found.pairwise, found.budget, context)
    products = (each for own in router.contractions.values() for each in own)
    found.outer_products = {each.tensor for each in products if each.may_outgrow_operands}
    routes: dict[Node, Decision] = {}
    tiled: list[Contraction] = []
    for tensor in found.tensors:
        node = tensor.origin
        if node in router.contractions and node not in routes:
            routes[node] = router.route(node, is_rewritten=node in found.tabulated)
            _call_libraries([routes[node]])
            for each in router.contractions[node] if routes[node].choice is Choice.GEMM else ():
                tiled.append(each)
                found.gemms.add(each.tensor)
                for formula in router.unpacked_by(each):
                    found.unpacked.add(formula)
                    formula.define(without_checks(formula.body))
        is_layer = context.is_training and router.is_hidden_layer(tensor)
        if isinstance(tensor, Computed) and not (is_layer or tensor in found.gemms):
            found.pairwise.add(tensor)
    found.pairwise.add_patches(x for x in found.tensors if x.origin not in router.contractions)
    found.decisions += routes.values()
    if any(decision.choice is Choice.LIBRARY for decision in routes.values()):
        _survey(graph, found)
    return tiled


def _survey(graph: Graph, found: Analysis) -> None:
    """Find the tensors that must be stored, and all those that they need."""
    required: dict[Tensor, str] = {}
    for node in graph.calls:
        for tensor in tensors_in((node.args, node.kwargs)):
            required.setdefault(tensor.base, f"{node.op_name} reads it from memory")
    required |= {mutation.value: "it is an input's new value" for mutation in graph.mutations}
    required |= {tensor.base: "it is an output" for tensor in tensors_in(graph.outputs)}
    required |= dict.fromkeys(graph.checks, "it checks elements that may go unused")
    for tensor in (live := reachable(required, sources_of)):
        for read in tensor.reads if isinstance(tensor, FromMemory) else ():
            required.setdefault(read.tensor, "a product over groups of rows reads it from memory")
    found.required, found.tensors = required, sorted(live, key=lambda tensor: tensor.serial)
    packed = found.unpacked.intersection(live)  # with all that is computed on the way to them
    for tensor in filter(packed.__contains__, reversed(found.tensors)):
        for source in {x.tensor for x in getattr(tensor, "reads", ())} - found.gemms:
            if isinstance(source, Computed) and source.reductions:
                required.setdefault(source, "a tiled product takes no other reduction")
            elif source not in required:
                packed.add(source)


def _call_libraries(decisions: Sequence[Decision]) -> bool:
    """Turn the nodes that are left to a library into calls, and return whether there were any."""
    subjects = (each.subject for each in decisions if each.choice is Choice.LIBRARY)
    nodes = [subject for subject in subjects if isinstance(subject, Node)]
    for node in nodes:
        node.route = Route.LIBRARY
        for tensor in tensors_in(node.result):
            tensor.become(Stored(tensor.env, tensor.type))
            tensor.update = None
    return bool(nodes)
