"""Torch's trees of CUDA graphs. Importing them loads Inductor, so only a mode with graphs may."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch

from dynabackend.torch_api import require, required

with required():
    from torch._inductor import cudagraph_trees as _trees
    from torch._inductor.utils import FORBIDDEN_CUDAGRAPH_OPS

    _C: Any = torch._C
    _enable_cached_tensors = _C._set_cached_tensors_enabled

require(_trees, "cudagraphify", "TreeManagerContainer", "local")
require(_trees.CUDAGraphTreeManager, "new_func_id", "can_start_new_generation", "record_function")

Work = Callable[[list[Any]], list[Any]]  # it empties a list of tensors, and returns tensors


class CaptureFailed(Exception):
    """A capture failed, and nothing has run. The message describes the cause."""


class _Manager(_trees.CUDAGraphTreeManager):
    around_capture: Callable[[], AbstractContextManager[None]]

    def new_func_id(self) -> Any:
        """Skip torch's warm-up, which runs a function in the pool. Our callers have run it."""
        function = super().new_func_id()
        self.warmed_up_functions.add(function)
        return function

    def can_start_new_generation(self, *_: Any) -> bool:
        """A new generation would overwrite live results. Without one, they must all have died."""
        return False

    def record_function(self, *args: Any, **kwargs: Any) -> Any:
        # If ending a capture raises, torch leaves its own stream current.
        stream = torch.cuda.current_stream(self.device_index)
        with self.around_capture(), torch.cuda.stream(stream):
            try:
                return super().record_function(*args, **kwargs)
            except Exception as error:
                cause = error.__context__ or error  # ending a spoilt capture raises as well
                raise CaptureFailed(f"{type(cause).__name__}: {cause}") from None

    def finish_failed_capture(self) -> None:
        """Release the allocator and the random generator, which torch 2.11 leaves capturing."""
        with suppress(RuntimeError):  # the allocator has been released already
            _C._cuda_endAllocateToPool(self.device_index, self.cuda_graphs_thread_pool)
        # Only the end of a capture releases the generator, and a manager starts with an empty one.
        with self.around_capture():
            _trees.CUDAGraphTreeManager(self.device_index)


class Trees:
    """Graphs that share a memory pool. No replay overwrites a result that is still alive.

    They have a manager of their own, since torch's belongs to one thread, and Inductor's functions
    would end its generations.
    """

    def __init__(
        self, device_index: int, around_capture: Callable[[], AbstractContextManager[None]]
    ) -> None:
        # The first capture makes tensors for the generator, which every later one updates.
        with around_capture(), torch.inference_mode(False):
            self._manager = _Manager(device_index)
        self._manager.around_capture = around_capture
        self._functions: dict[Hashable, Callable[..., Any]] = {}
        self._work: list[Work] = []  # that of the current call, since the manager keeps its models

    @property
    def has_live_results(self) -> bool:
        return bool(self._manager.live_cudagraph_pool_storages_in_curr_execution())

    def run(self, key: Hashable, work: Work, inputs: list[Any]) -> Any:
        """Replay the graph for `key` that can follow the last one, capturing `work` if none can.

        Inputs are copied into the pool, unless they are results that lie there.
        """
        _enable_cached_tensors(True)  # `torch.compiler.reset` turns them off
        current = self._work
        current.append(work)
        try:
            if key in self._functions:
                return self._functions[key](inputs)
            with self._as_this_threads_manager():
                self._functions[key], results = _trees.cudagraphify(
                    lambda inputs: current[0](inputs),
                    inputs,
                    device_index=self._manager.device_index,
                    is_backward=False,  # these two only tell where generations end
                    is_inference=True,
                )
            return results
        except CaptureFailed:
            self._manager.finish_failed_capture()
            raise
        finally:
            current.clear()

    @contextmanager
    def _as_this_threads_manager(self) -> Iterator[None]:
        index, state = self._manager.device_index, vars(_trees.local)
        container, earlier = _trees.TreeManagerContainer(index), dict(state)
        container.tree_manager = self._manager
        state["tree_manager_containers"] = {index: container}
        state["tree_manager_locks"] = defaultdict(threading.Lock)
        try:
            yield
        finally:
            state.clear()
            state.update(earlier)
