"""Leaves the outputs that received no gradient out of a backward pass, as eager does.

AOTAutograd differentiates them on zeros. That gives zeros where eager gives None, and NaN wherever
their derivative is infinite.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from dynabackend.calling.gradients import Gradients
from dynabackend.calling.replay import JointSummary
from dynabackend.graph.traced import graphs_in, is_view
from dynabackend.torch_api import core, wrappers
from dynabackend.torch_api.ops import autograd_function_apply

_CUSTOM_BACKWARD = "dynabackend_backward"


class Unused:
    """Relates a function's outputs and inputs to the tangents and gradients of its graph.

    Sets of the graph's tangents are bit masks. A tensor subclass has a tangent for each part.
    """

    def __init__(self, function: Any, joint: JointSummary) -> None:
        self._types = joint.tangent_types
        self._bits: dict[int, int] = {}  # by the place among the function's outputs
        start = 0
        for slot, count in wrappers.tangent_counts(function).items():
            self._bits[slot], start = (1 << count) - 1 << start, start + count
        self._behind = [
            functools.reduce(operator.or_, joint.tangents_behind[part], 0) & (1 << start) - 1
            for part in wrappers.gradient_parts(function)
        ]
        self.count = len(self._bits)  # of the outputs that have tangents
        self._has_subclasses = function.maybe_subclass_metadata is not None

    def watch(self, ctx: Any, results: Sequence[Any]) -> None:
        """Have the backward pass of a call get None for each tangent that is absent."""
        ctx.set_materialize_grads(False)
        if self._has_subclasses:
            ctx.zeros = {slot: _zeros_like(results[slot]) for slot in self._bits}

    def fill(self, ctx: Any, tangents: list[Any]) -> int:
        """Replace absent tangents by zeros, and return those that were absent."""
        absent = 0
        for slot, bits in self._bits.items():
            if tangents[slot] is None:
                absent, tangents[slot] = absent | bits, self._zeros(ctx, slot)
        return absent

    def _zeros(self, ctx: Any, slot: int) -> Any:
        if self._has_subclasses:
            return ctx.zeros[slot]()
        dtype, device = self._types[self._bits[slot].bit_length() - 1]
        return torch.zeros(core.output_metadata(ctx)[slot].shape, dtype=dtype, device=device)

    def is_mixed(self, absent: int) -> bool:
        """Return whether any gradient depends on both absent and present tangents."""
        return any(behind & absent and behind & ~absent for behind in self._behind)

    def omit(self, gradients: Gradients, absent: int) -> Gradients:
        pairs = itertools.zip_longest(gradients, self._behind[: len(gradients)])
        return tuple(x if not behind or behind & ~absent else None for x, behind in pairs)


def _zeros_like(x: Any) -> Callable[[], Any]:
    """Return a function that makes a zero tangent for `x`, and does not keep its values alive."""
    if hasattr(x, "__tensor_flatten__"):
        names, context = x.detach().__tensor_flatten__()
        parts = {name: _zeros_like(getattr(x, name)) for name in names}
        make, layout = type(x).__tensor_unflatten__, (x.shape, x.stride())
        return lambda: make({name: part() for name, part in parts.items()}, context, *layout)
    if _is_inexact(x):
        return functools.partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device)
    return lambda: x  # such as the offsets of a jagged tensor


def zero_absent(graph: fx.Graph, absent: int) -> None:
    """Make zero all that depends only on the `absent` tangents of a backward graph."""
    inputs: Sequence[Any] = graph.find_nodes(op="placeholder")
    behind = tangents_behind([*graph.nodes], [x for x in inputs if x.target.startswith("tangents")])
    zero = {node for node, bits in behind.items() if bits and not bits & ~absent}
    pending = [x for node in graph.nodes if node not in zero for x in node.all_input_nodes]
    while pending:
        if (node := pending.pop()) not in zero:
            continue
        zero.remove(node)
        if node.op == "call_function" and is_view(node):  # which keeps its strides
            pending += node.all_input_nodes
        elif node.op == "call_function" and _is_inexact(node.meta.get("val")):
            with graph.inserting_after(node):
                zeros = graph.call_function(torch.ops.aten.zeros_like.default, (node,))
            zeros.meta = dict(node.meta)
            node.replace_all_uses_with(zeros, functools.partial(operator.is_not, zeros))


def mark_custom_backwards(module: fx.GraphModule) -> None:
    """Number the backward pass of each custom function, in a note that tracing passes on."""
    numbers = itertools.count()
    for owner in graphs_in(module):
        for call in owner.graph.find_nodes(op="call_function", target=autograd_function_apply):
            note = {_CUSTOM_BACKWARD: next(numbers)}
            for node in getattr(owner, call.args[1].target).graph.nodes:
                node.meta["custom"] = node.meta.get("custom", {}) | note


def tangents_behind(nodes: Sequence[fx.Node], tangents: Sequence[fx.Node]) -> dict[fx.Node, int]:
    """Return a bit for each tangent that a node depends on.

    Eager runs the whole of a custom backward pass if it has any tangent, with zeros for the rest.
    That pass need not be linear, so each of its nodes counts as depending on all its tangents.
    """
    behind = {node: 1 << number for number, node in enumerate(tangents)}
    customs: dict[int, int] = {}
    while True:
        known = dict(customs)
        for node in nodes:
            if node.op == "call_function" and not isinstance(node.meta.get("val"), torch.SymInt):
                masks = (behind.get(operand, 0) for operand in node.all_input_nodes)
                bits = functools.reduce(operator.or_, masks, 0)
                number = node.meta.get("custom", {}).get(_CUSTOM_BACKWARD)
                if bits and number is not None:
                    bits = customs[number] = customs.get(number, 0) | bits
                behind[node] = bits
        if customs == known:
            return behind


def _is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
