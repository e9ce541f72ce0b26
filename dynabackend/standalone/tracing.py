"""Traces a function of a call's leaves into a functional ATen graph, and compiles that."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from dynabackend.calling.direct import DirectCall, call_directly, needs_no_wrapper
from dynabackend.calling.failures import repairing
from dynabackend.calling.overlap import guard_overlaps, traced_overlaps
from dynabackend.capture.overrides import tracing_kernels
from dynabackend.ops.registry import DECOMPOSITIONS
from dynabackend.runtime.executable import Run
from dynabackend.standalone.examples import Examples, is_constant
from dynabackend.standalone.screening import screened
from dynabackend.torch_api import aot
from dynabackend.torch_api.core import FakeTensor, tree_flatten, tree_unflatten
from dynabackend.torch_api.floats import keeping_python_arithmetic
from dynabackend.torch_api.ops import python_kernels

_COMPUTED = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool


class _Flat(torch.nn.Module):
    """Wraps a function as a module that takes and returns only tensors and symbolic numbers."""

    def __init__(self, function: Callable[[list[Any]], Any], examples: Examples) -> None:
        super().__init__()
        self.function = function
        self.examples = examples
        self.run = self.unscreened

    def forward(self, *inputs: Any) -> list[Any]:
        return self.run(*inputs)

    def unscreened(self, *inputs: Any) -> list[Any]:
        leaves = list(self.examples.values)
        for position, value in zip(self.examples.passed, inputs, strict=True):
            leaves[position] = value
        with fx.traceback.preserve_node_meta():
            self.results, self.structure = tree_flatten(self.function(leaves))
        for result in self.results:
            if not (isinstance(result, _COMPUTED) or is_constant(result)):
                raise NotImplementedError(f"it returns a {type(result).__name__} that may change")
        return [result for result in self.results if isinstance(result, _COMPUTED)]

    __call__ = forward  # global hooks are meant for the user's modules


def trace(
    function: Callable[[list[Any]], Any],
    examples: Examples,
    compiler: Callable[[fx.GraphModule, Sequence[Any]], Run],
    uncompiled: Callable[..., Any],
) -> Callable[..., Any]:
    """Trace and compile `function`, and return a function that takes all the leaves of a call.

    `uncompiled` takes a reason or None, and the leaves. This may raise `LeftToEager`.
    """
    flat, passed = _Flat(function, examples), examples.passed
    inputs = [examples.values[position] for position in passed]
    seen: list[Any] = []

    def compile_inference(module: fx.GraphModule, aten_inputs: Sequence[Any]) -> Any:
        seen[:] = aot.traced_metadata(), compiler(module, aten_inputs)
        return seen[1]

    with (
        aot.tracing(aot.TracingContext(examples.mode)),
        _without_error_logs(),
        aot.keeping_random_draws(),
        keeping_python_arithmetic(),
        python_kernels(tracing_kernels(inputs)),
    ):
        flat.run = screened(flat.unscreened, inputs, examples.mode)
        compiled = aot.aot_module_simplified(
            flat,  # type: ignore[arg-type]
            inputs,
            fw_compiler=compile_inference,  # type: ignore[arg-type]
            decompositions=DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )
        metadata, program = seen
        if needs_no_wrapper(metadata, inputs):
            compiled = call_directly(program, DirectCall.of(metadata))
    structure = flat.structure
    constants = {n: x for n, x in enumerate(flat.results) if not isinstance(x, _COMPUTED)}
    is_one_value = structure.is_leaf() and not constants

    def run(*leaves: Any) -> Any:
        results = compiled(*[leaves[position] for position in passed])
        if is_one_value:
            return results[0]
        results = list(results)
        for position, constant in constants.items():
            results.insert(position, constant)
        return tree_unflatten(results, structure)

    updates = zip(passed, metadata.input_info, strict=True)
    mutated = {n for n, info in updates if info.mutates_data or info.mutates_metadata}
    is_static = not examples.shape_env.var_to_range
    allowed = traced_overlaps(examples.values, mutated)
    call = repairing(run, functools.partial(uncompiled, None)) if mutated else run
    if_overlapping = functools.partial(uncompiled, "a tensor that it mutates may overlap another")
    return guard_overlaps(call, if_overlapping, examples.values, mutated, is_static, allowed)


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
