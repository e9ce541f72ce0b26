"""Tracks the module state that a graph reads, and traces the graph on fakes of its tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from dynabackend.standalone.calling import Convention
from dynabackend.standalone.watching import Unwatchable, Watch, global_hooks
from dynabackend.torch_api import core
from dynabackend.torch_api.core import is_any_autocast_enabled, tree_map_only


class State:
    """Records the modules' Python values at one time. Their tensors are read anew on each call."""

    def __init__(self, root: fx.GraphModule) -> None:
        watch = Watch(root)
        self._root = root
        self._is_plain = watch.is_plain
        self.modules = list(root.modules())
        self.names = watch.names
        self.read = watch.read

    def fits(self) -> bool:
        """Return whether the modules still match this record, so that a variant may be traced."""
        tensors = self.read([])
        if tensors is None or len(set(map(id, tensors))) < len(tensors):
            return False
        return all(isinstance(tensor, torch.Tensor) for tensor in tensors)

    def call(self, convention: Convention, leaves: Sequence[Any]) -> Any:
        """Run the graph with the last leaves for its tensors. The modules stay as they were."""
        tensors = self.read([])
        if tensors is None:
            raise Unwatchable("its modules changed while it was traced")
        values = convention.unflatten(leaves)
        swap = _Swap(tensors, leaves[len(leaves) - len(tensors) :])
        if self._is_plain:
            return convention.interpret(self._replica(swap.stand_in), values)
        # The user's code may know a module by its identity or hold it, so a copy will not do.
        with Watch(self._root).undoing(), swap:
            result = convention.call(self._root, values)
            after = self.read([])
        if after is None or not all(map(operator.is_, after, tensors)):
            raise Unwatchable("a module or a hook changes Python values as it runs")
        return tree_map_only(torch.Tensor, swap.stand_in, result)

    def _replica(self, stand_in: Callable[[Any], Any]) -> fx.GraphModule:
        copies = {module: shallow_copy(module) for module in self.modules}
        for copy in copies.values():
            attributes = vars(copy)
            attributes |= {name: stand_in(value) for name, value in attributes.items()}
            for table in (core.PARAMETERS, core.BUFFERS):
                attributes[table] = {name: stand_in(x) for name, x in attributes[table].items()}
            children = attributes[core.SUBMODULES]
            attributes[core.SUBMODULES] = {name: copies.get(x) for name, x in children.items()}
        return copies[self._root]


def shallow_copy(module: nn.Module) -> Any:
    copy = object.__new__(type(module))
    vars(copy).update(vars(module) | {core.COMPILED_CALL: None})  # it would call the original
    return copy


def outline(root: nn.Module) -> list[Any]:
    """Return a summary of which code a call runs: the modules, their modes and their hooks."""
    tables: list[Any] = [[*table] for table in global_hooks()]
    return tables + [
        (m, type(m), m.forward, m.training, *(key for t in core.HOOK_TABLES for key in vars(m)[t]))
        for m in root.modules()
    ]


def torch_settings() -> tuple[Any, ...]:
    if not is_any_autocast_enabled():
        return (torch.get_default_dtype(),)
    casts = (torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda"))
    return (torch.get_default_dtype(), *casts)


class _Swap(TorchFunctionMode):
    """Replaces each module tensor that an op is given by its stand-in."""

    def __init__(self, tensors: Sequence[Any], stand_ins: Sequence[Any]) -> None:
        super().__init__()
        self._stand_ins = dict(zip(map(id, tensors), stand_ins, strict=True))
        self._originals = dict(zip(map(id, stand_ins), tensors, strict=True))

    def stand_in(self, value: Any) -> Any:
        return self._stand_ins.get(id(value), value)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, named = tree_map_only(torch.Tensor, self.stand_in, (args, kwargs or {}))
        result = func(*args, **named)
        # An in-place op returns its operand, so `self.count += 1` leaves the attribute as it is.
        return self._originals.get(id(result), result)
