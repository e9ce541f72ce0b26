"""Prepares the losses whose matrices are beyond the memory budget, and run in chunks of rows.

A backward pass is linear in its tangent. So if that is one number, the forward pass can form the
gradients for a tangent of 1 while it has each chunk, and the backward pass only scales them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from dynabackend.autodiff.facts import Facts
from dynabackend.autodiff.joint import Joint, ancestors, has_effect, is_random, is_view
from dynabackend.autodiff.rewrites import call_like, sizes_of
from dynabackend.autodiff.traced import estimated_bytes, estimated_numel, tensors_of
from dynabackend.importing.importer import REPLICATED
from dynabackend.ops.registry import Form, aten
from dynabackend.planning.chunks.rows import PRODUCTS
from dynabackend.planning.costs import nbytes
from dynabackend.planning.pairwise import GROWTH
from dynabackend.torch_api.aot import must_recompute

_CONVERT = torch.ops.prims.convert_element_type.default
_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros)
_UNARY = (aten.neg, aten.sum, aten.clone, aten._to_copy, *_ZEROS)
# These ops are linear in all of these arguments together.
_SUMMANDS = {
    **dict.fromkeys((aten.add, aten.sub), (0, 1)),
    **dict.fromkeys((aten.scatter, aten.scatter_add), (0, 3)),
    **dict.fromkeys((aten.masked_fill, aten.index_put), (0, 2)),
    aten.where: (1, 2),
}
_SINKS = (aten.mm.default, aten.bmm.default, aten.sum.default, aten.sum.dim_IntList)


def prepare_wide_losses(joint: Joint, facts: Facts) -> bool:
    """Form gradients early, or else have both passes compute the matrix. Say if either is done."""
    early, late, results = set[fx.Node](), set[fx.Node](), set[fx.Node]()
    for rows in (chunks.rows for chunks in facts.chunks):
        matrices = facts.nodes_of(rows.matrices & rows.costly)
        matrices |= {x for node in matrices for x in node.users if x.target is operator.getitem}
        users = {user for node in matrices for user in node.users} - matrices
        ends = users - ancestors(matrices)
        sinks = [x for x in joint.backward if x in ends and tensors_of(x)]
        if not sinks or any(node.target in PRODUCTS for node in users & joint.forward):
            continue  # it is attention, or a layer
        # The gradients wait for the backward pass, which makes scaled copies of them.
        machine, room = facts.machine(sinks[0]), nbytes(rows.factor)
        room = room if machine and machine.matrix_units else min(room, facts.memory_budget)
        fits = sum(map(estimated_bytes, sinks)) < room
        (early if fits else late).update(matrices)
        results.update(sinks if fits else ())
    seeds = _seeds(joint, early, results) if not any(map(must_recompute, early)) else ()
    if not any(_form_early(joint, early, results, seed) for seed in seeds):
        late |= early
    for node in late & joint.forward:
        if node.target in PRODUCTS and facts.forms[node] is not Form.REDUCTION:
            # Planning takes a product that is up to twice a factor's size for one to save.
            largest = max(map(estimated_bytes, node.all_input_nodes))
            node.meta[REPLICATED] = estimated_bytes(node) > 2 * largest
    return bool(early or late)


def _seeds(joint: Joint, matrices: set[fx.Node], sinks: set[fx.Node]) -> list[fx.Node]:
    """Return the numbers that may serve as the tangent, the best first.

    After a step such as `loss.exp()`, or one that adds tangents, that is the loss's own gradient.
    """
    behind, found = ancestors(sinks), list[fx.Node]()
    for node in (x for x in (*joint.tangents, *joint.backward) if x in behind and x not in sinks):
        if [x.ndim for x in tensors_of(node)] == [0]:
            sources = ancestors([node])
            is_mixed = len(sources.intersection(joint.tangents)) > 1 or sources & matrices
            found = [node] * bool(is_mixed or node in joint.tangents) + found
    return found


def _form_early(
    joint: Joint, matrices: set[fx.Node], sinks: set[fx.Node], tangent: fx.Node
) -> bool:
    """Move the `sinks`, in which the matrices end, to the forward pass if that is sound."""
    behind = ancestors(sinks, lambda node: node is not tangent)
    moved = [x for x in joint.backward if x in behind and x is not tangent]
    linear = {tangent: None}
    for node in moved:
        if tensors_of(node) and not linear.keys().isdisjoint(node.all_input_nodes):
            linear[node] = None
    # Small gradients underflow in float16, unless they have the scale that the tangent brings.
    dtypes = {x.dtype for node in linear for x in tensors_of(node)}
    escaping = (x for x in linear if x not in sinks and not behind.issuperset(x.users))
    if not (
        behind.isdisjoint({*joint.tangents} - {tangent})
        and dtypes <= {torch.bfloat16, torch.float32, torch.float64}
        and all(node.target in _SINKS and node in linear for node in sinks)
        and all(_is_linear(node, linear) for node in linear if node is not tangent)
        and not any(is_random(node) or has_effect(node) for node in moved)
        and matrices.isdisjoint(ancestors(filter(tensors_of, escaping), lambda x: x in linear))
    ):
        return False

    def is_matrix(node: fx.Node) -> bool:
        large = (x for x in tensors_of(node) if estimated_numel(x) * GROWTH > largest)
        return node in matrices or any(x.is_floating_point() for x in large)

    graph, largest = tangent.graph, max(estimated_numel(x) for n in matrices for x in tensors_of(n))
    with graph.inserting_before(moved[0]):
        one = _ones_like(tangent, moved[0])
    # The same ops on the real tangent, with no matrix of the forward pass:
    late = {tangent: tangent}
    for node in (x for x in moved if x in linear):
        others = [user for user in node.users if user not in behind]
        with graph.inserting_before(node.next):
            stand_in = lambda x: late.get(x) or (_ones_like(x, node) if is_matrix(x) else x)
            if node in sinks:
                late[node] = _scaled(node, tangent, _reached(node, stand_in, linear))
            else:
                late[node] = graph.node_copy(node, stand_in)
        for user in others:
            user.replace_input_with(node, late[node])
        node.replace_input_with(tangent, one)
    for node in (one, *moved):
        node.meta["partitioner_tag"] = "is_forward"
    return True


def _is_linear(node: fx.Node, linear: Collection[fx.Node]) -> bool:
    op = getattr(node.target, "overloadpacket", None)
    places = [n for n, x in enumerate(node.args) if isinstance(x, fx.Node) and x in linear]
    if op in _SUMMANDS:
        is_summand = lambda n: n in places or _is_zero(node.args[n])
        return set(places) <= set(_SUMMANDS[op]) and all(map(is_summand, _SUMMANDS[op]))
    if op in (aten.mul, aten.mm, aten.bmm):
        return len(places) == 1
    is_derivative = op and node.target.namespace == "aten" and "_backward" in op.__name__  # type: ignore[union-attr]
    is_unary = op in _UNARY or is_view(node) or (op is aten.div and not node.kwargs)
    return places == [0] and bool(is_unary or is_derivative)


def _is_zero(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return bool(value == 0)
    op = getattr(value.target, "overloadpacket", None)
    return op in _ZEROS or (op is aten.scalar_tensor and _is_zero(value.args[0]))


def _ones_like(node: fx.Node, like: fx.Node) -> fx.Node:
    """Return a new node of ones that does not depend on the values of `node`."""
    ones = call_like(node.graph, like, aten.new_ones.default, node, sizes_of(node, like))
    ones.target, ones.args = aten.full.default, (ones.args[1], 1)
    ones.kwargs = {"dtype": ones.meta["val"].dtype, "device": ones.meta["val"].device}
    return ones


def _reached(sink: fx.Node, stand_in: Any, linear: Collection[fx.Node]) -> fx.Node:
    """Return the first term of each sum of `sink`, as far as it comes from the tangent."""
    call = functools.partial(call_like, sink.graph, sink)
    side = sink.args[0] not in linear
    terms = stand_in(sink.args[side])
    if sink.target in PRODUCTS:
        return call(aten.slice.Tensor, terms, -2 if side else -1, 0, 1)
    dims: Any = sink.args[1] if sink.args[1:] else None
    for dim in dims or range(terms.meta["val"].ndim):
        terms = call(aten.slice.Tensor, terms, dim, 0, 1)
    return call(sink.target, terms, *sink.args[1:])


def _scaled(unit: fx.Node, tangent: fx.Node, reached: fx.Node) -> fx.Node:
    """Scale a gradient. A tangent that is not finite gives NaN, except in rows that it misses."""
    call, dtype = functools.partial(call_like, unit.graph, unit), unit.meta["val"].dtype
    wide = torch.promote_types(dtype, torch.float32)
    value, scale = (call(_CONVERT, x, wide) for x in (unit, tangent))
    scaled = call(
        aten.add.Tensor, call(aten.mul.Tensor, value, scale), call(aten.sub.Tensor, scale, scale)
    )
    is_missed = call(aten.eq.Scalar, call(aten.mul.Tensor, reached, 0), 0)
    stays = call(aten.logical_and.default, call(aten.eq.Scalar, unit, 0), is_missed)
    return call(aten.where.self, stays, unit, call(_CONVERT, scaled, dtype))
