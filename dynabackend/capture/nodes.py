"""What the nodes of Dynamo's graph compute and write, as far as their names and examples tell."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from dynabackend.graph.graph import leaves
from dynabackend.importing.signature import is_plain
from dynabackend.torch_api.core import has_storage
from dynabackend.torch_api.ops import is_custom_update, overloads_of

ASSIGNMENTS = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"}
ASSIGNMENTS |= {"iand", "ior", "ixor", "ilshift", "irshift"}
_WRITE_NO_ELEMENTS = {"requires_grad_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_"}
# Parts of the names of the ops that check the values of integer operands.
_INDEXING = ("index", "gather", "scatter", "take", "put", "etitem", "embed", "loss", "entropy")
_DIVIDING = ("div", "mod", "remainder")


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def value_of(node: Any) -> Any:
    """Return the fake value that Dynamo has recorded for a node, and None for anything else."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def tensors_of(nodes: Any) -> list[Tensor]:
    """Return the fake tensors of a node, or of the nodes in some containers."""
    return [x for x in leaves([*map(value_of, leaves(nodes))]) if isinstance(x, Tensor)]


def plain_of(nodes: Any) -> list[Tensor]:
    return [x for x in tensors_of(nodes) if is_plain(x) and has_storage(x)]


def is_pointwise(name: str, or_view: bool = False) -> bool:
    ops = overloads_of(getattr(torch.ops.aten, name, None))
    return any(torch.Tag.pointwise in op.tags or (or_view and op.is_view) for op in ops)


def is_update(node: fx.Node) -> bool:
    """Return whether a call says that it mutates, by its name or with `out=`."""
    name = name_of(node)
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
    return is_in_place or name.strip("_") in ASSIGNMENTS or node.kwargs.get("out") is not None


def written_by(node: fx.Node) -> list[Tensor]:
    """Return the tensors whose elements a call may write."""
    if is_update(node) and name_of(node) not in _WRITE_NO_ELEMENTS:
        return plain_of(node.kwargs.get("out") or node.args[:1] or node.all_input_nodes[:1])
    if is_custom_update(node.target):
        return plain_of(node.all_input_nodes)
    if getattr(node.target, "__module__", None) == "torch.nn.functional":  # with `inplace=True`
        return [x for x in plain_of(node) if any(x is y for y in plain_of(node.args[:1]))]
    return []


def result_of(node: fx.Node) -> Any:
    """Return the node that has a call's result. An assignment leaves it in its first operand."""
    return node.args[0] if node.target is operator.setitem else node


def checks_values(node: fx.Node) -> bool:
    """Return whether a call may raise for a bad index or for a divisor of zero."""
    if not isinstance(value_of(result_of(node)), Tensor):
        return False
    name = name_of(node)
    if any(part in name for part in _DIVIDING):
        is_integral = not any(x.is_floating_point() for x in plain_of(node))
        return is_integral and bool(plain_of(node.args[1:]))
    operands = node.args[1:] if "etitem" in name else node.all_input_nodes
    has_indices = any(x.dtype in (torch.int32, torch.int64) for x in plain_of(operands))
    return has_indices and any(part in name for part in _INDEXING)
