"""Writes the types that tracing recorded as plain data, and makes fakes of those types again."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dynabackend.importing.signature import is_plain
from dynabackend.torch_api.core import FakeTensorMode, without_dispatch_modes
from dynabackend.torch_api.dynamo import new_symbol
from dynabackend.torch_api.saving import size_functions, values_in_tracing
from dynabackend.torch_api.symbols import expr_of, hint_of, is_ragged
from dynabackend.torch_api.wrappers import tracing

# By the name of each symbol, in the order of their numbers: its value, or None if data gives it.
Hints = dict[str, int | None]


class TypeWriter:
    def __init__(self) -> None:
        self.hints: Hints = {}
        self._numbers: dict[str, int] = {}  # of the types, by their JSON
        self._sizes: dict[sympy.Expr, Any] = {}
        self._is_positive: list[bool] = []
        self._devices: set[str] = set()

    def add(self, value: Any) -> int:
        """Return the number of the type of `value`."""
        return self._numbers.setdefault(json.dumps(self._type(value)), len(self._numbers))

    def tables(self) -> dict[str, Any]:
        types = [*map(json.loads, self._numbers)]
        return {"types": types, "symbols": self._is_positive, "devices": sorted(self._devices)}

    def _type(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and is_plain(value):
            self._devices.add(device := str(value.device))
            sizes = ([*map(self._size, each)] for each in (value.shape, value.stride()))
            return {"tensor": [*sizes, str(value.dtype).removeprefix("torch."), device]}
        if isinstance(value, torch.SymInt) and not is_ragged(value):
            return {"size": self._size(value)}
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return {"number": "float" if isinstance(value, torch.SymFloat) else "bool"}
        if isinstance(value, list | tuple):
            return [*map(self._type, value)]
        if isinstance(value, dict):
            return {"dict": {key: self._type(item) for key, item in value.items()}}
        return value if value is None or isinstance(value, int | float) else {"opaque": None}

    def _size(self, size: int | torch.SymInt) -> Any:
        if isinstance(size, int):
            return size
        expr = expr_of(size)
        if expr not in self._sizes:
            if all(each.is_integer for each in sympy.preorder_traversal(expr)):
                self._formula(expr, values_in_tracing(size))
            else:  # no integer formula gives it, so it is an unknown of its own
                self._sizes[expr] = self._symbol(expr, hint_of(size))
        return self._sizes[expr]

    def _formula(self, expr: sympy.Expr, values: dict[sympy.Symbol, Any]) -> Any:
        if expr not in self._sizes:
            if expr.is_Integer:
                self._sizes[expr] = int(expr)
            elif expr.is_Symbol:
                self._sizes[expr] = self._symbol(expr, values.get(expr))
            else:
                operands = [self._formula(each, values) for each in expr.args]
                self._sizes[expr] = [type(expr).__name__, *operands]
        return self._sizes[expr]

    def _symbol(self, expr: sympy.Expr, hint: Any) -> list[Any]:
        self.hints[str(expr)] = None if hint is None else int(hint)
        self._is_positive.append(bool(expr.is_positive))
        return ["symbol", len(self._is_positive) - 1]


class TypeReader:
    """The fakes have a shape environment of their own, so nothing here adds a guard to Dynamo's."""

    def __init__(self, tables: dict[str, Any], hints: Sequence[int | None]) -> None:
        self._tables = tables
        self._hints = hints
        self._values: dict[int, Any] = {}
        self._symbols: dict[int, sympy.Symbol] = {}

    def value(self, number: int) -> Any:
        if number not in self._values:
            with (
                without_dispatch_modes(),
                tracing(None),
                self._mode,
                self._env.suppress_guards(),
                self._env.ignore_fresh_unbacked_symbols(),
            ):
                self._values[number] = self._fake(self._tables["types"][number])
        return self._values[number]

    @functools.cached_property
    def _mode(self) -> FakeTensorMode:
        return FakeTensorMode(shape_env=ShapeEnv(duck_shape=False))

    @property
    def _env(self) -> Any:
        return self._mode.shape_env

    def _fake(self, written: Any) -> Any:
        match written:
            case {"tensor": [shape, strides, dtype, device]}:
                sizes = ([*map(self._size, each)] for each in (shape, strides))
                return torch.empty_strided(*sizes, dtype=getattr(torch, dtype), device=device)
            case {"size": size}:
                return self._size(size)
            case {"number": "float"}:
                return self._env.create_unbacked_symfloat()
            case {"number": "bool"}:
                return self._env.create_unbacked_symbool()
            case {"dict": items}:
                return {key: self._fake(item) for key, item in items.items()}
            case {"opaque": _}:
                return object()
        return [*map(self._fake, written)] if isinstance(written, list) else written

    def _size(self, written: Any) -> int | torch.SymInt:
        if isinstance(written, int):
            return written
        expr = self._formula(written)
        known = ((s, self._hints[n]) for n, s in self._symbols.items())
        hint = expr.xreplace({s: sympy.Integer(n) for s, n in known if n is not None})
        return self._env.create_symintnode(expr, hint=int(hint) if hint.is_number else None)

    def _formula(self, written: Any) -> sympy.Expr:
        if isinstance(written, int):
            return sympy.Integer(written)
        name, *operands = written
        if name == "symbol":
            return self._symbol(*operands)
        function = getattr(size_functions, name, None) or getattr(sympy, name)
        return function(*map(self._formula, operands))

    def _symbol(self, number: int) -> sympy.Symbol:
        if number not in self._symbols:
            hint = self._hints[number]
            is_size = hint is None or (self._tables["symbols"][number] and hint > 1)
            self._symbols[number] = new_symbol(self._env, hint, is_size)
        return self._symbols[number]
