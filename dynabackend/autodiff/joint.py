"""Analyses the joint graph, in which AOTAutograd traces a forward and a backward pass together."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from dynabackend.graph.graph import leaves, reachable
from dynabackend.graph.traced import ancestors, is_view, tensors_of
from dynabackend.ops.registry import aten
from dynabackend.torch_api.aot import InputMutationAOTOutput, is_primal, is_tangent, must_recompute
from dynabackend.torch_api.ops import HigherOrderOperator, is_mutating
from dynabackend.torch_api.symbols import hint_of


def with_bases(nodes: Iterable[Any]) -> set[fx.Node]:
    """Return the nodes, and the nodes that they are views of."""
    return ancestors(nodes, is_view)


def is_random(node: fx.Node) -> bool:
    if isinstance(node.target, HigherOrderOperator):
        return True  # its body may be
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def has_effect(node: fx.Node) -> bool:
    """Return whether running the node twice could be noticed, other than by its random draws."""
    if getattr(node.target, "__name__", "") == "with_effects":
        return True
    if is_mutating(node.target):
        return node.target is not aten.copy_.default
    return "c10d" in getattr(node.target, "namespace", "")


def is_size(node: fx.Node) -> bool:
    """Return whether a node is an integer that the inputs' sizes determine."""
    value = node.meta.get("val")
    return isinstance(value, torch.SymInt) and hint_of(value) is not None


class Joint:
    def __init__(self, module: fx.GraphModule, forward_output_count: int) -> None:
        self.output = module.graph.output_node()
        self.nodes = [node for node in module.graph.nodes if node is not self.output]
        self.primals = [node for node in self.nodes if is_primal(node)]
        self.tangents = [node for node in self.nodes if is_tangent(node)]
        outputs = list(leaves(self.output.args))
        self.results = outputs[:forward_output_count]
        self.gradients = outputs[forward_output_count:]
        self._after_tangents = set(reachable(self.tangents, lambda node: node.users))
        tagged = filter(self._is_forward, self.nodes)
        self.forward = ancestors([*self.results, *self.primals, *tagged])
        # A size that only the backward pass asks for must not keep its tensor alive.
        for node in filter(is_size, self.nodes):
            if self.forward.issuperset(node.all_input_nodes):
                self.forward.add(node)
        self.backward = [node for node in self.nodes if node not in self.forward]

    def _is_forward(self, node: fx.Node) -> bool:
        is_tagged = node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward")
        return is_tagged and node not in self._after_tangents

    @property
    def needed(self) -> list[fx.Node]:
        """Return the forward values that the backward pass reads, in graph order."""
        read = {operand for node in self.backward for operand in node.all_input_nodes}
        read.update(gradient for gradient in self.gradients if isinstance(gradient, fx.Node))
        return [node for node in self.nodes if node in read and node in self.forward]

    @property
    def overwritten(self) -> set[fx.Node]:
        """Return the inputs that the forward pass mutates, in the graph or after it."""
        descriptions = map(_whole, leaves(self.output.meta.get("desc")))
        after = [d.mutated_input for d in descriptions if isinstance(d, InputMutationAOTOutput)]
        return {
            primal
            for primal in self.primals
            if _whole(primal.meta.get("desc")) in after
            or any(user in self.forward for user in _writers(primal))
        }

    @cached_property
    def saved_by_eager(self) -> set[fx.Node]:
        """Return the values that eager autograd would save, which callers must leave unchanged."""
        checkpointed = (node.all_input_nodes for node in self.forward if must_recompute(node))
        return with_bases(itertools.chain(self.needed, *checkpointed))

    @cached_property
    def exposed(self) -> set[fx.Node]:
        """Return the values that share memory with an input or result, which callers can write."""
        visible = [node for node in (*self.primals, *self.results) if isinstance(node, fx.Node)]
        storages = set().union(*map(_storages, visible))
        return {*visible, *(node for node in self.forward if _storages(node) & storages)}

    def is_written_in_backward(self, node: fx.Node) -> bool:
        return any(user not in self.forward for user in _writers(node))


def _storages(node: fx.Node) -> set[StorageWeakRef]:
    tensors = (tensor for tensor in tensors_of(node) if tensor.layout == torch.strided)
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def _writers(node: fx.Node) -> list[fx.Node]:
    return [u for u in node.users if u.target is aten.copy_.default and u.args[0] is node]


def _whole(description: Any) -> Any:
    """Return the descriptor of the tensor subclass that a descriptor is part of, or else itself."""
    while type(description).__name__.startswith("SubclassGetAttr"):
        description = description.base
    return description
