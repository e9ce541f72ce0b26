"""What a graph reads besides its arguments: its module's tensors and settings, and torch's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from dynabackend.runtime.source import Source
from dynabackend.standalone.examples import is_constant

_TABLES = ("_parameters", "_buffers", "__dict__")


class State:
    """`read([])` gives the current values, or None once the module's structure has changed."""

    def __init__(self, root: fx.GraphModule) -> None:
        self._root = root
        self._slots: list[tuple[nn.Module, str, str]] = []
        self.names: list[str] = []
        source, values = Source({}), []
        source.add("try:")
        for path, module in root.named_modules():
            owner = source.bind(module, "module")
            for name, child in module._modules.items():
                same = f"{owner}._modules[{name!r}] is {source.bind(child, 'module')}"
                source.add(f"    if not {same}: return None")
            for table, name in _slots_of(module):
                self._slots.append((module, table, name))
                self.names.append(f"{path}.{name}".lstrip("."))
                values.append(f"{owner}.{table}[{name!r}]")
        self.names.append("the default dtype and autocast")
        source.add(f"    return [{', '.join([*values, source.call(_torch_settings)])}]")
        source.add("except KeyError: return None")
        self.read = source.build()

    def replica(self, values: Sequence[Any]) -> fx.GraphModule:
        """A shallow copy of the module that holds `values`. The user's own is never touched."""
        copies = {module: object.__new__(type(module)) for module in self._root.modules()}
        for module, copy in copies.items():
            vars(copy).update(
                vars(module),
                _parameters=dict(module._parameters),
                _buffers=dict(module._buffers),
                _modules={name: copies.get(child) for name, child in module._modules.items()},  # type: ignore[arg-type]
            )
        for (module, table, name), value in zip(self._slots, values[:-1], strict=True):
            getattr(copies[module], table)[name] = value
        return copies[self._root]  # type: ignore[return-value]


def _slots_of(module: nn.Module) -> Iterator[tuple[str, str]]:
    # A graph has its settings built in, but a module that it calls reads them as it runs.
    has_settings = not isinstance(module, fx.GraphModule) and type(module) is not nn.Module
    for table in _TABLES:
        for name, value in getattr(module, table).items():
            is_setting = has_settings and not name.startswith("_") and is_constant(value)
            if table != "__dict__" or isinstance(value, torch.Tensor) or is_setting:
                yield table, name


def _torch_settings() -> tuple[Any, ...]:
    if not torch._C._is_any_autocast_enabled():
        return (torch.get_default_dtype(),)
    casts = (torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda"))
    return (torch.get_default_dtype(), *casts)
