"""Hands out again the memory of large results that the user has dropped.

The C library returns such blocks to the system, so each call would fault every page of its results
in anew, which takes longer than most kernels do. Blocks that are idle are let go before any new one
is allocated, so keeping them never raises the peak of what our own programs hold.
"""

from __future__ import annotations

import math
import os
import sys
import threading
from collections.abc import Sequence

import torch

from dynabackend.runtime import memory

SMALLEST_BYTES = 512 << 10
MOST_BYTES = 256 << 20
MOST_BLOCKS = 32


class _Block:
    def __init__(self, count: int, dtype: torch.dtype) -> None:
        self.key = _key(count, dtype)
        self.tensor = memory.large_empty_on_cpu((count,), (1,), dtype)
        self.nbytes = self.tensor.nbytes
        self._storage = self.tensor.untyped_storage()
        self._idle_holders = self._holders()
        self._address = self.tensor.data_ptr()

    def _holders(self) -> tuple[int, int]:
        """Tensors hold the storage in C++; `untyped_storage()` hands out our own Python object."""
        return torch._C._storage_Use_Count(self._storage._cdata), sys.getrefcount(self._storage)

    def is_idle(self) -> bool:
        return self._holders() == self._idle_holders

    def is_intact(self) -> bool:
        """Its last user may have resized it, moved it to shared memory or lent it to numpy."""
        storage = self._storage
        is_unmoved = storage.nbytes() == self.nbytes and storage.data_ptr() == self._address
        return is_unmoved and storage.resizable() and not storage.is_shared()


_blocks: list[_Block] = []  # the most recently used last
_lock = threading.Lock()


def _key(count: int, dtype: torch.dtype) -> tuple[int, torch.dtype, bool]:
    return count, dtype, torch.is_inference_mode_enabled()


def recycled_empty_on_cpu(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """An ordinary dense tensor, whose storage nothing else of the user's refers to."""
    count = math.prod(shape)
    if count * dtype.itemsize < SMALLEST_BYTES:
        return memory.empty_on_cpu(shape, strides, dtype)
    key = _key(count, dtype)
    with _lock:
        for block in reversed(_blocks):
            if block.key == key and block.is_idle() and block.is_intact():
                _blocks.remove(block)
                break
        else:
            _blocks[:] = [kept for kept in _blocks if not kept.is_idle()]
            block = None  # type: ignore[assignment]  # it may be one of those just let go
            block = _Block(count, dtype)
        if block.nbytes <= MOST_BYTES:
            _blocks.append(block)
            while len(_blocks) > MOST_BLOCKS or sum(kept.nbytes for kept in _blocks) > MOST_BYTES:
                del _blocks[0]
        return memory.reinterpret(block.tensor, shape, strides, 0)


def release() -> None:
    """Lets go of all blocks. Those in use are freed when their users drop them."""
    with _lock:
        _blocks.clear()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()  # a thread that does not exist here may have held the old one


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
