"""Splits AOTAutograd's joint graph into a forward and a backward graph."""

from __future__ import annotations

import torch
from torch import fx

from dynabackend.autodiff.budget import memory_budget_of
from dynabackend.autodiff.facts import Analyser, Facts
from dynabackend.autodiff.joint import Joint, ancestors
from dynabackend.autodiff.rewrites import (
    expose_normalisation,
    expose_row_statistics,
    expose_selections,
    with_channels_last,
)
from dynabackend.autodiff.saving import choose_saved
from dynabackend.autodiff.softmax_products import shorten_softmax_gradients
from dynabackend.autodiff.wide_losses import prepare_wide_losses
from dynabackend.graph.graph import leaves
from dynabackend.importing.importer import REPLICATED
from dynabackend.ops.registry import aten
from dynabackend.torch_api.aot import extract_forward_and_backward, partitioners
from dynabackend.torch_api.ops import is_mutating

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def partition(
    module: fx.GraphModule, num_fwd_outputs: int, analyse: Analyser
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Return the forward and the backward graph. `analyse` tells what planning makes of a graph."""
    if partitioners.has_recomputable_ops(module):
        module = partitioners.cleanup_recompute_tags(module, is_default_partition=False)
    partitioners.force_save_bw_mutation_src(module)
    expose_normalisation(module.graph)
    joint, facts = Joint(module, num_fwd_outputs), Facts(module, analyse)
    untouched = joint.saved_by_eager  # the rewrites change what the backward pass reads
    if prepare_wide_losses(joint, facts):
        joint, facts = Joint(module, num_fwd_outputs), Facts(module, analyse)
    rewrites = (expose_selections, shorten_softmax_gradients, expose_row_statistics)
    if sum(rewrite(joint, facts) for rewrite in rewrites):
        joint, facts = Joint(module, num_fwd_outputs), Facts(module, analyse)
    joint.saved_by_eager = untouched
    saving = choose_saved(joint, facts, memory_budget_of(module))
    numbers = [node for node in saving.saved if isinstance(node.meta.get("val"), _NUMBERS)]
    tensors = [node for node in saving.saved if isinstance(node.meta.get("val"), torch.Tensor)]
    if len(numbers) + len(tensors) < len(saving.saved) or any(map(_mutates_midway, joint.nodes)):
        # Opaque objects cross to the backward pass, or a value depends on when it is computed.
        return partitioners.default_partition(module, (), num_fwd_outputs=num_fwd_outputs)

    for node in saving.replicated:
        node.meta[REPLICATED] = True
    moved = {x for x in tensors if facts.has_channels_last(x)} - saving.copied
    tensors = [with_channels_last(node) if node in moved else node for node in tensors]
    forward, backward = extract_forward_and_backward(
        module, tensors, numbers, num_fwd_outputs=num_fwd_outputs
    )
    # Extraction leaves an op with effects, such as a collective, in every graph that can run it.
    _drop_unused(forward.graph, {node.name for node in joint.backward})
    _drop_unused(backward.graph, {node.name for node in joint.forward})
    _save_copies(forward.graph, {node.name for node in saving.copied}, num_fwd_outputs)
    _delay(backward.graph, {node.name for node in saving.recomputed})
    if partitioners.has_recomputable_rng_ops(module):
        return partitioners.functionalize_rng_ops(module, forward, backward, len(numbers))
    forward.recompile()
    backward.recompile()
    return forward, backward


def _mutates_midway(node: fx.Node) -> bool:
    return is_mutating(node.target) and node.target is not aten.copy_.default


def _drop_unused(graph: fx.Graph, names: set[str]) -> None:
    for node in reversed(graph.nodes):
        if node.name in names and node.op == "call_function" and not node.users:
            graph.erase_node(node)


def _save_copies(graph: fx.Graph, names: set[str], result_count: int) -> None:
    output = graph.output_node()
    values = list(leaves(output.args))
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for position, value in enumerate(values[result_count:], result_count):
        if value.name in names:
            with graph.inserting_before(start if value.op == "placeholder" else value.next):
                values[position] = graph.call_function(aten.clone.default, (value,))
            values[position].meta["val"] = torch.empty_like(value.meta["val"])
    output.args = (tuple(values),)


def _delay(graph: fx.Graph, names: set[str]) -> None:
    """Moves each named node to just before its first use, so that it is not held for long."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    waiting = {node for node in order if node.name in names and node.op != "placeholder"}
    for node in [node for node in order if node not in waiting]:
        due = ancestors(node.all_input_nodes, waiting.__contains__) & waiting
        waiting -= due
        for operand in sorted(due, key=order.__getitem__):
            node.prepend(operand)
