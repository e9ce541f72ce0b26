"""Runs a whole graph through ATen, and warns of what that costs."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from dynabackend.errors import FallbackWarning
from dynabackend.graph.traced import is_view, likely, tensors_of
from dynabackend.importing.signature import expression, is_plain
from dynabackend.runtime.effects import LoggingInterpreter
from dynabackend.runtime.executable import Run
from dynabackend.runtime.seeds import seed_inputs, with_seeds_on_host
from dynabackend.torch_api.symbols import is_ragged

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


def warn_of_aten(
    module: fx.GraphModule, cause: str, names: Collection[str] = (), is_failure: bool = True
) -> None:
    """Warn that the nodes with some names, or else all of a graph, are left to ATen."""
    message = f"dynabackend: {cause}. This runs through ATen"
    types = ((x.dtype, [*map(likely, x.shape)]) for x in _results(module, names) if is_plain(x))
    temporaries = ((math.prod(shape) * x.itemsize, f"{x} {shape}") for x, shape in types)
    size, kind = max(temporaries, default=(0, ""))
    if size > _NOTABLE_BYTES:
        message += f", which needs temporaries of up to {size >> 20} MiB ({kind})"
    message += ". The option strict=True raises instead." if is_failure else "."
    warnings.warn(message, FallbackWarning, stacklevel=2)


def _results(module: fx.GraphModule, names: Collection[str] = ()) -> Iterator[torch.Tensor]:
    """Yield the new tensors of the nodes with some names, or of all, as tracing recorded them."""
    for node in module.graph.nodes:
        is_call = node.op == "call_function" and node.target is not operator.getitem
        if is_call and not is_view(node) and (node.name in names or not names):
            yield from tensors_of(node)
