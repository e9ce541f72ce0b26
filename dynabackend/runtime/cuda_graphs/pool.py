"""The memory that the CUDA graphs of one stream share, and the saved tensors that it holds."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from dynabackend.runtime.collector import paused_collection
from dynabackend.torch_api.core import storage_handle
from dynabackend.torch_api.cuda_graphs import CaptureFailed, Trees, Work

# A process can capture only one graph at a time, and any call may turn out to need a capture.
lock = threading.Lock()

# A pool lives as long as a program that has used it.
_pools: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()
# Destroying a graph spoils any capture in progress, so that too waits for the lock.
_unused: list[Trees] = []


def current_pool(device: torch.device) -> Pool:
    """Return the pool of the current stream. Replays on two streams could overlap in time."""
    _unused.clear()
    key = (device, torch.cuda.current_stream(device).cuda_stream)
    return _pools.get(key) or _pools.setdefault(key, Pool(key, device))


class Pool:
    """A *step* is a run of replays during which some saved tensor always lies in the pool.

    Torch captures a function anew for each sequence of replays that leads to it within a step. So
    that this ends, a function is replayed once in a step, and a second call starts another.
    """

    def __init__(self, key: Hashable, device: torch.device) -> None:
        self._key, self._index = key, device.index or 0
        self._step: set[Hashable] = set()
        self._saved: list[tuple[threading.Thread, weakref.ref[torch.Tensor]]] = []

    def __del__(self, unused: list[Trees] = _unused, lock: threading.Lock = lock) -> None:
        if "_trees" in vars(self):
            unused.append(vars(self).pop("_trees"))
            if lock.acquire(blocking=False):
                unused.clear()
                lock.release()

    @functools.cached_property
    def _trees(self) -> Trees:
        return Trees(self._index, paused_collection)  # collecting may destroy a graph

    def has_run_in_this_step(self, function: Hashable) -> bool:
        if self._step and not any(tensor() is not None for _, tensor in reversed(self._saved)):
            self.end_step()
        return function in self._step

    def end_step(self) -> bool:
        """Move the saved tensors out of the pool, and return whether that has left it empty."""
        # Another thread may be about to launch a kernel on its own saved tensors.
        own = (tensor() for thread, tensor in self._saved if thread is threading.current_thread())
        _move_out([tensor for tensor in own if tensor is not None])
        if self._trees.has_live_results:
            return False
        self._step.clear()
        self._saved.clear()
        return True

    def replay(self, function: Hashable, work: Work, inputs: list[torch.Tensor]) -> Any:
        """Return what `work(inputs)` would, in the pool's memory."""
        self._step.add(function)
        try:
            return self._trees.run(function, work, inputs)
        except CaptureFailed:
            del _pools[self._key]  # the allocator's state is no longer the one that torch recorded
            raise

    def note_saved(self, tensors: Iterable[torch.Tensor]) -> None:
        thread = threading.current_thread()
        self._saved += [(thread, weakref.ref(tensor)) for tensor in tensors]


def _move_out(tensors: Iterable[torch.Tensor]) -> None:
    """Give tensors memory of their own. Autograd holds these very tensors, and sees no update."""
    copies: dict[int, torch.UntypedStorage] = {}
    for x in tensors:
        storage = x.untyped_storage()
        if (handle := storage_handle(storage)) not in copies:
            copies[handle] = storage.clone()
        with torch.inference_mode(False):
            x.data = x.new_empty(0).set_(copies[handle], x.storage_offset(), x.shape, x.stride())
