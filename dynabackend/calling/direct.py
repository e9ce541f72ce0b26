"""Calls a graph without AOTAutograd's run-time wrappers, where they have no work.

They cost several microseconds, which is more than a small kernel does. So does each wrapper of
our own, so their work is written out as one function.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from dynabackend.calling.failures import repair
from dynabackend.importing.signature import is_plain
from dynabackend.runtime.draws import tape
from dynabackend.torch_api.core import increment_versions, is_any_autocast_enabled
from dynabackend.torch_api.wrappers import (
    VARYING_DIMS,
    OutputType,
    ViewAndMutationMeta,
    has_trial_run,
)


class DirectCall(NamedTuple):
    """The little that is left to do around such a call."""

    input_count: int
    versioned: list[int]  # the updated inputs, whose version counters must advance
    varying_dims: list[list[int]]  # of each result

    @staticmethod
    def of(metadata: ViewAndMutationMeta) -> DirectCall:
        return DirectCall(
            len(metadata.input_info),
            list(metadata.mutated_graph_handled_indices_seen_by_autograd),
            [sorted(output.dynamic_dims or ()) for output in metadata.output_info],
        )


def needs_no_wrapper(
    metadata: ViewAndMutationMeta, examples: Sequence[Any], trains: bool = False
) -> bool:
    """Return whether the graph can be called directly. Dynamo guards all that is read here."""
    tensors = [example for example in examples if isinstance(example, torch.Tensor)]
    kinds = {OutputType.non_alias, OutputType.unsafe_view_alias if trains else None}
    return (
        all(map(is_plain, tensors))
        and all(isinstance(x, torch.Tensor | torch.SymInt | int) for x in examples)
        # Repeated and overlapping arguments are merged, and subclasses taken apart.
        and len(metadata.input_info) == len(examples)
        and all(output.output_type in kinds for output in metadata.output_info)
        and not (metadata.num_mutated_inp_runtime_indices or metadata.num_intermediate_bases)
        and not (metadata.tokens or metadata.is_rng_op_functionalized)
        and metadata.grad_enabled_mutation is None
        and trains == (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and not is_any_autocast_enabled()
        and not has_trial_run()
    )


def write_call(
    run: Callable[..., Any],
    direct: DirectCall | None,
    eager: Callable[..., Any] | None,
    unless: tuple[str, Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """Return a function that passes its arguments to `run`, in a list if the call is `direct`.

    With `eager`, it calls `repair` on any error. `unless` holds the source of a condition on the
    arguments `a0, a1, ...`, and a function that takes the calls for which it is true.
    """
    scope: dict[str, Any] = {"math": math, "torch": torch, "__name__": __name__}
    scope |= {"run": run, "increment_versions": increment_versions, "eager": eager}
    scope |= {"tape": tape, "repair": repair}
    args = "".join(f"a{n}, " for n in range(direct.input_count)) if direct else "*args"
    lines, call = [f"def call({args}):"], f"run([{args}])" if direct else "run(*args)"
    if unless:
        condition, scope["otherwise"] = unless
        lines.append(f"if {condition}: return otherwise({args})")
    if direct and direct.versioned:
        lines.append(f"increment_versions(({''.join(f'a{n}, ' for n in direct.versioned)}))")
    if eager:
        lines += ["earlier, tape.log = tape.log, []", f"try: outputs = {call}"]
        lines.append(f"except Exception as error: repair(eager, error, {args}); raise")
        lines.append("finally: tape.log = earlier")
    else:
        lines.append(f"outputs = {call}")
    for n, dims in enumerate(direct.varying_dims if direct else ()):
        if dims:
            lines.append(f"outputs[{n}].{VARYING_DIMS} = {set(dims)}")
    exec(compile("\n    ".join([*lines, "return outputs"]), "<dynabackend call>", "exec"), scope)
    return scope.pop("call")
