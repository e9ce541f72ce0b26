"""Makes the function that replaces Dynamo's graph, from a fresh trace or from a stored one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from dynabackend.autodiff.function import complete
from dynabackend.autodiff.replay import Replay
from dynabackend.autodiff.summary import JointSummary
from dynabackend.frontend.capture.direct import DirectCall, call_directly
from dynabackend.frontend.capture.overlap import Overlap, guard_overlaps
from dynabackend.frontend.eager import redo_updates, reporting_errors, run_eagerly
from dynabackend.torch_api import core
from dynabackend.torch_api.dynamo import guard_dual_level
from dynabackend.torch_api.wrappers import has_trial_run


@dataclass(frozen=True)
class Calling:
    """What tracing found out about how to call the compiled graphs, as plain data."""

    mutated: list[int]  # the positions of the arguments that may be written to
    overlaps: list[Overlap]  # those among the arguments that tracing allowed for
    is_static: bool
    is_repeatable: bool  # it has no side effects
    direct: DirectCall | None  # if AOTAutograd's wrappers have no work
    overlap_test: str | None
    joint: JointSummary | None


@dataclass(frozen=True)
class Trace:
    compiled: Callable[..., Any]  # the boxed program if it is called directly, or else its wrappers
    calling: Calling | None = None
    function: Any = None  # the `autograd.Function` of a training graph


Tracer = Callable[[fx.GraphModule, Sequence[Any]], Trace]


def compile_with_autograd(
    tracer: Tracer, module: fx.GraphModule, examples: Sequence[Any]
) -> Callable[..., Any]:
    """Return the function that replaces Dynamo's graph, which `tracer` traces and compiles."""
    # Kernels would drop the tangents of dual tensors, and Dynamo does not tell those apart.
    guard_dual_level()
    if core.dual_level() >= 0:
        return functools.partial(run_eagerly, module)
    compiled = finish(tracer(module, examples), tracer, lambda: module, examples)
    has_inputs = any(isinstance(example, torch.Tensor) for example in examples)
    if has_inputs and not any(map(core.is_fake, examples)):
        return compiled  # Dynamo guards on the types of inputs
    if has_trial_run():
        return compiled  # AOTAutograd itself answers DDP's trial run

    # Fake tensors have no memory. A graph that was compiled with them may still get real ones.
    def call(*args: Any) -> Any:
        is_faking = core.active_fake_mode() is not None or any(map(core.is_fake, args))
        return run_eagerly(module, *args) if is_faking else compiled(*args)

    return call


def finish(
    trace: Trace, tracer: Tracer, module: Callable[[], fx.GraphModule], examples: Sequence[Any]
) -> Callable[..., Any]:
    """Add what AOTAutograd lacks: second derivatives, and eager's handling of updated inputs."""
    compiled, calling = trace.compiled, trace.calling
    if calling is None:
        return compiled
    if calling.joint:
        compile_again = functools.partial(compile_with_autograd, tracer)
        replay = Replay(module(), examples, trace.function.metadata, calling.joint, compile_again)
        complete(trace.function, replay, calling.joint)

    def eager(*args: Any) -> Any:
        return run_eagerly(module(), *args)

    def redo(error: Exception, *args: Any) -> None:
        redo_updates(module(), error, *args)

    on_error = redo if calling.mutated else None
    if calling.direct:
        compiled = call_directly(compiled, calling.direct, on_error)
    elif on_error:
        compiled = reporting_errors(compiled, on_error)
    mutated = set(calling.mutated)
    guarded = guard_overlaps(
        compiled, eager, examples, mutated, calling.is_static, calling.overlaps
    )
    if guarded is not compiled and calling.direct and calling.overlap_test:
        unless = (calling.overlap_test, guarded)
        return call_directly(trace.compiled, calling.direct, on_error, unless)
    return guarded


def is_module_state(placeholder: fx.Node, example: Any) -> bool:
    """Return whether an input is a parameter or a buffer. A plain attribute is neither."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    holder = getattr(getattr(source, "base", None), "member", None)
    return holder in (core.PARAMETERS, core.BUFFERS) or isinstance(example, torch.nn.Parameter)
