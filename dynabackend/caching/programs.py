"""Caches each variant of an ATen graph, so that another process neither plans nor emits it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from dynabackend.caching import keys, store
from dynabackend.caching.graph_format import GraphReader, GraphWriter
from dynabackend.caching.names import NotStorable
from dynabackend.caching.pickling import pickled, unpickled
from dynabackend.caching.traced_types import Hints
from dynabackend.calling.unused import WithoutTangents
from dynabackend.options import Options
from dynabackend.runtime.aten_graph import AtenGraph, TracedGraph, signature_of
from dynabackend.runtime.executable import Executable, Request, Run
from dynabackend.runtime.variants import Variants

if TYPE_CHECKING:
    from dynabackend.importing.signature import Signature
    from dynabackend.pipeline import Observer, Pipeline

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiler:
    """The pipeline, which is imported only when a cache cannot stand in for it."""

    options: Options
    observer: Observer | None = None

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
        return lambda graph: Programs.of(plain, graph).variants.first(is_lazy=True)

    @property
    def uses_cache(self) -> bool:
        """An observer is shown every compilation, and `verify` needs the user's source lines."""
        is_disabled = torch.compiler.config.force_disable_caches
        return not (is_disabled or self.observer or self.options.dry_run or self.options.verify)

    def compile_aten_graph(self, module: fx.GraphModule, examples: Sequence[Any]) -> Run:
        if not self.uses_cache:
            return self.pipeline.compile_aten_graph(module, examples)
        return Programs.of(self, self.pipeline.inference_graph(module, examples)).variants.first()


@dataclass(frozen=True)
class StoredGraph:
    """An ATen graph as text, which is read only as far as it is needed."""

    role: str
    frozen: Collection[int]
    has_symbols: bool
    text: str
    hints: Hints

    @functools.cached_property
    def reader(self) -> GraphReader:
        return GraphReader(self.text, [*self.hints.values()])

    @property
    def module(self) -> fx.GraphModule:
        return self.reader.module

    @functools.cached_property
    def signature(self) -> Signature:
        return signature_of(self.reader.examples, self.role)

    def with_hints(self, hints: Mapping[str, int]) -> StoredGraph:
        return replace(self, hints={name: hints.get(name, n) for name, n in self.hints.items()})


class Programs:
    """The variants of one graph. Each is read from the cache, or else built and written there."""

    def __init__(
        self, compiler: Compiler, graph: AtenGraph, stored: StoredGraph | Exception, absent: int = 0
    ) -> None:
        """`stored` is the same graph as text, or the reason why it has none.

        `absent` has a bit for each tangent that a backward graph is to do without.
        """
        self.graph, self.stored = graph, stored
        self._builder = _Builder(compiler, graph, stored, absent)
        self.variants = Variants(self._builder.graph, self._builder.build, compiler.options)

    @staticmethod
    def of(compiler: Compiler, graph: TracedGraph) -> Programs:
        try:
            written = GraphWriter(graph.module, graph.examples)
        except Exception as error:
            log.info("the %s graph is not cached: %s", graph.role, error)
            return Programs(compiler, graph, NotStorable(str(error)))
        text, hints = written.text, written.hints
        stored = StoredGraph(graph.role, list(graph.frozen), written.has_symbols, text, hints)
        return Programs(compiler, graph, stored)

    def without(self, absent: int) -> Run:
        """Return the backward pass for calls in which some tangents are absent."""
        programs = Programs(self._builder.compiler, self.graph, self.stored, absent)
        return programs.variants.first(is_lazy=True)

    def code_key(self) -> str | None:
        """Return what `dump` is valid for, or None if the target's kernels cannot be stored."""
        assert isinstance(self.stored, StoredGraph)
        try:
            return keys.code_key(self.stored.reader.devices, self._builder.compiler.options)
        except NotStorable:
            return None

    def dump(self) -> list[bytes]:
        """Return each variant that has been built and can be stored."""
        return [*filter(None, map(self._builder.dump, self.variants.built))]

    def load(self, dumped: Sequence[bytes]) -> list[Executable]:
        return [*map(self._builder.load, dumped)]


@dataclass(frozen=True)
class _Builder:
    compiler: Compiler
    whole: AtenGraph
    stored: StoredGraph | Exception
    absent: int

    @functools.cached_property
    def graph(self) -> AtenGraph:
        return WithoutTangents(self.whole, self.absent) if self.absent else self.whole

    def build(self, request: Request) -> Executable | None:
        key = self._key(request)
        try:
            if key and (data := store.load(key)) is not None:
                executable = self.load(data)
                log.info("found a program of the %s graph in the cache", self.graph.role)
                return executable
        except Exception:
            log.info("a cached program could not be loaded", exc_info=True)
        built = self.compiler.pipeline.build(self.graph, request)
        if key and built and built.tuning:
            built.when_tuned = functools.partial(self._save, key, built)
        elif key and built:
            self._save(key, built)
        return built

    def _save(self, key: str, executable: Executable) -> None:
        if data := self.dump(executable):
            store.save(key, data)

    def dump(self, executable: Executable) -> bytes | None:
        try:
            bare = replace(executable, with_events=None)
            return pickled(bare, self._attributes) if executable.is_storable else None
        except Exception as error:
            log.info("a program is not stored: %s", error)
            return None

    def load(self, data: bytes) -> Executable:
        executable = unpickled(data, self._attributes)
        executable.with_events = functools.partial(self._with_events, executable.request)
        return executable

    def _with_events(self, request: Request) -> Executable | None:
        built = self.compiler.pipeline.build(self.graph, request)
        return built.with_events() if built and built.with_events else None

    def _key(self, request: Request) -> str | None:
        stored = self.stored
        if not (isinstance(stored, StoredGraph) and self.compiler.uses_cache):
            return None
        # Sizes steer a plan, and so the order of sums. A general variant is promised no order.
        wanted = request._replace(values=()) if request.is_general else request
        facts = (stored.role, stored.frozen, self.absent, wanted)
        try:
            graph = keys.digest(stored.text)
            return keys.program_key(graph, stored.reader.devices, self.compiler.options, *facts)
        except Exception as error:  # if the target is at fault, building will say so
            log.info("the %s graph is not cached: %s", stored.role, error)
            return None

    @property
    def _attributes(self) -> dict[str, Any]:
        own = {"<compile_body>": self.compiler.compile_body}
        if isinstance(self.whole, StoredGraph):
            return self.whole.reader.attributes | own
        module = self.whole.module
        names: Any = [node.target for node in module.graph.find_nodes(op="get_attr")]
        return {name: attrgetter(name)(module) for name in names} | own
