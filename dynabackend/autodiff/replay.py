"""Repeats a forward call, so that autograd can differentiate it any number of times."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn.attention import sdpa_kernel

from dynabackend.autodiff.gradients import CompiledGradients, Compiler, Gradients
from dynabackend.autodiff.held import Held
from dynabackend.autodiff.summary import JointSummary
from dynabackend.autodiff.traced import estimated_numel
from dynabackend.frontend.eager import run_eagerly
from dynabackend.torch_api import core
from dynabackend.torch_api.wrappers import OutputType, ViewAndMutationMeta

# Most calls are never repeated, so the copies that they make are limited to a share of the bytes
# that the forward pass touches. The first call shows whether the program takes second derivatives.
_COPIED_SHARE = 64
_LEAST_COPIED = 64 << 10
_MOST_COPIED = 16 << 20
_COPIED_IN_THE_FIRST_CALL = 64 << 20


class Call(NamedTuple):
    """Holds what is needed to repeat one forward call."""

    args: list[Any]
    versions: list[int]  # of the parameters
    generators: list[Tensor]
    # False if an input that the caller is free to change was too large to copy.
    is_private: bool


class Replay:
    """Repeats the forward calls of one graph, to give differentiable gradients.

    It records torch's modes at trace time, since Dynamo's guards keep those in force.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        metadata: ViewAndMutationMeta,
        joint: JointSummary,
        compiler: Compiler,
    ) -> None:
        self.module = module
        self.metadata = metadata
        self.obstacle = _obstacle(module, len(examples), metadata, joint)
        inputs = metadata.input_info
        self.mutated = {n for n, info in enumerate(inputs) if info.mutates_data}
        self.random_devices = joint.random_devices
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
        devices = {"cpu", *joint.device_types}
        self.autocast = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in devices
            if torch.amp.is_autocast_available(device)
        ]
        self.attention_kernels = core.enabled_attention_kernels()
        self.compiled = CompiledGradients(self._differentiate, compiler, self.parameters)

    def record(self, args: Sequence[Any]) -> Call:
        """Keep what is needed to repeat the call, with copies of inputs where those are cheap."""
        copied, room = set(self.mutated), self.allowance
        for n in self.changeable:
            room -= args[n].numel() * args[n].element_size()
            if room >= 0:
                copied.add(n)
        if self.allowance < math.inf:
            self.allowance = self.usual_allowance
        held, hooks = list(args), core.saved_tensor_hooks(False)
        for n in self.others:
            if isinstance(args[n], Tensor):
                held[n] = Held(args[n], n not in self.immaterial, n in copied, hooks)
        versions = [core.version_of(args[n]) for n in self.parameters]
        return Call(held, versions, [*map(_generator_state, self.random_devices)], room >= 0)

    def refusal(self, call: Call) -> str | None:
        """Return why the call cannot be repeated, if it cannot."""
        if not self.obstacle:
            self.allowance = math.inf  # beside a replay, no copy is dear
        is_intact = call.versions == [
            core.version_of(call.args[n]) for n in self.parameters
        ] and all(arg.is_intact for arg in call.args if isinstance(arg, Held))
        return self.obstacle if is_intact else "an input was modified in place after the call"

    def gradients(
        self, call: Call, tangents: Gradients, wanted: Sequence[int], compiles: bool
    ) -> Gradients:
        """Return each input's gradient, or None if it is not `wanted`.

        There is a tangent for each output of the compiled function.
        """
        with torch.enable_grad():
            inputs = list(map(_restored, call.args))
        with contextlib.ExitStack() as modes:
            for device, state in zip(self.random_devices, call.generators, strict=True):
                modes.enter_context(_drawing_from(device, state))
            found = (self.compiled if compiles else self._differentiate)(inputs, tangents, wanted)
        return [*map(dict(zip(wanted, found, strict=True)).get, range(len(inputs)))]

    def _differentiate(
        self, inputs: Sequence[Any], tangents: Gradients, wanted: Sequence[int]
    ) -> Gradients:
        """Run the forward graph and its backward pass eagerly, unless this call is traced."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            outputs = self._outputs(inputs)
        pairs = [
            (output, tangent)
            for output, tangent in zip(outputs, tangents, strict=True)
            if tangent is not None and output.requires_grad
        ]
        if not (pairs and wanted):
            return [None] * len(wanted)
        (roots, seeds), sources = zip(*pairs, strict=True), [inputs[n] for n in wanted]
        return torch.autograd.grad(
            roots, sources, seeds, create_graph=create_graph, allow_unused=True
        )

    def _outputs(self, inputs: Sequence[Any]) -> list[Any]:
        """Rerun the forward graph, and return its mutated inputs, its results and their bases."""
        args = [x.clone() if n in self.mutated else x for n, x in enumerate(inputs)]
        with contextlib.ExitStack() as modes:
            for kind, dtype, enabled in self.autocast:
                modes.enter_context(torch.autocast(kind, dtype if enabled else None, enabled))
            modes.enter_context(sdpa_kernel(self.attention_kernels))
            modes.enter_context(torch.enable_grad())  # the graph may leave it off
            results = run_eagerly(self.module, *args)
        bases = [
            core.base_of(result)
            for result, info in zip(results, self.metadata.output_info, strict=True)
            if info.output_type is OutputType.alias_of_intermediate_save_as_output
        ]
        return [*(args[n] for n in self.metadata.mutated_inp_runtime_indices), *results, *bases]


def _restored(arg: Any) -> Any:
    if isinstance(arg, Held):
        return arg.restore()
    # With a node of its own, an input takes no gradient from other inputs that were made from it.
    return arg.view_as(arg) if isinstance(arg, Tensor) and arg.requires_grad else arg


def _obstacle(
    module: fx.GraphModule, input_count: int, metadata: ViewAndMutationMeta, joint: JointSummary
) -> str | None:
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    targets = {getattr(node.target, "__name__", "") for graph in graphs for node in graph.nodes}
    if "autograd_function_apply" in targets:
        return "Dynamo traces the backward of a custom autograd.Function with gradients off"
    if joint.has_effects:
        return "it communicates or has other side effects, which must not happen twice"
    if len(metadata.input_info) != input_count:
        return "it mutates an input that shares memory with another"
    if any(info.mutates_metadata for info in metadata.input_info):
        return "it changes the shape or strides of an input in place"
    return None


def _generator_state(device: torch.device) -> Tensor:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_generator_state(device: torch.device, state: Tensor) -> None:
    if device.type in ("cpu", "meta"):
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def _drawing_from(device: torch.device, state: Tensor) -> Iterator[None]:
    current = _generator_state(device)
    _set_generator_state(device, state)
    try:
        yield
    finally:
        _set_generator_state(device, current)
