"""Has a graph note its inputs' new values, where a failed call could not be repeated to find them.

Tracing moves every update of an input to the end, except those of custom ops that write in place.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from dynabackend.calling.failures import plain_parts
from dynabackend.runtime.effects import note_updates
from dynabackend.torch_api.core import is_traceable_wrapper_subclass
from dynabackend.torch_api.ops import traced_update_count


class Watch:
    """Lives for one run of a graph, and does nothing unless that is being traced."""

    def __init__(self, *inputs: Any) -> None:
        self._inputs = [*plain_parts(inputs)]
        self._counts = [*map(traced_update_count, self._inputs)]
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in self._inputs)
        self._may_copy = trains or any(map(is_traceable_wrapper_subclass, inputs))

    def note(self, is_in_place: bool) -> None:
        """Note the inputs that have changed. `is_in_place` says that a custom op has done that."""
        changed = [
            n for n, x in enumerate(self._inputs) if traced_update_count(x) != self._counts[n]
        ]
        if changed and (self._may_copy or not is_in_place):
            with torch.no_grad():
                note_updates([self._inputs[n] for n in changed], changed)
        if changed:
            self._counts = [*map(traced_update_count, self._inputs)]


def add_notes(graph: fx.Graph, places: Iterator[tuple[fx.Node, bool]]) -> bool:
    """Call `Watch.note` after each of some nodes, and return whether there were any."""
    inputs = graph.find_nodes(op="placeholder")
    if found := inputs and [*places]:
        with graph.inserting_after(inputs[-1]):
            watch = graph.call_function(Watch, tuple(inputs))
        for node, is_in_place in found:
            with graph.inserting_after(node):
                graph.call_method("note", (watch, is_in_place))
    return bool(found)
