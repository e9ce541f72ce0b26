"""Screens a function like one of Dynamo's graphs, from a record of its calls on fake tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from dynabackend.capture import screening
from dynabackend.capture.updates import Watch, places_of_notes
from dynabackend.graph.graph import leaves, map_leaves
from dynabackend.torch_api.core import FakeTensorMode, enable_python_dispatcher

_OPERATORS = {"__setitem__": operator.setitem, "__getitem__": operator.getitem}


def screened(function: Callable[..., Any], inputs: Sequence[Any], mode: FakeTensorMode) -> Any:
    """Return the function with what it needs to be traced faithfully, or raise `LeftToEager`."""
    graph, calls = _record(function, inputs, mode)
    screening.refuse_hazards(graph, calls)
    unused, notes = set(screening.unused_checks(graph)), dict(places_of_notes(calls, calls))

    def mended(*args: Any) -> Any:
        watch, nodes = Watch(*args), iter(calls)

        def mend(function: Any, args: Any, kwargs: Any, result: Any) -> None:
            """Add after a call what screening adds to Dynamo's graph."""
            if (node := next(nodes, None)) in unused:
                screening.keep_alive(args[0] if result is None else result)
            if node in notes:
                watch.note(notes[node])

        with _AfterEachCall(mend):
            return function(*args)

    return mended if unused or notes else function


def _record(
    function: Callable[..., Any], inputs: Sequence[Any], mode: Any
) -> tuple[fx.Graph, list[fx.Node]]:
    """Return a graph of one run, and its nodes that stand for calls."""
    graph, calls = fx.Graph(), list[fx.Node]()
    nodes: dict[int, fx.Node] = {}  # by the identity of each tensor
    node_of = lambda value: nodes.get(id(value), value)

    def bind(node: fx.Node, value: Any) -> None:
        node.meta["example_value"] = value
        if isinstance(value, torch.Tensor):
            nodes[id(value)] = node
        for n, x in enumerate(value) if isinstance(value, list | tuple) else ():
            bind(graph.call_function(operator.getitem, (node, n)), x)

    def add(function: Any, args: Any, kwargs: Any, result: Any) -> None:
        target: Any = _OPERATORS.get(getattr(function, "__name__", ""), function)
        calls.append(node := graph.create_node("call_function", target, name="call"))
        node.args, node.kwargs = map_leaves(node_of, (args, kwargs))  # `create_node` would warn
        bind(node, result)

    with mode, enable_python_dispatcher(), mode.shape_env.ignore_fresh_unbacked_symbols():
        aliases = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
        for n, x in enumerate(aliases):
            bind(graph.placeholder(f"x{n}"), x)
        with _AfterEachCall(add):
            results = function(*aliases)
    graph.output([node_of(x) for x in results if isinstance(x, torch.Tensor)])
    return graph, calls


class _AfterEachCall(TorchFunctionMode):
    """Shows each call to `observe`, but for questions about tensors, which tracing asks too."""

    def __init__(self, observe: Callable[[Any, Any, Any, Any], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in ("__get__", "__set__"):
            is_call = isinstance(result, torch.Tensor)
        else:
            kinds = torch.Tensor | torch.SymFloat
            is_call = result is None or any(isinstance(x, kinds) for x in leaves(result))
        if is_call:
            self._observe(function, args, kwargs or {}, result)
        return result
