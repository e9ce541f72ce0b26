"""Runs a whole graph through ATen, and warns of what that costs."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from dynabackend.errors import FallbackWarning
from dynabackend.graph.graph import Graph, leaves, tensors_in
from dynabackend.importing.signature import expression, is_plain
from dynabackend.planning.costs import nbytes
from dynabackend.runtime.effects import LoggingInterpreter
from dynabackend.runtime.executable import Run
from dynabackend.runtime.seeds import seed_inputs, with_seeds_on_host
from dynabackend.torch_api.ops import OpOverload
from dynabackend.torch_api.symbols import hint_of, is_ragged

_NOTABLE_BYTES = 16 << 20


def through_aten(module: fx.GraphModule) -> Run:
    def run(args: list[Any]) -> Any:
        return LoggingInterpreter(module).boxed_run(args)

    return with_seeds_on_host(run, seed_inputs(module))


def largest_result_bytes(module: fx.GraphModule, args: Sequence[Any]) -> float:
    """Return the size of the largest tensor that ATen would make for a call, or infinity."""
    values: dict[Any, int] = {}
    for node, arg in zip(module.graph.find_nodes(op="placeholder"), args, strict=True):
        traced = node.meta.get("val")
        if isinstance(traced, torch.Tensor) and is_plain(traced):
            values.update(zip(map(expression, traced.shape), arg.shape, strict=True))
        elif isinstance(traced, torch.SymInt) and not is_ragged(traced):
            values[expression(traced)] = arg
    types = {(tuple(map(expression, x.shape)), x.itemsize) for x in _results(module) if is_plain(x)}
    sizes = [sympy.Mul(*shape, itemsize).xreplace(values) for shape, itemsize in types]
    return max((int(n) if sympy.S(n).is_number else math.inf for n in sizes), default=0)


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
    for value in _results(module):
        shape = [size if isinstance(size, int) else hint_of(size) or 1 for size in value.shape]
        yield math.prod(shape) * value.element_size(), f"{value.dtype} {shape}"


def _results(module: fx.GraphModule) -> Iterator[torch.Tensor]:
    for node in module.graph.nodes:
        is_view = isinstance(node.target, OpOverload) and node.target.is_view
        if node.op == "call_function" and not (is_view or node.target is operator.getitem):
            yield from (x for x in leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
