"""Repeats a forward call whose caller has since changed an input that eager does not save.

The old values are gone, but all that derivatives need of them is in what the compiled graph saved.
So the call is repeated on the new values, and each result that the graph saved is overwritten with
the saved one. Results are matched by how they were computed. Whatever still stems from the new
values is stale, and a derivative that reads it raises.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from dynabackend.graph.graph import leaves, map_leaves, may_alias
from dynabackend.importing.signature import is_plain
from dynabackend.torch_api import core
from dynabackend.torch_api.ops import OpOverload, is_mutating, schema_of

aten = torch.ops.aten

REASON = "an input was modified in place after the call, and the graph saved nothing in its place"

Layout = tuple[tuple[int, ...], tuple[int, ...], int]


class _Contents(NamedTuple):
    """What a storage holds."""

    name: int  # equal for equal computations
    layout: Layout  # of the result that filled it
    is_stale: bool


class Recovery(core.TorchDispatchMode):
    """While it is active, it names each result, and puts saved values in place of stale ones."""

    def __init__(self, changed: Sequence[Tensor]) -> None:
        """`changed` holds the inputs that may have changed. Each has a storage of its own."""
        super().__init__()
        self._names: dict[Hashable, int] = {}
        self._contents: dict[Hashable, _Contents] = {}  # by storage
        self._saved: dict[int, Tensor] = {}
        self._originals: dict[int, int] = {}  # of copies
        self._changed = changed
        for tensor in changed:
            self._fill(tensor, object(), is_stale=True)

    def learn(self, computed: Sequence[Any], saved: Sequence[Any]) -> None:
        """Take the tensors that the forward graph computes now, and those that it saved."""
        tensors = ([x for x in each if isinstance(x, Tensor)] for each in (computed, saved))
        for now, then in zip(*tensors, strict=True):
            (name, layout, is_stale), value = self._found(now), then.detach()
            if _layout(now) != layout:  # it is a view, which must show all of the result
                if now.nbytes != now.untyped_storage().nbytes() or not core.is_dense(now):
                    continue
                value = torch.empty_like(now).copy_(value).as_strided(*layout)
            if is_stale:
                self._saved[name] = self._saved[self._originals.get(name, name)] = value
        for tensor in self._changed:
            self._restore(tensor)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Be active, with the decompositions of tracing, and note what autograd saves."""

        def unpack(packed: tuple[Tensor, bool]) -> Tensor:
            if packed[1]:
                raise RuntimeError(f"dynabackend cannot differentiate this graph twice: {REASON}")
            return packed[0]

        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: (tensor.detach(), self._is_stale(tensor)), unpack
        )
        with core.enable_python_dispatcher(), hooks, self:
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = schema_of(op).name.rstrip("_")
        key = (name, repr(map_leaves(self._described, (args, kwargs))))
        reads = not (name.endswith("_like") or "::new_" in name)
        is_stale = reads and any(map(self._is_stale, leaves((args, kwargs))))
        result = op(*args, **kwargs)
        if is_mutating(op):
            for argument, value in zip(schema_of(op).arguments, args, strict=False):
                is_written = argument.alias_info is not None and argument.alias_info.is_write
                for tensor in leaves(value) if is_written else ():
                    is_whole = tensor.nbytes == tensor.untyped_storage().nbytes()
                    self._fill(tensor, (key, 0) if is_whole else object(), is_stale)
            for tensor in leaves(kwargs.get("out", ())):
                self._fill(tensor, object(), is_stale or self._is_stale(tensor))
        elif op is aten.clone.default and _layout(args[0]) == self._found(args[0]).layout:
            source = self._found(args[0])
            is_same = _layout(result) == source.layout
            self._fill(result, (key, 0), is_stale, source.name if is_same else None)
            self._originals[self._found(result).name] = source.name
        elif not may_alias(op):
            for number, value in enumerate(leaves(result)):
                if isinstance(value, Tensor):
                    self._fill(value, (key, number), is_stale)
                elif is_stale and value is not None:
                    raise RuntimeError(REASON)  # a Python number cannot be followed
        return result

    def _fill(self, tensor: Tensor, key: Hashable, is_stale: bool, name: int | None = None) -> None:
        name = self._names.setdefault(key, len(self._names)) if name is None else name
        self._contents[core.storage_of(tensor)] = _Contents(name, _layout(tensor), is_stale)
        self._restore(tensor)

    def _restore(self, tensor: Tensor) -> None:
        found = self._contents[core.storage_of(tensor)]
        saved = self._saved.get(found.name) if found.is_stale else None
        if saved is not None and (saved.shape, saved.dtype) == (tensor.shape, tensor.dtype):
            tensor.data.copy_(saved)
            self._contents[core.storage_of(tensor)] = found._replace(is_stale=False)

    def _found(self, tensor: Tensor) -> _Contents:
        if core.storage_of(tensor) not in self._contents:
            self._fill(tensor, object(), is_stale=False)
        return self._contents[core.storage_of(tensor)]

    def _described(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return self._found(value).name, _layout(value), value.dtype

    def _is_stale(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self._found(value).is_stale


def can_follow(forward: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Return whether a graph takes the call's own inputs, and does nothing but compute."""
    targets = [node.target for node in forward.graph.nodes if node.op == "call_function"]
    return (
        len(forward.graph.find_nodes(op="placeholder")) == len(inputs)
        and all(is_plain(x) for x in inputs if isinstance(x, Tensor))
        and all(isinstance(op, OpOverload) or not hasattr(op, "namespace") for op in targets)
    )


def _layout(tensor: Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
