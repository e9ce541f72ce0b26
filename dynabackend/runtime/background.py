"""Compiles on another thread while calls go on."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable

from dynabackend.runtime.compiling import quick_switches
from dynabackend.torch_api.ops import compile_lock


def in_background(work: Callable[[], None], failures: list[Exception]) -> threading.Thread:
    """Start `work` under the compile lock. The interpreter waits for it before it exits."""

    def run() -> None:
        with compile_lock, quick_switches():  # a call takes the GIL back after each kernel
            try:
                work()
            except Exception as error:
                failures.append(error)

    context = contextvars.copy_context()  # torch keeps its settings in context variables
    thread = threading.Thread(None, context.run, "dynabackend-compile", [run], daemon=False)
    thread.start()
    return thread
