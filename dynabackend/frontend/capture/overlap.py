"""Runs a mutating graph eagerly when its arguments overlap in a way that tracing did not see.

Dynamo does not guard on that, and a functional graph assumes that a write to one argument
leaves the others alone.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from dynabackend.torch_api.core import FakeTensor, is_traceable_wrapper_subclass

# Two arguments' positions, their offsets in their storages, and the bytes between their starts.
Overlap = tuple[int, int, int, int, int]


def guard_overlaps(
    compiled: Callable[..., Any],
    eager: Callable[..., Any],
    examples: Sequence[Any],
    mutated: Collection[int],
    is_static: bool,
) -> Callable[..., Any]:
    """`mutated` holds the positions of the arguments that the graph may write to."""
    positions = [n for n, example in enumerate(examples) if _has_memory(example)]
    if len(positions) < 2 or not any(position in mutated for position in positions):
        return compiled
    traced = set()
    if not isinstance(examples[positions[0]], FakeTensor):
        # Tracing sees only those between views of one storage.
        traced = {
            overlap
            for overlap in _overlaps(examples, positions, mutated)
            if examples[overlap[0]].untyped_storage() is examples[overlap[1]].untyped_storage()
        }
    cleared: list[int] = []

    def call(*args: Any) -> Any:
        nonlocal cleared
        if isinstance(args[positions[0]], FakeTensor):  # DDP's trial run of each part of a graph
            return compiled(*args)
        addresses = [args[position].data_ptr() for position in positions]
        if addresses != cleared:
            if _overlaps(args, positions, mutated) != traced:
                return eager(*args)
            if is_static and not traced:  # then the addresses alone decide
                cleared = addresses
        return compiled(*args)

    return call


def _has_memory(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or is_traceable_wrapper_subclass(value))
    )


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _overlaps(
    args: Sequence[Any], positions: Sequence[int], mutated: Collection[int]
) -> set[Overlap]:
    found = set()
    reaching: list[tuple[int, int, int]] = []
    for start, position in sorted([(args[n].data_ptr(), n) for n in positions]):
        stop = start + _extent(args[position])
        if start and stop > start:
            reaching = [span for span in reaching if span[1] > start]
            for other_start, _, other in reaching:
                if position in mutated or other in mutated:
                    offsets = args[other].storage_offset(), args[position].storage_offset()
                    found.add((other, position, *offsets, start - other_start))
            reaching.append((start, stop, position))
    return found
