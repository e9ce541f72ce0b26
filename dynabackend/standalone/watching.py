"""Walks all that a module can read as it runs, and writes a function that checks it for changes.

The walk follows attributes, containers, classes, hooks, and the closures and globals of functions.
It does not enter the code of torch, numpy or Python's own library, which is taken to stay as it is.
"""

from __future__ import annotations

import argparse
import dis
import enum
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from dynabackend.calling.examples import is_constant
from dynabackend.runtime.source import Source
from dynabackend.torch_api import core

# Past this many values outside modules' own attributes, a check would cost more than it saves.
MOST_VALUES = 10_000

_LIBRARIES = frozenset({"torch", "numpy", "sympy", *sys.stdlib_module_names})
_TABLES = (core.PARAMETERS, core.BUFFERS, core.SUBMODULES)
# The other tables of a module serve backward passes and state dicts, or change with its hooks.
_UNREAD = frozenset(vars(nn.Module())) - {"training", *_TABLES, *core.HOOK_TABLES}
_GRAPH_RECORDS = frozenset(vars(fx.GraphModule({}, fx.Graph()))) - frozenset(vars(nn.Module()))
_CALLED_METHODS = ("__call__", "__getattr__", "__getitem__")
_IDLE_METHODS = ("reset_parameters", "extra_repr", core.LOADER)
_ABSENT = object()


class Unwatchable(Exception):
    """Raised, with the reason, when no check could tell whether a variant still fits a module."""


class Watch:
    """Generates `read`, a function that checks a module for changes and returns its tensors.

    `read([])` gives the tensors that are now in the places of `tensors`, or None if anything else
    has changed. A tensor that has several places is listed once.
    """

    def __init__(self, root: fx.GraphModule) -> None:
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []
        # Whether only torch's own code runs, and each tensor is an attribute of a submodule.
        self.is_plain = True
        self._containers: list[tuple[Any, Any]] = []  # each with a copy
        self._variables: list[tuple[dict[str, Any], str, Any]] = []  # globals, with their values
        self._slots: list[tuple[Any, str, Any]] = []  # those of cells too
        self._source = Source({})
        self._locals: dict[int, tuple[str, Any]] = {}
        self._pending: deque[tuple[str, Any, str, bool]] = deque()
        self._budget = MOST_VALUES

        self._source.add("try:")
        self._follow(self._source.bind(root, "root"), root, "", is_own=True)
        for table in global_hooks():
            self._follow(self._source.bind(table, "hooks"), table, "a global hook")
        while self._pending:
            self._visit(*self._pending.popleft())
        self._source.add(f"    return [{', '.join(self._locals[id(t)][0] for t in self.tensors)}]")
        self._source.add("except (LookupError, AttributeError, ValueError): return None")
        self.read: Callable[[list[Any]], list[Any] | None] = self._source.build()
        self._locals.clear()

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Undo the block's changes to watched values, so that no fake tensor stays among them."""
        try:
            yield
        finally:
            for now, before in self._containers:
                if _identities(now) != _identities(before):
                    now.clear()
                    (now.update if isinstance(now, dict | set) else now.extend)(before)
            for scope, name, value in self._variables:
                if value is _ABSENT:
                    scope.pop(name, None)
                else:
                    scope[name] = value
            for owner, slot, value in self._slots:
                if _slot(owner, slot) is not value:
                    object.__setattr__(owner, slot, None if value is _ABSENT else value)

    def _keep(self, items: Any) -> None:
        self._containers.append((items, dict(items) if isinstance(items, dict) else list(items)))

    def _require(self, condition: str) -> None:
        self._source.add(f"    if not ({condition}): return None")

    def _require_same(self, code: str, value: Any) -> None:
        self._require(f"{code} is {self._source.bind(value, 'same')}")

    def _follow(self, code: str, value: Any, path: str, is_own: bool = False) -> None:
        """Queue `value`, which the expression `code` gives, to be visited.

        `is_own` says that it is an attribute of one of the graph's own modules.
        """
        self._budget -= not is_own
        if self._budget < 0:
            raise Unwatchable(f"its modules can read more than {MOST_VALUES} Python values")
        # The graph's own modules come first, so that their tensors are known by their own names.
        add = self._pending.appendleft if is_own else self._pending.append
        add((code, value, path, is_own))

    def _visit(self, code: str, value: Any, path: str, is_own: bool) -> None:
        if not is_own and isinstance(value, torch.Tensor | nn.Module):
            self.is_plain = False
        if value is None or type(value) is bool or isinstance(value, enum.Enum):
            self._require_same(code, value)
        elif is_constant(value):
            known, equals = self._source.bind(value, "constant"), self._source.bind(_equals)
            self._require(f"{code} is {known} or {equals}({code}, {known})")
        elif id(value) in self._locals:
            self._require(f"{code} is {self._locals[id(value)][0]}")
        else:
            name = f"v{len(self._locals)}"
            self._locals[id(value)] = name, value
            self._source.add(f"    {name} = {code}")
            self._enter(name, value, path, is_own)

    def _enter(self, name: str, value: Any, path: str, is_own: bool) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            self.names.append(path.lstrip("."))
        elif isinstance(value, list | tuple | deque | dict | set | frozenset):
            self._require_same(f"type({name})", type(value))
            self._items(name, value, path)
            if not _is_library(type(value)):
                self._attributes(name, value, path)
        elif isinstance(value, np.ndarray | np.generic):
            self._require_same(f"type({name})", type(value))
            contents = self._source.bind(_contents(value), "contents")
            self._require(f"{self._source.bind(_contents)}({name}) == {contents}")
        elif isinstance(value, types.MethodType):
            self._require_same(f"type({name})", types.MethodType)
            self._parts(name, value, path, "__func__", "__self__")
        else:
            self._require_same(name, value)
            self._object(name, value, path, is_own)

    def _object(self, name: str, value: Any, path: str, is_own: bool) -> None:
        if isinstance(value, nn.Module):
            self._module(name, value, path, is_own)
        elif isinstance(value, type):
            self._class(name, value)
        elif isinstance(value, types.FunctionType):
            self._function(name, value)
        elif isinstance(value, functools.partial):
            self._parts(name, value, path, "func", "args", "keywords")
        elif isinstance(value, property):
            self._parts(name, value, path, "fget")
        elif isinstance(value, staticmethod | classmethod):
            self._parts(name, value, path, "__func__")
        elif isinstance(value, types.BuiltinMethodType):
            self._parts(name, value, path, "__self__")  # such as the list of `results.append`
        elif isinstance(value, types.SimpleNamespace | argparse.Namespace) or not (
            _is_library(type(value))
        ):
            self._attributes(name, value, path)

    def _parts(self, name: str, value: Any, path: str, *parts: str) -> None:
        for part in parts:
            self._follow(f"{name}.{part}", getattr(value, part), f"{path}.{part}")

    def _items(self, name: str, items: Any, path: str) -> None:
        self._keep(items)
        if not items:
            self._require(f"not {name}")
        elif isinstance(items, set | frozenset):
            self._require(f"{name} == {self._source.bind(frozenset(items), 'members')}")
        elif isinstance(items, dict):
            self._require(f"[*{name}] == {self._source.bind([*items], 'keys')}")
            for key, item in items.items():
                code = f"{name}[{self._source.bind(key, 'key')}]"
                self._follow(code, item, f"{path}[{key!r}]")
        else:
            self._require(f"len({name}) == {len(items)}")
            for position, item in enumerate(items):
                self._follow(f"{name}[{position}]", item, f"{path}[{position}]")

    def _attributes(self, name: str, value: Any, path: str) -> None:
        self._follow(f"type({name})", type(value), path)
        if hasattr(value, "__dict__"):
            self._follow(f"{name}.__dict__", vars(value), path)
        for slot in _slots_of(value):
            self._follow_slot(name, value, slot, f"{path}.{slot}")

    def _follow_slot(self, name: str, owner: Any, slot: str, path: str) -> Any:
        self._slots.append((owner, slot, value := _slot(owner, slot)))
        self._follow(f"{self._source.bind(_slot)}({name}, {slot!r})", value, path)
        return value

    def _module(self, name: str, module: nn.Module, path: str, is_own: bool) -> None:
        attributes = vars(module)
        self.is_plain &= not type(module).__module__.startswith("torch.ao.")  # they keep records
        self._keep(attributes)
        self._follow(f"type({name})", type(module), path, is_own)
        self._source.add(f"    {name}_ = {name}.__dict__")
        self._require(f"len({name}_) == {len(attributes)}")
        for key, value in attributes.items():
            code = f"{name}_[{key!r}]"
            if key in core.HOOK_TABLES:
                self._items(code, value, path)
            elif key in _TABLES:
                # A graph finds its submodules by name, but `Sequential` runs them in their order.
                is_ordered = key == core.SUBMODULES and not _only_holds(module)
                self._table(code, value, path, is_own, is_ordered)
            elif key not in _UNREAD and not _is_derived(module, key):
                self._follow(code, value, f"{path}.{key}", is_own)

    def _table(
        self, code: str, table: dict[str, Any], path: str, is_own: bool, is_ordered: bool
    ) -> None:
        self._keep(table)
        if not table:
            self._require(f"not {code}")
        elif is_ordered:
            self._require(f"[*{code}] == {self._source.bind([*table], 'keys')}")
        else:
            self._require(f"len({code}) == {len(table)}")
        for key, value in table.items():
            self._follow(f"{code}[{key!r}]", value, f"{path}.{key}", is_own)

    def _class(self, name: str, kind: type) -> None:
        if issubclass(kind, fx.GraphModule):
            self._follow(f"{name}.forward", kind.forward, "forward")
            return
        if kind is nn.Module or (_is_library(kind) and not issubclass(kind, nn.Module)):
            return
        table = self._source.bind(vars(kind), "members")  # a live view
        self._require(f"len({table}) == {len(vars(kind))}")
        for key, value in vars(kind).items():
            if key in _CALLED_METHODS or not (key.startswith("__") or key in _IDLE_METHODS):
                self._follow(f"{table}[{key!r}]", value, f"{kind.__name__}.{key}")
        for base in kind.__bases__:
            if base is not nn.Module:
                self._follow(self._source.bind(base, "base"), base, base.__name__)

    def _function(self, name: str, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        if scope.get("__name__", "").partition(".")[0] in _LIBRARIES:
            # A decorator such as `torch.no_grad` may stand in front of the user's function.
            if isinstance(inner := getattr(function, "__wrapped__", None), types.FunctionType):
                self._follow(self._source.bind(inner, "wrapped"), inner, code.co_name)
            return
        self.is_plain &= _is_generated(function)
        known = self._source.bind(code, "code")
        self._require(f"{name}.__code__ is {known} or {name}.__code__ == {known}")
        self._parts(name, function, code.co_name, "__defaults__", "__kwdefaults__", "__dict__")
        reached = []
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            holder = self._source.bind(cell, "cell")
            reached.append(self._follow_slot(holder, cell, "cell_contents", variable))
        instructions = [*_instructions(code)]
        # Following calls from one function of an installed package to the next would cover it all.
        is_installed = "-packages" in code.co_filename
        for variable in dict.fromkeys(i.argval for i in instructions if "GLOBAL" in i.opname):
            value = scope.get(variable)
            if not (is_installed and (callable(value) or isinstance(value, types.ModuleType))):
                reached.append(self._global(scope, variable))
        # Of a Python module, such as one that holds settings, only what the function names is read.
        words = dict.fromkeys(i.argval for i in instructions if i.opcode in dis.hasname)
        for value in reached:
            if isinstance(value, types.ModuleType) and not _is_library(value):
                found = [self._global(vars(value), word) for word in words if word in vars(value)]
                reached += [x for x in found if not any(x is known for known in reached)]

    def _global(self, scope: dict[str, Any], variable: str) -> Any:
        table, absent = self._source.bind(scope, "scope"), self._source.bind(_ABSENT, "absent")
        self._variables.append((scope, variable, value := scope.get(variable, _ABSENT)))
        self._follow(f"{table}.get({variable!r}, {absent})", value, variable)
        return value


def global_hooks() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, table) for table in core.GLOBAL_HOOK_TABLES]


def _slots_of(value: Any) -> list[str]:
    members = (member for kind in type(value).__mro__ for member in vars(kind).values())
    slots = [m for m in members if isinstance(m, types.MemberDescriptorType)]
    return [slot.__name__ for slot in slots if not slot.__name__.startswith("__")]


def _slot(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # a slot or a cell that has no value yet
        return _ABSENT


def _identities(items: Any) -> list[int]:
    return [*map(id, [*items, *items.values()] if isinstance(items, dict) else items)]


def _is_library(value: type | types.ModuleType) -> bool:
    name = value.__name__ if isinstance(value, types.ModuleType) else str(value.__module__)
    return name.partition(".")[0] in _LIBRARIES


def _is_generated(function: types.FunctionType) -> bool:
    """Return whether torch generated a function, as a graph's `forward` or an export check."""
    return "__name__" not in function.__globals__ and function.__code__.co_name in ("forward", "_")


def _only_holds(module: nn.Module) -> bool:
    return type(module) is nn.Module or isinstance(module, fx.GraphModule)


def _is_derived(module: nn.Module, key: str) -> bool:
    """Return whether an attribute is torch's own bookkeeping, or is recomputed on each call."""
    if isinstance(module, fx.GraphModule):
        return key in _GRAPH_RECORDS or key in core.EXPORT_RECORDS
    if isinstance(module, nn.RNNBase) and key.startswith(core.RNN_CACHE_PREFIX):
        return True
    # The hooks of `weight_norm`, `spectral_norm` and `prune` write the weight from these.
    sources = {f"{key}_v", f"{key}_orig"}
    tables = vars(module)
    return bool(tables[core.PRE_HOOKS]) and not sources.isdisjoint(tables[core.PARAMETERS])


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _equals(value: Any, constant: Any) -> bool:
    """Compare constants, telling 1 from 1.0 and 0.0 from -0.0, and taking NaN to equal NaN."""
    return type(value) is type(constant) and is_constant(value) and repr(value) == repr(constant)


def _contents(array: Any) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.tobytes()
