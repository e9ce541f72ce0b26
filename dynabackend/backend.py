"""The entry point that `torch.compile(..., backend="dynabackend")` calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from dynabackend.options import parse_options
from dynabackend.pipeline import Observer, Pipeline
from dynabackend.runtime import recycling


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    observer: Observer | None = None,
) -> Callable[..., Any]:
    """Compile a Dynamo graph. `observer` is shown each compilation, as `explain` needs."""
    return Pipeline(parse_options(mode, options), observer).compile_captured(module, examples)


backend.reset = recycling.release  # type: ignore[attr-defined]  # `torch._dynamo.reset` calls it
