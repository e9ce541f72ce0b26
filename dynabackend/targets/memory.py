"""Allocates and lays out the tensors of generated programs."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from dynabackend.graph.traced import span_of
from dynabackend.graph.values import Tensor
from dynabackend.torch_api.core import empty_on_cpu, is_zero_tensor
from dynabackend_codegen.ir.sizes import Size, normal

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

HUGE_PAGE_BYTES = 2 << 20
# From here on, faulting a fresh buffer in by small pages costs more than filling it.
LARGE_BUFFER_BYTES = 2 * HUGE_PAGE_BYTES

_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None
if _madvise:
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def large_empty_on_cpu(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """Allocate a dense tensor, and ask the system to back it with huge pages if it is large."""
    tensor = empty_on_cpu(shape, strides, dtype)
    if _madvise and tensor.nbytes >= LARGE_BUFFER_BYTES:
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        _madvise(start, tensor.nbytes - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return tensor


def empty_like(tensor: Tensor) -> torch.Tensor:
    """Allocate memory for a graph's tensor of static size."""
    if tensor.device.type == "cpu":
        return large_empty_on_cpu(tensor.shape, tensor.strides, tensor.dtype)
    return torch.empty_strided(
        tensor.shape, tensor.strides, dtype=tensor.dtype, device=tensor.device
    )


def view(
    base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
) -> torch.Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def span(tensor: torch.Tensor) -> torch.Tensor:
    """Return a 1-D view of the memory from a tensor's first element to its last."""
    length = span_of(tensor.shape, tensor.stride()) if tensor.numel() else 0
    return tensor.as_strided((length,), (1,))


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of a tensor with the same strides, even if they leave gaps or overlap."""
    return span(tensor).clone().as_strided(tensor.shape, tensor.stride())


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Return a copy of a tensor with the given strides, which may leave gaps or be 0."""
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


def conform(
    tensor: torch.Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    origin: str,
) -> torch.Tensor:
    """Return `tensor`, or a copy of it, in plain memory with the strides that kernels expect.

    Meta kernels can be wrong, and a gradient can be a lazy negation or a zero without memory.
    """
    if tensor.shape != shape or tensor.dtype != dtype:
        raise RuntimeError(
            f"{origin} gave a {tensor.dtype} tensor of shape {tuple(tensor.shape)}, but tracing "
            f"promised {dtype} and {shape}. If it is a custom op, check its fake implementation."
        )
    if tensor.device.type != device.type or _has_no_memory(tensor):
        raise RuntimeError(
            f"{origin} gave a {type(tensor).__name__} on {tensor.device}, but tracing promised "
            f"an ordinary tensor on {device}. If it is a custom op, check its fake implementation."
        )
    is_laid_out = all(
        size == 1 or actual == wanted
        for size, actual, wanted in zip(shape, tensor.stride(), strides, strict=True)
    )
    if tensor.numel() == 0 or (is_laid_out and not (tensor.is_neg() or is_zero_tensor(tensor))):
        return tensor
    return with_strides(tensor, strides)


def _has_no_memory(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def size_in_bytes(tensor: Tensor) -> Size:
    return normal(tensor.type.numel * tensor.dtype.itemsize)


@dataclass
class Slot:
    """Describes a part of the scratch buffer, shared by temporaries with disjoint lifetimes."""

    tensors: list[Tensor] = field(default_factory=list)
    estimated_bytes: int = 0
    busy_until: int = -1


def assign_slots(lives: dict[Tensor, tuple[int, int]]) -> list[Slot]:
    """Pack temporaries into slots, so that those with disjoint lifetimes share memory.

    `lives` gives each temporary's first and last step, in the order of their first steps.
    """
    slots: list[Slot] = []
    for tensor, (first, last) in lives.items():
        need = tensor.estimated_numel * tensor.dtype.itemsize
        free = [slot for slot in slots if slot.busy_until < first]
        # The tightest fit, or failing that the slot that has to grow least.
        slot = min(
            free,
            key=lambda s: (s.estimated_bytes < need, abs(s.estimated_bytes - need)),
            default=None,
        )
        if slot is None:
            slots.append(slot := Slot())
        slot.tensors.append(tensor)
        slot.estimated_bytes = max(slot.estimated_bytes, need)
        slot.busy_until = last
    return slots
