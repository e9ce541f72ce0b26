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
from dynabackend.runtime.effects import with_logging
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
    for call in graph.calls:
        if call.route is Route.FALLBACK and isinstance(call.op, HigherOrderOperator):
            for body in leaves(call.args):
                module: Any = graph.constants.get(body) if isinstance(body, Opaque) else None
                if call.op.name() in _CALLERS and _is_typed(module):
                    graph.constants[body] = CompiledBody(module, compile_graph)
                elif module is not None:
                    graph.constants[body] = with_logging(module)


def _is_typed(module: Any) -> bool:
    return isinstance(module, fx.GraphModule) and all(
        "val" in node.meta for node in module.graph.find_nodes(op="placeholder")
    )
