"""The state of the process in which graphs are traced and compiled."""

import functools
import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from dynabackend.runtime.collector import paused_collection
from dynabackend.torch_api.core import without_dispatch_modes
from dynabackend.torch_api.dynamo import import_backend_wrapper
from dynabackend.torch_api.ops import compile_lock
from dynabackend_codegen.locks import undoing, undone_in_children

_ENOUGH_FOR_THREADS = 1 << 17
_MANY_OBJECTS = 50_000
_FROZEN_BY_PYTHON = 2_000  # at most; more were frozen by the program, and must stay so
_SWITCH_SECONDS = 5e-5


@contextmanager
def compiling() -> Iterator[None]:
    """Hold the compile lock, and change nothing that another thread or a forked child can see."""
    with compile_lock, undone_in_children(_free_cached_properties), ExitStack() as stack:
        if _is_alone():
            stack.enter_context(_sparing_the_collector())
            stack.enter_context(quick_switches())
        # Constants keep their values, so that the same code suits calls in either mode.
        if _flushes_denormals():
            with without_dispatch_modes():  # torch's threads take the mode in which they start
                torch.ones(_ENOUGH_FOR_THREADS, device="cpu")
            torch.set_flush_denormal(False)  # for this thread alone
            stack.callback(torch.set_flush_denormal, True)
        yield


def import_ahead() -> None:
    """Make the imports that Dynamo is about to, and spare the collector their many objects."""
    if _is_alone() and gc.isenabled():
        gc.collect(1)
        with _sparing_the_collector(fewest=0):
            import_backend_wrapper()


@contextmanager
def _sparing_the_collector(fewest: int = _MANY_OBJECTS) -> Iterator[None]:
    """Pause collections. If the block has made `fewest` objects, count them as old afterwards.

    Most of them live on, so they would be visited twice and then bring on a full collection.
    """
    is_ours = gc.isenabled()
    with paused_collection():
        yield
        if is_ours and gc.get_count()[0] >= fewest and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            gc.freeze()
            gc.unfreeze()


@contextmanager
def quick_switches() -> Iterator[None]:
    """Have a thread that comes back from native code get the GIL at once, and not after 5 ms."""
    usual = sys.getswitchinterval()
    with undoing(lambda: sys.setswitchinterval(usual)):
        sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
        yield


def _is_alone() -> bool:
    """Tracing starts the monitor of tqdm's progress bars, which only sleeps and does not count."""
    return sum(not type(each).__module__.startswith("tqdm.") for each in threading.enumerate()) == 1


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0


def _free_cached_properties() -> None:
    """Python 3.11 computes a `cached_property` under a lock that all instances share."""
    for name, module in list(sys.modules.items()) if sys.version_info < (3, 12) else ():
        if name.startswith("dynabackend"):
            classes = (x for x in vars(module).values() if isinstance(x, type))
            for member in (member for each in classes for member in vars(each).values()):
                if isinstance(member, functools.cached_property):
                    vars(member)["lock"] = threading.RLock()
