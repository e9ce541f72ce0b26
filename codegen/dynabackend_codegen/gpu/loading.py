"""Turns module text into Triton functions."""

from __future__ import annotations

import hashlib
import linecache
from functools import cache
from types import ModuleType

from dynabackend_codegen.locks import fork_safe_lock

# Triton publishes a kernel's launcher before it has loaded the kernel, so threads take turns.
loading_lock = fork_safe_lock()


@cache
def load(text: str) -> ModuleType:
    """Execute `text` as a module. Equal texts share one, so Triton compiles them once."""
    name = "dynabackend_" + hashlib.sha256(text.encode()).hexdigest()[:16]
    path = f"<{name}>"
    # Triton reads a function's source back through `inspect`.
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    module = ModuleType(name)
    exec(compile(text, path, "exec", dont_inherit=True), module.__dict__)
    return module


def is_interpreting() -> bool:
    """Return whether Triton runs kernels in its interpreter, on CPU tensors."""
    import triton

    return bool(triton.knobs.runtime.interpret)
