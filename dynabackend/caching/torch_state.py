"""The Python code and the options of torch as this process has them, after any patching.

Tracing may reach any of torch's functions, and nothing tells which. So a stored trace has a digest
of each of torch's modules, and serves only a process whose modules are the same. Code from
elsewhere may read anything. While torch holds some, no trace is stored or loaded.
"""

from __future__ import annotations

import functools
import gc
import hashlib
import linecache
import logging
import marshal
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from itertools import chain
from operator import attrgetter
from typing import Any

import torch

from dynabackend.caching.descriptions import COLLECTIONS, Foreign, describe
from dynabackend.caching.names import NotStorable
from dynabackend.torch_api import modules, registrations, settings
from dynabackend.torch_api.registrations import dict_version

log = logging.getLogger(__name__)

Digests = dict[str, bytes]  # by module

# Programs patch these most, and may do so with torch's own decorators.
_FRONT = ("torch", "torch.functional", "torch.nn.functional")
_FRONT_DEPTH = 3
_MARSHALLED = {type(None), bool, int, float, str}
_DESCRIPTORS = {property, classmethod, functools.partialmethod}
_changeable_parts = attrgetter("__code__", "__defaults__", "__kwdefaults__")


def current() -> Digests:
    """Return a digest of each module that is loaded, or raise `NotStorable`."""
    if op := registrations.overridden_op():
        raise NotStorable(f"a rule of the user's is registered for {op}")
    _refuse_foreign_kernels()
    configurations, watched = _loaded(len(sys.modules))
    for name, module in watched.items():
        if name not in _seen or _seen[name].watch.has_changed():
            _seen[name] = _Module(name, module)
    digests = {name: _seen[name].digest for name in watched}
    return digests | {name: _options_digest(name, x) for name, x in configurations.items()}


def agree(first: Digests, second: Digests) -> bool:
    """A module that one process has not imported yet cannot have been patched there."""
    if other := [name for name in first.keys() & second.keys() if first[name] != second[name]]:
        log.info("a cached trace was made with other code or options in %s", ", ".join(other))
    return not other


def is_in_a_table(op: Any) -> bool:
    """Return whether one of torch's tables, such as that of decompositions, has a rule for `op`."""
    return any(op in table for module in _seen.values() for table in module.op_tables)


@functools.lru_cache(1)
def _loaded(module_count: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return torch's `config` modules, and the others that are watched."""
    configurations, others = {}, {}
    for name, module in list(sys.modules.items()):
        if name.startswith(("torch", "math", "operator")) and module is not None:
            if settings.is_configuration(module) and name.startswith("torch."):
                configurations[name] = module
            elif modules.is_watched(name):
                others[name] = module
    return configurations, others


class _Watch:
    """Tells at little cost whether any of some dictionaries or functions has been changed."""

    def __init__(self, tables: list[Any], functions: Iterable[Any] = ()) -> None:
        self._tables = tables
        self._functions = [x for x in functions if type(x) is types.FunctionType]
        self._state = self._look()

    def _look(self) -> list[Any]:
        return [*map(dict_version, self._tables), *map(_changeable_parts, self._functions)]

    def has_changed(self) -> bool:
        return self._look() != self._state


class _Module:
    """What a module, its classes and its tables of ops held when they were described."""

    def __init__(self, name: str, module: Any) -> None:
        scope = vars(module)
        classes = _classes(name, scope)
        self.op_tables = [*_op_tables(scope.values())]
        depth = _FRONT_DEPTH if name in _FRONT else 0
        scopes = [scope, *gc.get_referents(*map(vars, classes))]  # `vars` gives only proxies
        functions = chain(*map(dict.values, scopes)) if depth else ()
        empty = [x for x in scope.values() if type(x) is dict and not x]  # they may become tables
        self.watch = _Watch([*scopes, *self.op_tables, *empty], functions)
        texts = _members(module, scope, modules.has_options(name), depth)
        for each in classes:
            texts += _members(module, vars(each), False, depth, None if depth else each)
        self.digest = _digest(texts)
        for table in self.op_tables:
            unknown = [(op, x) for op, x in list(table.items()) if id(x) not in _described]
            _refuse_foreign(x for op, x in unknown if registrations.is_torchs(op))


_seen: dict[str, _Module] = {}
_described: dict[int, tuple[str, Any]] = {}  # by identity, each text with what it describes


def _classes(module: str, scope: Mapping[str, Any]) -> list[type]:
    """Leave out the classes that are mere records."""
    if modules.has_idle_classes(module):
        return [torch.Tensor] if module == "torch" else []
    classes = [x for x in scope.values() if issubclass(type(x), type) and x.__module__ == module]
    return [x for x in classes if not (is_dataclass(x) or issubclass(x, (tuple, Enum, Exception)))]


def _op_tables(values: Iterable[Any], depth: int = 1) -> Iterator[Mapping[Any, Any]]:
    for table in [x for x in values if issubclass(type(x), dict) and x]:
        key, value = next(iter(table.items()))
        if registrations.namespace_of(key) and callable(value):
            yield table
        elif depth and type(value) is dict:
            yield from _op_tables(table.values(), depth - 1)


def _members(
    module: Any, scope: Mapping[str, Any], has_options: bool, depth: int, owner: type | None = None
) -> list[Any]:
    texts: list[Any] = []
    for name, value in list(scope.items()):
        # A private variable for a class is filled at its first use, to avoid a cycle of imports.
        if name[0] == "_" and (_is_torchs_class(value) or modules.is_dynamos_name(name)):
            continue
        if not depth and (known := _described.get(id(value))):
            texts += name, known[0]
            continue
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            if value.__name__.rpartition(".")[2] != name:  # a submodule appears once it is imported
                texts += name, value.__name__
        elif (
            callable(value)
            or kind in _DESCRIPTORS
            or (has_options and kind not in COLLECTIONS and not name.startswith("__"))
        ):
            try:
                texts += name, (text := describe(value, depth))
                if not depth and callable(value):
                    _described[id(value)] = text, value
            except Foreign as error:
                if not (_imports(module, error.package) or _is_added(name, owner, module)):
                    raise NotStorable(f"{name} in {module.__name__} is {error}") from None
    return texts


def _is_torchs_class(value: Any) -> bool:
    return type(value) is type and value.__module__.startswith("torch.")


def _source(module: Any) -> str:
    return "".join(linecache.getlines(getattr(module, "__file__", "")))


def _imports(module: Any, package: str | None) -> bool:
    """Return whether the module's own source takes names from `package`."""
    return bool(package and re.search(rf"from {re.escape(package)}\b\S* import", _source(module)))


def _is_added(name: str, owner: type | None, module: Any) -> bool:
    """Return whether a method is a library's addition to a class, which torch never calls."""
    if owner is None or name.startswith("__") or any(hasattr(x, name) for x in owner.__bases__):
        return False
    return bool(source := _source(module)) and name not in source


_ops_watch: list[_Watch] = []


def _refuse_foreign(rules: Iterable[Any]) -> None:
    for rule in rules:
        try:
            if id(rule) not in _described and callable(rule):
                _described[id(rule)] = describe(rule), rule
        except Foreign as error:
            if error.package != "dynabackend":  # every key covers our own source
                raise NotStorable(f"a rule for one of torch's ops is {error}") from None


def _refuse_foreign_kernels() -> None:
    """Look at the rules that ops have for Python's dispatcher."""
    if _ops_watch and not _ops_watch[0].has_changed():
        return
    ops, holders = registrations.torchs_ops()
    try:
        tables = [*chain.from_iterable(map(registrations.rule_tables_of, ops))]
    except AttributeError:
        raise NotStorable("an op in torch.ops has been replaced") from None
    watch = _Watch(holders + tables)
    _refuse_foreign([*chain.from_iterable(map(dict.values, filter(None, tables)))])
    _ops_watch[:] = [watch]


def _options_digest(name: str, module: Any) -> bytes:
    found = []
    for option, value in settings.configuration(module):
        try:
            found.append(value if type(value) in _MARSHALLED else describe(value))
        except Foreign as error:
            if not modules.has_idle_callbacks(name):
                raise NotStorable(f"{name}.{option} holds {error}") from None
    return _digest(found)


def _digest(plain: list[Any]) -> bytes:
    return hashlib.sha256(marshal.dumps(plain, 2)).digest()[:16]  # later versions note identities
