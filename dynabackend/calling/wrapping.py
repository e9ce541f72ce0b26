"""Makes the function that replaces Dynamo's graph, around its compiled graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from dynabackend.calling.direct import DirectCall, call_directly
from dynabackend.calling.eager import run_eagerly
from dynabackend.calling.failures import repairing
from dynabackend.calling.function import complete
from dynabackend.calling.gradients import Compiler
from dynabackend.calling.overlap import Overlap, guard_overlaps
from dynabackend.calling.replay import Replay
from dynabackend.calling.summary import JointSummary
from dynabackend.runtime.aten_graph import AtenGraph
from dynabackend.runtime.executable import Run
from dynabackend.torch_api import core
from dynabackend.torch_api.dynamo import guard_dual_level
from dynabackend.torch_api.wrappers import has_trial_run, without_alias_check

_PLAIN = (torch.Tensor, torch.nn.Parameter, core.FakeTensor)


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


class Wrapped(NamedTuple):
    call: Callable[..., Any]  # the boxed program if it is called directly, or else its wrappers
    function: Any = None  # the `autograd.Function` of a training graph


@dataclass(frozen=True)
class Compiled:
    """The compiled graphs of one of Dynamo's, inside AOTAutograd's wrappers."""

    wrapped: Wrapped
    calling: Calling | None
    graphs: Mapping[str, AtenGraph]  # by role
    backward_without: Callable[[int], Run]  # it compiles the backward graph for absent tangents


def runs_eagerly_now() -> bool:
    """Return whether forward mode is on, in which kernels would drop tangents. It adds a guard."""
    guard_dual_level()
    return core.dual_level() >= 0


def replacement(
    compiled: Compiled, module: fx.GraphModule, examples: Sequence[Any], compile_again: Compiler
) -> Callable[..., Any]:
    """Return the function that replaces Dynamo's graph."""
    function = finish(compiled, lambda: module, examples, compile_again)
    has_inputs = any(isinstance(example, torch.Tensor) for example in examples)
    if has_inputs and not any(map(core.is_fake, examples)):
        return function  # Dynamo guards on the types of inputs
    if has_trial_run():
        return function  # AOTAutograd itself answers DDP's trial run

    # Fake tensors have no memory. A graph that was compiled with them may still get real ones.
    def call(*args: Any) -> Any:
        is_faking = core.active_fake_mode() is not None or any(map(core.is_fake, args))
        return run_eagerly(module, *args) if is_faking else function(*args)

    return call


def finish(
    compiled: Compiled,
    module: Callable[[], fx.GraphModule],
    examples: Sequence[Any],
    compile_again: Compiler,
) -> Callable[..., Any]:
    """Add what AOTAutograd lacks: second derivatives, and eager's handling of updated inputs."""
    (inner, function), calling = compiled.wrapped, compiled.calling
    if calling is None:
        return inner
    subclasses = (x for x in examples if isinstance(x, torch.Tensor) and type(x) not in _PLAIN)
    if not (calling.direct or all(map(core.is_traceable_wrapper_subclass, subclasses))):
        inner = without_alias_check(inner)
    if joint := calling.joint:
        replay = Replay(
            module(), examples, function, compiled.graphs["forward"], joint, compile_again
        )
        complete(function, replay, joint, compiled.backward_without)

    def eager(*args: Any) -> Any:
        return run_eagerly(module(), *args)

    again, call = eager if calling.mutated else None, inner
    if calling.direct:
        call = call_directly(inner, calling.direct, again)
    elif again:
        call = repairing(inner, again)
    mutated = set(calling.mutated)
    guarded = guard_overlaps(call, eager, examples, mutated, calling.is_static, calling.overlaps)
    if guarded is not call and calling.direct and calling.overlap_test:
        return call_directly(inner, calling.direct, again, (calling.overlap_test, guarded))
    return guarded


def is_module_state(placeholder: fx.Node, example: Any) -> bool:
    """Return whether an input is a parameter or a buffer. A plain attribute is neither."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    holder = getattr(getattr(source, "base", None), "member", None)
    return holder in (core.PARAMETERS, core.BUFFERS) or isinstance(example, torch.nn.Parameter)
