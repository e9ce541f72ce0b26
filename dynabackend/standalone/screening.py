"""Screens a function like one of Dynamo's graphs, from a record of its calls on fake tensors."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from dynabackend.capture import screening
from dynabackend.capture.updates import Watch
from dynabackend.graph.graph import leaves, map_leaves
from dynabackend.torch_api.core import FakeTensorMode, enable_python_dispatcher

_OPERATORS = {"__setitem__": operator.setitem, "__getitem__": operator.getitem}


def screened(function: Callable[..., Any], inputs: Sequence[Any], mode: FakeTensorMode) -> Any:
    """Return the function with what it needs to be traced faithfully, or raise `LeftToEager`."""
    with mode, enable_python_dispatcher(), mode.shape_env.ignore_fresh_unbacked_symbols():  # type: ignore[union-attr]
        aliases = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
        with _Recorder(aliases) as recorder:
            results = function(*aliases)
    graph, numbers = recorder.graph, recorder.numbers
    graph.output([recorder.node_of(x) for x in results if isinstance(x, torch.Tensor)])
    screening.refuse_hazards(graph, [*numbers])
    unused = {numbers[node] for node in screening.unused_checks(graph) if node in numbers}
    notes = {
        numbers[node]: is_in_place for node, is_in_place in screening.places_of_notes([*numbers])
    }

    def mended(*args: Any) -> Any:
        with _Mender(unused, notes, Watch(*args)) if unused or notes else contextlib.nullcontext():
            return function(*args)

    return mended


def _is_counted(function: Any, result: Any) -> bool:
    """Leave out questions about tensors, which tracing asks too."""
    if getattr(function, "__name__", "") in ("__get__", "__set__"):
        return isinstance(result, torch.Tensor)
    return result is None or any(
        isinstance(x, torch.Tensor | torch.SymFloat) for x in leaves(result)
    )


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.numbers: dict[fx.Node, int] = {}  # of the calls
        self._nodes: dict[int, fx.Node] = {}  # by the identity of each tensor
        for n, x in enumerate(inputs):
            self._bind(self.graph.placeholder(f"x{n}"), x)

    def node_of(self, value: Any) -> Any:
        return self._nodes.get(id(value), value)

    def _bind(self, node: fx.Node, value: Any) -> None:
        node.meta["example_value"] = value
        if isinstance(value, torch.Tensor):
            self._nodes[id(value)] = node
        for n, x in enumerate(value) if isinstance(value, list | tuple) else ():
            self._bind(self.graph.call_function(operator.getitem, (node, n)), x)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = map_leaves(self.node_of, (args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        if _is_counted(function, result):
            target: Any = _OPERATORS.get(getattr(function, "__name__", ""), function)
            node = self.graph.create_node("call_function", target, name="call")
            node.args, node.kwargs = operands  # `create_node` would warn of symbolic numbers
            self.numbers[node] = len(self.numbers)
            self._bind(node, result)
        return result


class _Mender(TorchFunctionMode):
    """Adds after the calls with some numbers what screening adds to Dynamo's graph."""

    def __init__(self, unused: set[int], notes: dict[int, bool], watch: Watch) -> None:
        super().__init__()
        self._unused, self._notes, self._watch = unused, notes, watch
        self._count = 0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if _is_counted(function, result):
            if self._count in self._unused:
                screening.keep_alive(args[0] if result is None else result)
            if self._count in self._notes:
                self._watch.note(self._notes[self._count])
            self._count += 1
        return result
