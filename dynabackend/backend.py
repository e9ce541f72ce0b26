"""The entry point that `torch.compile(..., backend="dynabackend")` calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from dynabackend.frontend.autograd import compile_with_autograd
from dynabackend.options import parse_options
from dynabackend.runtime import recycling
from dynabackend.variants import Observer, compile_aten_graph


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    observer: Observer | None = None,
) -> Callable[..., Any]:
    """`observer` is shown each compilation, which is how `explain` learns of them."""
    settings = parse_options(mode, options)
    compiler = functools.partial(compile_aten_graph, options=settings, observer=observer)
    return compile_with_autograd(module, examples, compiler, eager_backward=observer is not None)


backend.reset = recycling.release  # type: ignore[attr-defined]  # `torch._dynamo.reset` calls it
