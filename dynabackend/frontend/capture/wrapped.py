"""Corrects the dtypes of Python numbers that AOTAutograd has wrapped in 0-D tensors.

After tracing, it rewrites arithmetic on numbers that may change between calls as tensor ops.
"""

from __future__ import annotations

import itertools

import torch
from torch import fx

from dynabackend.ops.promotion import float_dtype
from dynabackend.torch_api.ops import OpOverload

aten = torch.ops.aten

_CONVERT = torch.ops.prims.convert_element_type.default
_COMPARISONS = [op.Tensor for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)]


def mend_wrapped_numbers(module: fx.GraphModule) -> None:
    def added(*ops: OpOverload) -> list[fx.Node]:
        calls = (module.graph.find_nodes(op="call_function", target=op) for op in ops)
        return [*filter(_was_added, itertools.chain(*calls))]

    integers = [node for node in added(aten.scalar_tensor.default) if not node.kwargs]
    comparisons = [node for node in added(*_COMPARISONS) if _is_wrapped_float(node.args[1])]
    for node in integers:
        _widen(node)
    for node in comparisons:
        _round_operand(node)
    if integers or comparisons:
        module.recompile()


def _was_added(node: fx.Node) -> bool:
    """Return whether AOTAutograd inserted a node after tracing, and so left out its metadata."""
    return node.meta.keys().isdisjoint(("original_aten", "tensor_meta"))


def _is_wrapped_float(operand: object) -> bool:
    if not (isinstance(operand, fx.Node) and _was_added(operand)):
        return False
    return operand.meta["val"].ndim == 0 and operand.meta["val"].dtype == torch.float64


def _widen(integer: fx.Node) -> None:
    """Compute a wrapped integer and its users in float64, up to the next explicit conversion.

    It comes in float32, where `(now - start) * 0.1` can be far off. In int64 a power could wrap.
    """
    integer.kwargs = {"dtype": torch.float64}
    pending = [integer]
    while pending:
        node = pending.pop()
        if node.meta["val"].dtype not in (torch.float64, torch.int64, torch.bool):
            node.meta["val"] = _converted(node, torch.float64)
            pending += [user for user in node.users if user.target is not _CONVERT]


def _round_operand(comparison: fx.Node) -> None:
    """Round the wrapped float of a comparison to the dtype in which eager would compare.

    A float64 tensor promotes a 0-D or an integer operand further than a Python float does.
    """
    tensor, number = comparison.args
    assert isinstance(tensor, fx.Node) and isinstance(number, fx.Node)
    dtype = float_dtype(tensor.meta["val"].dtype.to_real())
    if dtype != torch.float64:
        with comparison.graph.inserting_before(comparison):
            rounded = comparison.graph.call_function(_CONVERT, (number, dtype))
        rounded.meta["val"] = _converted(number, dtype)
        comparison.update_arg(1, rounded)


def _converted(node: fx.Node, dtype: torch.dtype) -> torch.Tensor:
    with node.meta["val"].fake_mode:
        return node.meta["val"].to(dtype)
