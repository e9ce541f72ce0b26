"""Finds the calls of Dynamo's graph whose trace depends only on the types of their operands."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from dynabackend.capture.nodes import is_update, tensors_of, value_of
from dynabackend.graph.graph import leaves
from dynabackend.importing.signature import expression, is_plain
from dynabackend.torch_api import core, repeats
from dynabackend.torch_api.ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from dynabackend.torch_api.settings import STATEFUL_MODULES
from dynabackend.torch_api.symbols import hint_of

_LITERALS = (type(None), type(...), bool, int, float, complex, str)
_SETTINGS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


class Call(NamedTuple):
    key: Hashable  # equal for calls that are traced alike
    operands: list[fx.Node]  # its distinct tensors
    # It updates its first operand, which nothing else uses. If that has memory of its own, then
    # the call is as good as pure.
    consumes: bool


def type_of(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(type_of, value))
    if not isinstance(value, torch.Tensor):
        return None
    sizes = map(expression, (*value.shape, *value.stride(), value.storage_offset()))
    return value.dtype, value.device, *sizes


def is_element(node: fx.Node) -> bool:
    """Return whether a node picks one of the results of another."""
    return node.target is operator.getitem and isinstance(value_of(node.args[0]), list | tuple)


def shares_memory(node: fx.Node, call: Call) -> bool:
    """Return whether Dynamo saw a result in an operand's memory. A sample may not, as of `set_`."""
    operands = map(core.storage_of, tensors_of(call.operands[call.consumes :]))
    return not {*map(core.storage_of, tensors_of(node))}.isdisjoint(operands)


def may_train(module: fx.GraphModule) -> bool:
    switches = module.graph.find_nodes(op="call_function", target=core.set_grad_enabled)
    if not (torch.is_grad_enabled() or any(switch.args[0] for switch in switches)):
        return False
    return any(x.requires_grad for x in tensors_of([*module.graph.nodes]))


class Calls:
    """`found` holds the calls that may be sampled, and `sizes` the nodes that only give sizes."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.found: dict[fx.Node, Call] = {}
        self.sizes: set[fx.Node] = set()
        self._types: dict[fx.Node, Hashable] = {}
        inputs = map(value_of, module.graph.find_nodes(op="placeholder"))
        self._symbols = {expression(x) for x in inputs if isinstance(x, torch.SymInt)}
        for node in _in_the_callers_modes(module.graph):
            if not _is_torchs(node) or "custom" in node.meta:
                continue
            if _updates(node) and not (tensors_of(node) and _is_only_use_of_first_operand(node)):
                continue
            if self._is_size(value_of(node)) and not tensors_of(node):
                self.sizes.add(node)
            elif not is_element(node) and self._type(node) and (call := self._call(node)):
                self.found[node] = call

    def _is_size(self, value: Any) -> bool:
        """Return whether the graph's integer inputs give a size, or each size of a shape."""
        if isinstance(value, torch.SymInt):
            symbols: set[Any] = getattr(expression(value), "free_symbols", set())
            return hint_of(value) is not None and symbols <= self._symbols
        return type(value) is int or (isinstance(value, tuple) and all(map(self._is_size, value)))

    def _type(self, node: fx.Node) -> Hashable:
        """Return the types of a node's tensors, or None if there is more to know of them."""
        if node not in self._types:
            tensors = tensors_of(node)
            is_known = tensors and all(
                type(x) is core.FakeTensor
                and is_plain(x)
                and x.constant is None
                and self._is_size((*x.shape, *x.stride(), x.storage_offset()))
                for x in tensors
            )
            needs_gradients = [x.requires_grad for x in tensors]
            self._types[node] = (type_of(tensors), *needs_gradients) if is_known else None
        return self._types[node]

    def _call(self, node: fx.Node) -> Call | None:
        operands: dict[fx.Node, int] = {}
        facts: list[Hashable] = []

        def note(arg: Any) -> None:
            value = value_of(arg)
            if type(arg) in _LITERALS or isinstance(arg, _SETTINGS):
                facts.append(repr(arg))  # as 1 == 1.0 and 0.0 == -0.0
            elif isinstance(value, torch.Tensor) and self._type(arg):
                facts.append((operands.setdefault(arg, len(operands)), self._type(arg)))
            elif self._is_size(value):
                facts.append((isinstance(value, tuple), *map(expression, leaves(value))))
            else:
                facts.append(None)

        structure = repr(fx.node.map_aggregate((node.args, node.kwargs), note))
        if None in facts:
            return None
        key = (node.target, structure, self._type(node), *facts)
        return Call(key, list(operands), consumes=_updates(node))


def _is_only_use_of_first_operand(node: fx.Node) -> bool:
    first: Any = node.args[0] if node.args else None
    return isinstance(value_of(first), torch.Tensor) and len(first.users) == 1


def _in_the_callers_modes(graph: fx.Graph) -> Iterator[fx.Node]:
    """Yield the calls outside `autocast` blocks, up to any call that may switch some other mode."""
    depth = 0
    for node in graph.nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        if node.target in (core.enter_autocast, core.exit_autocast):
            depth += 1 if node.target is core.enter_autocast else -1
        elif repeats.starts_a_transform(node.target):
            return
        elif tensors_of(node) or isinstance(value_of(node), (*_NUMBERS, torch.Size)):
            if not depth:
                yield node
        elif not (_updates(node) or node.target in repeats.HARMLESS_CALLS or is_element(node)):
            return


def _is_torchs(node: fx.Node) -> bool:
    target = node.target
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target).startswith("aten.")
    module = getattr(target, "__module__", None) or ""
    is_torchs = module.partition(".")[0] == "torch" and not module.startswith(STATEFUL_MODULES)
    is_plain_call = is_torchs and not isinstance(target, HigherOrderOperator)
    return node.op == "call_method" or is_plain_call or module == operator.add.__module__


def _updates(node: fx.Node) -> bool:
    """Return whether a call says that it mutates. Its sample tells of any other that does."""
    return is_update(node) or bool(node.kwargs.get("inplace"))
