"""AOTAutograd: from Dynamo's graph to functional ATen graphs, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._guards import Guard, TracingContext
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from dynabackend.autodiff.function import complete
from dynabackend.autodiff.joint import Joint, has_effect
from dynabackend.autodiff.replay import Replay
from dynabackend.frontend.capture.direct import Run, call_directly, needs_no_wrapper
from dynabackend.frontend.capture.overlap import guard_overlaps
from dynabackend.frontend.capture.wrapped import mend_wrapped_numbers
from dynabackend.frontend.eager import keeping_updates_on_error, run_eagerly
from dynabackend.ops.registry import DECOMPOSITIONS

# Takes an ATen graph, its example inputs and a `role`; returns a boxed function.
GraphCompiler = Callable[..., Run]
# Takes a joint graph and the number of its forward outputs; returns a forward and a backward graph.
Partitioner = Callable[[fx.GraphModule, int], tuple[fx.GraphModule, fx.GraphModule]]


def compile_with_autograd(
    module: fx.GraphModule,
    examples: Sequence[Any],
    partitioner: Partitioner,
    compiler: GraphCompiler,
    eager_backward: bool,
) -> Callable[..., Any]:
    """With `eager_backward`, the backward graph is compiled now rather than at its first use."""
    if _is_in_forward_mode():
        return functools.partial(run_eagerly, module)
    compiled = _compile(module, examples, partitioner, compiler, eager_backward)
    has_inputs = any(isinstance(example, torch.Tensor) for example in examples)
    if has_inputs and not any(map(is_fake, examples)):
        return compiled  # Dynamo guards on the types of inputs
    if getattr(TracingContext.try_get(), "fakify_first_call", False):
        return compiled  # AOTAutograd itself answers DDP's trial run

    # Fake tensors have no memory. A graph that was compiled with them may still get real ones.
    def call(*args: Any) -> Any:
        return run_eagerly(module, *args) if _is_faking(args) else compiled(*args)

    return call


def _is_faking(args: Sequence[Any]) -> bool:
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return mode is not None or any(map(is_fake, args))


def _compile(
    module: fx.GraphModule,
    examples: Sequence[Any],
    partitioner: Partitioner,
    compiler: GraphCompiler,
    eager_backward: bool,
) -> Callable[..., Any]:
    placeholders = module.graph.find_nodes(op="placeholder")
    trace = _Trace(partitioner, compiler, [*map(_is_module_state, placeholders, examples)])
    compiled = trace.run(module, examples, eager_backward)
    metadata = trace.metadata
    # Compiled autograd passes lists, which AOTAutograd flattens behind a wrapper of its own.
    if metadata is None or any(isinstance(x, list | tuple | dict) for x in examples):
        return compiled
    if trace.function and trace.joint:
        replay = Replay(module, examples, trace.function.metadata, trace.joint)
        complete(trace.function, replay, trace.joint)
        trace.joint = None
    elif trace.inference and needs_no_wrapper(metadata, examples) and not _gives_subclass(module):
        compiled = call_directly(trace.inference, metadata)
    mutated = {n for n, info in enumerate(metadata.input_info) if info.mutates_data}
    if mutated and len(metadata.input_info) != len(examples):
        mutated = set(range(len(examples)))  # the positions are those of rearranged arguments
    eager = functools.partial(run_eagerly, module)
    if mutated and trace.is_repeatable:
        compiled = keeping_updates_on_error(compiled, eager)
    return guard_overlaps(compiled, eager, examples, mutated, trace.is_static)


def _is_in_forward_mode() -> bool:
    """Kernels would drop the tangents of dual tensors, and Dynamo does not tell those apart."""
    if TracingContext.try_get():
        install_guard(Guard(GlobalStateSource(), GuardBuilder.DUAL_LEVEL))
    return forward_ad._current_level >= 0


def _gives_subclass(module: fx.GraphModule) -> bool:
    outputs = module.graph.output_node().all_input_nodes
    return any(is_traceable_wrapper_subclass(node.meta.get("example_value")) for node in outputs)


def _constant_inputs(metadata: ViewAndMutationMeta | None, state: Sequence[bool]) -> list[int]:
    """Return the positions of the parameters and buffers that the graph does not update."""
    if metadata is None or len(metadata.input_info) != len(state):
        return []
    return [n for n, info in enumerate(metadata.input_info) if state[n] and not info.mutates_data]


def _is_module_state(placeholder: fx.Node, example: Any) -> bool:
    """Return whether an input is a parameter or a buffer. A plain attribute is neither."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    holder = getattr(getattr(source, "base", None), "member", None)
    return holder in ("_parameters", "_buffers") or isinstance(example, torch.nn.Parameter)


class _Trace:
    """One run of AOTAutograd, and what it let us see. It lives as long as the compiled graph."""

    def __init__(
        self, partitioner: Partitioner, compiler: GraphCompiler, state: Sequence[bool]
    ) -> None:
        self.partitioner = partitioner
        self.compiler = compiler
        self.state = state  # for each input, whether it is a parameter or a buffer
        self.metadata: ViewAndMutationMeta | None = None
        self.is_static = False
        self.is_repeatable = True
        self.inference: Run | None = None
        self.joint: Joint | None = None
        self.function: Any = None  # the `autograd.Function` of a training graph

    def run(
        self, module: fx.GraphModule, examples: Sequence[Any], eager_backward: bool
    ) -> Callable[..., Any]:
        trace = aot_autograd(
            fw_compiler=functools.partial(self._compile, role="forward"),
            bw_compiler=functools.partial(self.compiler, role="backward"),
            inference_compiler=functools.partial(self._compile, role="inference"),
            partition_fn=self._partition,
            decompositions=DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )
        earlier = set(torch.autograd.Function.__subclasses__())
        with (
            torch._functorch.config.patch(force_non_lazy_backward_lowering=eager_backward),
            # Otherwise FX drops unused draws, and later ones differ from eager's.
            torch._inductor.config.patch(fallback_random=True),
        ):
            compiled = trace(module, examples)
        for function in torch.autograd.Function.__subclasses__():
            if function not in earlier and hasattr(function, "compiled_fw"):
                self.function = function
        return compiled

    def _partition(
        self, module: fx.GraphModule, _: Any, *, num_fwd_outputs: int, **hints: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        mend_wrapped_numbers(module)
        self.joint = Joint(module, num_fwd_outputs)  # the outermost graph comes last
        return self.partitioner(module, num_fwd_outputs)

    def _compile(self, module: fx.GraphModule, examples: Sequence[Any], role: str) -> Run:
        if role == "inference":  # a training graph was mended before it was partitioned
            mend_wrapped_numbers(module)
        context = TracingContext.try_get()
        self.metadata = context.fw_metadata if context else None
        if self.metadata:  # our backward pass follows the setting, so torch need not refuse it
            self.metadata.deterministic = None
        tensors = [example for example in examples if isinstance(example, torch.Tensor)]
        self.is_repeatable &= not any(map(has_effect, module.graph.nodes))
        self.is_static = not has_free_symbols(tensors)
        parameters = _constant_inputs(self.metadata, self.state) if role == "inference" else []
        if len(examples) != len(self.state):  # tensor subclasses were taken apart
            parameters = []
        run = self.compiler(module, examples, role=role, parameters=parameters)
        if role == "inference":
            self.inference = run
        return run
