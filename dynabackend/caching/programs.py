"""Caches each variant of an ATen graph, so that another process neither plans nor emits it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from dynabackend.caching import keys, store
from dynabackend.caching.graph_format import StoredGraph
from dynabackend.caching.names import NotStorable
from dynabackend.caching.pickling import pickled, unpickled
from dynabackend.caching.traces import cached_trace
from dynabackend.calling.tangents import ForTangents
from dynabackend.calling.wrapping import Captured
from dynabackend.driver import Driver
from dynabackend.runtime.aten_graph import AtenGraph, TracedGraph
from dynabackend.runtime.compiling import compiling
from dynabackend.runtime.executable import Executable, Request, Run

if TYPE_CHECKING:
    from dynabackend.pipeline import Pipeline

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiler(Driver):
    """The pipeline, which is imported only when a cache cannot stand in for it."""

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        settings: dict[str, Any] = {"compile_body": self.compile_body}
        if self.options.autotune:
            from dynabackend.tuning.tuner import TuningPipeline

            return TuningPipeline(self.options, self.observer, software=keys.SOFTWARE, **settings)
        from dynabackend.pipeline import Pipeline

        return Pipeline(self.options, self.observer, **settings)

    @functools.cached_property
    def compile_body(self) -> Callable[[TracedGraph], Run]:
        """Compiles the bodies of loops and branches. Stored programs refer to this one object."""
        plain = replace(self, options=self.options.for_bodies)
        return lambda graph: plain.variants(_with_text(graph)).first(is_lazy=True)

    @property
    def uses_cache(self) -> bool:
        """An observer is shown every compilation, and `verify` needs the user's source lines."""
        is_disabled = torch.compiler.config.force_disable_caches
        return not (is_disabled or self.observer or self.options.dry_run or self.options.verify)

    def trace(self, module: fx.GraphModule, examples: Sequence[Any]) -> Captured:
        def trace() -> Captured:
            fresh = self.pipeline.trace(module, examples)
            return replace(fresh, graphs={role: _with_text(x) for role, x in fresh.graphs.items()})

        with compiling():
            if self.uses_cache:
                return cached_trace(trace, module, examples, self.options)
            return trace()

    def build(self, graph: AtenGraph, request: Request) -> Executable | None:
        if not (key := self._key(graph, request)):
            return self.pipeline.build(graph, request)
        try:
            if (data := store.load(key)) is not None:
                executable = self.load(graph, data)
                log.info("found a program of the %s graph in the cache", graph.role)
                return executable
        except Exception:
            log.info("a cached program could not be loaded", exc_info=True)

        def save() -> None:
            if built and (data := self.dump(graph, built)):
                store.save(key, data)

        if (built := self.pipeline.build(graph, request)) and built.tuning:
            built.when_tuned = save
        else:
            save()
        return built

    def dump(self, graph: AtenGraph, executable: Executable) -> bytes | None:
        try:
            bare = replace(executable, with_events=None)
            return pickled(bare, self._attributes(graph)) if executable.is_storable else None
        except Exception as error:
            log.info("a program is not stored: %s", error)
            return None

    def load(self, graph: AtenGraph, data: bytes) -> Executable:
        executable = unpickled(data, self._attributes(graph))
        executable.with_events = functools.partial(self._with_events, graph, executable.request)
        return executable

    def _with_events(self, graph: AtenGraph, request: Request) -> Executable | None:
        built = self.pipeline.build(graph, request)
        return built.with_events() if built and built.with_events else None

    def _key(self, graph: AtenGraph, request: Request) -> str | None:
        whole, change = _whole(graph)
        if not (isinstance(whole, StoredGraph) and self.uses_cache):
            return None
        # Sizes steer a plan, and so the order of sums. A general variant is promised no order.
        wanted = request._replace(values=()) if request.is_general else request
        try:
            return keys.program_key(whole, self.options, change, wanted)
        except Exception as error:  # if the target is at fault, building will say so
            log.info("the %s graph is not cached: %s", graph.role, error)
            return None

    def _attributes(self, graph: AtenGraph) -> dict[str, Any]:
        return _whole(graph)[0].attributes | {"<compile_body>": self.compile_body}


def _whole(graph: AtenGraph) -> tuple[Any, Any]:
    """Return the graph as it was traced, and how its tangents differ from those."""
    return (graph.whole, graph.change) if isinstance(graph, ForTangents) else (graph, None)


def _with_text(graph: TracedGraph) -> AtenGraph:
    try:
        return StoredGraph.of(graph)
    except NotStorable as error:
        log.info("the %s graph is not cached: %s", graph.role, error)
        return graph
