"""Pickles a program with whatever it has bound, for a process that runs this very source.

That includes kernel IR, which a GPU kernel keeps in order to serve other sizes.
"""

from __future__ import annotations

import importlib
import io
import pickle
import types
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from dynabackend.caching.names import NotStorable, find, name_of
from dynabackend.torch_api import core
from dynabackend.torch_api.ops import OperatorBase, OpOverloadPacket
from dynabackend.torch_api.wrappers import TorchPickler
from dynabackend_codegen.choices import Choices
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.interning import Interned
from dynabackend_codegen.ir.prims import PRIMS, Prim
from dynabackend_codegen.ir.state import Reducer

# Some of torch's built-in functions cannot be imported by the names that they give themselves.
_ALIASES = {id(x): f"{core.__name__}:{name}" for name, x in vars(core).items() if callable(x)}


def pickled(value: Any, attributes: Mapping[str, Any]) -> bytes:
    """Only the names of a graph's `attributes` are kept, since its owner may update them."""
    names, pending = {id(each): name for name, each in attributes.items()}, list[Any]()

    def dumps(value: Any) -> bytes:
        _Pickler(file := io.BytesIO(), names, pending).dump(value)
        return file.getvalue()

    with core.without_dispatch_modes():
        body, nodes = dumps(value), {}
        while pending:  # one at a time, since expressions are deeper than pickle can recurse
            if (node := pending.pop()).serial not in nodes:
                fields = ("extent", "name", "limit") if type(node) is Var else node.__match_args__
                nodes[node.serial] = dumps((type(node), [getattr(node, x) for x in fields]))
    # A node refers only to those with lower serials. Indices are sorted by them, so order matters.
    return pickle.dumps((sorted(nodes.items()), body))


def unpickled(data: bytes, attributes: Mapping[str, Any]) -> Any:
    known: dict[Any, Any] = dict(attributes)
    nodes, body = pickle.loads(data)
    with core.without_dispatch_modes():
        for serial, recipe in nodes:
            make, fields = _Unpickler(recipe, known).load()
            known[serial] = make(*fields)
        return _Unpickler(body, known).load()


class _Pickler(TorchPickler):
    def __init__(self, file: io.BytesIO, names: Mapping[int, str], nodes: list[Any]) -> None:
        """The IR nodes that it meets are added to `nodes`, and written as their serials."""
        super().__init__(file)
        self._names = names
        self._nodes = nodes

    def persistent_id(self, value: Any) -> str | int | None:
        if not (type(value) is Var or type(type(value)) is Interned):
            return self._names.get(id(value))
        self._nodes.append(value)
        return value.serial

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, OperatorBase | OpOverloadPacket):
            return find, (name_of(value),)
        if isinstance(value, types.BuiltinFunctionType) and id(value) in _ALIASES:
            return find, (_ALIASES[id(value)],)
        if isinstance(value, Prim):
            return _prim, (value.name,)
        if isinstance(value, Choices):
            return Choices, (value.policy, value.prefix, value.made)
        if isinstance(value, Reducer):
            return _reducer_recipe(value)
        return _without_cached_properties(value) or super().reducer_override(value)


def _prim(name: str) -> Prim:
    return PRIMS[name]


def _reducer_recipe(reducer: Reducer) -> Any:
    for name, row in vars(reducers).items():
        if row is reducer:
            return find, (f"{reducers.__name__}:{name}",)
    if reducer.origin is None or reducer.origin[0](*reducer.origin[1]) is not reducer:
        raise NotStorable(f"the reducer {reducer} is made at run time")
    return reducer.origin


def _without_cached_properties(value: Any) -> Any:
    """Leave out what one of our objects can compute again, such as a loaded function."""
    kind = type(value)
    state = getattr(value, "__dict__", {}) if kind.__module__.startswith("dynabackend") else {}
    cached = {name for name in state if isinstance(getattr(kind, name, None), cached_property)}
    if not cached or kind.__reduce__ is not object.__reduce__:
        return None
    return object.__new__, (kind,), {name: state[name] for name in state if name not in cached}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, known: Mapping[str | int, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._known = known

    def persistent_load(self, name: str | int) -> Any:
        return self._known[name]
