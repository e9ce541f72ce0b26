"""Pickles a program with whatever it has bound, for a process that runs this very source."""

from __future__ import annotations

import importlib
import io
import pickle
import types
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dynabackend.caching.names import find, name_of
from dynabackend.runtime.executable import Executable
from dynabackend.torch_api import core
from dynabackend.torch_api.ops import OperatorBase, OpOverloadPacket

# Some of torch's built-in functions cannot be imported by the names that they give themselves.
_ALIASES = {id(x): f"{core.__name__}:{name}" for name, x in vars(core).items() if callable(x)}


def pickled(executable: Executable, attributes: Mapping[str, Any]) -> bytes:
    """Only the names of the graph's `attributes` are kept, since its owner may update them."""
    with core.without_dispatch_modes():
        _Pickler(file := io.BytesIO(), attributes).dump(replace(executable, with_events=None))
    return file.getvalue()


def unpickled(data: bytes, attributes: Mapping[str, Any]) -> Executable:
    with core.without_dispatch_modes():
        return _Unpickler(io.BytesIO(data), attributes).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, attributes: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._attributes = {id(value): name for name, value in attributes.items()}

    def persistent_id(self, value: Any) -> str | None:
        return self._attributes.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, OperatorBase | OpOverloadPacket):
            return find, (name_of(value),)
        if isinstance(value, types.BuiltinFunctionType) and id(value) in _ALIASES:
            return find, (_ALIASES[id(value)],)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, attributes: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._attributes = attributes

    def persistent_load(self, name: str) -> Any:
        return self._attributes[name]
