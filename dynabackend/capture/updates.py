"""Has a graph note its inputs' new values, where a failed call could not be repeated to find them.

Tracing moves every update of an input to the end, except those of custom ops that write in place.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from dynabackend.calling.failures import plain_parts
from dynabackend.capture import nodes
from dynabackend.capture.nodes import checks_values, name_of, written_by
from dynabackend.graph.traced import calls_in
from dynabackend.runtime.effects import note_updates
from dynabackend.torch_api.core import is_traceable_wrapper_subclass
from dynabackend.torch_api.ops import is_custom_update, traced_update_count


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


def add_notes(module: fx.GraphModule) -> None:
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    if places := inputs and places_of_notes(calls, calls_in(module)):
        with graph.inserting_after(inputs[-1]):
            watch = graph.call_function(Watch, tuple(inputs))
        for node, is_in_place in places:
            with graph.inserting_after(node):
                graph.call_method("note", (watch, is_in_place))


def places_of_notes(calls: list[fx.Node], all_calls: list[fx.Node]) -> list[tuple[fx.Node, bool]]:
    """Return the calls after which `Watch.note` is due, each with its argument.

    That is the last one that may have updated an input, before each that may fail.
    """
    places, last = [], None
    for node in calls if any(map(_is_barrier, all_calls)) else ():
        may_fail, writes = not _is_harmless(node), written_by(node)
        if last and (may_fail or (writes and is_custom_update(last.target))):
            places.append((last, is_custom_update(last.target)))
        last = node if may_fail or writes else last
    return places


def _is_barrier(node: fx.Node) -> bool:
    """Return whether a call writes in place, or otherwise keeps a failed call from being redone."""
    is_stream = getattr(node.target, "namespace", None) == "streams"
    return is_custom_update(node.target) or is_stream or name_of(node).startswith("triton_kernel")


def _is_harmless(node: fx.Node) -> bool:
    """Return whether a call surely raises for no values of its operands."""
    name = name_of(node).removeprefix("_foreach_").strip("_")
    name = name[1:] if name in nodes.ASSIGNMENTS else name
    is_simple = name in ("truediv", "getitem", "to", "copy", "zero", "fill")
    is_simple = is_simple or nodes.is_pointwise(name, or_view=True)
    is_number = isinstance(nodes.value_of(node), torch.SymInt | torch.SymFloat)
    return is_simple and not (is_number or checks_values(node) or is_custom_update(node.target))
