"""Texts that tell one of torch's functions or objects from what a program may put in its place."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from dynabackend.torch_api.registrations import namespace_of

_PLAIN = {type(None), bool, int, float, str, torch.dtype, torch.device}
COLLECTIONS = {list, tuple, set, frozenset, dict}
_TORCHS_IMPORTS = "torchgen pybind11_builtins sympy numpy typing_extensions optree tqdm triton"
_KNOWN_PACKAGES = {"torch", *_TORCHS_IMPORTS.split(), *sys.stdlib_module_names}

_HELD: dict[type, Callable[[Any], list[Any]]] = {  # by each kind of wrapper
    staticmethod: lambda x: [x.__func__],
    classmethod: lambda x: [x.__func__],
    types.MethodType: lambda x: [x.__func__, type(x.__self__)],
    property: lambda x: [x.fget],
    functools.partial: lambda x: [x.func, x.args, x.keywords],
    functools.partialmethod: lambda x: [x.func, x.args, x.keywords],
    type(functools.cache(id)): lambda x: [x.__wrapped__],
}


class Foreign(Exception):
    """It comes from outside torch and Python, so that it may do anything."""

    def __init__(self, what: str, package: str | None = None) -> None:
        super().__init__(what)
        self.package = package


def describe(value: Any, depth: int = 0) -> str:
    """Look `depth` levels into the closures and the defaults of functions."""
    kind = type(value)
    if kind is types.FunctionType:
        return _function(value, depth)
    if kind in _PLAIN:
        return repr(value)
    if kind is types.BuiltinFunctionType:
        return _known(value.__module__ or "builtins", value.__name__)
    if kind is types.MethodDescriptorType:
        return value.__name__
    if issubclass(kind, type):
        return _known(value.__module__, value.__name__)
    if kind in _HELD:
        return describe(_HELD[kind](value), depth)
    if kind in COLLECTIONS:
        items = [describe(x, depth) for x in (value.items() if kind is dict else value)]
        return ",".join(items if kind in (list, tuple) else sorted(items))
    if namespace_of(value):
        return str(value)
    if issubclass(kind, torch.autocast):  # it may decorate a function
        return describe([x for name, x in vars(value).items() if not name.startswith("prev")])
    is_mock = kind.__module__ == "unittest.mock"
    if is_mock or issubclass(kind, (types.SimpleNamespace, torch.nn.Module, torch.Tensor)):
        raise Foreign(f"a {kind.__name__}")
    return _known(kind.__module__, kind.__name__)


_known_files: dict[str, str] = {}  # the module of each one that has been met


def _function(function: types.FunctionType, depth: int) -> str:
    code = function.__code__
    if (module := _known_files.get(code.co_filename)) is None:
        # A function can copy another's name, but not its globals.
        module = function.__globals__.get("__name__", "")
        if code.co_filename == function.__globals__.get("__file__"):
            _known_files[code.co_filename] = module = _known(module, "")
        elif code.co_qualname.startswith("__create_fn__") or module.startswith("namedtuple_"):
            return code.co_name  # a method that Python has generated
        elif not code.co_filename.startswith("<frozen"):
            raise Foreign(f"{code.co_name} of {code.co_filename}")
    text = f"{module}{code.co_firstlineno}"
    if depth:
        cells = map(_content, function.__closure__ or ())
        held = [function.__defaults__, function.__kwdefaults__, *cells]
        return text + describe(held, depth - 1) if any(x is not None for x in held) else text
    if function.__closure__ and (wrapped := getattr(function, "__wrapped__", None)):
        return text + describe(wrapped)
    return text


def _content(cell: types.CellType) -> Any:
    try:
        value = cell.cell_contents
    except ValueError:
        return None
    return None if type(value) in (list, dict, set) else value  # a cache or a record


def _known(module: str, name: object) -> str:
    if (package := module.partition(".")[0]) not in _KNOWN_PACKAGES:
        raise Foreign(f"code from {module}", package)
    return f"{module}.{name}"
