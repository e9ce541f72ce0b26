"""Finds the tensors whose strides, or whose storage outside their elements, can be observed.

`copy` and the `*_scatter` ops clone the whole storage of their first operand, with its gaps and its
offset. Our lowerings give a dense result instead, which is as good wherever nobody looks.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from dynabackend.graph.graph import may_alias
from dynabackend.graph.values import Assembled, Computed, Tensor
from dynabackend.shapes.layout import is_dense

aten = torch.ops.aten

ADDRESS_STORAGE = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)
_CLONE_STORAGE = (aten.copy, aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter)


def packet(op: Any) -> Any:
    return getattr(op, "overloadpacket", None)


class Exposure:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._strides_seen = self._laid_out_like(graph.output_node().all_input_nodes)
        self._storage_seen = self._laid_out_like(
            node.args[0] for node in graph.nodes if packet(node.target) in ADDRESS_STORAGE
        )

    def _laid_out_like(self, nodes: Iterable[Any]) -> set[fx.Node]:
        """Return `nodes` together with all the nodes from which they inherit their layout."""
        found = set(nodes)
        for node in reversed(self._graph.nodes):
            if node in found and (may_alias(node.target) or packet(node.target) in _CLONE_STORAGE):
                found.update(node.all_input_nodes[:1])
        return found

    def needs_cloned_storage(self, node: fx.Node, args: tuple[Any, ...]) -> bool:
        """Return whether an op must clone its operand's whole storage, as eager does.

        It must if the program could tell a dense result from eager's.
        """
        if packet(node.target) not in _CLONE_STORAGE or not isinstance(args[0], Tensor):
            return False
        source = args[0]
        # Eager, too, gives a dense clone of a tensor whose elements share memory.
        if any(s == 0 and n != 1 for n, s in zip(source.shape, source.strides, strict=True)):
            return False
        if node in self._storage_seen:
            return not isinstance(source, Computed | Assembled)
        return node in self._strides_seen and not is_dense(source.env, source.type)
