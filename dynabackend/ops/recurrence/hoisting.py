"""Takes out of a loop's body the work that does not wait for its state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dynabackend.graph.graph import may_alias, reachable
from dynabackend.graph.traced import ancestors
from dynabackend.ops.recurrence.bodies import inputs_of, outputs_of, part_of, split
from dynabackend.ops.registry import aten

# Each with the position of its second factor.
_PRODUCTS = {aten.mm.default: 1, aten.addmm.default: 2, aten.bmm.default: 1, aten.mv.default: 1}
_TINY_MATRIX = 64


def hoist(
    body: fx.GraphModule,
    sequences: Sequence[torch.Tensor],
    captured: Sequence[Any],
    takes_products: bool = True,
) -> tuple[fx.GraphModule, list[torch.Tensor], list[Any]]:
    """Compute constants once, and products of the slices for all steps in one larger product.

    Other work on the slices stays, since it is cheaper to do in place than to store. It returns
    the new body, and the sequences and captured values that this takes.
    """
    inputs, outputs = inputs_of(body), outputs_of(body)
    count = len(inputs) - len(sequences) - len(captured)
    carries, slices, constants = split(inputs, count, len(sequences))
    waiting = set(reachable(carries, lambda node: node.users))
    varying = waiting.union(reachable(slices, lambda node: node.users))
    nodes = [node for node in body.graph.nodes if node.op == "call_function"]
    transposed = {
        factor
        for node in nodes
        if node in waiting and node.target in _PRODUCTS
        if (factor := node.args[_PRODUCTS[node.target]]) not in varying
        if not _value(factor).is_contiguous() and not _is_tiny(factor)
    }
    fixed = [x for x in nodes if x not in varying and (x in transposed or _is_worth_storing(x))]
    products = [
        node
        for node in nodes
        if takes_products and node.target in _PRODUCTS and node in varying and node not in waiting
        if not varying.issuperset(node.all_input_nodes[-2:])
    ]
    used = ancestors(outputs, lambda node: node not in fixed and node not in products)
    fixed, products = ([node for node in group if node in used] for group in (fixed, products))
    values = part_of(body, constants, fixed)(*captured) if fixed else []
    values = [x.contiguous() if n in transposed else x for n, x in zip(fixed, values, strict=True)]
    stacked = []
    if products:
        each = part_of(body, [*slices, *constants], products)
        stacked = torch.vmap(lambda *given: each(*given, *captured))(*sequences)
    streamed = dict(zip([*slices, *products], [*sequences, *stacked], strict=True))
    held = dict(zip([*constants, *fixed], [*captured, *values], strict=True))
    streamed, held = ({n: x for n, x in given.items() if n in used} for given in (streamed, held))
    rest = part_of(body, [*carries, *streamed, *held], outputs)
    return rest, [*streamed.values()], [*held.values()]


def _value(node: Any) -> Any:
    return node.meta.get("val")


def _is_tiny(node: fx.Node) -> bool:
    """Return whether a matrix may be empty, or is small enough to be read element by element."""
    count = _value(node).numel()
    return statically_known_true(count <= _TINY_MATRIX) or not statically_known_true(count > 0)


def _is_worth_storing(node: fx.Node) -> bool:
    """Return whether a constant is a tensor with memory, and no larger than what it is made of."""
    value = _value(node)
    if not isinstance(value, torch.Tensor) or may_alias(node.target):
        return False
    sources = [x for x in map(_value, node.all_input_nodes) if isinstance(x, torch.Tensor)]
    is_made_up = all(x.op == "call_function" for x in ancestors([node]))
    return not is_made_up and (
        node.target in (*_PRODUCTS, aten.lift_fresh_copy.default)
        or any(statically_known_true(value.numel() <= x.numel()) for x in sources)
    )
