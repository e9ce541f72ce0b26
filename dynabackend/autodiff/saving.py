"""Decides which forward values are saved for the backward pass, and which it computes again."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils.checkpoint import CheckpointPolicy

from dynabackend.autodiff.budget import cut_within_budget
from dynabackend.autodiff.facts import Facts
from dynabackend.autodiff.joint import Joint, with_bases
from dynabackend.autodiff.min_cut import NEVER, Choice, cheapest_cut
from dynabackend.autodiff.traced import estimated_bytes, hold_if_true, symbolic_bytes
from dynabackend.graph.traced import ancestors, tensors_of
from dynabackend.ops.registry import ATEN_WORK, Form, aten
from dynabackend.options import LIVE_MATRICES
from dynabackend.torch_api.aot import must_recompute
from dynabackend_codegen.cost.estimate import Work, seconds

_TICK = 1e-12  # the cut needs whole numbers
_HANDING_OVER = 2e-7  # the seconds that autograd takes to save one more tensor

_SAVING_POLICIES = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


@dataclass(frozen=True)
class Saving:
    saved: list[fx.Node]
    copied: set[fx.Node]  # saved values whose own memory may be overwritten before it is read
    recomputed: set[fx.Node]
    replicated: set[fx.Node]  # recomputed values whose bits depend on an order of summation


def choose_saved(joint: Joint, facts: Facts, share: float) -> Saving:
    """Choose the fastest cut. With an `activation_memory_budget` below 1, recompute more."""
    costs = _Costs(joint, facts)
    while True:
        choices = {node: costs.choice(node) for node in joint.nodes if node in joint.forward}
        saved, recomputed = cheapest_cut(joint.needed, choices)
        optional = (saved & facts.pairwise) - costs.pinned
        if sum(map(estimated_bytes, optional)) <= facts.memory_budget:
            break
        costs.largest_pairwise = max(map(estimated_bytes, optional)) - 1
    if share < 1:
        saved, recomputed = cut_within_budget(joint, facts, choices, saved, costs.unsafe, share)
    _guard_total(optional & saved, facts.memory_budget)
    # The gradient of a maximum finds its element by equality.
    compared = ancestors(node for node in joint.backward if node.target is aten.eq.Tensor)
    return Saving(
        saved=[node for node in joint.nodes if node in saved],
        copied=saved & costs.unsafe,
        recomputed=recomputed,
        replicated={
            node
            for node in recomputed
            if facts.forms[node] is Form.REDUCTION
            or (facts.forms[node] is Form.ELEMENTWISE and node.target in ATEN_WORK)
            or (facts.forms[node] in (Form.PRODUCT, Form.STORED) and node in compared)
        },
    )


def _guard_total(matrices: set[fx.Node], budget: int) -> None:
    """Have Dynamo trace again before saved matrices, and those beside them, outgrow the budget."""
    total = sum(map(symbolic_bytes, matrices))
    if not hold_if_true(total * LIVE_MATRICES <= budget):
        hold_if_true(total <= budget)


def pinned_by_checkpoint(joint: Joint) -> set[fx.Node]:
    return {node for node in joint.forward if node.meta.get("recompute") in _SAVING_POLICIES}


class _Costs:
    def __init__(self, joint: Joint, facts: Facts) -> None:
        self.facts = facts
        self.forms = facts.forms
        self.pinned = pinned_by_checkpoint(joint)
        self.largest_pairwise = facts.memory_budget
        calls = [node for node in joint.nodes if self.forms[node] in (Form.STORED, Form.PRODUCT)]
        self.stored_in_forward = joint.exposed | with_bases(
            each for c in calls if c in joint.forward for each in (c, *facts.operands_in_memory(c))
        )
        self.stored_in_backward = with_bases(
            each
            for call in calls
            if call not in joint.forward
            for each in facts.operands_in_memory(call)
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
            return round(4 * _HANDING_OVER / _TICK)
        if not isinstance(value, torch.Tensor) or node.op == "get_attr":
            return NEVER
        if node in self.pinned:
            return self._transfer(node)
        if must_recompute(node) or self.forms[node] is Form.VIEW:
            return NEVER
        if node in self.facts.pairwise:
            is_bounded = not (free_unbacked_symbols if self.facts.may_guard else free_symbols)(
                value
            )
            fits = is_bounded and estimated_bytes(node) <= self.largest_pairwise
            return 3 * self._transfer(node) * LIVE_MATRICES if fits else NEVER
        is_there = node in self.stored_in_forward and node not in self.unsafe
        return self._transfer(node) * (1 if is_there else 3)

    def _recomputing(self, node: fx.Node) -> int:
        form = self.forms[node]
        if node.op == "placeholder" or node in self.pinned:
            return NEVER
        if node.op == "get_attr" or node.target is operator.getitem or form is Form.VIEW:
            return 0
        if isinstance(node.meta.get("val"), torch.SymFloat | torch.SymBool) or must_recompute(node):
            return 0
        work = round(self.facts.seconds(node) / _TICK)
        if node in self.facts.pairwise:
            return work
        if form is not Form.ELEMENTWISE or not tensors_of(node):
            return NEVER
        return work + 3 * self._transfer(node) * (node in self.stored_in_backward)

    def _transfer(self, node: fx.Node) -> int:
        """Return the cost of reading a saved value, which has left the caches by then."""
        machine, size = self.facts.machine(node), estimated_bytes(node)
        moving = seconds(Work(cold_bytes=size), machine) if machine else size * _TICK
        return round((_HANDING_OVER + moving) / _TICK)
