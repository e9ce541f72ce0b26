"""Runs a whole graph through ATen, and warns of what that costs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from dynabackend.errors import FallbackWarning
from dynabackend.graph.graph import Graph, tensors_in
from dynabackend.planning.costs import nbytes
from dynabackend.runtime.program import Run
from dynabackend.torch_api.core import base_of
from dynabackend.torch_api.symbols import hint_of

_NOTABLE_BYTES = 16 << 20


def through_aten(module: fx.GraphModule) -> Run:
    def run(args: list[Any]) -> Any:
        return fx.Interpreter(module).boxed_run(args)

    return run


def warn_of_graph(module: fx.GraphModule, cause: str, is_failure: bool = True) -> None:
    _warn(cause, _traced_results(module), is_failure)


def warn_of_declined(graph: Graph, declined: Mapping[str, str]) -> None:
    """Warn of the nodes that `declined` names, each with the failure that left it to ATen."""
    results = tensors_in([node.result for node in graph.calls if node.name in declined])
    temporaries = [(nbytes(tensor), str(tensor.type)) for tensor in results]
    _warn("; ".join(dict.fromkeys(declined.values())), temporaries, is_failure=True)


def _warn(cause: str, temporaries: Iterable[tuple[int, str]], is_failure: bool) -> None:
    size, kind = max(temporaries, default=(0, ""))
    message = f"dynabackend: {cause}. This runs through ATen"
    if size > _NOTABLE_BYTES:
        message += f", which needs temporaries of up to {size >> 20} MiB ({kind})"
    message += ". The option strict=True raises instead." if is_failure else "."
    warnings.warn(message, FallbackWarning, stacklevel=3)


def _traced_results(module: fx.GraphModule) -> Iterator[tuple[int, str]]:
    """Yield the bytes and the type of each result, as far as tracing recorded them."""
    for node in module.graph.nodes:
        value = node.meta.get("val")
        is_result = node.op == "call_function" and isinstance(value, torch.Tensor)
        if is_result and base_of(value) is None:
            shape = [size if isinstance(size, int) else hint_of(size) or 1 for size in value.shape]
            yield math.prod(shape) * value.element_size(), f"{value.dtype} {shape}"
