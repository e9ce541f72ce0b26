"""Caches what AOTAutograd makes of Dynamo's graph, so that another process does no tracing."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from dynabackend.caching import keys, store, torch_state
from dynabackend.caching.graph_format import GraphWriter, StoredGraph
from dynabackend.caching.names import NotStorable
from dynabackend.calling.wrapping import Captured
from dynabackend.options import Options
from dynabackend.torch_api import shape_effects
from dynabackend.torch_api.shape_effects import FloatRestart, KnownSizes

log = logging.getLogger(__name__)

# Tracing may ask questions about sizes, so a key has a slot for each set of answers, and for each
# state of torch's modules.
_SLOTS = 8


def cached_trace(
    trace: Callable[[], Captured], module: fx.GraphModule, examples: Sequence[Any], options: Options
) -> Captured:
    """Return what `trace` makes of Dynamo's graph, and do to Dynamo's sizes what it does."""
    sizes = KnownSizes()
    try:
        written, state = GraphWriter(module), torch_state.current()
        key = keys.trace_key(module, written, examples, options, sizes)
    except Exception as error:
        log.info("a trace is not cached: %s", error)
        return trace()
    for slot in (f"{key}-{number}" for number in range(_SLOTS)):
        try:
            if (data := store.load(slot)) is None:
                break
            traced_in, effects, found = pickle.loads(data)
            if torch_state.agree(traced_in, state) and sizes.repeat(effects):
                log.info("found a trace in the cache")
                graphs = {role: x.with_hints(sizes.hints) for role, x in found.graphs.items()}
                return replace(found, graphs=graphs)
        except FloatRestart:
            raise
        except Exception:
            log.info("a cached trace could not be loaded", exc_info=True)
            break
    try:
        captured = trace()
    except FloatRestart:  # its only effect is that some floats become constants
        store.save(slot, pickle.dumps((state, shape_effects.specialised_floats(), None)))
        raise
    try:
        if (effects := sizes.effects()) is None or (captured.calling and captured.calling.overlaps):
            raise NotStorable("tracing relied on more than the values of sizes")
        state = torch_state.current() | state  # with the modules that tracing has imported
        store.save(slot, pickle.dumps((state, effects, as_data(captured))))
    except Exception as error:
        log.info("a trace is not cached: %s", error)
    return captured


def as_data(captured: Captured) -> Captured:
    """Return a trace that refers to nothing in this process, or raise `NotStorable`."""
    if captured.calling is None:
        raise NotStorable("its inputs are not a flat list")
    if isinstance(captured.wrappers, Exception):
        raise NotStorable(str(captured.wrappers))
    graphs = {role: replace(StoredGraph.of(x), traced=None) for role, x in captured.graphs.items()}
    return replace(captured, graphs=graphs, wrap=None)
