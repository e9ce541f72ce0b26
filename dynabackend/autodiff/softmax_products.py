"""Takes the row sums in a softmax's gradient from the product that the softmax feeds.

With `o = p @ v`, the gradient of `p` is `g @ v.T`, and its row sums against `p` are those of
`g * o`. So they need no pass over the matrix.
"""

from __future__ import annotations

import functools
from typing import Any, cast

import torch
from torch import fx

from dynabackend.autodiff.facts import Facts
from dynabackend.autodiff.joint import Joint
from dynabackend.autodiff.rewrites import call_like
from dynabackend.ops.registry import Form, aten

_CONVERT = torch.ops.prims.convert_element_type.default
_CASTS = (aten._to_copy.default, _CONVERT)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_COPIES = (aten.detach.default, aten.alias.default, aten.clone.default)
# In float16 eager's `g @ v.T` may overflow, and in float32 the two sums would not cancel exactly.
_NARROW = torch.bfloat16


def shorten_softmax_gradients(joint: Joint, facts: Facts) -> bool:
    """Rewrite each such gradient whose matrices are streamed through matrix units."""
    found = False
    for node in joint.backward:
        if node.target is not aten._softmax_backward_data.default or node not in facts.pairwise:
            continue
        grad, probabilities, dim, _ = cast(Any, node.args)
        machine, (*steps, backward) = facts.machine(node), _origins(grad)
        is_by_rows = (dim + 1) % grad.meta["val"].ndim == 0
        if not (machine and machine.matrix_units and is_by_rows and _is_streamed(backward, facts)):
            continue
        forward = _product_of(probabilities, backward)
        if forward in joint.forward and _is_streamed(forward, facts):
            _rewrite(node, forward, backward, [x for x in steps if x.target in _RESHAPES])
            found = True
    return found


def _origins(node: fx.Node) -> list[fx.Node]:
    """Return a node, and then those behind it that have the same rows in another type or shape."""
    if node.target in (*_CASTS, *_RESHAPES, *_COPIES):
        source = node.all_input_nodes[0]
        ours, theirs = (each.meta["val"] for each in (node, source))
        sizes = [str((each.numel(), each.shape[-1:], each.device)) for each in (ours, theirs)]
        if sizes[0] == sizes[1] and theirs.dtype in (_NARROW, torch.float32):
            return [node, *_origins(source)]
    return [node]


def _is_streamed(product: fx.Node, facts: Facts) -> bool:
    is_narrow = product.target is aten.bmm.default and product.meta["val"].dtype is _NARROW
    return is_narrow and facts.forms[product] is Form.REDUCTION


def _product_of(probabilities: fx.Node, backward: fx.Node) -> Any:
    """Return `probabilities @ v` if the graph has it, and `backward` is a product with `v.T`."""
    transposed = cast(Any, backward.args[1])
    if transposed.target is not aten.transpose.int or transposed.args[1:] != (1, 2):
        return None
    values, source = transposed.args[0], _origins(probabilities)[-1]
    for user in values.users:
        if user.target is aten.bmm.default and user.args[1] is values:
            shapes = {str(each.meta["val"].shape) for each in (user.args[0], backward)}
            if len(shapes) == 1 and _origins(user.args[0])[-1] is source:
                return user
    return None


def _rewrite(node: fx.Node, forward: fx.Node, backward: fx.Node, reshapes: list[fx.Node]) -> None:
    """Neither product is rounded, since their difference must vanish in a row with one winner."""
    graph, wide = node.graph, torch.float32
    with graph.inserting_before(forward):
        result = call_like(graph, forward, aten.bmm.dtype, *forward.args, wide)
    forward.target, forward.args = _CONVERT, (result, _NARROW)
    with graph.inserting_before(node):
        call = functools.partial(call_like, graph, node)
        terms = call(aten.mul.Tensor, call(_CONVERT, backward.args[0], wide), result)
        total = call(aten.sum.dim_IntList, terms, [2], True)
        # Where it is infinite, eager has subtracted one infinity from another.
        total = call(aten.add.Tensor, total, call(aten.mul.Tensor, total, 0))
        centred = call(aten.sub.Tensor, call(aten.bmm.dtype, *backward.args, wide), total)
        for reshape in reversed(reshapes):
            centred = call(reshape.target, centred, *reshape.args[1:])
        scaled = call(aten.mul.Tensor, centred, node.args[1])
    node.target, node.args = _CONVERT, (scaled, node.meta["val"].dtype)
