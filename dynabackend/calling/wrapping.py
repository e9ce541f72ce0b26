"""Makes the function that replaces Dynamo's graph, around its compiled graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from dynabackend.calling.direct import DirectCall, needs_no_wrapper, write_call
from dynabackend.calling.eager import run_eagerly
from dynabackend.calling.function import complete
from dynabackend.calling.overlap import Overlap, guard_overlaps
from dynabackend.calling.replay import JointSummary, Replay
from dynabackend.runtime.executable import Run
from dynabackend.torch_api import core, wrappers

if TYPE_CHECKING:
    from dynabackend.driver import Driver

_PLAIN = (torch.Tensor, torch.nn.Parameter, core.FakeTensor)


@dataclass(frozen=True)
class Calling:
    """What tracing found out about how to call the compiled graphs, as plain data."""

    mutated: list[int]  # the positions of the arguments that may be written to
    overlaps: list[Overlap]  # those among the arguments that tracing allowed for
    is_static: bool
    direct: DirectCall | None  # if AOTAutograd's wrappers have no work
    overlap_test: str | None
    joint: JointSummary | None


@dataclass(frozen=True)
class Captured:
    """All that tracing makes of Dynamo's graph."""

    graphs: dict[str, Any]  # an `AtenGraph` for each role
    calling: Calling | None  # there is none if the inputs are not a flat list
    wrappers: Any  # AOTAutograd's, pickled, or the error that kept them from it
    wrap: Callable[[Mapping[str, Run]], Any] | None = None  # it applies those of a fresh trace
    bypass: dict[int, int] | None = None  # the sizes near which it has no kernel, if any


def wrapped(
    captured: Captured,
    runs: Mapping[str, Run],
    module: Callable[[], fx.GraphModule],
    examples: Sequence[Any],
    driver: Driver,
    adapts: bool = False,
) -> Callable[..., Any]:
    """Wrap the boxed function of each role, in the modes that its calls are made in.

    To AOTAutograd's wrappers it adds second derivatives, and eager's handling of updated inputs.
    If it `adapts`, a backward pass may be compiled again for the strides of its tangents.
    """
    calling, graphs = captured.calling, captured.graphs
    function: Any = None
    if calling and calling.direct:
        inner = runs["inference"]
    elif captured.wrap:
        inner, function = captured.wrap(runs)
    else:  # compiled autograd takes the backward graph apart, so it gets one of its own
        copy = lambda: replace(graphs["backward"]).module
        inner, function = wrappers.rewrapped(captured.wrappers, runs, copy)
    if calling is None:
        return inner
    subclasses = (x for x in examples if isinstance(x, torch.Tensor) and type(x) not in _PLAIN)
    if not all(map(core.is_traceable_wrapper_subclass, subclasses)):
        inner = wrappers.without_alias_check(inner)
    direct = calling.direct
    if joint := calling.joint:
        if _needs_only_apply(function, examples, joint):
            inner, direct = lambda args: function.apply(*args), DirectCall.of(function.metadata)
            if joint.device_types == {"cpu"} and wrappers.tangent_tests(function):
                function.forward = staticmethod(wrappers.plain_forward(function))
        forward, backward = graphs["forward"], graphs["backward"]
        replay = Replay(module(), examples, function, forward, joint, driver.compile)
        complete(function, replay, joint, backward, driver.variants, adapts)

    def eager(*args: Any) -> Any:
        return run_eagerly(module(), *args)

    again = eager if calling.mutated else None
    call = write_call(inner, direct, again) if direct or again else inner
    guarded = guard_overlaps(
        call, eager, examples, set(calling.mutated), calling.is_static, calling.overlaps
    )
    if guarded is not call and calling.overlap_test:
        return write_call(inner, calling.direct, again, (calling.overlap_test, guarded))
    return guarded


def _needs_only_apply(function: Any, examples: Sequence[Any], joint: JointSummary) -> bool:
    """AOTAutograd's wrapper also detaches inputs that get no gradient, and turns off some hooks."""
    pairs = zip(function.metadata.input_info, joint.tangents_behind, strict=False)
    return (
        needs_no_wrapper(function.metadata, examples, trains=True)
        and all(behind or not info.requires_grad for info, behind in pairs)
        and not (function.maybe_subclass_metadata or core.saved_tensor_hooks(True))
    )


def is_module_state(placeholder: fx.Node, example: Any) -> bool:
    """Return whether an input is a parameter or a buffer. A plain attribute is neither."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    holder = getattr(getattr(source, "base", None), "member", None)
    return holder in (core.PARAMETERS, core.BUFFERS) or isinstance(example, torch.nn.Parameter)
