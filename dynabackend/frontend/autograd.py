"""AOTAutograd: from Dynamo's graph to functional ATen graphs, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition

from dynabackend.ops.registry import DECOMPOSITIONS

# Takes an ATen graph, its example inputs and a `role`; returns a boxed function.
GraphCompiler = Callable[..., Callable[[list[Any]], Any]]


def compile_with_autograd(
    module: fx.GraphModule, examples: Sequence[Any], compiler: GraphCompiler, eager_backward: bool
) -> Callable[..., Any]:
    """With `eager_backward`, the backward graph is compiled now rather than at its first use."""
    trace = aot_autograd(
        fw_compiler=functools.partial(compiler, role="forward"),
        bw_compiler=functools.partial(compiler, role="backward"),
        inference_compiler=functools.partial(compiler, role="inference"),
        partition_fn=default_partition,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=eager_backward):
        return trace(module, examples)
