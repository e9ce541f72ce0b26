"""Caches what AOTAutograd makes of Dynamo's graph, so that another process does no tracing."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Sequence
from typing import Any

from torch import fx

from dynabackend.caching import keys, store, torch_state
from dynabackend.caching.graph_format import GraphWriter
from dynabackend.caching.names import NotStorable
from dynabackend.caching.programs import Compiler, Programs
from dynabackend.caching.records import Record, Stored
from dynabackend.caching.torch_state import Digests
from dynabackend.capture.flex import spell_out_flex_attention
from dynabackend.runtime.compiling import compiling
from dynabackend.torch_api import shape_effects
from dynabackend.torch_api.shape_effects import Effects, FloatRestart, KnownSizes

log = logging.getLogger(__name__)

# Tracing may ask questions about sizes, so a key has a slot for each set of answers, and for each
# state of torch's modules.
_SLOTS = 8

# An entry is a trace with its guards, or the floats that tracing made Dynamo start again for.
_Entry = tuple[Effects, Stored] | set[str]


def capture(compiler: Compiler, module: fx.GraphModule, examples: Sequence[Any]) -> Record:
    """Return the ATen graphs of Dynamo's graph, from the cache or else by tracing it."""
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
                if found := _restore(entry, compiler, sizes):
                    spell_out_flex_attention(module)
                    return found
            except FloatRestart:
                raise
            except Exception:
                log.info("a cached trace could not be loaded", exc_info=True)
                break
        try:
            record = _trace(compiler, module, examples)
        except FloatRestart:
            if slot:
                store.save(slot, pickle.dumps((state, shape_effects.specialised_floats())))
            raise
        if slot:
            _save(slot, record, sizes, state)
        return record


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


def _restore(entry: _Entry, compiler: Compiler, sizes: KnownSizes) -> Record | None:
    """Do what tracing did, or return None if its guards do not hold for this call."""
    if isinstance(entry, set):
        shape_effects.restart_with_constants(entry)
    effects, stored = entry
    if not sizes.repeat(effects):
        return None
    log.info("found a trace in the cache")
    return Record.of(stored, compiler, sizes.hints)


def _save(slot: str, record: Record, sizes: KnownSizes, state: Digests) -> None:
    try:
        effects = sizes.effects()
        if effects is None or (record.calling and record.calling.overlaps):
            raise NotStorable("tracing relied on more than the values of sizes")
        state = torch_state.current() | state  # with the modules that tracing has imported
        store.save(slot, pickle.dumps((state, (effects, record.stored()))))
    except Exception as error:
        log.info("a trace is not cached: %s", error)


def _trace(compiler: Compiler, module: fx.GraphModule, examples: Sequence[Any]) -> Record:
    captured = compiler.pipeline.trace(module, examples)
    programs = {role: Programs.of(compiler, graph) for role, graph in captured.graphs.items()}
    return Record(captured.calling, programs, captured.wrappers, captured.wrap)
