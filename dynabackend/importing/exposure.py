"""Finds the tensors whose strides, or whose storage outside their elements, can be observed.

`copy` and the `*_scatter` ops clone the whole storage of their first operand, with its gaps and its
offset. Our lowerings give a dense result instead, which is as good wherever nobody looks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from dynabackend.graph.graph import may_alias, reachable
from dynabackend.graph.values import Assembled, Computed, Tensor
from dynabackend.shapes.layout import is_dense

aten = torch.ops.aten

ADDRESS_STORAGE = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)
_CLONE_STORAGE = (aten.copy, aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter)


def packet(op: Any) -> Any:
    return getattr(op, "overloadpacket", None)


def with_first_operands(nodes: Iterable[Any], inherits: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Return `nodes`, and the first operand of each such node that `inherits` from it."""
    return set(reachable(nodes, lambda node: node.all_input_nodes[:1] if inherits(node) else ()))


class Exposure:
    def __init__(self, graph: fx.Graph) -> None:
        def keeps_layout(node: fx.Node) -> bool:
            return may_alias(node.target) or packet(node.target) in _CLONE_STORAGE

        addressed = (node.args[0] for node in graph.nodes if packet(node.target) in ADDRESS_STORAGE)
        self._strides_seen = with_first_operands(graph.output_node().all_input_nodes, keeps_layout)
        self._storage_seen = with_first_operands(addressed, keeps_layout)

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
