"""Restores the precision of Python integers that AOTAutograd has turned into tensors.

To trace `x * ((t - start) * 0.1)` for any `t` and `start`, it makes 0-D tensors of both, but of the
default dtype. Past 2^24 they are rounded, and their difference can be far off.
"""

from __future__ import annotations

import torch
from torch import fx

_WRAP = torch.ops.aten.scalar_tensor.default
_CONVERT = torch.ops.prims.convert_element_type.default


def widen_wrapped_integers(module: fx.GraphModule) -> None:
    """Makes them float64, as far as the conversions that stand for Python's `float()`.

    In int64, a high power of a size would wrap.
    """
    wraps = module.graph.find_nodes(op="call_function", target=_WRAP)
    # The program's own calls were traced, and so record the op that they come from.
    pending = [node for node in wraps if not node.kwargs and "original_aten" not in node.meta]
    if not pending:
        return
    for node in pending:
        node.kwargs = {"dtype": torch.float64}
    while pending:
        node = pending.pop()
        value = node.meta["val"]
        if value.dtype.is_floating_point and value.dtype != torch.float64:
            with value.fake_mode:
                node.meta["val"] = value.double()
            pending += [user for user in node.users if user.target is not _CONVERT]
    module.recompile()
