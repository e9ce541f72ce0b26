"""`torch.use_deterministic_algorithms(True)`: writes whose order a GPU would decide go to ATen."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.graph import Node, tensors_in
from dynabackend.graph.values import Assembled, Computed, Write
from dynabackend.ops.registry import Context
from dynabackend_codegen.ir.kernel import Store, StoreMode


def check_determinism(context: Context, node: Node, result: object) -> None:
    """Under the setting, refuses a lowering whose `result` could differ from run to run."""
    if torch.are_deterministic_algorithms_enabled() and any(
        context.machine(tensor.device).writes_race and any(map(depends_on_order, tensor.writes))
        for tensor in _assembled_for(node, result)
    ):
        raise Unsupported("its writes may collide, and deterministic algorithms are required")


def depends_on_order(write: Write | Store) -> bool:
    """Whether the outcome depends on the order in which the elements are written."""
    if write.mode is StoreMode.ADD:
        return write.value.dtype.is_float  # integers add up to the same in any order
    return write.mode is not StoreMode.ONCE


def _assembled_for(node: Node, result: object) -> Iterator[Assembled]:
    """Those that the node's lowering made. A scatter of half floats lies behind a cast."""
    pending, seen = [tensor.base for tensor in tensors_in(result)], set()
    while pending:
        tensor = pending.pop()
        if tensor.serial > node.serial and tensor not in seen:
            seen.add(tensor)
            if isinstance(tensor, Computed | Assembled):
                pending += [read.tensor for read in tensor.reads]
            if isinstance(tensor, Assembled):
                yield tensor
