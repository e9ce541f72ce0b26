"""Compiles on another thread while calls go on."""

from __future__ import annotations

import contextvars
import sys
import threading
from collections.abc import Callable

from dynabackend.torch_api.ops import compile_lock
from dynabackend_codegen.locks import undoing

# A call takes the GIL back after each kernel, and would wait 5 ms for it every time.
_SWITCH_SECONDS = 5e-5


def in_background(work: Callable[[], None], failures: list[Exception]) -> threading.Thread:
    """Start `work` under the compile lock. The interpreter waits for it before it exits."""

    def run() -> None:
        with compile_lock:
            usual = sys.getswitchinterval()
            with undoing(lambda: sys.setswitchinterval(usual)):
                sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
                try:
                    work()
                except Exception as error:
                    failures.append(error)

    context = contextvars.copy_context()  # torch keeps its settings in context variables
    thread = threading.Thread(None, context.run, "dynabackend-compile", [run], daemon=False)
    thread.start()
    return thread
