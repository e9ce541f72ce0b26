"""Names operators, functions and classes, so that another process can find them."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch

from dynabackend.torch_api.ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from dynabackend.torch_api.saving import TensorBase


class NotStorable(Exception):
    """Something has no form that would mean the same in another process."""


def name_of(target: Any) -> str:
    """Return text of the form `module:path`, from which `find` gives the very same object."""
    for module, path in _places(target):
        try:
            if module in sys.modules and _at(module, path) is target:
                return f"{module}:{path}"
        except AttributeError:
            continue
    raise NotStorable(f"{target!r} cannot be imported by its name")


def find(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        return _at(module, path)
    except (ImportError, AttributeError):
        what = f"torch.{path}" if path.startswith("ops.") else f"{module}.{path}"
        raise LookupError(
            f"dynabackend: a stored graph calls {what}, which this process does not have. "
            "Import the module that defines it first."
        ) from None


def _at(module: str, path: str) -> Any:
    if path.startswith("ops.dynabackend."):
        module = "dynabackend.ops"
    found = importlib.import_module(module)  # which registers the operator, if it is one
    return attrgetter(path)(torch if path.startswith("ops.") else found)


def _places(target: Any) -> Iterator[tuple[str, str]]:
    if isinstance(target, OpOverload | OpOverloadPacket):
        yield "torch", f"ops.{target}"
    elif isinstance(target, HigherOrderOperator):
        yield type(target).__module__, f"ops.higher_order.{target.name()}"
    elif name := getattr(target, "__name__", None):
        if getattr(target, "__objclass__", None) is TensorBase:
            yield "torch", f"Tensor.{name}"
        module = getattr(target, "__module__", None) or "torch"
        yield from ((module, name), (module, getattr(target, "__qualname__", name)))
