"""Compiles a function of a call's leaves, by the way that Dynamo's graphs take."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from dynabackend.calling.examples import Examples, is_constant
from dynabackend.driver import Driver
from dynabackend.graph.traced import module_of
from dynabackend.standalone.screening import screened
from dynabackend.torch_api.core import FakeTensor, tree_flatten, tree_leaves, tree_unflatten
from dynabackend.torch_api.wrappers import TracingContext, tracing

_COMPUTED = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool


def compile_function(
    function: Callable[[list[Any]], Any],
    examples: Examples,
    driver: Driver,
    uncompiled: Callable[..., Any],
) -> Callable[..., Any]:
    """Return a function that takes all the leaves of a call. This may raise `LeftToEager`.

    `uncompiled` takes the leaves of the calls that fail, or whose arguments overlap.
    """
    inputs, passed = examples.inputs, examples.passed
    constants: dict[int, Any] = {}  # among the results
    structure: Any = None

    def traced(*inputs: Any) -> list[Any]:
        nonlocal constants, structure
        with fx.traceback.preserve_node_meta():
            results, structure = tree_flatten(function(examples.leaves_with(inputs)))
        constants = {n: x for n, x in enumerate(results) if not isinstance(x, _COMPUTED)}
        if others := [x for x in constants.values() if not is_constant(x)]:
            raise NotImplementedError(f"it returns a {type(others[0]).__name__} that may change")
        return [x for n, x in enumerate(results) if n not in constants]

    def eager(*inputs: Any) -> list[Any]:
        results = tree_leaves(uncompiled(*examples.leaves_with(inputs)))
        return [x for n, x in enumerate(results) if n not in constants]

    with tracing(TracingContext(examples.mode)), _without_error_logs():
        module = module_of(screened(traced, inputs, examples.mode), len(inputs))
        compiled = driver.compile(module, inputs, eager=module_of(eager, len(inputs)))
    is_one_value = structure.is_leaf() and not constants

    def run(*leaves: Any) -> Any:
        results = compiled(*[leaves[position] for position in passed])
        if is_one_value:
            return results[0]
        results = list(results)
        for position, constant in constants.items():
            results.insert(position, constant)
        return tree_unflatten(results, structure)

    return run


@contextmanager
def _without_error_logs() -> Iterator[None]:
    """Silence the traceback that fake tensors log for each error, since we report it ourselves."""
    logger = logging.getLogger(FakeTensor.__module__)
    drop = lambda record: False
    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)
