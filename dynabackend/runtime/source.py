"""Builds the source of a generated Python function, and names the values that it uses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from dynabackend.graph.values import Opaque, Tensor, View
from dynabackend.runtime.executable import Run, define
from dynabackend.shapes.env import Scalar
from dynabackend.torch_api.core import reinterpret
from dynabackend.torch_api.symbols import PythonPrinter


class Source:
    def __init__(self, destinations: Mapping[Any, Tensor]) -> None:
        """Start an empty function. `destinations` maps each in-place result to its buffer."""
        self._destinations = destinations
        self.lines: list[str] = []
        self.depth = 0  # of the loops around the next line
        self.namespace: dict[str, Any] = {"math": math, "torch": torch}
        self._names: dict[Any, str] = {}
        self._objects: dict[int, str] = {}
        self._members: dict[str, str] = {}  # the name of each, by its code
        self._printer = PythonPrinter()

    def add(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def bind(self, value: Any, stem: str | None = None) -> str:
        """Make an existing object a global of the generated function, and return its name."""
        if id(value) not in self._objects:
            name = f"{stem or getattr(value, '__name__', 'constant')}_{len(self._objects)}"
            name = name if name.isidentifier() else f"op_{len(self._objects)}"
            self._objects[id(value)], self.namespace[name] = name, value
        return self._objects[id(value)]

    def member(self, owner: Any, name: str) -> str:
        """Like `bind`, for an attribute that is read anew in each process, such as an address."""
        return self._members.setdefault(f"{self.bind(owner)}.{name}", f"m{len(self._members)}")

    def name(self, value: Tensor | Opaque) -> str:
        """Return the name of the local variable that holds a value of the graph."""
        return self._names.setdefault(self._destinations.get(value, value), f"t{len(self._names)}")

    def formula(self, expr: Any) -> str:
        return str(expr) if type(expr) is int else self._printer.doprint(expr)

    def size(self, size: Any) -> str:
        """Return the code for a size. A compound size is computed once, into a local variable."""
        if type(size) is int or size.is_Symbol:
            return str(size)
        if size not in self._names:
            self._names[size] = f"n{len(self._names)}"
            self.add(f"{self._names[size]} = {self.formula(size)}")
        return self._names[size]

    def value(self, value: Any, make_view: Callable[..., Any] = reinterpret) -> str:
        if isinstance(value, View):
            layout = map(self.value, (value.base, value.shape, value.strides, value.offset))
            make_view = make_view if value.is_autograd_view else reinterpret
            return f"{self.bind(make_view)}({', '.join(layout)})"
        if isinstance(value, Tensor | Opaque):
            return self.name(value)
        if isinstance(value, list | tuple):
            items = "".join(f"{self.value(item, make_view)}, " for item in value).rstrip()
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            pairs = (f"{key!r}: {self.value(item, make_view)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, Scalar):
            return value.name
        if isinstance(value, sympy.Expr):
            return self.size(value)
        return repr(value) if value is None or type(value) in (int, bool) else self.bind(value)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> str:
        arguments = [*map(self.value, args), *([f"**{self.value(kwargs)}"] if kwargs else [])]
        return f"{self.bind(function)}({', '.join(arguments)})"

    @property
    def text(self) -> str:
        members = "".join(f"{name} = {code}\n" for code, name in self._members.items())
        return members + "def run(args):\n" + "".join(f"    {line}\n" for line in self.lines)

    def build(self) -> Run:
        return define(self.text, self.namespace)
