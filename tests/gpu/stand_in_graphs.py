"""A stand-in for what torch's `cudagraph_trees` needs of CUDA, on CPU tensors.

All of torch's Python runs as it is, from the tree manager down to `torch.cuda.graph`. A capture
records ops and kernels with their addresses, and a replay runs them on whatever lies there by then.
A pool hands out the first block that is free, so a graph that is replayed at the wrong time, or a
result that is left there too long, gives wrong values.
"""

import contextlib
import threading
from unittest import mock

import torch
from torch._inductor import cudagraph_trees
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from dynabackend.runtime import executable, program
from dynabackend.targets.gpu import GpuTarget
from dynabackend.targets.reference import InterpretedKernel

BLOCK_BYTES = 1 << 14
CPU = torch.device("cpu")
_memory = []  # it is never freed, so that a stale address gives wrong values and no crash


def _storage_at(address, nbytes):
    return torch._C._construct_storage_from_data_pointer(address, CPU, nbytes)


def _tensor(storage, offset, shape, strides, dtype):
    with _disable_current_modes():
        return torch.empty(0, dtype=dtype, device=CPU).set_(storage, offset, shape, strides)


def _laid_out_like(x, storage):
    return _tensor(storage, x.storage_offset(), x.shape, x.stride(), x.dtype)


def _at_address(x):
    """An alias that does not keep the tensor's memory alive."""
    storage = x.untyped_storage()
    return _laid_out_like(x, _storage_at(storage.data_ptr(), storage.nbytes()))


class Allocator:
    """A private pool. Like torch's, it knows nothing of replays."""

    def __init__(self):
        self.blocks = []
        self.owners = {}  # for each block in use, a weak reference to its storage, or None

    def live(self):
        is_live = lambda ref: ref is None or torch._C._storage_Use_Count(ref.cdata)
        return {address for address, ref in self.owners.items() if is_live(ref)}

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() in self.blocks

    def allocate_like(self, x):
        nbytes, live = x.untyped_storage().nbytes(), self.live()
        assert nbytes <= BLOCK_BYTES
        if not nbytes:
            return x
        if live.issuperset(self.blocks):
            with _disable_current_modes():
                _memory.append(torch.zeros(BLOCK_BYTES, dtype=torch.uint8, device=CPU))
            self.blocks.append(_memory[-1].data_ptr())
        storage = _storage_at(next(b for b in self.blocks if b not in live), nbytes)
        self.owners[storage.data_ptr()] = StorageWeakRef(storage)
        return _laid_out_like(x, storage)

    def restore(self, state, live_handles):
        self.owners = dict.fromkeys(state)
        for storage in map(torch.UntypedStorage._new_with_weak_ptr, live_handles):
            assert storage.data_ptr() in state
            self.owners[storage.data_ptr()] = StorageWeakRef(storage)


class _Allocating(TorchDispatchMode):
    """Puts new tensors in a pool. With a graph, it records each op and changes no tensor."""

    def __init__(self, allocator, graph=None):
        super().__init__()
        self.allocator, self.graph = allocator, graph

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view or op is torch.ops.aten._unsafe_view.default:
            return op(*args, **kwargs)
        if not op._schema.is_mutable:
            results = tree_map_only(torch.Tensor, self.allocator.allocate_like, op(*args, **kwargs))
        else:
            results = args[0] if self.graph else op(*args, **kwargs)
        if self.graph:
            a, k, places = tree_map_only(torch.Tensor, _at_address, (args, kwargs, results))

            def replay():
                for place, x in zip(*map(tree_leaves, (places, op(*a, **k))), strict=True):
                    if torch.is_tensor(x) and place.data_ptr() != x.data_ptr():
                        place.copy_(x)

            self.graph.steps.append(replay)
        return results


class _Stream:
    def __init__(self, *_, **__):
        self.cuda_stream = id(self)

    def wait_stream(self, other):
        pass

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass


class Device:
    """Counts what happens, and keeps the rules of a capture as torch 2.11 has them."""

    def __init__(self):
        self.captures = self.replays = self.launches = self.workspace_clearings = 0
        self.allocators = []
        self.capturing = None  # the graph, on whichever thread
        self.is_spoilt = False  # something that is illegal in a capture has been done
        self.has_generator = True  # a random draw would work
        self.open_pools = []  # those to which allocations are sent
        self.on_captured_launch = lambda: None
        self.destroyed_in_capture = 0
        self.warm_threads = set()
        self._local = threading.local()
        self._default_stream = _Stream()

    def holds(self, tensor):
        """Return whether a tensor lies in the memory of a graph."""
        return any(allocator.holds(tensor) for allocator in self.allocators)

    def is_capturing(self):
        return self.capturing is not None and self.capturing.thread is threading.current_thread()

    def current_stream(self, device=None):
        return getattr(self._local, "stream", self._default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        earlier, self._local.stream = self.current_stream(), stream
        try:
            yield
        except GeneratorExit:  # the context was dropped, and never left
            return
        except BaseException:
            self._local.stream = earlier
            raise
        self._local.stream = earlier

    def _synchronize(self, *_):
        self.is_spoilt |= self.capturing is not None

    def _new_pool(self):
        self.allocators.append(Allocator())
        return (0, len(self.allocators) - 1)

    def _begin_allocating(self, index, pool):
        self.open_pools.append(pool)
        self._local.mode = _Allocating(self.allocators[pool[1]]).__enter__()

    def _end_allocating(self, index, pool):
        if pool not in self.open_pools:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.open_pools.remove(pool)
        if mode := vars(self._local).pop("mode", None):
            mode.__exit__(None, None, None)

    def _clear_workspaces(self):
        self.workspace_clearings += 1

    def _check(self, allocator, addresses):
        assert allocator.live() == set(addresses), "the pool holds what is no result"
        return True

    def _delete(self, address):
        next(each for each in self.allocators if address in each.blocks).owners.pop(address)

    def _graph_class(device):
        class Graph:
            def __init__(self, *_, **__):
                self.steps, self.thread = [], threading.current_thread()

            def __del__(self):
                device.destroyed_in_capture += device.capturing is not None

            def capture_begin(self, pool, **_):
                device.is_spoilt = device.capturing is not None
                device.capturing, device.has_generator, self.pool = self, False, pool
                device.open_pools.append(pool)
                self.mode = _Allocating(device.allocators[pool[1]], self).__enter__()

            def capture_end(self):
                vars(self).pop("mode").__exit__(None, None, None)
                device.capturing = None
                if device.is_spoilt:
                    raise RuntimeError("operation failed due to a previous error during capture")
                device.open_pools.remove(self.pool)
                device.has_generator = True
                device.captures += bool(self.steps)

            def replay(self):
                device.replays += 1
                for step in self.steps:
                    step()

        return Graph

    def _kernel_class(device):
        class Kernel(InterpretedKernel):
            def run(self, tensors, sizes, scalars):
                run, thread = super().run, threading.current_thread()
                if not device.is_capturing():
                    device.launches += 1
                    device.warm_threads.add(thread)
                    return run(tensors, sizes, scalars)
                device.is_spoilt |= thread not in device.warm_threads  # it has no cuBLAS handle
                device.on_captured_launch()
                places = [*map(_at_address, tensors)]
                device.capturing.steps.append(lambda: run(places, sizes, scalars))
                return 0

        return Kernel

    @contextlib.contextmanager
    def installed(self):
        # Dynamo makes its tables of torch's functions once, and must not see those below.
        torch.compile(lambda x: torch.sin(x), backend="eager")(torch.ones(1))
        nothing, no_context = lambda *_, **__: None, lambda *_: contextlib.nullcontext()
        pool, kernel = lambda handle: self.allocators[handle[1]], self._kernel_class()
        add_outputs = cudagraph_trees.CUDAGraphNode._add_first_outputs

        def add_outputs_as_if_on_device(*args):
            with mock.patch.object(torch.Tensor, "is_cuda", True, create=True):
                return add_outputs(*args)

        shared = {"synchronize": self._synchronize, "current_stream": self.current_stream}
        patches = {
            torch.accelerator: {**shared, "device_index": no_context},
            torch.cuda: {
                **shared,
                "CUDAGraph": self._graph_class(),
                "Stream": _Stream,
                "stream": self.stream,
                "device": no_context,
                "empty_cache": nothing,
                "graph_pool_handle": self._new_pool,
                "is_current_stream_capturing": self.is_capturing,
            },
            torch._C: {
                "_host_emptyCache": nothing,
                "_cuda_clearCublasWorkspaces": self._clear_workspaces,
                "_cuda_beginAllocateCurrentThreadToPool": self._begin_allocating,
                "_cuda_endAllocateToPool": self._end_allocating,
                "_cuda_releasePool": nothing,
                "_has_Standard_Deleter": lambda handle: True,
                "_cuda_getCheckpointState": lambda _, handle: (handle, pool(handle).live()),
                "_cuda_setCheckpointPoolState": lambda _, state, stale, live: pool(
                    state[0]
                ).restore(state[1], live),
                "_cuda_cudaCachingAllocator_raw_delete": self._delete,
                "_cuda_checkPoolLiveAllocations": lambda _, handle, live: self._check(
                    pool(handle), live
                ),
                "_construct_CUDA_Tensor_From_Storage_And_Metadata": lambda facts, storage: _tensor(
                    storage, *map(facts.get, ("storage_offset", "size", "stride", "dtype"))
                ),
            },
            cudagraph_trees.CUDAGraphNode: {"_add_first_outputs": add_outputs_as_if_on_device},
            GpuTarget: {"compile": lambda _, launch: kernel(launch.kernel), "identity": None},
            executable: {"_has_graphs": lambda device: True},
            # The usual allocator on CPUs goes around dispatch modes.
            program: {"empty_on_cpu": lambda *a: torch.empty_strided(*a[:2], dtype=a[2])},
        }
        if backend := getattr(cudagraph_trees, "tree_backend", None):
            patches[backend] = {"get_device_type": lambda: "cpu"}
            patches[cudagraph_trees] = {"preserve_rng_state": lambda **_: contextlib.nullcontext()}
        with contextlib.ExitStack() as stack:
            for owner, values in patches.items():
                stack.enter_context(mock.patch.multiple(owner, **values))
            yield self
