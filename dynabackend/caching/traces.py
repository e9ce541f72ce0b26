"""Caches what AOTAutograd makes of Dynamo's graph, so that another process does no tracing."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Collection, Sequence
from typing import Any

from torch import fx

from dynabackend.caching import keys, store, torch_state
from dynabackend.caching.graph_format import GraphWriter
from dynabackend.caching.names import NotStorable
from dynabackend.caching.programs import Compiler, Programs
from dynabackend.caching.records import Parts, Record
from dynabackend.caching.torch_state import Digests
from dynabackend.frontend.capture.autograd import Trace
from dynabackend.frontend.capture.flex import spell_out_flex_attention
from dynabackend.runtime.compiling import compiling
from dynabackend.runtime.executable import Run
from dynabackend.torch_api import shape_effects
from dynabackend.torch_api.shape_effects import Effects, FloatRestart, KnownSizes
from dynabackend.torch_api.wrappers import recording_wrappers, without_autocast

log = logging.getLogger(__name__)

# Tracing may ask questions about sizes, so a key has a slot for each set of answers, and for each
# state of torch's modules.
_SLOTS = 8

# An entry is a trace with its guards, or the floats that tracing made Dynamo start again for.
_Entry = tuple[Effects, Parts] | set[str]


def trace(compiler: Compiler, module: fx.GraphModule, examples: Sequence[Any]) -> Trace:
    if not compiler.uses_cache:
        with compiling():
            return compiler.pipeline.trace(module, examples)
    return recorded_trace(compiler, module, examples, is_lazy=True)[0]


def recorded_trace(
    compiler: Compiler, module: fx.GraphModule, examples: Sequence[Any], is_lazy: bool
) -> tuple[Trace, Record]:
    """Trace through the cache. With `is_lazy`, a backward graph is compiled when it is used."""
    with compiling():
        sizes = KnownSizes()
        key, state = _key(compiler, module, examples, sizes)
        slot = None
        for number in range(_SLOTS if key else 0):
            slot = f"{key}-{number}"
            try:
                if (data := store.load(slot)) is None:
                    break
                traced_in, entry = pickle.loads(data)
                if not torch_state.agree(traced_in, state):
                    continue
                if found := _restore(entry, compiler, sizes, is_lazy):
                    spell_out_flex_attention(module)
                    return found
            except FloatRestart:
                raise
            except Exception:
                log.info("a cached trace could not be loaded", exc_info=True)
                break
        try:
            traced, record = _trace(compiler, module, examples, is_lazy)
        except FloatRestart:
            if slot:
                store.save(slot, pickle.dumps((state, shape_effects.specialised_floats())))
            raise
        if slot:
            _save(slot, record, sizes, state)
        return traced, record


def _key(
    compiler: Compiler, module: fx.GraphModule, examples: Sequence[Any], sizes: KnownSizes
) -> tuple[str | None, Digests]:
    try:
        if compiler.uses_cache:
            state, written = torch_state.current(), GraphWriter(module)
            return keys.trace_key(module, written, examples, compiler.options, sizes), state
    except Exception as error:
        log.info("a trace is not cached: %s", error)
    return None, {}


def _restore(
    entry: _Entry, compiler: Compiler, sizes: KnownSizes, is_lazy: bool
) -> tuple[Trace, Record] | None:
    """Do what tracing did, or return None if its guards do not hold for this call."""
    if isinstance(entry, set):
        shape_effects.restart_with_constants(entry)
    effects, parts = entry
    if not sizes.repeat(effects):
        return None
    log.info("found a trace in the cache")
    record = Record.read(parts, compiler, sizes.hints)
    with without_autocast():  # as in tracing
        runs = {role: _first(each, role, is_lazy) for role, each in record.programs.items()}
    return record.trace(runs), record


def _save(slot: str, record: Record, sizes: KnownSizes, state: Digests) -> None:
    try:
        effects = sizes.effects()
        if effects is None or (record.calling and record.calling.overlaps):
            raise NotStorable("tracing relied on more than the values of sizes")
        state = torch_state.current() | state  # with the modules that tracing has imported
        store.save(slot, pickle.dumps((state, (effects, record.parts()))))
    except Exception as error:
        log.info("a trace is not cached: %s", error)


def _first(programs: Programs, role: str, is_lazy: bool) -> Run:
    return programs.variants.first(is_lazy and role == "backward")


def _trace(
    compiler: Compiler, module: fx.GraphModule, examples: Sequence[Any], is_lazy: bool
) -> tuple[Trace, Record]:
    programs: dict[str, Programs] = {}

    def compile_graph(
        graph: fx.GraphModule, inputs: Sequence[Any], role: str, parameters: Collection[int] = ()
    ) -> Run:
        programs[role] = Programs.of(compiler, graph, inputs, role, parameters)
        return _first(programs[role], role, is_lazy)

    pipeline = compiler.pipeline
    with recording_wrappers() as recorded:
        traced = pipeline.trace(module, examples, compile_graph)
    wrappers = recorded[-1] if recorded else NotStorable("this version of torch hides its wrappers")
    is_direct = traced.calling and traced.calling.direct
    return traced, Record(traced.calling, programs, None if is_direct else wrappers)
