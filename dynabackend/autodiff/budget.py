"""Recomputes more of the forward pass when torch's `activation_memory_budget` asks for that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import fx

from dynabackend.autodiff.facts import Facts
from dynabackend.autodiff.joint import Joint, has_effect, is_random
from dynabackend.autodiff.min_cut import NEVER, Choice, cheapest_cut
from dynabackend.autodiff.traced import estimated_bytes
from dynabackend.graph.traced import ancestors, tensors_of
from dynabackend.ops.registry import aten
from dynabackend.torch_api.aot import REGION_BUDGET, config
from dynabackend.torch_api.ops import OpOverload


def memory_budget_of(module: fx.GraphModule) -> float:
    """Return the budget that a region of the graph asks for, or else the global one."""
    notes = [node.meta for node in module.graph.nodes]
    asked = [note.get("custom", {}).get(REGION_BUDGET, note.get("memory_budget")) for note in notes]
    default = config.activation_memory_budget
    budget = min((budget for budget in asked if budget is not None), default=default)
    if not 0 <= budget <= 1:
        raise ValueError(f"activation_memory_budget must lie between 0 and 1, not {budget}")
    return budget


def cut_within_budget(
    joint: Joint,
    facts: Facts,
    choices: Mapping[fx.Node, Choice[fx.Node]],
    fastest: set[fx.Node],
    copied: set[fx.Node],
    budget: float,
) -> tuple[set[fx.Node], set[fx.Node]]:
    """Return the values to save and those to recompute.

    A budget of 0 saves as few bytes as possible, and one of 1 saves as many as `fastest` does.
    Between them, the values that take the most work for their size are saved first.
    """

    def nbytes(node: fx.Node) -> int:
        if node.op == "placeholder" and node not in copied:
            return 0
        return estimated_bytes(node)

    lean = {}
    for node, choice in choices.items():
        saving = NEVER if choice.saving == NEVER else nbytes(node)
        can_repeat = choice.recomputing != NEVER or _can_repeat(node)
        operands = tuple(node.all_input_nodes)
        lean[node] = Choice(saving, 0, operands) if can_repeat else Choice(saving, NEVER)
    least, _ = cheapest_cut(joint.needed, lean)
    room = budget * (sum(map(nbytes, fastest)) - sum(map(nbytes, least)))

    def work_for_a_byte(node: fx.Node) -> float:
        behind = ancestors([node], lambda each: each is node or each not in fastest)
        return sum(map(facts.seconds, behind - (fastest - {node}))) / max(nbytes(node), 1)

    optional = [node for node in joint.nodes if node in fastest and node not in least]
    for node in sorted(optional, key=work_for_a_byte, reverse=True):
        if nbytes(node) <= room:
            room -= nbytes(node)
            lean[node] = replace(lean[node], saving=0)
    return cheapest_cut(joint.needed, lean)


def _can_repeat(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten" or not tensors_of(node):
        return False
    is_pinned = "SAVE" in getattr(node.meta.get("recompute"), "name", "")
    has_data_size = torch.Tag.dynamic_output_shape in op.tags
    is_noticed = op is aten.copy_.default or is_random(node) or has_effect(node)
    return not (is_pinned or has_data_size or is_noticed)
