"""Takes Dynamo's graph through the three stages: capture, compilation and calling."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from dynabackend.caching.programs import Compiler
from dynabackend.caching.traces import capture
from dynabackend.calling.eager import run_eagerly
from dynabackend.calling.wrapping import replacement, runs_eagerly_now


def drive(
    compiler: Compiler, module: fx.GraphModule, examples: Sequence[Any]
) -> Callable[..., Any]:
    """Return the function that replaces Dynamo's graph. Each stage first looks in the cache."""
    if runs_eagerly_now():
        return functools.partial(run_eagerly, module)
    record = capture(compiler, module, examples)
    runs = record.start(is_lazy=not compiler.observer)
    compile_again = functools.partial(drive, compiler)  # for higher derivatives
    return replacement(record.compiled(runs), module, examples, compile_again)
