"""Compiles the graphs that a loop or a branch calls, where the whole cannot be one kernel."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import fx

from dynabackend.graph.graph import Graph, Route, leaves
from dynabackend.graph.values import Opaque
from dynabackend.importing.splitting import split_complex
from dynabackend.runtime.aten_graph import TracedGraph
from dynabackend.runtime.executable import Run
from dynabackend.torch_api.ops import HigherOrderOperator

_CALLERS = ("cond", "while_loop", "scan", "dynabackend_scan", "dynabackend_rescan")


class CompiledBody:
    def __init__(self, module: fx.GraphModule, compile_graph: Callable[[TracedGraph], Run]) -> None:
        self.module = module
        self._compile = compile_graph

    @functools.cached_property
    def _run(self) -> Run:
        module = fx.GraphModule(self.module, copy.deepcopy(self.module.graph))
        split_complex(module)
        examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        return self._compile(TracedGraph("body", (), module, examples))

    def __call__(self, *args: Any) -> Any:
        return self._run([*args])


def compile_bodies(graph: Graph, compile_graph: Callable[[TracedGraph], Run]) -> None:
    """Have each body compile itself at its first call."""
    calls = (
        x
        for x in graph.calls
        if x.route is Route.FALLBACK and isinstance(x.op, HigherOrderOperator)
    )
    given = (x for call in calls if call.op.name() in _CALLERS for x in leaves(call.args))
    bodies = {x for x in given if isinstance(x, Opaque) and _is_typed(graph.constants.get(x))}
    for body in bodies:
        graph.constants[body] = CompiledBody(graph.constants[body], compile_graph)


def _is_typed(module: Any) -> bool:
    return isinstance(module, fx.GraphModule) and all(
        "val" in node.meta for node in module.graph.find_nodes(op="placeholder")
    )
