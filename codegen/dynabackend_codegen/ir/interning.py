"""Hash-consing: equal IR nodes are one object, so comparing and hashing them is O(1)."""

from __future__ import annotations

import itertools
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from typing import Any, cast, dataclass_transform

_serials = itertools.count()


class _Entry(weakref.ref[Any]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


# A `WeakValueDictionary` does the same, but takes a fifth of all planning to do so.
_nodes: dict[tuple[Any, ...], _Entry] = {}


def _forget(entry: _Entry, nodes: Any = _nodes, remove: Any = _remove_dead_weakref) -> None:
    remove(nodes, entry.key)  # atomically, unless another thread has made the node again


def next_serial() -> int:
    """Return the next creation number. Unlike addresses, these sort alike in every run."""
    return next(_serials)


@dataclass_transform(eq_default=False)
class Interned(type):
    """A hash-consed node. A subclass's annotated names are its fields, passed by position."""

    def __call__(cls, *fields: Any) -> Any:
        if len(fields) < len(cls.__match_args__):
            fields += tuple(getattr(cls, name) for name in cls.__match_args__[len(fields) :])
        key = (cls, *fields)
        entry = _nodes.get(key)
        if entry is not None and (node := entry()) is not None:
            return node
        node = cast(Any, object).__new__(cls)
        node.__dict__.update(zip(cls.__match_args__, fields, strict=True))
        node.serial = next(_serials)
        node._derive()
        entry = _Entry(node, _forget)
        entry.key = key
        while (first := _nodes.setdefault(key, entry)()) is None:
            _remove_dead_weakref(_nodes, key)
        return first  # another thread may have been quicker

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        cls.__match_args__ = tuple(namespace.get("__annotations__", ()))  # type: ignore[misc]
