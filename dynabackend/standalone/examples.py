"""Makes the fake inputs on which a variant is traced, and so decides which calls it serves."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from dynabackend.importing.signature import is_plain
from dynabackend.torch_api.core import FakeTensorMode, TreeSpec
from dynabackend.torch_api.dynamo import LocalSource

_IMMUTABLE = (
    *(type(None), type(...), int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def is_constant(value: Any) -> bool:
    """Return whether a value is immutable and not symbolic, so that a variant can embed it."""
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    return (
        all(map(is_constant, value)) if isinstance(value, tuple) else isinstance(value, _IMMUTABLE)
    )


def is_supported(value: Any) -> bool:
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return is_plain(value)
    return is_constant(value) or isinstance(value, TreeSpec)


def kind_of(value: Any) -> Any:
    """Return the properties of an argument that even a variant with symbolic sizes fixes."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.ndim
    return int if type(value) is int else (type(value), value)


class Examples:
    """Holds a fake for each leaf, with symbolic sizes or values at the positions `symbolic`."""

    def __init__(self, leaves: Sequence[Any], symbolic: Collection[int], offsets: bool) -> None:
        self.shape_env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.shape_env)
        self.has_offsets = offsets  # otherwise the graph cannot tell where its tensors start
        self.values = [self._fake(leaf, n in symbolic) for n, leaf in enumerate(leaves)]
        # The positions of the compiled function's inputs. The other leaves are built into it.
        self.passed = [
            position
            for position, value in enumerate(self.values)
            if isinstance(value, torch.Tensor | torch.SymInt)
        ]
        # Tracing may change a tensor's layout in place.
        self.layouts = {
            position: (tuple(value.shape), value.stride(), value.storage_offset())
            for position, value in enumerate(self.values)
            if isinstance(value, torch.Tensor)
        }

    def _fake(self, leaf: Any, is_symbolic: bool) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return self._symbol(leaf, is_size=False) if is_symbolic and type(leaf) is int else leaf
        shape, strides, offset = leaf.shape, leaf.stride(), leaf.storage_offset()
        if is_symbolic:
            shape, strides = self._symbolic_layout(leaf)
        with self.mode:
            fake = torch.empty_strided(shape, strides, dtype=leaf.dtype, device=leaf.device)
            if self.has_offsets and offset:
                length = offset + 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
                storage = fake.new_empty(length if leaf.numel() else offset)
                fake = storage.as_strided(shape, strides, offset).detach()
        return fake

    def _symbolic_layout(self, tensor: torch.Tensor) -> tuple[Any, Any]:
        """Return a symbolic shape and strides, in which a dense tensor's strides are products."""
        shape = [self._symbol(size, is_size=True) for size in tensor.shape]
        strides: list[Any] = list(tensor.stride())
        spans: dict[int, Any] = {}
        for dim in sorted(range(tensor.ndim), key=lambda d: (strides[d], tensor.shape[d] > 1, -d)):
            step = tensor.stride(dim)
            strides[dim] = spans[step] if step in spans else self._symbol(step, is_size=True)
            if step and tensor.size(dim) > 1:
                spans[step * tensor.size(dim)] = strides[dim] * shape[dim]
        return shape, strides

    def _symbol(self, value: int, is_size: bool) -> Any:
        if is_size and value < 2:
            return value
        env = self.shape_env
        create = env.create_symbol if is_size else env.create_unspecified_symbol
        source = LocalSource(f"integer{len(env.var_to_range)}")
        return env.create_symintnode(create(value, source, DimDynamic.DYNAMIC), hint=value)
