"""Calls an inference graph without AOTAutograd's run-time wrappers, where they have no work.

They cost several microseconds, which is more than a small kernel does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dynabackend.frontend.importing.signature import is_plain
from dynabackend.torch_api.aot import (
    OutputType,
    ViewAndMutationMeta,
    has_trial_run,
    mark_varying_dims,
)
from dynabackend.torch_api.core import is_any_autocast_enabled

Run = Callable[[list[Any]], Any]


def needs_no_wrapper(metadata: ViewAndMutationMeta, examples: Sequence[Any]) -> bool:
    """Dynamo guards all that is read here: types, `requires_grad`, grad mode and autocast."""
    tensors = [example for example in examples if isinstance(example, torch.Tensor)]
    return (
        all(map(is_plain, tensors))
        and all(isinstance(x, torch.Tensor | torch.SymInt | int) for x in examples)
        # Repeated and overlapping arguments are merged, and subclasses taken apart.
        and len(metadata.input_info) == len(examples)
        and all(output.output_type is OutputType.non_alias for output in metadata.output_info)
        and not (metadata.num_mutated_inp_runtime_indices or metadata.num_intermediate_bases)
        and not (metadata.tokens or metadata.is_rng_op_functionalized)
        and metadata.grad_enabled_mutation is None
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and not is_any_autocast_enabled()
        and not has_trial_run()
    )


def call_directly(run: Run, metadata: ViewAndMutationMeta) -> Callable[..., Any]:
    mutated = metadata.mutated_graph_handled_indices_seen_by_autograd
    varying = [(n, o.dynamic_dims) for n, o in enumerate(metadata.output_info) if o.dynamic_dims]

    def call(*args: Any) -> Any:
        return run([*args])

    def call_and_record(*args: Any) -> Any:
        if mutated:
            torch.autograd.graph.increment_version([args[position] for position in mutated])
        outputs = run([*args])
        for position, dims in varying:
            mark_varying_dims(outputs[position], dims)
        return outputs

    return call_and_record if mutated or varying else call
