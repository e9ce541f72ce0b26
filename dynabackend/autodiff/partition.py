"""Splits AOTAutograd's joint graph into a forward and a backward graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from dynabackend.autodiff.budget import memory_budget_of
from dynabackend.autodiff.facts import Analyser, Facts
from dynabackend.autodiff.joint import Joint, ancestors
from dynabackend.autodiff.saving import choose_saved
from dynabackend.autodiff.traced import estimated_bytes
from dynabackend.frontend.importing.importer import REPLICATED
from dynabackend.graph.graph import leaves
from dynabackend.ops.registry import Form, aten
from dynabackend.torch_api.aot import detect_fake_mode, extract_forward_and_backward, partitioners
from dynabackend.torch_api.ops import is_mutating

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def partition(
    module: fx.GraphModule, num_fwd_outputs: int, analyse: Analyser
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Return the forward and the backward graph. `analyse` tells what planning makes of a graph."""
    if partitioners.has_recomputable_ops(module):
        module = partitioners.cleanup_recompute_tags(module, is_default_partition=False)
    partitioners.force_save_bw_mutation_src(module)
    joint, facts = Joint(module, num_fwd_outputs), Facts(module, analyse)
    if _expose_row_statistics(joint, facts):
        joint, facts = Joint(module, num_fwd_outputs), Facts(module, analyse)
    saving = choose_saved(joint, facts, memory_budget_of(module))
    numbers = [node for node in saving.saved if isinstance(node.meta.get("val"), _NUMBERS)]
    tensors = [node for node in saving.saved if isinstance(node.meta.get("val"), torch.Tensor)]
    if len(numbers) + len(tensors) < len(saving.saved) or any(map(_mutates_midway, joint.nodes)):
        # Opaque objects cross to the backward pass, or a value depends on when it is computed.
        return partitioners.default_partition(module, (), num_fwd_outputs=num_fwd_outputs)

    for node in saving.replicated:
        node.meta[REPLICATED] = True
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


def _call(graph: fx.Graph, like: fx.Node, op: Any, *args: Any) -> fx.Node:
    """A new node that belongs to the same line of the user's program as `like`."""
    node = graph.call_function(op, args)
    operands = fx.map_arg(args, lambda operand: operand.meta["val"])
    with detect_fake_mode(operands):  # type: ignore[union-attr]
        node.meta = {**like.meta, "val": op(*operands)}
    node.meta.pop("tensor_meta", None)
    return node


def _expose_row_statistics(joint: Joint, facts: Facts) -> bool:
    """Spell out each softmax of a matrix that need not be stored, so that its sums can be saved."""
    ops = (aten._softmax.default, aten._log_softmax.default)

    def is_large_product(x: Any) -> bool:
        machine, behind = (
            facts.machine(x),
            ancestors([x], lambda n: facts.forms[n] in (Form.VIEW, Form.ELEMENTWISE)),
        )
        is_large = machine is not None and estimated_bytes(x) > machine.cache_bytes
        return is_large and any(facts.forms[node] is Form.PRODUCT for node in behind)

    found = [
        node
        for node in joint.nodes
        if node in joint.forward and node.target in ops
        if not node.args[2] and (node in facts.pairwise or is_large_product(node.args[0]))
    ]
    for node in found:
        _spell_out_softmax(node)
    return bool(found)


def _spell_out_softmax(node: fx.Node) -> None:
    def call(op: Any, *args: Any) -> fx.Node:
        return _call(node.graph, node, op, *args)

    x, dim, _ = node.args
    dtype, convert = node.meta["val"].dtype, torch.ops.prims.convert_element_type.default
    with node.graph.inserting_before(node):
        if dtype.itemsize < 4:  # it rounds only its result
            x = call(convert, x, torch.float32)
        shifted = call(aten.sub.Tensor, x, call(aten.amax.default, x, [dim], True))
        powers = call(aten.exp.default, shifted)
        total = call(aten.sum.dim_IntList, powers, [dim], True)
        if node.target is aten._softmax.default:
            result = call(aten.mul.Tensor, powers, call(aten.reciprocal.default, total))
        else:
            result = call(aten.sub.Tensor, shifted, call(aten.log.default, total))
        if dtype.itemsize < 4:
            result = call(convert, result, dtype)
    node.target, node.args = aten.clone.default, (result,)
    node.kwargs = {"memory_format": torch.contiguous_format}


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
