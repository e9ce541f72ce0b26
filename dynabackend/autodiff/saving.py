"""Decides which forward values are saved for the backward pass, and which it computes again."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from dynabackend.autodiff.budget import cut_within_budget
from dynabackend.autodiff.forms import estimated_numel, find_pairwise, form_of, tensors_of
from dynabackend.autodiff.joint import Joint, ancestors, with_bases
from dynabackend.autodiff.min_cut import NEVER, Choice, cheapest_cut
from dynabackend.ops.registry import Form, aten
from dynabackend.torch_api.aot import must_recompute

# Costs are in the unit of `fusion.costs`: one element's share of a vector addition.
BYTE = 8  # moved to or from memory: a saved tensor has left the caches when it is read
ELEMENT = 4  # of an average elementwise op
TENSOR = 20_000  # allocating one more tensor and handing it over

_SAVING_POLICIES = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


@dataclass(frozen=True)
class Saving:
    saved: list[fx.Node]
    copied: set[fx.Node]  # saved values whose own memory may be overwritten before it is read
    recomputed: set[fx.Node]
    replicated: set[fx.Node]  # recomputed values whose bits depend on an order of summation


def choose_saved(joint: Joint, memory_budget: float) -> Saving:
    """Choose the fastest cut, and then recompute more if `memory_budget` is below 1."""
    costs = _Costs(joint)
    choices = {node: costs.choice(node) for node in joint.nodes if node in joint.forward}
    saved, recomputed = cheapest_cut(joint.needed, choices)
    if memory_budget < 1:
        saved, recomputed = cut_within_budget(joint, choices, saved, costs.unsafe, memory_budget)
    # The gradient of a maximum finds its element by equality.
    compared = ancestors(node for node in joint.backward if node.target is aten.eq.Tensor)
    return Saving(
        saved=[node for node in joint.nodes if node in saved],
        copied=saved & costs.unsafe,
        recomputed=recomputed,
        replicated={
            node
            for node in recomputed
            if costs.forms[node] is Form.REDUCTION
            or (costs.forms[node] is Form.PRODUCT and node in costs.pairwise)
            or (costs.forms[node] in (Form.PRODUCT, Form.STORED) and node in compared)
        },
    )


def pinned_by_checkpoint(joint: Joint) -> set[fx.Node]:
    return {node for node in joint.forward if node.meta.get("recompute") in _SAVING_POLICIES}


class _Costs:
    def __init__(self, joint: Joint) -> None:
        self.forms = {node: form_of(node) for node in joint.nodes}
        self.pinned = pinned_by_checkpoint(joint)
        self.pairwise = find_pairwise((n for n in joint.nodes if n in joint.forward), self.pinned)
        calls = [node for node in joint.nodes if self.forms[node] in (Form.STORED, Form.PRODUCT)]
        self.stored_in_forward = joint.exposed | with_bases(
            each for c in calls if c in joint.forward for each in (c, *c.all_input_nodes)
        )
        self.stored_in_backward = with_bases(
            each for call in calls if call not in joint.forward for each in call.all_input_nodes
        )
        # Callers may modify an input or a result in place, unless eager saves it too.
        self.unsafe = {
            node
            for node in (joint.exposed - joint.saved_by_eager) | joint.overwritten
            if tensors_of(node) and not joint.is_written_in_backward(node)
        }

    def choice(self, node: fx.Node) -> Choice[fx.Node]:
        recomputing = self._recomputing(node)
        operands = () if recomputing == NEVER else tuple(node.all_input_nodes)
        return Choice(self._saving(node), recomputing, operands)

    def _saving(self, node: fx.Node) -> int:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            return 0
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return 4 * TENSOR
        if not isinstance(value, torch.Tensor) or node.op == "get_attr":
            return NEVER
        is_derived = node in self.pairwise or must_recompute(node) or self.forms[node] is Form.VIEW
        if is_derived and node not in self.pinned:
            return NEVER
        is_there = node in self.stored_in_forward and node not in self.unsafe
        return _transfer(node) * (1 if is_there else 2)

    def _recomputing(self, node: fx.Node) -> int:
        form = self.forms[node]
        if node.op == "placeholder" or node in self.pinned:
            return NEVER
        if node.op == "get_attr" or node.target is operator.getitem or form is Form.VIEW:
            return 0
        is_scalar = isinstance(node.meta.get("val"), torch.SymFloat | torch.SymBool)
        if is_scalar or node in self.pairwise or must_recompute(node):
            return 0
        if form not in (Form.ELEMENTWISE, Form.FILL):
            return NEVER
        work = ELEMENT * sum(map(estimated_numel, tensors_of(node)))
        return work + 2 * _transfer(node) * (node in self.stored_in_backward)


def _transfer(node: fx.Node) -> int:
    return sum(TENSOR + BYTE * estimated_numel(t) * t.dtype.itemsize for t in tensors_of(node))
