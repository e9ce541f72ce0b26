"""The entry point that `torch.compile(..., backend="dynabackend")` calls."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import fx

from dynabackend.caching.programs import Compiler
from dynabackend.calling.eager import EagerGraph
from dynabackend.errors import FallbackWarning, LeftToEager, TracingFailed
from dynabackend.options import parse_options
from dynabackend.runtime import recycling
from dynabackend.runtime.compiling import import_ahead
from dynabackend.saved import SavedFunction
from dynabackend.torch_api.wrappers import is_compiling_ahead

if TYPE_CHECKING:
    from dynabackend.pipeline import Observer


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    observer: Observer | None = None,
) -> Callable[..., Any]:
    """Compile a Dynamo graph. `observer` is shown each compilation, as `explain` needs."""
    compiler = Compiler(parse_options(mode, options), observer)
    if is_compiling_ahead():
        return SavedFunction.compile(compiler, module, examples)
    try:
        return compiler.compile_captured(module, examples)
    except LeftToEager as reason:
        if compiler.options.strict and isinstance(reason, TracingFailed):
            raise
        message = f"dynabackend: a graph runs eagerly, since {reason}."
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return EagerGraph(module, str(reason))


backend.reset = recycling.release  # type: ignore[attr-defined]  # `torch._dynamo.reset` calls it
import_ahead()
