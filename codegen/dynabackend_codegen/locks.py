"""Locks that a forked child, such as a DataLoader worker, does not inherit as held."""

from __future__ import annotations

import os
import threading
from typing import Any


def fork_safe_lock() -> Any:
    """A re-entrant lock. The thread that held it at the fork does not exist in the child."""
    lock: Any = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lock._at_fork_reinit)
    return lock
