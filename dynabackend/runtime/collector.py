"""Keeps Python's cycle collector from running for a while."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from dynabackend_codegen.locks import undoing


@contextmanager
def paused_collection() -> Iterator[None]:
    """Stop collections in all threads, though not in a child that one of them forks."""
    with undoing(gc.enable if gc.isenabled() else lambda: None):
        gc.disable()
        yield
