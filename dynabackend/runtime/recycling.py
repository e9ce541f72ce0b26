"""Reuses the memory of large results that the user has dropped.

The C library returns such blocks to the system, so each call would fault every page of its results
in anew, which takes longer than most kernels do. Idle blocks are let go as new ones are allocated,
so that the pool never holds much more than our own programs once needed at one time.

There is no lock for a fork, a signal handler or a finaliser to find held. A caller claims a block
by popping it from the pool, which only one can do, and puts it back once it is visibly in use.
"""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Iterable, Sequence

import torch

from dynabackend.targets import memory
from dynabackend.torch_api.core import empty_on_cpu, reinterpret, storage_handle, storage_use_count

SMALLEST_BYTES = 512 << 10
MOST_BYTES = 256 << 20
# A training step needs its blocks at different times, so together they exceed its peak.
_SLACK = 1.5

# Tensors hold a storage in C++; `untyped_storage()` hands out its one Python object.
_COUNTERS = (storage_use_count, sys.getrefcount)
_bytes_of = operator.attrgetter("nbytes")

# Tensors made in inference mode are of another kind than those made outside it.
_Key = tuple[int, torch.dtype, bool]
_SCRATCH = torch.bits8  # no result has this type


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
        """Return whether nothing refers to it. The first test is the quick one."""
        idle = self._idle_holders
        return storage_use_count(self._counted[0]) == idle[0] and self._holders() == idle

    def is_intact(self) -> bool:
        """Return whether the last user has not resized the block, shared it or lent it to numpy."""
        storage = self._storage
        is_unmoved = storage.nbytes() == self.nbytes and storage.data_ptr() == self._address
        is_private = not (storage.is_shared() or weakref.getweakrefcount(storage))
        return is_unmoved and is_private and storage.resizable()


_pool: dict[_Block, bool] = {}  # an ordered set, with the most recently used last
_peak = [0]  # the most bytes of the pool that were in use at once


def recycled_empty_on_cpu(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """Allocate a dense tensor, in a block of the pool that nothing refers to if there is one."""
    count = math.prod(shape)
    if count * dtype.itemsize < SMALLEST_BYTES:
        return empty_on_cpu(shape, strides, dtype)
    key = (count, dtype, torch.is_inference_mode_enabled())
    block = _claim([block for block in reversed(list(_pool)) if block.key == key])
    return _lent(block or _new_block(key), shape, strides)


def recycled_scratch(shape: Sequence[int], strides: Sequence[int], _: torch.dtype) -> torch.Tensor:
    """Allocate bytes that no user sees, for which any block that is large enough will do."""
    (count,), mode = shape, torch.is_inference_mode_enabled()
    blocks = [block for block in list(_pool) if block.key[1:] == (_SCRATCH, mode)]
    block = _claim(sorted((b for b in blocks if b.nbytes >= count), key=lambda b: b.nbytes))
    if block is None:
        while blocks:  # the new block serves for the idle ones too
            if blocks[-1].is_idle():
                _pool.pop(blocks[-1], None)
            blocks.pop()
    return _lent(block or _new_block((count, _SCRATCH, mode)), shape, strides)


def _lent(block: _Block, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    tensor = reinterpret(block.tensor, shape, strides, 0)
    if block.nbytes <= MOST_BYTES:
        _pool[block] = True
        # Other threads have made room for their own blocks only.
        while sum(map(_bytes_of, blocks := list(_pool))) > MOST_BYTES:
            _pool.pop(blocks[0], None)
    return tensor


def _claim(blocks: Iterable[_Block]) -> _Block | None:
    for block in blocks:
        # Between the first look and the pop, another thread may have used it and put it back.
        if block.is_idle() and _pool.pop(block, False) and block.is_idle() and block.is_intact():
            return block
    return None


def _new_block(key: _Key) -> _Block:
    _make_room(key[0] * key[1].itemsize)
    return _Block(key)


def _make_room(needed: int) -> None:
    """Drop the blocks that were used longest ago, idle ones first, until `needed` bytes fit."""
    blocks = sorted(reversed(list(_pool)), key=_Block.is_idle)
    _peak[0] = max(_peak[0], needed + sum(b.nbytes for b in blocks if not b.is_idle()))
    room = min(_peak[0] * _SLACK, MOST_BYTES) - needed
    for block in blocks:
        if block.nbytes > room:
            _pool.pop(block, None)
        else:
            room -= block.nbytes


def release() -> None:
    """Empty the pool. Blocks in use are freed when their users drop them."""
    _pool.clear()
    _peak[0] = 0
