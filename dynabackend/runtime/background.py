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


class Job:
    """Starts `work` under the compile lock. The interpreter waits for it before it exits."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._error: Exception | None = None
        run = contextvars.copy_context().run  # torch keeps its settings in context variables
        self._thread = threading.Thread(
            target=run, args=(self._run, work), name="dynabackend-compile", daemon=False
        )
        self._thread.start()

    def is_running(self) -> bool:
        return self._thread.is_alive()  # it is not, in a forked child

    def take_error(self) -> Exception | None:
        error, self._error = self._error, None
        return error

    def _run(self, work: Callable[[], None]) -> None:
        with compile_lock:
            usual = sys.getswitchinterval()
            with undoing(lambda: sys.setswitchinterval(usual)):
                sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
                try:
                    work()
                except Exception as error:
                    self._error = error
