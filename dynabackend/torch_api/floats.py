"""Python floats that change between calls, which AOTAutograd would turn into 0-D tensors."""

from __future__ import annotations

import operator
from contextlib import AbstractContextManager
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, handle_sym_dispatch

from dynabackend.torch_api import replacing, required
from dynabackend.torch_api.shape_effects import keep_only_floats
from dynabackend.torch_api.symbols import expr_of

with required():
    from torch._functorch._aot_autograd import graph_compile
    from torch.fx.passes._tensorify_python_scalars import SUPPORTED_OPS

    _tensorify = graph_compile.tensorify_python_scalars

aten = torch.ops.aten
# For a float operand, each of these gives what it gives for that float in a 0-D tensor.
_EXACT = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def floor_divide(a: Any, b: Any) -> Any:
    """Return `a // b`, which tracing records as one step."""
    return handle_sym_dispatch(operator.floordiv, (a, b), {}) if get_proxy_mode() else a // b


def keeping_python_arithmetic() -> AbstractContextManager[None]:
    """Leave arithmetic on Python numbers to Python. The caller holds the compile lock.

    Tensor ops never raise, round `//` otherwise, and get the formula as sympy has rearranged it.
    """
    return replacing(graph_compile, tensorify_python_scalars=_tensorify_if_exact)


def leaving_floats_alone() -> AbstractContextManager[None]:
    """Skip the pass that makes Dynamo start again for each float that a graph does not use."""
    return replacing(graph_compile, tensorify_python_scalars=lambda *_: None)


@required()
def _tensorify_if_exact(module: fx.GraphModule, env: Any, fake_mode: Any) -> None:
    floats = [node for node in module.graph.nodes if _is(node, torch.SymFloat)]
    uses = [(node, user) for node in floats for user in node.users]
    if all(node.target is aten._local_scalar_dense.default for node in floats) and all(
        user.target in _EXACT or user.target not in SUPPORTED_OPS for _, user in uses
    ):
        return _tensorify(module, env, fake_mode)  # which spares a GPU the wait for an `item()`
    # As in torch's pass, a float is a constant if it decides a size, or no tensor is scaled by it.
    varying: set[sympy.Symbol] = set()
    for node, user in uses:
        if user.target in SUPPORTED_OPS and _is(user, torch.Tensor):
            varying |= expr_of(node.meta["val"], simplified=False).free_symbols
    for node, user in uses:
        if _is(user, torch.SymInt):
            varying -= expr_of(node.meta["val"]).free_symbols
    keep_only_floats(varying, env)


def _is(node: fx.Node, kind: type) -> bool:
    return node.op != "output" and isinstance(node.meta.get("val"), kind)
