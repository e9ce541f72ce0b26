"""Locks and passing changes that a forked child, such as a DataLoader worker, does not inherit."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def fork_safe_lock() -> Any:
    """A re-entrant lock. The thread that held it at the fork does not exist in the child."""
    lock: Any = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lock._at_fork_reinit)
    return lock


def wait_at_forks(lock: Any) -> None:
    """Fork only while no other thread holds a re-entrant lock, whose holders wait for nothing."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit
        )


_pending: dict[object, tuple[int, Callable[[], object]]] = {}  # each with its thread


@contextmanager
def undone_in_children(undo: Callable[[], object]) -> Iterator[None]:
    """Call `undo` in a child that another thread forks, where this block will never end."""
    _pending[token := object()] = threading.get_ident(), undo
    try:
        yield
    finally:
        del _pending[token]


@contextmanager
def undoing(undo: Callable[[], object]) -> Iterator[None]:
    """Call `undo` at the end of the block, or in a child that another thread forks before that."""
    with undone_in_children(undo):
        try:
            yield
        finally:
            undo()


def _undo_the_changes_of_other_threads() -> None:
    for token, (thread, undo) in reversed(list(_pending.items())):
        if thread != threading.get_ident():
            del _pending[token]
            undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_the_changes_of_other_threads)
