"""Repeats a forward call, so that autograd can differentiate it any number of times."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn.attention import sdpa_kernel

from dynabackend.autodiff.traced import estimated_numel
from dynabackend.calling import recovery
from dynabackend.calling.eager import Eager, can_skip_effects, is_differentiable_once
from dynabackend.calling.gradients import CompiledGradients, Compiler, Gradients
from dynabackend.calling.held import Held, rejoined
from dynabackend.calling.randomness import ReusingDraws, has_draws
from dynabackend.graph.traced import calls_in
from dynabackend.importing.signature import is_plain
from dynabackend.runtime.aten_graph import AtenGraph
from dynabackend.runtime.draws import CannotRepeat, Custom, State, with_tape, without_idle
from dynabackend.runtime.effects import is_custom
from dynabackend.targets.memory import with_strides
from dynabackend.torch_api import core, wrappers
from dynabackend.torch_api.linalg import TRACED_ONLY_ONCE
from dynabackend.torch_api.ops import autograd_function_apply
from dynabackend.torch_api.wrappers import OutputType

# Most calls are never repeated, so the copies that they make are limited to a share of the bytes
# that the forward pass touches. The first call shows whether the program takes second derivatives.
_COPIED_SHARE = 64
_LEAST_COPIED = 64 << 10
_MOST_COPIED = 16 << 20
_COPIED_IN_THE_FIRST_CALL = 64 << 20


@dataclass(frozen=True)
class JointSummary:
    """What calls need to know of a joint graph, as plain data. Saved files hold its fields."""

    is_read: list[bool]  # for each input, whether a gradient depends on its values
    is_saved: list[bool]  # for each input, whether eager saves it
    device_types: set[str]  # of the inputs
    random_devices: list[torch.device]
    has_effects: bool  # in the forward pass
    forward_bytes: int
    tangent_types: list[tuple[torch.dtype, torch.device]]
    tangents_behind: list[int]  # for each gradient, a bit for each tangent that it depends on


class Call(NamedTuple):
    """Holds what is needed to repeat one forward call."""

    args: list[Any]
    versions: list[int]  # of the parameters
    borrowed: list[int]  # the inputs that the caller is free to change, and that were not copied
    draws: list[Any]


class Replay:
    """Repeats the forward calls of one graph, to give differentiable gradients.

    It records torch's modes at trace time, since Dynamo's guards keep those in force.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        function: Any,
        graph: AtenGraph,
        joint: JointSummary,
        compiler: Compiler,
    ) -> None:
        """`function` is the `autograd.Function` that was made of `module`, and runs `graph`."""
        self.module, self.graph = module, graph
        self.compiled_forward = function.forward
        self.metadata = metadata = function.metadata
        self.is_repeatable = not joint.has_effects or can_skip_effects(module, examples)
        self.input_count = len(examples)
        inputs = metadata.input_info
        self.mutated = {n for n, info in enumerate(inputs) if info.mutates_data}
        has_customs = any(is_custom(node.target) for node in calls_in(module))
        self.may_draw = has_customs or bool(joint.random_devices)
        # A custom op may have a generator of its own. Only on a CPU do two calls agree otherwise.
        self.is_in_doubt = has_customs and joint.device_types == {"cpu"} and not joint.has_effects
        positions = range(len(inputs) if len(joint.is_read) == len(inputs) else 0)
        self.immaterial = {n for n in positions if not joint.is_read[n]}
        saved = {n for n in positions if joint.is_saved[n]}
        tensors = {n: x for n, x in enumerate(examples) if isinstance(x, Tensor)}
        tensors = tensors if len(examples) == len(inputs) else {}
        # Eager does not save these, so the caller may change them before the backward pass.
        self.changeable = sorted(
            tensors.keys() - saved - self.immaterial - self.mutated,
            key=lambda n: estimated_numel(tensors[n]),
        )
        self.private = self.mutated.union(self.changeable)
        self.parameters = [
            n
            for n, example in tensors.items()
            if isinstance(example, torch.nn.Parameter)
            and not (n in self.mutated or n in self.changeable or example.is_inference())
        ]
        self.others = sorted(set(range(len(inputs))).difference(self.parameters))
        share = joint.forward_bytes // _COPIED_SHARE
        self.usual_allowance = min(max(share, _LEAST_COPIED), _MOST_COPIED)
        self.allowance: float = _COPIED_IN_THE_FIRST_CALL
        if (
            joint.has_effects and self.is_repeatable
        ):  # it cannot be run again to see what has changed
            self.allowance = math.inf
        devices = {"cpu", *joint.device_types}
        self.autocast = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in devices
            if torch.amp.is_autocast_available(device)
        ]
        self.attention_kernels = core.enabled_attention_kernels()
        self.compiled = CompiledGradients(self._differentiate, compiler, self.parameters)

    def forward(self, ctx: Any, args: Sequence[Any]) -> Any:
        """Make a call, and keep what is needed to repeat it. Inputs are copied if that is cheap."""
        borrowed, room = [], self.allowance
        for n in self.changeable:
            room -= args[n].numel() * args[n].element_size()
            if room < 0:
                borrowed.append(n)
        copied = self.private.difference(borrowed) if borrowed else self.private
        if self.allowance < math.inf:
            self.allowance = self.usual_allowance
        held, hooks = list(args), core.saved_tensor_hooks(False)
        for n in self.others:
            if isinstance(args[n], Tensor):
                held[n] = Held(args[n], n not in self.immaterial, n in copied, hooks)
        versions = [core.version_of(args[n]) for n in self.parameters] if self.parameters else []
        draws: list[Any] = []
        ctx.call = Call(held, versions, borrowed, draws)
        if not self.may_draw:
            return self.compiled_forward(ctx, *args)
        results = with_tape(self.compiled_forward, ctx, *args, kept=draws)
        if hooks:
            draws[:] = [Held(x, True, False, hooks) if isinstance(x, Tensor) else x for x in draws]
        return results

    def gradients(
        self, ctx: Any, call: Call, tangents: Gradients, wanted: Sequence[int], compiles: bool
    ) -> Gradients:
        """Return each input's gradient, or None if it is not `wanted`. It may raise `CannotRepeat`.

        There is a tangent or None for each output of the compiled function.
        """
        if self._obstacle:
            raise CannotRepeat(self._obstacle)
        self.allowance = math.inf  # beside a replay, no copy is dear
        kept = (x for n, x in enumerate(call.args) if n not in call.borrowed)
        versions = [core.version_of(call.args[n]) for n in self.parameters]
        if versions != call.versions or not all(x.is_intact for x in kept if isinstance(x, Held)):
            raise CannotRepeat("an input was modified in place after the call")
        with core.outside_vmap(), torch.enable_grad():
            inputs = [*map(_restored, call.args)]
            draws = [*map(_restored, without_idle(call.draws))]
            saved = wrappers.saved_by(ctx) if call.borrowed else []
        again = functools.partial(self._saved_again, call, inputs, draws)
        if self.is_in_doubt and not all(map(_is_same, again(), again())):
            raise CannotRepeat("a custom op gives other results each time, and moves no generator")
        self.is_in_doubt = False
        # A write through `.data` leaves no trace, so the values themselves are compared.
        if call.borrowed and not all(map(_is_same, saved, again())):
            found = self._recover(call, inputs, draws, saved, tangents, wanted)
        else:
            compiles &= not any(isinstance(x, State | Custom) for x in draws)
            differentiate = (
                self.compiled if compiles and self._is_traceable else self._differentiate
            )
            found = differentiate([*inputs, *draws], tangents, wanted)
        return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(inputs))))

    @functools.cached_property
    def _obstacle(self) -> str | None:
        has_function = any(node.target is autograd_function_apply for node in calls_in(self.module))
        if has_function and not any(node.stack_trace for node in self.module.graph.nodes):
            return "a saved function does not record whether a custom backward is differentiable"
        if not self.is_repeatable:
            return "it communicates or has other side effects, which must not happen twice"
        if len(self.metadata.input_info) != self.input_count:
            return "it mutates an input that shares memory with another"
        if any(info.mutates_metadata for info in self.metadata.input_info):
            return "it changes the shape or strides of an input in place"
        return None

    @functools.cached_property
    def _is_traceable(self) -> bool:
        """Return whether tracing the repeated call gives what running it does."""
        bodies: Any = self.graph.module.children()
        return not (
            is_differentiable_once(self.module)  # it would drop the error
            or any(has_draws(calls_in(body)) for body in bodies)  # it cannot tell which will run
            or any(node.target in TRACED_ONLY_ONCE for node in calls_in(self.graph.module))
        )

    @functools.cached_property
    def _draws(self) -> bool:
        return self.may_draw and has_draws(calls_in(self.graph.module))

    def _as_called(self, call: Call, inputs: list[Any]) -> list[Any]:
        """Return the inputs with the strides that they had, and copies of those to be updated."""
        args = [x.detach() if isinstance(x, Tensor) else x for x in inputs]
        for n, held in enumerate(call.args):
            if isinstance(held, Held) and held.strides not in (None, args[n].stride()):
                args[n] = with_strides(args[n], held.strides)
        return [_private(x) if n in self.mutated else x for n, x in enumerate(args)]

    def _saved_again(self, call: Call, inputs: list[Any], draws: list[Tensor]) -> list[Any]:
        """Return what the compiled graph saves for `inputs`, with the draws of the call."""
        ctx = wrappers.BareContext()
        with core.outside_vmap(), torch.no_grad():
            args = self._as_called(call, inputs)
            with_tape(self.compiled_forward, ctx, *args, given=deque(draws))
        return wrappers.saved_by(ctx)

    def _recover(
        self,
        call: Call,
        inputs: list[Any],
        draws: list[Tensor],
        saved: list[Any],
        tangents: Gradients,
        wanted: Sequence[int],
    ) -> Gradients:
        """Differentiate eagerly, with saved values in place of what changed inputs give."""
        if not recovery.can_follow(self.graph.module, inputs):
            raise CannotRepeat(recovery.REASON)
        create_graph = torch.is_grad_enabled()
        try:
            with core.outside_vmap(), torch.enable_grad():
                args = self._as_called(call, inputs)
                for n in call.borrowed:
                    args[n] = _private(args[n])
                follower = recovery.Recovery([args[n] for n in call.borrowed])
                with follower, ReusingDraws(draws):
                    copies = [x.clone() if n in self.mutated else x for n, x in enumerate(args)]
                    results = fx.Interpreter(self.graph.module).run(*copies)
                follower.learn(results[self.metadata.num_forward :], saved)
                for n, x in enumerate(inputs):
                    if isinstance(x, Tensor) and x.requires_grad:
                        args[n] = rejoined(args[n], x)
                with follower.watching():
                    outputs = self._outputs([*args, *draws])
            return _backward(outputs, tangents, [args[n] for n in wanted], create_graph)
        except Exception as error:  # the new values may also be ones that an op refuses
            raise CannotRepeat(recovery.REASON) from error

    def _differentiate(
        self, inputs: Sequence[Any], tangents: Gradients, wanted: Sequence[int]
    ) -> Gradients:
        """Run the forward graph and its backward pass eagerly, unless this call is traced."""
        create_graph = torch.is_grad_enabled()
        with core.outside_vmap(), torch.enable_grad():
            outputs = self._outputs(inputs)
        return _backward(outputs, tangents, [inputs[n] for n in wanted], create_graph)

    def _outputs(self, given: Sequence[Any]) -> list[Any]:
        """Rerun the forward graph, and return its mutated inputs, its results and their bases.

        It is `given` its inputs, and then its random draws.
        """
        count = len(self.metadata.input_info)
        args = [x.clone() if n in self.mutated else x for n, x in enumerate(given[:count])]
        with contextlib.ExitStack() as modes:
            for kind, dtype, enabled in self.autocast:
                modes.enter_context(torch.autocast(kind, dtype if enabled else None, enabled))
            modes.enter_context(sdpa_kernel(self.attention_kernels))
            modes.enter_context(torch.enable_grad())  # the graph may leave it off
            reusing = ReusingDraws(given[count:])
            if is_random := self._draws or len(given) > count:
                modes.enter_context(reusing)
            results = Eager(self.module, is_repeated=True).run(*args)
        if is_random:
            reusing.require_all_used()
        bases = [
            core.base_of(result)
            for result, info in zip(results, self.metadata.output_info, strict=True)
            if info.output_type is OutputType.alias_of_intermediate_save_as_output
        ]
        return [*(args[n] for n in self.metadata.mutated_inp_runtime_indices), *results, *bases]


def _backward(
    outputs: Sequence[Any], tangents: Gradients, sources: Sequence[Tensor], create_graph: bool
) -> Gradients:
    pairs = [
        (output, tangent)
        for output, tangent in zip(outputs, tangents, strict=True)
        if tangent is not None and output.requires_grad
    ]
    if not (pairs and sources):
        return [None] * len(sources)
    roots, seeds = zip(*pairs, strict=True)
    return torch.autograd.grad(roots, sources, seeds, create_graph=create_graph, allow_unused=True)


def _private(x: Tensor) -> Tensor:
    return with_strides(x, x.stride()) if is_plain(x) else x.clone()


def _is_same(a: Any, b: Any) -> bool:
    if not isinstance(a, Tensor):
        return not isinstance(a, int | float) or a == b
    if core.is_traceable_wrapper_subclass(a):
        return all(_is_same(getattr(a, x), getattr(b, x)) for x in a.__tensor_flatten__()[0])
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _restored(arg: Any) -> Any:
    if isinstance(arg, Held):
        return arg.restore()
    # With a node of its own, an input takes no gradient from other inputs that were made from it.
    return arg.view_as(arg) if isinstance(arg, Tensor) and arg.requires_grad else arg
