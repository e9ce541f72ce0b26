"""Completes the `autograd.Function` that AOTAutograd makes of a training graph.

As it comes, it has no second derivative, and often says nothing and gives zero. It also gives
zeros, where eager gives None, to inputs that feed only unused outputs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from dynabackend.autodiff.gradients import Gradients
from dynabackend.autodiff.held import Held, rejoined
from dynabackend.autodiff.replay import Call, Replay
from dynabackend.autodiff.summary import JointSummary
from dynabackend.torch_api import core
from dynabackend.torch_api.wrappers import OutputType, ViewAndMutationMeta


def complete(function: Any, replay: Replay, joint: JointSummary) -> None:
    """Patch `function` so that second-order and vmapped backward passes run `replay`.

    Ordinary backward passes still run the compiled graph.
    """
    # No kernel overwrites a saved tensor, so `retain_graph=True` need not be refused.
    function.metadata.bw_donated_idxs = []
    compiled_forward, compiled_backward = function.forward, function.backward
    is_boxed = getattr(function, "boxed_grads_call", False)
    unused = None if function.maybe_subclass_metadata else _Unused.of(function.metadata, joint)

    def forward(ctx: Any, *args: Any) -> Any:
        ctx.call = replay.record(args)
        if unused:
            ctx.set_materialize_grads(False)
        return compiled_forward(ctx, *args)

    def run_compiled(ctx: Any, tangents: list[Any]) -> Gradients:
        absent = unused.fill(ctx, tangents) if unused else 0
        found = compiled_backward(ctx, tangents) if is_boxed else compiled_backward(ctx, *tangents)
        return unused.omit(found, absent) if unused and absent else found

    @torch.compiler.disable  # a compiled function may call `backward()`
    def backward(ctx: Any, *args: Any) -> Gradients:
        tangents = args[0] if is_boxed else list(args)
        call = ctx.call
        if not core.backward_keeps_graph():
            ctx.call = None
        is_vmapped = core.are_transforms_active() or any(
            tangent is not None and core.is_batched(tangent) for tangent in tangents
        )
        if not (torch.is_grad_enabled() or is_vmapped):
            del call
            return run_compiled(ctx, tangents)
        if call is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its inputs have been "
                "freed. Specify retain_graph=True in the first backward pass."
            )
        reason = replay.refusal(call)
        if reason is None:
            replayed = replay.gradients(call, tangents, _wanted(ctx, call), not is_vmapped)
            if call.is_private or is_vmapped:
                return tuple(replayed)
            # A write through `.data` leaves no trace, and the compiled graph has its own copies.
            with torch.no_grad():
                exact = run_compiled(ctx, tangents)
            return tuple(
                theirs if ours is None or theirs is None else rejoined(ours, theirs)
                for ours, theirs in zip(exact, replayed, strict=True)
            )
        return _Final.apply(reason, lambda: run_compiled(ctx, tangents), *tangents, *_sources(call))

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)


def _wanted(ctx: Any, call: Call) -> list[int]:
    """Return the positions of the inputs whose gradients the running backward pass will use."""
    positions = [n for n, arg in enumerate(call.args) if isinstance(arg, Held | Tensor)]
    edges = zip(positions, ctx.next_functions, strict=True)
    return [n for n, (node, _) in edges if node is not None and core.backward_reaches(node)]


def _sources(call: Call) -> list[Any]:
    return [arg.history if isinstance(arg, Held) else arg for arg in call.args]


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


class _Unused:
    """Gives None, as eager does, to inputs that feed only outputs that received no gradient."""

    def __init__(self, slots: list[int], joint: JointSummary) -> None:
        self.slots = slots  # for each tangent of the graph, its place among the function's outputs
        self.types = joint.tangent_types
        self.tangents_behind = joint.tangents_behind

    @staticmethod
    def of(metadata: ViewAndMutationMeta, joint: JointSummary) -> _Unused | None:
        owns_memory = (
            OutputType.non_alias,
            OutputType.unsafe_view_alias,
            OutputType.custom_function_view,
        )
        mutated = [metadata.input_info[n] for n in metadata.mutated_inp_runtime_indices]
        has_tangent = [info.mutates_data and info.requires_grad for info in mutated]
        has_tangent += [
            info.output_type in owns_memory
            and getattr(info, "requires_grad_for_backward", info.requires_grad)
            for info in metadata.output_info
        ]
        has_tangent += [True] * metadata.num_intermediate_bases
        slots = [slot for slot, has in enumerate(has_tangent) if has]
        lines_up = len(slots) == len(joint.tangent_types) and not metadata.tokens
        return _Unused(slots, joint) if lines_up and len(slots) > 1 else None

    def fill(self, ctx: Any, tangents: list[Any]) -> int:
        """Replace absent tangents by zeros, and return a bit mask of those that were absent."""
        absent = 0
        for number, slot in enumerate(self.slots):
            if tangents[slot] is None:
                absent |= 1 << number
                dtype, device = self.types[number]
                shape = core.output_metadata(ctx)[slot].shape
                tangents[slot] = torch.zeros(shape, dtype=dtype, device=device)
        return absent

    def omit(self, gradients: Gradients, absent: int) -> Gradients:
        return tuple(
            gradient if behind & ~absent or not behind else None
            for gradient, behind in zip(gradients, self.tangents_behind, strict=True)
        )
