"""Replays a boxed function as a CUDA graph. This has run only against a stand-in for the device.

A graph has addresses built in. An input is read where it lies until it is seen to move, and is
copied in from then on. A result is handed out in the graph's own memory until one is still alive
at the next call, and is copied out from then on. So no live result is ever overwritten, and there
is no need to know where a step begins.
"""

from __future__ import annotations

import functools
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from dynabackend.errors import FallbackWarning
from dynabackend.planning.capturing import Capture
from dynabackend.targets.memory import span
from dynabackend.torch_api.core import reinterpret, storage_handle, storage_use_count

Run = Callable[[list[Any]], Any]

_MOST_KINDS_OF_CALLS = 256  # calls of yet other sizes or modules run as usual
_MOST_CORRECTIONS = 4  # after this many, all that can be copied is


def with_cuda_graphs(run: Run, capture: Capture | str | None) -> Run:
    """Return a boxed function that replays `run` from the second call of each kind."""
    if not (isinstance(capture, Capture) and _is_available(capture.device)):
        return run
    return _Replayer(run, capture)


def _is_available(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available()


def _stream(device: torch.device) -> int | None:
    """Return the current stream, or None if a caller's own graph is capturing it."""
    if torch.cuda.is_current_stream_capturing():
        return None
    return torch.cuda.current_stream(device).cuda_stream


def _record(work: Callable[[], Any], device: torch.device, sharing: Any) -> tuple[Any, Any]:
    """Capture `work` without running it, in the memory pool of the graph `sharing`, if given."""
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the stream even if ending a failed capture raises.
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream(device)):
        pool = sharing and sharing.pool()
        with torch.cuda.graph(graph, pool, _side_stream(device), "thread_local"):
            return graph, work()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@dataclass(eq=False)
class _Memory:
    """A storage of the graph's own, and the results that lie in it."""

    storage: torch.UntypedStorage
    results: dict[int, torch.Tensor] = field(default_factory=dict)  # by their positions
    is_copied: bool = False
    own_uses: int = 0

    @property
    def uses(self) -> int:
        return storage_use_count(storage_handle(self.storage))


class _Recording:
    """One CUDA graph, with the memory that it reads and writes."""

    def __init__(
        self,
        run: Run,
        args: Sequence[Any],
        device: torch.device,
        moving: Collection[int],
        outliving: Collection[int],
        sharing: _Recording | None,
    ) -> None:
        tensors = {n: x for n, x in enumerate(args) if isinstance(x, torch.Tensor)}
        self._addresses = {n: x.data_ptr() for n, x in tensors.items() if n not in moving}
        self._buffers = {n: _buffer_for(x) for n, x in tensors.items() if n in moving}
        tensors |= self._buffers
        given = [tensors.get(n, x) for n, x in enumerate(args)]
        self.graph: Any
        self.graph, results = _record(lambda: run(given), device, sharing and sharing.graph)
        self._container = type(results)
        self._constants = [None if isinstance(x, torch.Tensor) else x for x in results]
        self._aliases: dict[int, Callable[[Sequence[Any]], torch.Tensor]] = {}
        self._memories = self._sort_results(results, tensors)
        del results
        for memory in self._memories:
            memory.is_copied = any(position in outliving for position in memory.results)
            memory.own_uses = memory.uses

    def _sort_results(
        self, results: Sequence[Any], inputs: dict[int, torch.Tensor]
    ) -> list[_Memory]:
        memories: dict[int, _Memory] = {}
        places = {id(tensor): n for n, tensor in inputs.items()}
        owners: dict[int, list[int]] = {}
        for n, tensor in inputs.items():
            owners.setdefault(storage_handle(tensor.untyped_storage()), []).append(n)
        for position, result in enumerate(results):
            if not isinstance(result, torch.Tensor):
                continue
            if id(result) in places:
                self._aliases[position] = operator.itemgetter(places[id(result)])
            elif sources := owners.get(handle := storage_handle(result.untyped_storage())):
                if len(sources) > 1 or inputs[sources[0]].dtype != result.dtype:
                    raise RuntimeError("a result is a view of memory that several inputs share")
                self._aliases[position] = _view_of_input(sources[0], inputs[sources[0]], result)
            else:
                memory = memories.setdefault(handle, _Memory(result.untyped_storage()))
                memory.results[position] = result
            if (result.is_conj() or result.is_neg()) and id(result) not in places:
                raise RuntimeError("a result is a lazy conjugate or negation")
        return list(memories.values())

    def moved(self, args: Sequence[Any]) -> list[int]:
        return [n for n, address in self._addresses.items() if args[n].data_ptr() != address]

    def alive(self) -> list[int]:
        """Return the positions of the results that a replay would overwrite under their users."""
        shared = (m for m in self._memories if not m.is_copied and m.uses > m.own_uses)
        return [position for memory in shared for position in memory.results]

    def replay(self, args: Sequence[Any]) -> Any:
        with torch.no_grad():
            for n, buffer in self._buffers.items():
                if buffer.is_contiguous():
                    buffer.copy_(args[n])
                else:  # elements may share memory
                    span(buffer).copy_(span(args[n]))
        self.graph.replay()
        results = list(self._constants)
        for position, alias in self._aliases.items():
            results[position] = alias(args)
        for memory in self._memories:
            copy = memory.storage.clone() if memory.is_copied else None
            for position, x in memory.results.items():
                results[position] = (
                    reinterpret(x, x.shape, x.stride(), 0)
                    if copy is None
                    else x.new_empty(0).set_(copy, x.storage_offset(), x.shape, x.stride())
                )
        return self._container(results)


def _buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _view_of_input(
    n: int, source: torch.Tensor, view: torch.Tensor
) -> Callable[[Sequence[Any]], torch.Tensor]:
    shape, strides = view.shape, view.stride()
    offset = view.storage_offset() - source.storage_offset()
    return lambda args: args[n].as_strided(shape, strides, args[n].storage_offset() + offset)


@dataclass
class _Family:
    """The calls with one set of parameters on one stream. Their graphs share a memory pool."""

    watchers: list[weakref.ref[torch.Tensor]]
    # The first call of a kind runs as usual, which compiles, tunes and loads all that it needs.
    recordings: dict[Hashable, _Recording | None] = field(default_factory=dict)
    last: _Recording | None = None  # only this one's results may be alive
    moving: set[int] = field(default_factory=set)
    outliving: set[int] = field(default_factory=set)
    corrections: int = 0


class _Replayer:
    def __init__(self, run: Run, capture: Capture) -> None:
        self._run, self._capture = run, capture
        self._families: dict[Hashable, _Family] = {}
        self._lock = threading.Lock()
        self._has_failed = False
        self._tensors: list[int] = []
        self._numbers: list[int] = []
        self._parameters: list[int] = []

    def __call__(self, args: list[Any]) -> Any:
        stream = None if self._has_failed else _stream(self._capture.device)
        if stream is not None and self._lock.acquire(blocking=False):
            try:
                if recording := self._recording_for(args, stream):
                    results = recording.replay(args)
                    args.clear()
                    return results
            finally:
                self._lock.release()
        return self._run(args)

    def _recording_for(self, args: Sequence[Any], stream: int) -> _Recording | None:
        if not self._families:
            self._sort_inputs(args)
        identity = (stream, *[id(args[n]) for n in self._parameters])
        family, kind = self._families.get(identity), self._kind_of(args)
        if kind is None:
            return None
        if family is None or kind not in family.recordings:
            self._admit(identity, kind, args)
            return None
        if family.last and (alive := family.last.alive()):
            family.outliving.update(alive)
            self._correct(family, args)
        recording = family.recordings[kind]
        if recording and (moved := recording.moved(args)):
            family.moving.update(moved)
            self._correct(family, args)
        family.last = family.recordings[kind] = family.recordings[kind] or self._new(family, args)
        return family.last

    def _sort_inputs(self, args: Sequence[Any]) -> None:
        self._tensors = [n for n, x in enumerate(args) if isinstance(x, torch.Tensor)]
        self._numbers = [n for n, x in enumerate(args) if not isinstance(x, torch.Tensor)]
        # Modules of one class share their code, and each gets graphs for its own parameters.
        own = (n for n in self._tensors if isinstance(args[n], torch.nn.Parameter))
        self._parameters = sorted({*own, *self._capture.frozen})

    def _kind_of(self, args: Sequence[Any]) -> Hashable | None:
        """Return all that a graph has built in and that cannot be copied into it."""
        kind: list[Any] = [repr(args[n]) for n in self._numbers]  # as 0.0 == -0.0
        kind += [args[n].data_ptr() for n in self._capture.in_place]
        kind += [torch.are_deterministic_algorithms_enabled(), torch.is_inference_mode_enabled()]
        if not self._capture.has_fixed_layouts:
            for x in (args[n] for n in self._tensors):
                if x.is_neg() or x.is_conj() or not _has_memory(x):
                    return None
                kind += [x.shape, x.stride(), x.dtype, x.device]
        return tuple(kind)

    def _admit(self, identity: Hashable, kind: Hashable, args: Sequence[Any]) -> None:
        families = self._families
        if sum(len(each.recordings) for each in [*families.values()]) >= _MOST_KINDS_OF_CALLS:
            return
        if identity not in families:
            forget = lambda _: families.pop(identity, None)
            families[identity] = _Family([weakref.ref(args[n], forget) for n in self._parameters])
        families[identity].recordings[kind] = None

    def _correct(self, family: _Family, args: Sequence[Any]) -> None:
        """Drop the family's graphs. Live results keep their memory, which no new graph gets."""
        family.corrections += 1
        if family.corrections >= _MOST_CORRECTIONS:
            family.moving.update({*self._tensors} - {*self._parameters, *self._capture.in_place})
        family.recordings = dict.fromkeys(family.recordings)
        family.last = None

    def _new(self, family: _Family, args: Sequence[Any]) -> _Recording | None:
        is_unsteady = family.corrections >= _MOST_CORRECTIONS
        outliving = range(1 << 30) if is_unsteady else family.outliving
        device = self._capture.device
        try:
            return _Recording(self._run, args, device, family.moving, outliving, family.last)
        except Exception as error:  # a capture runs nothing, so the call can start again
            self._has_failed = True
            self._families.clear()
            message = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"dynabackend: capturing a CUDA graph failed with {message}. "
            "Its kernels are launched one by one instead.",
            FallbackWarning,
            stacklevel=2,
        )
        return None


def _has_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and (tensor.data_ptr() != 0 or tensor.numel() == 0)
