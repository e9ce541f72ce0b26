"""Runs AOTAutograd, which traces Dynamo's graph to functional forward and backward graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from dynabackend.autodiff.function import complete
from dynabackend.autodiff.joint import Joint, has_effect
from dynabackend.autodiff.replay import Replay
from dynabackend.autodiff.summary import JointSummary
from dynabackend.frontend.capture.direct import Run, call_directly, needs_no_wrapper
from dynabackend.frontend.capture.flex import spell_out_flex_attention
from dynabackend.frontend.capture.overlap import guard_overlaps, quick_overlap_test
from dynabackend.frontend.capture.wrapped import mend_wrapped_numbers
from dynabackend.frontend.eager import redo_updates, reporting_errors, run_eagerly
from dynabackend.frontend.importing.splitting import split_complex
from dynabackend.ops.registry import DECOMPOSITIONS, TRACING_KERNELS
from dynabackend.torch_api import aot, core
from dynabackend.torch_api.dynamo import guard_dual_level
from dynabackend.torch_api.ops import python_kernels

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
    """Trace, partition and compile Dynamo's graph, and return the function that replaces it.

    With `eager_backward`, the backward graph is compiled now rather than at its first use.
    """
    # Kernels would drop the tangents of dual tensors, and Dynamo does not tell those apart.
    guard_dual_level()
    if core.dual_level() >= 0:
        return functools.partial(run_eagerly, module)
    spell_out_flex_attention(module)
    compiled = _compile(module, examples, partitioner, compiler, eager_backward)
    has_inputs = any(isinstance(example, torch.Tensor) for example in examples)
    if has_inputs and not any(map(core.is_fake, examples)):
        return compiled  # Dynamo guards on the types of inputs
    if aot.has_trial_run():
        return compiled  # AOTAutograd itself answers DDP's trial run

    # Fake tensors have no memory. A graph that was compiled with them may still get real ones.
    def call(*args: Any) -> Any:
        is_faking = core.active_fake_mode() is not None or any(map(core.is_fake, args))
        return run_eagerly(module, *args) if is_faking else compiled(*args)

    return call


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
    metadata, traced, trace.inputs = trace.metadata, trace.inputs, ()
    # Compiled autograd passes lists, which AOTAutograd flattens behind a wrapper of its own.
    if metadata is None or any(isinstance(x, list | tuple | dict) for x in examples):
        return compiled
    if trace.function and trace.joint:

        def compile_again(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return compile_with_autograd(graph, inputs, partitioner, compiler, eager_backward)

        summary, trace.joint = JointSummary.of(trace.joint), None
        replay = Replay(module, examples, trace.function.metadata, summary, compile_again)
        complete(trace.function, replay, summary)
    mutated = {n for n, info in enumerate(metadata.input_info) if info.mutates_data}
    if mutated and len(metadata.input_info) != len(examples):
        mutated = set(range(len(examples)))  # the positions are those of rearranged arguments
    eager = functools.partial(run_eagerly, module)
    on_error = functools.partial(redo_updates, module) if mutated and trace.is_repeatable else None
    run = trace.inference
    if not (run and needs_no_wrapper(metadata, examples)) or _gives_subclass(module):
        compiled = reporting_errors(compiled, on_error) if on_error else compiled
        return guard_overlaps(compiled, eager, examples, mutated, trace.is_static)
    compiled = call_directly(run, metadata, on_error)
    guarded = guard_overlaps(compiled, eager, examples, mutated, trace.is_static)
    if guarded is not compiled and (test := quick_overlap_test(examples, traced, mutated)):
        return call_directly(run, metadata, on_error, unless=(test, guarded))
    return guarded


def _gives_subclass(module: fx.GraphModule) -> bool:
    outputs = module.graph.output_node().all_input_nodes
    return any(
        core.is_traceable_wrapper_subclass(node.meta.get("example_value")) for node in outputs
    )


def _constant_inputs(metadata: aot.ViewAndMutationMeta | None, state: Sequence[bool]) -> list[int]:
    """Return the positions of the parameters and buffers that the graph does not update."""
    if metadata is None or len(metadata.input_info) != len(state):
        return []
    return [n for n, info in enumerate(metadata.input_info) if state[n] and not info.mutates_data]


def _is_module_state(placeholder: fx.Node, example: Any) -> bool:
    """Return whether an input is a parameter or a buffer. A plain attribute is neither."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    holder = getattr(getattr(source, "base", None), "member", None)
    return holder in (core.PARAMETERS, core.BUFFERS) or isinstance(example, torch.nn.Parameter)


class _Trace:
    """Runs AOTAutograd once and records what its callbacks saw. It lives as long as the graph."""

    def __init__(
        self, partitioner: Partitioner, compiler: GraphCompiler, state: Sequence[bool]
    ) -> None:
        self.partitioner = partitioner
        self.compiler = compiler
        self.state = state  # for each input, whether it is a parameter or a buffer
        self.metadata: aot.ViewAndMutationMeta | None = None
        self.is_static = False
        self.is_repeatable = True
        self.inference: Run | None = None
        self.inputs: Sequence[Any] = ()  # the fake inputs of an inference graph
        self.joint: Joint | None = None
        self.function: Any = None  # the `autograd.Function` of a training graph

    def run(
        self, module: fx.GraphModule, examples: Sequence[Any], eager_backward: bool
    ) -> Callable[..., Any]:
        trace = aot.aot_autograd(
            fw_compiler=functools.partial(self._compile, role="forward"),
            bw_compiler=functools.partial(self.compiler, role="backward"),
            inference_compiler=functools.partial(self._compile, role="inference"),
            partition_fn=self._partition,
            decompositions=DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )
        earlier = set(torch.autograd.Function.__subclasses__())
        backward_lowering = aot.config.patch(force_non_lazy_backward_lowering=eager_backward)
        with backward_lowering, aot.keeping_random_draws(), python_kernels(TRACING_KERNELS):
            compiled = trace(module, examples)
        if self.inference is None:
            self.function = aot.compiled_function(earlier)
            self.metadata = self.metadata or self.function.metadata
        return compiled

    def _partition(
        self, module: fx.GraphModule, _: Any, *, num_fwd_outputs: int, **hints: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        mend_wrapped_numbers(module)
        split_complex(module)
        self.joint = Joint(module, num_fwd_outputs)  # the outermost graph comes last
        return self.partitioner(module, num_fwd_outputs)

    def _compile(self, module: fx.GraphModule, examples: Sequence[Any], role: str) -> Run:
        if role == "inference":  # a training graph was mended before it was partitioned
            mend_wrapped_numbers(module)
        self.metadata = aot.traced_metadata()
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
            self.inference, self.inputs = run, examples
        return run
