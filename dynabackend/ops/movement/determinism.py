"""Under `torch.use_deterministic_algorithms(True)`, writes that race on a GPU are left to ATen."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.graph import Node, reachable, sources_of, tensors_in
from dynabackend.graph.values import Assembled, Write
from dynabackend.ops.products.gathered import scattered_products
from dynabackend.ops.registry import Context
from dynabackend_codegen.ir.kernel import Store, StoreMode


def check_determinism(context: Context, node: Node, result: object) -> None:
    """Refuse a lowering whose `result` could vary between runs, if determinism is required."""
    is_required = torch.are_deterministic_algorithms_enabled()
    for tensor in assembled_for(node, result) if is_required else ():
        # Planning turns a scatter of outer products into a sum for each group of rows.
        if must_not_race(context, tensor) and not scattered_products(tensor, node.epoch):
            raise Unsupported("its writes may collide, and deterministic algorithms are required")


def must_not_race(context: Context, tensor: Assembled) -> bool:
    """Return whether a tensor's writes race as they are, although determinism is required."""
    races = context.machine(tensor.device).writes_race and any(map(depends_on_order, tensor.writes))
    return races and torch.are_deterministic_algorithms_enabled()


def depends_on_order(write: Write | Store) -> bool:
    """Return whether the result depends on the order in which the elements are written."""
    if write.mode is StoreMode.ADD:
        return write.value.dtype.is_float  # integers add up to the same in any order
    return write.mode not in (StoreMode.ONCE, StoreMode.MAX)


def assembled_for(node: Node, result: object) -> Iterator[Assembled]:
    """Yield the `Assembled` tensors that the node's lowering made, even those behind a cast."""
    new = lambda tensors: (x for x in tensors if x.serial > node.serial)
    found = reachable(new(x.base for x in tensors_in(result)), lambda x: new(sources_of(x)))
    return (tensor for tensor in found if isinstance(tensor, Assembled))
