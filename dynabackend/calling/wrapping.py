"""Makes the function that replaces Dynamo's graph, around its compiled graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from dynabackend.calling.direct import DirectCall, write_call
from dynabackend.calling.eager import run_eagerly
from dynabackend.calling.function import complete
from dynabackend.calling.overlap import Overlap, guard_overlaps
from dynabackend.calling.replay import Replay
from dynabackend.calling.summary import JointSummary
from dynabackend.calling.unused import WithoutTangents
from dynabackend.runtime.executable import Run
from dynabackend.torch_api import core
from dynabackend.torch_api.wrappers import Wrapped, rewrapped, without_alias_check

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
    wrap: Callable[[Mapping[str, Run]], Wrapped] | None = None  # it applies those of a fresh trace


def wrapped(
    captured: Captured,
    runs: Mapping[str, Run],
    module: Callable[[], fx.GraphModule],
    examples: Sequence[Any],
    driver: Driver,
) -> Callable[..., Any]:
    """Wrap the boxed function of each role, in the modes that its calls are made in.

    To AOTAutograd's wrappers it adds second derivatives, and eager's handling of updated inputs.
    """
    calling, graphs = captured.calling, captured.graphs
    if calling and calling.direct:
        inner, function = runs["inference"], None
    elif captured.wrap:
        inner, function = captured.wrap(runs)
    else:  # compiled autograd takes the backward graph apart, so it gets one of its own
        copy = lambda: replace(graphs["backward"]).module
        inner, function = rewrapped(captured.wrappers, runs, copy)
    if calling is None:
        return inner
    subclasses = (x for x in examples if isinstance(x, torch.Tensor) and type(x) not in _PLAIN)
    if not all(map(core.is_traceable_wrapper_subclass, subclasses)):
        inner = without_alias_check(inner)
    if joint := calling.joint:
        forward, backward = graphs["forward"], graphs["backward"]
        replay = Replay(module(), examples, function, forward, joint, driver.compile)
        without = lambda tangents: driver.variants(WithoutTangents(backward, tangents))
        complete(function, replay, joint, lambda absent: without(absent).first(is_lazy=True))

    def eager(*args: Any) -> Any:
        return run_eagerly(module(), *args)

    again = eager if calling.mutated else None
    call = write_call(inner, calling.direct, again) if calling.direct or again else inner
    guarded = guard_overlaps(
        call, eager, examples, set(calling.mutated), calling.is_static, calling.overlaps
    )
    if guarded is not call and calling.overlap_test:
        return write_call(inner, calling.direct, again, (calling.overlap_test, guarded))
    return guarded


def is_module_state(placeholder: fx.Node, example: Any) -> bool:
    """Return whether an input is a parameter or a buffer. A plain attribute is neither."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    holder = getattr(getattr(source, "base", None), "member", None)
    return holder in (core.PARAMETERS, core.BUFFERS) or isinstance(example, torch.nn.Parameter)
