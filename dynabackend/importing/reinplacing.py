"""Lets a user's mutating op write to its argument, where functionalization gave it a copy."""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import fx

from dynabackend.graph.graph import may_alias, reachable
from dynabackend.ops.registry import aten
from dynabackend.torch_api import ops
from dynabackend.torch_api.ops import custom_op_wrapper, triton_wrapper


@dataclass(frozen=True)
class InPlace:
    """Calls a mutating op as its functional wrapper does, but copies only some written tensors."""

    wrapper: Any
    copied: tuple[Any, ...]  # the keys of those tensors, as `_written` gives them

    @property
    def __name__(self) -> str:
        return self.wrapper.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.wrapper is custom_op_wrapper:
            return ops.run_custom_op(args[0], self.copied, **kwargs)
        arguments = {**kwargs, "tensors_to_clone": self.copied}
        copies = ops.run_triton(**arguments)
        return {name: kwargs["kwargs"][name] for name in kwargs["tensors_to_clone"]} | copies


def find_in_place_calls(graph: fx.Graph, keeps_outputs: bool) -> dict[fx.Node, InPlace]:
    """Return the call that replaces each wrapper that has a tensor it need not copy.

    With `keeps_outputs`, the graph's outputs are saved for later, and must not alias its inputs.
    """
    order = {node: position for position, node in enumerate(graph.nodes)}
    calls: dict[fx.Node, InPlace] = {}
    in_inputs: set[fx.Node] = set()  # the results that lie in the memory of an input
    for node in order:
        written, copied = _written(node), []
        for key, (tensor, place) in written.items():
            roots = {_root(other) for name, (other, _) in written.items() if name != key}
            root = _root(tensor)
            items = (user for user in node.users if user.target is operator.getitem)
            results = [user for user in items if user.args[1] == place]
            is_input = root.op == "placeholder" or root in in_inputs
            escapes = any(user.op == "output" for result in results for user in _readers(result))
            is_free = root is tensor and root not in roots and _is_dead_after(root, node, order)
            if is_free and not (is_input and keeps_outputs and escapes):
                in_inputs.update(results if is_input else ())
            else:
                copied.append(key)
        is_note = written and "dynabackend.note_updates" in str(node.args)  # no work may pass it
        if len(copied) < len(written) or is_note:
            calls[node] = InPlace(node.target, tuple(copied))
    return calls


def _written(node: fx.Node) -> dict[Any, tuple[fx.Node, Any]]:
    """Return each tensor that a wrapper copies, with the place of its new value in the result."""
    arguments: Any = node.kwargs
    if node.target is triton_wrapper:
        return {name: (arguments["kwargs"][name], name) for name in arguments["tensors_to_clone"]}
    if node.target is custom_op_wrapper and (bases := arguments[ops.MUTATED_BASES]):
        first = len(node.meta["val"]) - len(bases)
        return {n: (base, first + n) for n, base in enumerate(bases) if base is not None}
    return {}


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    is_wrapper = node.target in (custom_op_wrapper, triton_wrapper)
    return bool(node.all_input_nodes) and not is_wrapper and may_alias(node.target)


def _root(node: fx.Node) -> fx.Node:
    while _is_view(node):
        node = node.all_input_nodes[0]
    return node


def _readers(node: fx.Node) -> Collection[fx.Node]:
    """Return the users of a node and of its views."""
    views = reachable([node], lambda x: (u for u in x.users if u.op != "output" and _is_view(u)))
    return {user for view in views for user in view.users}


def _is_dead_after(tensor: fx.Node, node: fx.Node, order: dict[fx.Node, int]) -> bool:
    """Return whether nobody, the caller included, reads the tensor's old values after `node`."""
    later = [user for user in _readers(tensor) if order[user] > order[node]]
    updates = [u for u in later if u.target is aten.copy_.default and u.args[0] is tensor]
    if tensor.op == "get_attr" or (tensor.op == "placeholder" and not updates):
        return False
    return set(later) <= {*updates, *(user for update in updates for user in _readers(update))}
