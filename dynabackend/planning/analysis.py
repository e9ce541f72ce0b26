"""Runs the passes that come before any region is formed, in order.

Fusion and the partitioner both start from this, so they agree on what is stored anyway.
"""

from __future__ import annotations

from dynabackend.graph.graph import Graph, Node
from dynabackend.graph.values import Computed, Stored
from dynabackend.ops.operands import without_checks
from dynabackend.ops.registry import Context
from dynabackend.planning.budget import Budget
from dynabackend.planning.calls import choose_calls
from dynabackend.planning.chunks.choosing import choose_chunks
from dynabackend.planning.chunks.loop import build_loop
from dynabackend.planning.contraction import Contraction
from dynabackend.planning.decision import Choice, Decision
from dynabackend.planning.dots import allow_dots
from dynabackend.planning.findings import Analysis, call_library
from dynabackend.planning.grouping import group_products
from dynabackend.planning.layouts import move_channels
from dynabackend.planning.packing import pack_operands
from dynabackend.planning.patches import copy_pieces, make_patches
from dynabackend.planning.ranges import suited_ranges
from dynabackend.planning.routes import Router
from dynabackend.planning.scattering import join_scatters
from dynabackend.planning.sparse import follow_selections
from dynabackend.planning.tabulating import tabulate_products


def analyse(graph: Graph, context: Context, makes_loops: bool = False) -> Analysis:
    """Decide the layouts, patches and routes of `graph`, and change it to match them.

    Without `makes_loops`, matrices that should run in chunks are only listed.
    """
    found = Analysis(graph, context, Budget(graph.env, context.options.memory_budget))
    found.survey()
    graph.env.ranges = suited_ranges(graph.env, found.tensors)
    found.adopt(group_products(found))
    for tensor in found.tensors[::-1]:
        is_new = not any(tensor in (*x.rows.members, *x.rows.totals) for x in found.chunks)
        if is_new and (chunks := choose_chunks(tensor, found.tensors, found.required, context)):
            found.chunks.append(chunks)
            if makes_loops and build_loop(graph, found.tensors, chunks):
                found.loaded |= chunks.rows.shared
                found.adopt([chunks.decision])
    found.adopt(tables := tabulate_products(found.tensors, context))
    found.tabulated = {each.subject for each in tables}
    copy_pieces(found)
    # Calls are priced against kernels in their best layouts, which a call then constrains.
    move_channels(found)
    found.adopt(choose_calls(found))
    found.adopt(make_patches(graph, found.tensors, context))
    found.adopt(follow_selections(found))
    tiled = _route(found)
    if any(x in found.required or isinstance(x, Stored) for x in found.former_types):
        move_channels(found)
    for contraction in tiled:
        pack_operands(contraction, context.machine(contraction.tensor.device))
    if tiled:
        found.survey()
    allow_dots(found.tensors, context)
    join_scatters(found, (each.tensor for each in tiled if not each.is_convolution))
    return found


def _route(found: Analysis) -> list[Contraction]:
    """Decide each product in order, and return those that get a tiled kernel."""
    router = Router(found)
    products = (each for own in router.contractions.values() for each in own)
    found.outer_products = {each.tensor for each in products if each.may_outgrow_operands}
    routes: dict[Node, Decision] = {}
    tiled: list[Contraction] = []
    for tensor in found.tensors:
        node = tensor.origin
        if node in router.contractions and node not in routes:
            routes[node] = router.route(node, is_rewritten=node in found.tabulated)
            call_library(routes[node])
            for each in router.contractions[node] if routes[node].choice is Choice.GEMM else ():
                tiled.append(each)
                found.gemms.add(each.tensor)
                for formula in router.unpacked_by(each):
                    found.unpacked.add(formula)
                    formula.define(without_checks(formula.body))
        is_layer = found.context.is_training and router.is_hidden_layer(tensor)
        if isinstance(tensor, Computed) and not (is_layer or tensor in found.gemms):
            found.pairwise.add(tensor)
    found.pairwise.add_patches(x for x in found.tensors if x.origin not in router.contractions)
    found.adopt([*routes.values()])
    return tiled
