"""Rewrites of the joint graph that change no value, but let better things be saved."""

from __future__ import annotations

import functools
import operator
from typing import Any, cast

import torch
from torch import fx

from dynabackend.autodiff.facts import Facts
from dynabackend.autodiff.joint import Joint, ancestors
from dynabackend.autodiff.traced import estimated_bytes
from dynabackend.ops.registry import Form, aten
from dynabackend.torch_api.aot import detect_fake_mode, must_recompute


def call_like(graph: fx.Graph, like: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node that belongs to the same line of the user's program as `like`."""
    node = graph.call_function(op, args, kwargs)
    operands = fx.map_arg(args, lambda operand: operand.meta["val"])
    with detect_fake_mode(operands):  # type: ignore[union-attr]
        node.meta = {**like.meta, "val": op(*operands, **kwargs)}
    node.meta.pop("tensor_meta", None)
    return node


def sizes_of(node: fx.Node, like: fx.Node) -> list[Any]:
    """Return a tensor's sizes as arguments, with a new node like `like` for each symbolic one."""
    size = functools.partial(call_like, node.graph, like, aten.sym_size.int, node)
    return [n if type(n) is int else size(dim) for dim, n in enumerate(node.meta["val"].shape)]


def with_channels_last(node: fx.Node) -> fx.Node:
    """Return a copy of an image to save in its place. Planning makes the copies free."""
    clone = functools.partial(call_like, node.graph, node, aten.clone.default)
    users = list(node.users)
    with node.graph.inserting_before(node.next):
        saved = clone(node, memory_format=torch.channels_last)
        back = clone(saved, memory_format=torch.contiguous_format)
    for user in users:
        user.replace_input_with(node, back)
    return saved


def expose_row_statistics(joint: Joint, facts: Facts) -> bool:
    """Spell out each softmax of a matrix that need not be stored, so that its sums can be saved."""
    ops = (aten._softmax.default, aten._log_softmax.default)

    def spares_a_large_matrix(node: fx.Node) -> bool:
        x = node.all_input_nodes[0]
        machine = facts.machine(x)
        if machine is None or estimated_bytes(x) <= machine.cache_bytes:
            return False
        # A loss reads one element of each row, and the gradient can start from the logits.
        if machine.matrix_units and node.target is aten._log_softmax.default:
            return True
        behind = ancestors([x], lambda n: facts.forms[n] in (Form.VIEW, Form.ELEMENTWISE))
        is_in_halves = lambda each: estimated_bytes(each) * 2 == estimated_bytes(node)
        return any(facts.forms[each] is Form.PRODUCT or is_in_halves(each) for each in behind)

    found = [
        node
        for node in joint.nodes
        if node in joint.forward and node.target in ops
        if node in facts.pairwise or spares_a_large_matrix(node)
    ]
    for node in found:
        _spell_out_softmax(node)
    return bool(found)


def _spell_out_softmax(node: fx.Node) -> None:
    call = functools.partial(call_like, node.graph, node)

    x, dim, _ = node.args
    dtype, convert = node.meta["val"].dtype, torch.ops.prims.convert_element_type.default
    with node.graph.inserting_before(node):
        if node.all_input_nodes[0].meta["val"].itemsize < 4:  # it rounds only its result
            x = call(convert, x, torch.float32)
        shifted = call(aten.sub.Tensor, x, call(aten.amax.default, x, [dim], True))
        powers = call(aten.exp.default, shifted)
        total = call(aten.sum.dim_IntList, powers, [dim], True)
        if node.target is aten._softmax.default:
            result = call(aten.mul.Tensor, powers, call(aten.reciprocal.default, total))
        else:
            result = call(aten.sub.Tensor, shifted, call(aten.log.default, total))
        if dtype.itemsize < 4:
            result = call(convert, result, dtype)
    node.target, node.args = aten.clone.default, (result,)
    node.kwargs = {"memory_format": torch.contiguous_format}


def expose_selections(joint: Joint, facts: Facts) -> bool:
    """Say which scatters are gradients of a pairwise `topk`, since their positions are distinct."""
    found = False
    for node in joint.backward:
        if node.target is not aten.scatter.src:
            continue
        zeros, dim, indices, values = cast(Any, node.args)
        source = indices
        while source.target in (aten.unsqueeze.default, aten.detach.default):
            source = source.args[0]
        ranking = source.args[0] if source.target is operator.getitem else None
        if (
            ranking
            and ranking.target in (aten.topk.default, aten.kthvalue.default)
            and facts.forms[ranking] is Form.REDUCTION
            and ranking.args[0] in facts.pairwise
            and zeros.target in (aten.zeros.default, aten.new_zeros.default)
            and _is_gradient_of(ranking, zeros, dim, indices, values)
        ):
            node.target, found = aten.value_selecting_reduction_backward.default, True
            node.args = values, dim, indices, zeros.args[-1], True
    return found


def _is_gradient_of(ranking: fx.Node, zeros: fx.Node, dim: int, *entries: fx.Node) -> bool:
    """Tell the scatter that autograd made from one that a custom backward pass might make."""
    matrix: Any = ranking.all_input_nodes[0].meta["val"]
    ranked_dim: Any = ranking.args[2] if ranking.args[2:] else -1
    shapes = [str(node.meta["val"].shape) for node in (zeros, *entries)]
    is_alike = shapes[0] == str(matrix.shape) and shapes[1] == shapes[2]
    return is_alike and (dim - ranked_dim) % matrix.ndim == 0


def expose_normalisation(graph: fx.Graph) -> None:
    """Spell out what a batch norm does with its statistics, so that it can be done again."""
    ops = aten._native_batch_norm_legit_functional.default
    for node in graph.find_nodes(op="call_function", target=ops):
        x, weight, bias, _, _, is_training, *_ = cast(Any, node.args)
        parts = {user.args[1]: user for user in node.users}
        operands = [each.meta["val"] for each in (x, weight, bias) if each is not None]
        is_plain = len(operands) == 3 and all(each.dtype.itemsize >= 4 for each in operands)
        if not (is_training and is_plain and parts.keys() >= {0, 1, 2}) or must_recompute(node):
            continue
        for part in parts.values():
            node.append(part)
        with graph.inserting_before(max(parts.values()).next):
            call = functools.partial(call_like, graph, parts[0])

            def by_channel(vector: fx.Node) -> fx.Node:
                for dim in range(1, operands[0].ndim - 1):
                    vector = call(aten.unsqueeze.default, vector, dim)
                return vector

            scale = by_channel(call(aten.mul.Tensor, parts[2], weight))
            centred = call(aten.sub.Tensor, x, by_channel(parts[1]))
            result = call(aten.addcmul.default, by_channel(bias), centred, scale)
        if str(result.meta["val"].stride()) == str(parts[0].meta["val"].stride()):
            parts[0].replace_all_uses_with(result)
