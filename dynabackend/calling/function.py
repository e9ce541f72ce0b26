"""Completes the `autograd.Function` that AOTAutograd makes of a training graph.

As it comes, it has no second derivative, and often says nothing and gives zero. It also
differentiates the outputs that went unused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from dynabackend.calling.gradients import Gradients
from dynabackend.calling.held import Held
from dynabackend.calling.replay import Call, JointSummary, Replay
from dynabackend.calling.tangents import ForTangents, direct_backward
from dynabackend.calling.unused import Unused
from dynabackend.graph.traced import calls_in
from dynabackend.runtime.aten_graph import AtenGraph
from dynabackend.runtime.draws import CannotRepeat, Custom, drawing_ops
from dynabackend.runtime.executable import Run
from dynabackend.runtime.variants import Variants
from dynabackend.torch_api import core, wrappers
from dynabackend.torch_api.dynamo import hidden_from_dynamo


def complete(
    function: Any,
    replay: Replay,
    joint: JointSummary,
    graph: AtenGraph,
    variants: Callable[[AtenGraph], Variants],
    adapts: bool,
) -> None:
    """Patch `function` so that second-order and vmapped backward passes run `replay`.

    Ordinary ones still run the backward `graph`, or one that is made for absent tangents or,
    if it `adapts`, for their strides.
    """
    # No kernel overwrites a saved tensor, so `retain_graph=True` need not be refused.
    function.metadata.bw_donated_idxs = []
    compiled_backward = function.backward
    is_boxed = getattr(function, "boxed_grads_call", False)
    unused = Unused(function, joint)
    is_watched = unused.count > 0
    backward_for = lambda change: variants(ForTangents(graph, change)).first(is_lazy=True)
    direct = direct_backward(function, backward_for if adapts else None, joint.forward_bytes)

    @functools.cache
    def program_for(absent: int) -> Run | None:
        return backward_for(absent) if unused.is_mixed(absent) else None

    if unused.count > 1:
        wrappers.choose_backward(function, lambda ctx: program_for(ctx.absent))

    def forward(ctx: Any, *args: Any) -> Any:
        results = replay.forward(ctx, args)
        if is_watched:
            unused.watch(ctx, results)
        return results

    def run_compiled(ctx: Any, tangents: list[Any]) -> Gradients:
        if (found := direct(ctx, tangents)) is not None:
            return found
        absent = ctx.absent = unused.fill(ctx, tangents) if is_watched else 0
        found = compiled_backward(ctx, tangents) if is_boxed else compiled_backward(ctx, *tangents)
        return unused.omit(found, absent) if absent else found

    @hidden_from_dynamo  # a compiled function may call `backward()`
    def backward(ctx: Any, *args: Any) -> Gradients:
        tangents = args[0] if is_boxed else list(args)
        call = ctx.call
        if not core.backward_keeps_graph():
            ctx.call = None
        is_vmapped = core.are_transforms_active()
        for tangent in tangents:  # a generator would take twice as long
            is_vmapped |= tangent is not None and core.is_batched(tangent)
        is_first_order = not (torch.is_grad_enabled() or is_vmapped)
        if is_first_order and not (drawing_ops and call and (op := _drawn_again(call, graph))):
            del call
            return run_compiled(ctx, tangents)
        if call is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its inputs have been "
                "freed. Specify retain_graph=True in the first backward pass."
            )
        compiles = not (is_first_order or is_vmapped)
        try:
            return replay.gradients(ctx, call, tangents, _wanted(ctx, call), compiles)
        except CannotRepeat as refusal:
            reason = str(refusal)
        if is_first_order:
            raise RuntimeError(
                f"dynabackend: a checkpoint computes {op} again, which draws random numbers. "
                "Give that op the tag torch.Tag.nondeterministic_seeded."
            )
        if is_vmapped:
            raise RuntimeError(f"dynabackend cannot batch the gradients of this graph: {reason}.")
        sources = (arg.history if isinstance(arg, Held) else arg for arg in call.args)
        return _Final.apply(reason, lambda: run_compiled(ctx, tangents), *tangents, *sources)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)


def _drawn_again(call: Call, backward: AtenGraph) -> Any:
    """Return a custom op that has drawn in a call, and that its backward graph would call again."""
    drawn = {x.op for x in call.draws if isinstance(x, Custom) and x.has_drawn}
    calls = calls_in(backward.module) if drawn else ()
    return next((node.target for node in calls if node.target in drawn), None)


def _wanted(ctx: Any, call: Call) -> list[int]:
    """Return the positions of the inputs whose gradients the running backward pass will use."""
    positions = [n for n, arg in enumerate(call.args) if isinstance(arg, Held | Tensor)]
    edges = zip(positions, ctx.next_functions, strict=True)
    return [n for n, (node, _) in edges if node is not None and core.backward_reaches(node)]


class _Final(torch.autograd.Function):
    """Returns gradients that depend on all of `sources` and raise when they are differentiated."""

    @staticmethod
    def forward(ctx: Any, reason: str, compute: Callable[[], Gradients], *sources: Any) -> Any:
        ctx.reason = reason
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> NoReturn:
        raise RuntimeError(
            f"dynabackend cannot differentiate this graph twice: {ctx.reason}. "
            "Leave that part of the program out with torch.compiler.disable."
        )
