"""Sorts a program's calls into kinds, and replays each kind from its second call on."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from dynabackend.errors import FallbackWarning
from dynabackend.importing.signature import is_plain
from dynabackend.planning.capturing import Capture
from dynabackend.runtime.cuda_graphs.pool import Pool, current_pool, lock
from dynabackend.runtime.cuda_graphs.results import Results
from dynabackend.runtime.draws import keep, tape, with_tape
from dynabackend.runtime.executable import Run
from dynabackend.torch_api.core import saved_tensor_hooks
from dynabackend.torch_api.cuda import library_settings
from dynabackend.torch_api.cuda_graphs import CaptureFailed

# Torch frees no single graph, so their number has a bound. Further calls run as usual.
_MOST_KINDS_OF_CALLS = 256
_MOST_CAPTURES_OF_A_KIND = 32
# After this many, the inputs of a kind have moved often enough for all to be copied in.
_MOST_CORRECTIONS = 4


class _Kind:
    """The calls that agree in all that a graph has built in, and that cannot be copied into it.

    Torch is shown only the inputs that have been seen to move. It would copy a misaligned input,
    and so lose an update of it, and it takes no floats.
    """

    def __init__(self, pool: Pool, args: Sequence[Any], tensors: Sequence[int]) -> None:
        self.pool = pool
        self.threads = threading.local()  # `is_warm` is set on those that have run such a call
        self.watchers: list[weakref.ref[torch.Tensor]] = []
        self.captures = 0
        self.function = object()  # its name in the pool
        self._addresses = {n: args[n].data_ptr() for n in tensors}
        self._moving: list[int] = []
        self._corrections = 0
        self._results: Results
        self._count = 0  # of the program's own results

    def follow_inputs(self, args: Sequence[Any], fixed: Sequence[int]) -> None:
        """Stop reading in place the inputs that have moved."""
        if moved := [n for n, address in self._addresses.items() if args[n].data_ptr() != address]:
            self._corrections += 1
            if self._corrections >= _MOST_CORRECTIONS:
                moved = [n for n in self._addresses if n not in fixed]
            for n in moved:
                del self._addresses[n]
            self._moving += moved
            self.function = object()

    def replay(self, run: Run, args: Sequence[Any], first_saved: int | None) -> Any:
        def work(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            given = [*args]
            for n, tensor in zip(self._moving, inputs, strict=True):
                given[n] = tensor
            inputs.clear()
            self.captures += 1
            # A replay runs no Python, so a forward pass's draws must be among its results.
            draws: list[Any] = []
            kept = None if first_saved is None else draws
            results = with_tape(run, [*given], kept=kept, log=None)
            self._count, results = len(results), type(results)([*results, *draws])
            self._results = Results(results, given, self._addresses, first_saved)
            return self._results.blocks_in(results)

        # `args` outlives the replay, so one graph serves whether or not autograd retains them.
        blocks = self.pool.replay(self.function, work, [args[n] for n in self._moving])
        has_hooks = first_saved is not None and saved_tensor_hooks(True) is not None
        results, saved = self._results.assemble(blocks, args, copies_saved=has_hooks)
        self.pool.note_saved(saved)
        keep(results[self._count :])
        return results[: self._count]


class Replayer:
    """A boxed function that gives the results of `run`, by replaying it where it can."""

    def __init__(self, run: Run, capture: Capture, seeds: Sequence[int]) -> None:
        self._run, self._capture, self._seeds = run, capture, seeds
        self._kinds: dict[Hashable, _Kind] = {}
        self._admitted = 0
        self._has_failed = False
        self._tensors: list[int] = []
        self._numbers: list[int] = []
        self._fixed: list[int] = []  # the inputs whose addresses are part of a kind

    def __call__(self, args: list[Any]) -> Any:
        if self._has_failed or tape.given or torch.cuda.is_current_stream_capturing():
            return self._run(args)
        given = [*args]
        for n in self._seeds:
            given[n] = given[n].to(self._capture.device, non_blocking=True)
        try:
            with lock:
                if kind := self._ready_kind(given):
                    results = kind.replay(self._run, given, self._capture.first_saved)
                    args.clear()
                    return results
        except CaptureFailed as failure:  # a capture runs nothing, so the call can start again
            self._has_failed = True
            warnings.warn(
                f"dynabackend: capturing a CUDA graph failed with {failure}. "
                "Its kernels are launched one by one instead.",
                FallbackWarning,
                stacklevel=2,
            )
        del given
        return self._run(args)

    def _ready_kind(self, args: Sequence[Any]) -> _Kind | None:
        """Return the kind of a call, unless the call must run as usual."""
        if not self._admitted:
            self._sort_inputs(args)
        pool = current_pool(self._capture.device)
        if (key := self._key(args, pool)) is None:
            return None
        kind = self._kinds.get(key) or self._admit(key, pool, args)
        if kind is None or kind.captures >= _MOST_CAPTURES_OF_A_KIND:
            return None
        # A usual call compiles, tunes and loads what it needs. Libraries do so for each thread.
        if not hasattr(kind.threads, "is_warm"):
            kind.threads.is_warm = True
            return None
        if pool.has_run_in_this_step(kind.function):
            return self._ready_kind(args) if pool.end_step() else None  # inputs may have moved
        kind.follow_inputs(args, self._fixed)
        return kind

    def _sort_inputs(self, args: Sequence[Any]) -> None:
        self._tensors = [n for n, x in enumerate(args) if isinstance(x, torch.Tensor)]
        self._numbers = [n for n, x in enumerate(args) if not isinstance(x, torch.Tensor)]
        # Modules of one class share their code, and each gets graphs for its own parameters.
        parameters = (n for n in self._tensors if isinstance(args[n], torch.nn.Parameter))
        self._fixed = sorted({*parameters, *self._capture.frozen, *self._capture.in_place})

    def _key(self, args: Sequence[Any], pool: Pool) -> Hashable | None:
        key: list[Any] = [pool, torch.is_inference_mode_enabled(), *library_settings()]
        if not self._capture.has_fixed_layouts:
            for x in (args[n] for n in self._tensors):
                if not is_plain(x) or (x.numel() and not x.data_ptr()):
                    return None
                key += [x.shape, x.stride(), x.dtype, x.device]
        key += [repr(args[n]) for n in self._numbers]  # as 0.0 == -0.0
        key += [args[n].data_ptr() for n in self._fixed]
        key += [id(args[n]) for n in self._capture.frozen]
        return tuple(key)

    def _admit(self, key: Hashable, pool: Pool, args: Sequence[Any]) -> _Kind | None:
        if self._admitted >= _MOST_KINDS_OF_CALLS:
            return None
        self._admitted += 1
        kinds = self._kinds
        kind = kinds[key] = _Kind(pool, args, self._tensors)
        # The values that were derived from a frozen tensor die with it.
        forget = lambda _: kinds.pop(key, None)
        kind.watchers = [weakref.ref(args[n], forget) for n in self._capture.frozen]
        return kind
