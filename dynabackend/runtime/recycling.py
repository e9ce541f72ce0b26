"""Reuses the memory of large results that the user has dropped.

The C library returns such blocks to the system, so each call would fault every page of its results
in anew, which takes longer than most kernels do. Blocks that are idle are let go before any new one
is allocated, so keeping them never raises the peak of what our own programs hold.

There is no lock for a fork, a signal handler or a finaliser to find held. A caller claims a block
by popping it from the pool, which only one can do, and puts it back once it is visibly in use.
"""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Sequence

import torch

from dynabackend.targets import memory
from dynabackend.torch_api.core import empty_on_cpu, reinterpret, storage_handle, storage_use_count

SMALLEST_BYTES = 512 << 10
MOST_BYTES = 256 << 20
MOST_BLOCKS = 32

# Tensors hold a storage in C++; `untyped_storage()` hands out its one Python object.
_COUNTERS = (storage_use_count, sys.getrefcount)

# Tensors made in inference mode are of another kind than those made outside it.
_Key = tuple[int, torch.dtype, bool]


class _Block:
    def __init__(self, key: _Key) -> None:
        count, dtype, _ = self.key = key
        self.tensor = memory.large_empty_on_cpu((count,), (1,), dtype)
        self.nbytes = self.tensor.nbytes
        self._address = self.tensor.data_ptr()
        self._storage = self.tensor.untyped_storage()
        self._counted = (storage_handle(self._storage), self._storage)
        self._idle_holders = self._holders()

    def _holders(self) -> tuple[int, ...]:
        # No bytecode runs between the counts, so no thread can swap one kind of hold for another.
        return tuple(map(operator.call, _COUNTERS, self._counted))  # type: ignore[arg-type]

    def is_idle(self) -> bool:
        return self._holders() == self._idle_holders

    def is_intact(self) -> bool:
        """Return whether the last user has not resized the block, shared it or lent it to numpy."""
        storage = self._storage
        is_unmoved = storage.nbytes() == self.nbytes and storage.data_ptr() == self._address
        is_private = not (storage.is_shared() or weakref.getweakrefcount(storage))
        return is_unmoved and is_private and storage.resizable()


_pool: dict[_Block, bool] = {}  # an ordered set, with the most recently used last


def recycled_empty_on_cpu(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """Allocate a dense tensor, in a block of the pool that nothing refers to if there is one."""
    count = math.prod(shape)
    if count * dtype.itemsize < SMALLEST_BYTES:
        return empty_on_cpu(shape, strides, dtype)
    key = (count, dtype, torch.is_inference_mode_enabled())
    block = _claim(key)
    if block is None:
        _make_room(count * dtype.itemsize)
        block = _Block(key)
    tensor = reinterpret(block.tensor, shape, strides, 0)
    if block.nbytes <= MOST_BYTES:
        _pool[block] = True
    return tensor


def _claim(key: _Key) -> _Block | None:
    for block in reversed(list(_pool)):
        # Between the first look and the pop, another thread may have used it and put it back.
        is_ours = block.key == key and block.is_idle() and _pool.pop(block, False)
        if is_ours and block.is_idle() and block.is_intact():
            return block
    return None


def _make_room(needed: int) -> None:
    """Drop all idle blocks from the pool, and the oldest busy ones until `needed` bytes fit."""
    room, places = MOST_BYTES - needed, MOST_BLOCKS - 1
    for block in reversed(list(_pool)):
        if block.is_idle() or block.nbytes > room or not places:
            _pool.pop(block, None)
        else:
            room, places = room - block.nbytes, places - 1


def release() -> None:
    """Empty the pool. Blocks in use are freed when their users drop them."""
    _pool.clear()
