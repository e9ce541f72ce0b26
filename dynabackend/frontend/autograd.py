"""AOTAutograd: from Dynamo's graph to functional ATen graphs, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from dynabackend.frontend.direct import Run, call_directly, needs_no_wrapper
from dynabackend.frontend.overlap import guard_overlaps
from dynabackend.ops.registry import DECOMPOSITIONS

# Takes an ATen graph, its example inputs and a `role`; returns a boxed function.
GraphCompiler = Callable[..., Run]


def compile_with_autograd(
    module: fx.GraphModule, examples: Sequence[Any], compiler: GraphCompiler, eager_backward: bool
) -> Callable[..., Any]:
    """With `eager_backward`, the backward graph is compiled now rather than at its first use."""
    trace = _Trace(compiler)
    compiled = trace.run(module, examples, eager_backward)
    metadata = trace.metadata
    # Compiled autograd passes lists, which AOTAutograd flattens behind a wrapper of its own.
    if metadata is None or any(isinstance(x, list | tuple | dict) for x in examples):
        return compiled
    if trace.inference and needs_no_wrapper(metadata, examples) and not _gives_subclass(module):
        compiled = call_directly(trace.inference, metadata)
    mutated = {n for n, info in enumerate(metadata.input_info) if info.mutates_data}
    if mutated and len(metadata.input_info) != len(examples):
        mutated = set(range(len(examples)))  # the positions are those of rearranged arguments
    return guard_overlaps(compiled, module, examples, mutated, trace.is_static)


def _gives_subclass(module: fx.GraphModule) -> bool:
    outputs = module.graph.output_node().all_input_nodes
    return any(is_traceable_wrapper_subclass(node.meta.get("example_value")) for node in outputs)


class _Trace:
    """One run of AOTAutograd, and what it let us see on the way."""

    def __init__(self, compiler: GraphCompiler) -> None:
        self.compiler = compiler
        self.metadata: ViewAndMutationMeta | None = None
        self.inference: Run | None = None
        self.is_static = False

    def run(
        self, module: fx.GraphModule, examples: Sequence[Any], eager_backward: bool
    ) -> Callable[..., Any]:
        trace = aot_autograd(
            fw_compiler=functools.partial(self._compile, role="forward"),
            bw_compiler=functools.partial(self.compiler, role="backward"),
            inference_compiler=functools.partial(self._compile, role="inference"),
            partition_fn=default_partition,
            decompositions=DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=eager_backward):
            return trace(module, examples)

    def _compile(self, module: fx.GraphModule, examples: Sequence[Any], role: str) -> Run:
        context = TracingContext.try_get()
        self.metadata = context.fw_metadata if context else None
        tensors = [example for example in examples if isinstance(example, torch.Tensor)]
        self.is_static = not has_free_symbols(tensors)
        run = self.compiler(module, examples, role=role)
        if role == "inference":
            self.inference = run
        return run
