"""FX graphs as JSON. Equal graphs give equal text, and saved files hold that text.

A graph is a list of nodes, each `[op, target, args, kwargs, notes, type]`, with a table of
attributes. Whatever JSON lacks is an object with one key, which says what it is. Types are kept
once each, in a table, and their sizes are integers or prefix expressions over numbered symbols.
"""

from __future__ import annotations

import base64
import enum
import functools
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from dynabackend.caching.names import NotStorable, find, name_of
from dynabackend.caching.traced_types import Hints, TypeReader, TypeWriter
from dynabackend.importing.signature import is_plain
from dynabackend.runtime.aten_graph import AtenGraph
from dynabackend.targets.memory import span
from dynabackend.torch_api.core import is_fake, without_dispatch_modes
from dynabackend.torch_api.saving import LazyGraphModule

# The keys of a node's `meta` that can change what it compiles to, beside our own.
_NOTES = ("custom", "recompute", "memory_budget")
_OUR_NOTES = "dynabackend"
_LITERALS = (type(None), bool, int, float, str)
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)


class GraphWriter:
    """Writes one graph, and tells what it has found there."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any] | None = None) -> None:
        """With `examples`, their types and the traced type of each node are written too."""
        self.named: dict[Any, str] = {}  # each operator, function and class
        self.has_tensors = False
        self._types = None if examples is None else TypeWriter()
        types = self._types
        document: dict[str, Any] = {"inputs": [*map(types.add, examples or ())]} if types else {}
        self.has_symbols = bool(types and types.hints)
        self.hints: Hints = types.hints if types else {}
        document["graph"] = self._graph(module)
        self.text = json.dumps(document | (types.tables() if types else {}), separators=(",", ":"))

    def _graph(self, module: fx.GraphModule) -> dict[str, Any]:
        places = {node: place for place, node in enumerate(module.graph.nodes)}
        rows, attributes = [], {}
        for node in places:
            target: Any = node.target
            if node.op == "call_function":
                target = self._name(target)
            elif node.op in ("get_attr", "call_module") and target not in attributes:
                attributes[target] = self._attribute(attrgetter(target)(module))
            notes = {k: x for k, x in node.meta.items() if k in _NOTES or k.startswith(_OUR_NOTES)}
            args = [self._value(arg, places) for arg in node.args]
            kwargs, notes = (
                {key: self._value(x, places) for key, x in group.items()}
                for group in (node.kwargs, notes)
            )
            kind = self._types.add(node.meta["val"]) if self._types and "val" in node.meta else None
            rows.append([node.op, target, args, kwargs, notes, kind])
        return {"nodes": rows, "attributes": attributes}

    def _name(self, target: Any) -> str:
        if target not in self.named:
            self.named[target] = name_of(target)
        return self.named[target]

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, fx.GraphModule):
            return {"graph": self._graph(value)}
        if not isinstance(value, torch.Tensor) or not is_plain(value) or is_fake(value):
            raise NotStorable(f"the graph holds a {type(value).__name__}")
        self.has_tensors = True
        with without_dispatch_modes():
            elements = b"" if value.is_meta else _bytes_of(span(value.detach()))
        layout = (list(value.shape), list(value.stride()), value.dtype, value.device)
        return {"tensor": [base64.b64encode(elements).decode(), *self._value(list(layout), {})]}

    def _value(self, value: Any, places: dict[fx.Node, int]) -> Any:
        kind = type(value)
        if kind in _LITERALS:
            return value
        if kind is fx.Node:
            return {"node": places[value]}
        if isinstance(value, list):
            return [self._value(item, places) for item in value]
        if kind in (tuple, torch.Size):
            return {kind.__name__: self._value(list(value), places)}
        if kind in (slice, range):
            return {kind.__name__: self._value([value.start, value.stop, value.step], places)}
        if isinstance(value, dict):
            return {"dict": self._value([list(pair) for pair in value.items()], places)}
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if kind is torch.device:
            return {"device": [str(value)]}
        if kind in _CONSTANTS:
            return {"named": str(value).replace(".", ":")}
        if value is Ellipsis:
            return {"named": "builtins:Ellipsis"}
        if isinstance(value, enum.Enum):
            return {"named": f"{self._name(kind)}.{value.name}"}
        if callable(value):
            return {"named": self._name(value)}
        raise NotStorable(f"the graph has a {kind.__name__} as an argument")


def _bytes_of(flat: torch.Tensor) -> bytes:
    return flat.cpu().view(torch.uint8).numpy().tobytes() if flat.numel() else b""


_MAKERS: dict[str, Any] = {
    "tuple": lambda *items: items,
    "Size": lambda *items: torch.Size(items),
    "dict": lambda *pairs: dict(pairs),
    "slice": slice,
    "range": range,
    "complex": complex,
    "device": torch.device,
}


class GraphReader:
    """Makes each part of a written graph when it is first asked for."""

    def __init__(self, text: str, hints: Sequence[int | None] = ()) -> None:
        """`hints` gives the value in tracing of each symbol."""
        self._document = json.loads(text)
        self._types = TypeReader(self._document, hints)
        self._find = functools.cache(find)
        self.devices = [*map(torch.device, self._document.get("devices", ()))]
        self.attribute_names = [*self._document["graph"]["attributes"]]

    @property
    def examples(self) -> list[Any]:
        return [*map(self._types.value, self._document["inputs"])]

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        return self._attributes(self._document["graph"])

    @functools.cached_property
    def module(self) -> fx.GraphModule:
        return self._module(self._document["graph"], self.attributes)

    def _attributes(self, written: dict[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, each in written["attributes"].items():
            if "graph" in each:
                found[name] = self._module(each["graph"], self._attributes(each["graph"]))
            else:
                found[name] = _tensor(*self._value(each["tensor"], []))
        return found

    def _module(self, written: dict[str, Any], attributes: dict[str, Any]) -> fx.GraphModule:
        graph, nodes = fx.Graph(), list[fx.Node]()
        for op, target, args, kwargs, notes, kind in written["nodes"]:
            kwargs, notes = (
                {key: self._value(x, nodes) for key, x in group.items()}
                for group in (kwargs, notes)
            )
            target = self._find(target) if op == "call_function" else target
            nodes.append(graph.create_node(op, target, tuple(self._value(args, nodes)), kwargs))
            nodes[-1].meta |= notes if kind is None else notes | {"val": self._types.value(kind)}
        return LazyGraphModule(attributes, graph)

    def _value(self, written: Any, nodes: list[fx.Node]) -> Any:
        if isinstance(written, list):
            return [self._value(item, nodes) for item in written]
        if not isinstance(written, dict):
            return written
        ((kind, content),) = written.items()
        if kind == "node":
            return nodes[content]
        return (
            self._find(content) if kind == "named" else _MAKERS[kind](*self._value(content, nodes))
        )


def _tensor(
    text: str, shape: list[int], strides: list[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    with without_dispatch_modes(), torch.inference_mode(False):
        if not text:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        flat = torch.frombuffer(bytearray(base64.b64decode(text)), dtype=dtype)
        return flat.to(device, copy=True).as_strided(shape, strides)


@dataclass(frozen=True)
class StoredGraph(AtenGraph):
    """An ATen graph as text, which is read only as far as it is needed."""

    role: str
    frozen: Collection[int]
    has_symbols: bool
    text: str
    hints: Hints
    traced: AtenGraph | None = None  # what the text was written from, in this process

    @staticmethod
    def of(graph: AtenGraph) -> StoredGraph:
        if isinstance(graph, StoredGraph):
            return graph
        try:
            written = GraphWriter(graph.module, graph.examples)
        except Exception as error:
            raise NotStorable(str(error)) from error
        text, hints = written.text, written.hints
        return StoredGraph(graph.role, [*graph.frozen], written.has_symbols, text, hints, graph)

    def with_hints(self, hints: Mapping[str, int]) -> StoredGraph:
        """Give symbols other values than they had in tracing."""
        return replace(self, hints={name: hints.get(name, n) for name, n in self.hints.items()})

    @functools.cached_property
    def reader(self) -> GraphReader:
        return GraphReader(self.text, [*self.hints.values()])

    @property
    def module(self) -> fx.GraphModule:  # type: ignore[override]
        return (self.traced or self.reader).module

    @property
    def examples(self) -> Sequence[Any]:  # type: ignore[override]
        return (self.traced or self.reader).examples

    @property
    def attributes(self) -> dict[str, Any]:
        """The constants and the subgraphs of `module`, by name."""
        if self.traced is None:
            return self.reader.attributes
        return {name: attrgetter(name)(self.module) for name in self.reader.attribute_names}
