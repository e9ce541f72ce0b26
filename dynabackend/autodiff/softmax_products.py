"""Spares a softmax's gradient the pass that only finds its row sums.

With `o = p @ v`, the gradient of `p` is `g @ v.T`, and its row sums against `p` are those of
`g * o`. The product that runs along the rows takes those. It finds eager's own sums on its way, and
all other uses of the gradient wait for these.
"""

from __future__ import annotations

import functools
from typing import Any, cast

import torch
from torch import fx

from dynabackend.autodiff.facts import Facts
from dynabackend.autodiff.joint import Joint, ancestors
from dynabackend.autodiff.rewrites import call_like, sizes_of
from dynabackend.ops.registry import Form, aten

_CONVERT = torch.ops.prims.convert_element_type.default
_CASTS = (aten._to_copy.default, _CONVERT)
_RESHAPES = (
    *(aten.view.default, aten._unsafe_view.default, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.permute.default),
)
_FILLS = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)
_COPIES = (aten.detach.default, aten.alias.default, aten.clone.default)
# In float32 the two sums would not cancel as exactly as eager's, in a row with one winner.
_HALVES = (torch.bfloat16, torch.float16)


def shorten_softmax_gradients(joint: Joint, facts: Facts) -> bool:
    """Rewrite each such gradient whose matrices are streamed through matrix units."""
    found = False
    for node in joint.backward:
        if node.target is not aten._softmax_backward_data.default or node not in facts.pairwise:
            continue
        grad, probabilities, dim, _ = cast(Any, node.args)
        machine, backward = facts.machine(node), _origins(grad)[-1]
        is_by_rows = (dim + 1) % grad.meta["val"].ndim == 0
        if not (machine and machine.matrix_units and is_by_rows and _is_streamed(backward, facts)):
            continue
        forward, (chain, products) = _product_of(probabilities, backward), _along_rows(node)
        if products and forward in joint.forward and _is_streamed(forward, facts):
            _rewrite(node, forward, backward, chain, products)
            found = True
    return found


def _origins(node: fx.Node) -> list[fx.Node]:
    """Return a node, and then those behind it that have the same rows in another type or shape."""
    if node.target in (*_CASTS, *_RESHAPES, *_COPIES):
        source = node.all_input_nodes[0]
        if _has_rows_of(node, source) and source.meta["val"].dtype in (*_HALVES, torch.float32):
            return [node, *_origins(source)]
    return [node]


def _has_rows_of(node: fx.Node, other: fx.Node) -> bool:
    """Return whether two nodes have the same rows, whatever dims of size 1 `einsum` has moved."""
    values = [each.meta["val"] for each in (node, other)]
    long = [[dim for dim, n in enumerate(x.shape) if str(n) != "1"] for x in values]
    if node.target is aten.permute.default:
        moved = [cast(Any, node.args[1])[dim] % values[0].ndim for dim in long[0]]
        if moved != sorted(moved):
            return False
    rows = (
        (x.numel(), x.shape[max(dims, default=0) :][:1], x.device)
        for x, dims in zip(values, long, strict=True)
    )
    return len(set(map(str, rows))) == 1


def _along_rows(first: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
    """Return the formulas that follow a matrix element by element, and their rows' products."""
    chain, products, node = [first], [], first
    while (node := node.next).op != "output":
        if not any(x in chain for x in node.all_input_nodes):
            continue
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if is_pointwise or node.target in (*_CASTS, *_RESHAPES, *_COPIES, *_FILLS):
            chain += [node] * _has_rows_of(node, first)
        elif _is_half_product(node) and node.args[0] in chain and node.args[1] not in chain:
            products.append(node)
    needed = ancestors(products, lambda x: x in chain or x in products)
    return [x for x in chain if x in needed], products


def _is_half_product(node: fx.Node) -> bool:
    return node.target is aten.bmm.default and node.meta["val"].dtype in _HALVES


def _is_streamed(product: fx.Node, facts: Facts) -> bool:
    return _is_half_product(product) and facts.forms[product] is Form.REDUCTION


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


def _rewrite(
    node: fx.Node,
    forward: fx.Node,
    backward: fx.Node,
    chain: list[fx.Node],
    products: list[fx.Node],
) -> None:
    """Give `products` a copy of `chain` that starts from the sums of `g * o`."""
    graph, wide, half = node.graph, torch.float32, backward.meta["val"].dtype
    call, dtype = functools.partial(call_like, graph, node), node.meta["val"].dtype
    with graph.inserting_before(forward):
        result = call_like(graph, forward, aten.bmm.dtype, *forward.args, wide)
    forward.target, forward.args = _CONVERT, (result, half)
    with graph.inserting_before(backward):
        slopes = call_like(graph, backward, aten.bmm.dtype, *backward.args, wide)
    given = backward.args[0]
    backward.target, backward.args = _CONVERT, (slopes, half)
    with graph.inserting_before(node):
        weights = call(_CONVERT, node.args[1], wide)
        rounded = call(_CONVERT, node.args[0], wide)
        total = call(aten.sum.dim_IntList, call(aten.mul.Tensor, rounded, weights), [-1], True)
        exact = call(aten.mul.Tensor, call(aten.sub.Tensor, rounded, total), weights)
        # Neither term is rounded here, since their difference must vanish in a row with one winner.
        terms = call(aten.mul.Tensor, call(_CONVERT, given, wide), result)
        centred = call(aten.sub.Tensor, slopes, call(aten.sum.dim_IntList, terms, [2], True))
        centred = call(aten.view.default, centred, sizes_of(weights, node))
        copies = {node: call(_CONVERT, call(aten.mul.Tensor, centred, weights), dtype)}
    node.target, node.args = _CONVERT, (exact, dtype)
    for each in chain[1:]:
        with graph.inserting_before(each):
            copies[each] = graph.node_copy(each, lambda x: copies.get(x, x))
    for product in products:
        with graph.inserting_before(product):
            rows, other = cast(Any, product.args)
            found = call_like(graph, product, aten.bmm.dtype, copies[rows], other, wide)
            # A row is NaN where eager's sum is not finite, as after an overflow in float16.
            spoilt = call(aten.view.default, total, [*sizes_of(found, node)[:2], 1])
            found = call(aten.add.Tensor, found, call(aten.mul.Tensor, spoilt, 0))
        product.target, product.args = _CONVERT, (found, product.meta["val"].dtype)
