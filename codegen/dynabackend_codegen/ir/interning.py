"""Hash-consing: equal IR nodes are one object, so comparing and hashing them is O(1)."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, cast, dataclass_transform

from dynabackend_codegen.locks import fork_safe_lock

_serials = itertools.count()
_nodes: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_lock = fork_safe_lock()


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
        node = _nodes.get(key)
        if node is None:
            with _lock:
                node = _nodes.get(key)
                if node is None:
                    node = cast(Any, object).__new__(cls)
                    node.__dict__.update(zip(cls.__match_args__, fields, strict=True))
                    node.serial = next(_serials)
                    node._derive()
                    _nodes[key] = node
        return node

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        cls.__match_args__ = tuple(namespace.get("__annotations__", ()))  # type: ignore[misc]
