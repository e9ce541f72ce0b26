"""Runs a Dynamo graph as the user's program would have run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.autograd.function import once_differentiable

from dynabackend.calling.operators import is_loop, take_over_operators
from dynabackend.graph.traced import calls_in
from dynabackend.torch_api import core, ops

# A frame of `once_differentiable`, which leaves no other mark in a graph.
_ONCE = re.compile(r'autograd.function\.py", line \d+, in wrapper')


def run_eagerly(module: fx.GraphModule, *args: Any) -> Any:
    return Eager(module).run(*args)


@dataclass(frozen=True)
class EagerGraph:
    """Stands in for a graph that is not compiled."""

    module: fx.GraphModule
    reason: str

    def __call__(self, *args: Any) -> Any:
        return run_eagerly(self.module, *args)


def can_skip_effects(module: fx.GraphModule, args: Sequence[Any]) -> bool:
    """Return whether a repeated run can leave out the side effects of a graph that has some."""
    calls = calls_in(module)
    effects = [node for node in calls if ops.has_effects(node.target)]
    # The ops of a subclass may communicate, which Dynamo's graph does not show.
    communicates = any("c10d" in str(node.target) for node in calls)
    communicates |= any(map(core.is_traceable_wrapper_subclass, args))
    return bool(effects) and not (communicates or any(node.users for node in effects))


class Eager(fx.Interpreter):
    """A run that `is_repeated` leaves out side effects, which have already happened."""

    def __init__(
        self, module: fx.GraphModule, is_repeated: bool = False, keeps_grad_mode: bool = False
    ) -> None:
        take_over_operators(module)
        super().__init__(module)
        self._is_repeated = is_repeated
        self._keeps_grad_mode = keeps_grad_mode
        self.extra_traceback = False  # errors keep eager's messages
        self._autocasts: list[Any] = []

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with core.restoring_modes():
                return super().run(*args, **kwargs)
        except BaseException:
            for autocast in reversed(self._autocasts):
                core.exit_autocast(autocast)
            raise

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if inlined := _body_of(target, args):
            return Eager(inlined[0], self._is_repeated).run(*inlined[1])
        if target is ops.autograd_function_apply and self._is_repeated:
            return _apply_differentiably(*args, **kwargs)
        if self._is_repeated and is_loop(target):
            args = tuple(Eager(x, True).run if isinstance(x, fx.GraphModule) else x for x in args)
        if self._is_repeated and ops.has_effects(target):
            return None
        if self._keeps_grad_mode and target is core.set_grad_enabled:
            return None
        result = super().call_function(target, args, kwargs)
        if target is core.enter_autocast:
            self._autocasts.append(result)
        elif target is core.exit_autocast and args[0] in self._autocasts:
            self._autocasts.remove(args[0])
        return result


def _body_of(target: Any, args: Sequence[Any]) -> tuple[fx.GraphModule, Sequence[Any]] | None:
    """Return the graph that a higher-order op comes down to, and its operands.

    Called as they stand, these ops draw fresh random numbers in the backward pass.
    """
    name = target.name() if isinstance(target, ops.HigherOrderOperator) else None
    if name == "cond" and not (core.is_fake(args[0]) or core.are_transforms_active()):
        return args[1 if args[0] else 2], args[3]
    return (args[0], args[1:]) if target is ops.tag_activation_checkpoint else None


def _apply_differentiably(
    forward: fx.GraphModule, backward: fx.GraphModule, *args: Any, **marks: Any
) -> Any:
    """Call a custom `autograd.Function` that Dynamo has traced, with a differentiable backward.

    Torch's own stand-in runs the backward with gradients off, on values that have no history.
    """

    class Traced(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            results, saved = Eager(forward, is_repeated=True, keeps_grad_mode=True).run(*args)
            listed = results if isinstance(results, tuple | list) else [results]
            ctx.mark_dirty(*(listed[n] for n in marks.get("dirty_idx", ())))
            ctx.mark_non_differentiable(*(listed[n] for n in marks["non_differentiable_idx"]))
            ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in saved))
            ctx.others = [None if isinstance(x, torch.Tensor) else x for x in saved]
            return results

        @staticmethod
        def backward(ctx: Any, *tangents: Any) -> Any:
            pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
            saved = [other if tensor is None else tensor for tensor, other in pairs]
            return Eager(backward, keeps_grad_mode=True).run(*tangents, *saved)

    if is_differentiable_once(backward):
        Traced.backward = staticmethod(once_differentiable(Traced.backward))  # type: ignore[assignment]
    return Traced.apply(*args)


def is_differentiable_once(module: fx.GraphModule) -> bool:
    """Return whether a graph holds a backward that is marked with `once_differentiable`."""
    return any(_ONCE.search(node.stack_trace or "") for node in calls_in(module))
