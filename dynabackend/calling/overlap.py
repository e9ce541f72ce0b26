"""Runs a mutating graph eagerly when its arguments overlap in a way that tracing did not see.

Dynamo does not guard on that, and a functional graph assumes that a write to one argument
leaves the others alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import sympy
import torch

from dynabackend.calling.failures import plain_parts
from dynabackend.graph.traced import span_of
from dynabackend.importing.signature import expression
from dynabackend.torch_api.core import FakeTensor, is_fake, is_traceable_wrapper_subclass
from dynabackend.torch_api.symbols import PythonPrinter

# Two arguments' positions, their offsets in their storages, and the bytes between their starts.
Overlap = tuple[int, int, int, int, int]
_MOST_PAIRS = 64  # past this, sorting the addresses is quicker


def traced_overlaps(examples: Sequence[Any], mutated: Collection[int]) -> list[Overlap]:
    """Return the overlaps that tracing sees, which are those between views of one storage."""
    positions = [n for n, example in enumerate(examples) if _has_memory(example)]
    if not (mutated and positions) or isinstance(examples[positions[0]], FakeTensor):
        return []
    return [
        overlap
        for overlap in sorted(_overlaps(examples, positions, mutated))
        if examples[overlap[0]].untyped_storage() is examples[overlap[1]].untyped_storage()
    ]


def guard_overlaps(
    compiled: Callable[..., Any],
    eager: Callable[..., Any],
    examples: Sequence[Any],
    mutated: Collection[int],
    is_static: bool,
    allowed: Collection[Overlap],
) -> Callable[..., Any]:
    """Wrap `compiled` so that calls whose arguments overlap otherwise than in tracing run `eager`.

    `mutated` holds the positions of the arguments that the graph may write to, and `allowed`
    the overlaps that tracing saw.
    """
    if not mutated:
        return compiled
    owners = [n for n, x in enumerate(examples) if is_traceable_wrapper_subclass(x)]
    if owners:  # the tensors that subclasses wrap count as further arguments
        count, parts = len(examples), [(n, x) for n in owners for x in _wrapped(examples[n])]
        mutated = {*mutated, *(count + m for m, (n, _) in enumerate(parts) if n in mutated)}
        examples = [*examples, *(x for _, x in parts)]
    positions = [n for n, example in enumerate(examples) if _has_memory(example)]
    if len(positions) < 2 or not any(position in mutated for position in positions):
        return compiled
    traced = set(allowed)
    cleared: list[int] = []

    def call(*args: Any) -> Any:
        nonlocal cleared
        every = (*args, *(x for n in owners for x in _wrapped(args[n]))) if owners else args
        if isinstance(every[positions[0]], FakeTensor):  # DDP's trial run of each part of a graph
            return compiled(*args)
        addresses = [every[position].data_ptr() for position in positions]
        if addresses != cleared:
            if _overlaps(every, positions, mutated) != traced:
                return eager(*args)
            if is_static and not traced:  # then the addresses alone decide
                cleared = addresses
        return compiled(*args)

    return call


def quick_overlap_test(
    examples: Sequence[Any], traced: Sequence[Any], mutated: Collection[int]
) -> str | None:
    """Return the source of a condition on the arguments `a0, a1, ...` that any overlap meets.

    `traced` holds the fake counterparts of `examples`. There is no condition if the examples
    overlap, if there are too many pairs, or if the integer arguments do not give every size.
    """
    positions = [n for n, example in enumerate(examples) if _has_memory(example)]
    if not 0 < len(positions) * len(mutated) <= _MOST_PAIRS or any(map(is_fake, examples)):
        return None
    integers = [(n, expression(x)) for n, x in enumerate(traced) if isinstance(x, torch.SymInt)]
    names = {x: sympy.Symbol(f"a{n}") for n, x in integers if isinstance(x, sympy.Symbol)}
    extents = {}
    for n in positions:
        layout = ([*map(expression, each)] for each in (traced[n].shape, traced[n].stride()))
        extent = sympy.expand(span_of(*layout) * traced[n].itemsize)
        if not extent.free_symbols <= names.keys():
            return None
        extents[n] = PythonPrinter().doprint(extent.xreplace(names))
    terms = [f"not (p{n} := a{n}.data_ptr())" for n in positions]  # it is empty if it has none
    for m, n in itertools.combinations(positions, 2):
        if m in mutated or n in mutated:
            terms.append(f"-({extents[n]}) < p{n} - p{m} < {extents[m]}")
    return None if _overlaps(examples, positions, mutated) else " or ".join(terms)


def _wrapped(x: Any) -> list[torch.Tensor]:
    """Return the tensors that hold a subclass's elements. Jagged ones may share their offsets."""
    return [*itertools.islice(plain_parts([x]), 1 if x.is_nested else None)]


def _has_memory(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or is_traceable_wrapper_subclass(value))
    )


def _extent(tensor: torch.Tensor) -> int:
    """Return the number of bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.nbytes
    return span_of(tensor.shape, tensor.stride()) * tensor.itemsize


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
