"""A trace as plain data, from which it is put together again without AOTAutograd."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

import torch

from dynabackend.caching.names import NotStorable
from dynabackend.caching.programs import Compiler, Programs, StoredGraph
from dynabackend.calling.wrapping import Calling, Compiled, Wrapped
from dynabackend.runtime.compiling import compiling
from dynabackend.runtime.executable import Run
from dynabackend.torch_api.ops import compile_lock
from dynabackend.torch_api.wrappers import Wrappers, compiled_function, without_autocast

Parts = dict[str, bytes]
Stored = tuple[Calling, list[StoredGraph], bytes | None]  # the last are the wrappers


@dataclass(frozen=True)
class Record:
    calling: Calling | None
    programs: dict[str, Programs]  # by role
    wrappers: bytes | Exception | None  # a direct call has none
    wrap: Callable[[Mapping[str, Run]], Wrapped] | None = None  # those of a fresh trace

    def stored(self) -> Stored:
        """Return the plain data from which `of` makes the record again, or raise `NotStorable`."""
        graphs: dict[str, Any] = {role: each.stored for role, each in self.programs.items()}
        if self.calling is None:
            raise NotStorable("its inputs are not a flat list")
        for piece in (self.wrappers, *graphs.values()):
            if isinstance(piece, Exception):
                raise NotStorable(str(piece))
        return self.calling, [*map(replace, graphs.values())], cast(bytes | None, self.wrappers)

    @staticmethod
    def of(stored: Stored, compiler: Compiler, hints: Mapping[str, int]) -> Record:
        """`hints` gives symbols other values than they had in tracing."""
        calling, traced, wrappers = stored
        graphs = (graph.with_hints(hints) for graph in traced)
        return Record(calling, {x.role: Programs(compiler, x, x) for x in graphs}, wrappers)

    def parts(self) -> Parts:
        """Return the members that a saved function has for the trace."""
        calling, graphs, wrappers = self.stored()
        facts = {x.role: [x.frozen, x.has_symbols, x.hints] for x in graphs}
        index = json.dumps({"calling": asdict(calling), "graphs": facts}, default=_plain)
        parts = {f"{x.role}.json": x.text.encode() for x in graphs} | {"trace.json": index.encode()}
        return parts | ({"wrappers.pickle": wrappers} if wrappers else {})

    def compiled(self, runs: Mapping[str, Run]) -> Compiled:
        """Put the wrappers around each role's function, in the modes that its calls are made in."""
        graphs = {role: each.graph for role, each in self.programs.items()}
        without = lambda absent: self.programs["backward"].without(absent)
        return Compiled((self.wrap or self._rewrap)(runs), self.calling, graphs, without)

    def start(self, is_lazy: bool) -> dict[str, Run]:
        """Compile each graph. With `is_lazy`, a backward graph is compiled when it is used."""
        with compiling(), without_autocast():
            return {
                role: programs.variants.first(is_lazy and role == "backward")
                for role, programs in self.programs.items()
            }

    def _rewrap(self, runs: Mapping[str, Run]) -> Wrapped:
        if not isinstance(self.wrappers, bytes):
            return Wrapped(runs["inference"])
        wrappers = Wrappers(self.wrappers)
        if "inference" in runs:
            return Wrapped(wrappers.around(runs["inference"]))
        backward: Any = self.programs["backward"].stored
        with compile_lock:
            earlier = set(torch.autograd.Function.__subclasses__())
            # Compiled autograd takes the graph apart, so it gets one of its own.
            fresh = lambda: replace(backward).module
            call = wrappers.around(runs["forward"], runs["backward"], fresh)
            return Wrapped(call, compiled_function(earlier))


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value).removeprefix("torch.")
