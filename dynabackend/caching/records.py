"""A trace as named pieces of data, from which it is put together again without AOTAutograd."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from dynabackend.caching.names import NotStorable
from dynabackend.caching.programs import Compiler, Programs, StoredGraph
from dynabackend.calling.direct import DirectCall
from dynabackend.calling.summary import JointSummary
from dynabackend.calling.wrapping import Calling, Compiled, Wrapped
from dynabackend.runtime.compiling import compiling
from dynabackend.runtime.executable import Run
from dynabackend.torch_api.ops import compile_lock
from dynabackend.torch_api.wrappers import Wrappers, compiled_function, without_autocast

Parts = dict[str, bytes]

_INDEX, _WRAPPERS = "trace.json", "wrappers.pickle"


@dataclass(frozen=True)
class Record:
    calling: Calling | None
    programs: dict[str, Programs]  # by role
    wrappers: bytes | Exception | None  # a direct call has none
    wrap: Callable[[Mapping[str, Run]], Wrapped] | None = None  # those of a fresh trace

    def parts(self) -> Parts:
        if self.calling is None:
            raise NotStorable("its inputs are not a flat list")
        if isinstance(self.wrappers, Exception):
            raise NotStorable(str(self.wrappers))
        parts, graphs = {_WRAPPERS: self.wrappers} if self.wrappers else {}, {}
        for role, programs in self.programs.items():
            if isinstance(graph := programs.stored, Exception):
                raise NotStorable(str(graph))
            parts[f"{role}.json"] = graph.text.encode()
            graphs[role] = [graph.frozen, graph.has_symbols, graph.hints]
        index = {"calling": asdict(self.calling), "graphs": graphs}
        return parts | {_INDEX: json.dumps(index, default=_plain).encode()}

    @staticmethod
    def read(parts: Parts, compiler: Compiler, hints: Mapping[str, int]) -> Record:
        """`hints` gives symbols other values than they had in tracing."""
        index, programs = json.loads(parts[_INDEX]), {}
        for role, (frozen, has_symbols, traced) in index["graphs"].items():
            text = parts[f"{role}.json"].decode()
            graph = StoredGraph(role, frozen, has_symbols, text, traced).with_hints(hints)
            programs[role] = Programs(compiler, graph, graph)
        return Record(_calling(**index["calling"]), programs, parts.get(_WRAPPERS))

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


def _calling(overlaps: Any, direct: Any, joint: Any, **rest: Any) -> Calling:
    return Calling(
        overlaps=[*map(tuple, overlaps)],
        direct=direct and DirectCall(*direct),
        joint=joint and _summary(**joint),
        **rest,
    )


def _summary(device_types: Any, random_devices: Any, tangent_types: Any, **rest: Any) -> Any:
    return JointSummary(
        device_types=set(device_types),
        random_devices=[*map(torch.device, random_devices)],
        tangent_types=[(getattr(torch, name), torch.device(at)) for name, at in tangent_types],
        **rest,
    )
