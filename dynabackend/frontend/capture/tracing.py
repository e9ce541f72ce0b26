"""Runs AOTAutograd, which traces Dynamo's graph to functional forward and backward graphs."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from dynabackend.autodiff.joint import Joint, has_effect
from dynabackend.autodiff.summary import JointSummary
from dynabackend.errors import CompileError, TracingFailed
from dynabackend.frontend.capture.autograd import Calling, Trace, is_module_state
from dynabackend.frontend.capture.direct import DirectCall, Run, needs_no_wrapper
from dynabackend.frontend.capture.flex import spell_out_flex_attention
from dynabackend.frontend.capture.overlap import quick_overlap_test, traced_overlaps
from dynabackend.frontend.capture.repeats.outline import Outline, outline_of
from dynabackend.frontend.capture.repeats.samples import Mismatch
from dynabackend.frontend.capture.screening import screen
from dynabackend.frontend.importing.importer import FIRST_SAVED
from dynabackend.frontend.importing.splitting import split_complex
from dynabackend.ops.registry import DECOMPOSITIONS, TRACING_KERNELS
from dynabackend.torch_api import aot, core, wrappers
from dynabackend.torch_api.floats import keeping_python_arithmetic
from dynabackend.torch_api.ops import python_kernels
from dynabackend.torch_api.settings import runs_users_code_in_tracing
from dynabackend.torch_api.shape_effects import FloatRestart, restart_early

log = logging.getLogger(__name__)

# Takes an ATen graph, its example inputs and a `role`; returns a boxed function.
GraphCompiler = Callable[..., Run]
# Takes a joint graph and the number of its forward outputs; returns a forward and a backward graph.
Partitioner = Callable[[fx.GraphModule, int], tuple[fx.GraphModule, fx.GraphModule]]


def trace(
    module: fx.GraphModule,
    examples: Sequence[Any],
    partitioner: Partitioner,
    compiler: GraphCompiler,
    eager_backward: bool,
) -> Trace:
    """Trace and partition Dynamo's graph, and hand each ATen graph to `compiler`.

    With `eager_backward`, it gets the backward graph now rather than at its first use.
    """
    restart_early(module)
    screen(module)
    spell_out_flex_attention(module)
    placeholders = module.graph.find_nodes(op="placeholder")
    tracer = _Tracer(partitioner, compiler, [*map(is_module_state, placeholders, examples)])
    compiled = tracer.run(module, examples, eager_backward)
    metadata, traced, joint = tracer.metadata, tracer.inputs, tracer.joint
    tracer.inputs, tracer.joint = (), None
    # Compiled autograd passes lists, which AOTAutograd flattens behind a wrapper of its own.
    if metadata is None or any(isinstance(x, list | tuple | dict) for x in examples):
        return Trace(compiled)
    mutated = [n for n, info in enumerate(metadata.input_info) if info.mutates_data]
    if mutated and len(metadata.input_info) != len(examples):
        mutated = list(range(len(examples)))  # the positions are those of rearranged arguments
    run = tracer.inference
    is_direct = run and needs_no_wrapper(metadata, examples) and not _gives_subclass(module)
    calling = Calling(
        mutated=mutated,
        overlaps=traced_overlaps(examples, set(mutated)),
        is_static=tracer.is_static,
        is_repeatable=tracer.is_repeatable,
        direct=DirectCall.of(metadata) if is_direct else None,
        overlap_test=quick_overlap_test(examples, traced, set(mutated)) if is_direct else None,
        joint=JointSummary.of(joint) if tracer.function and joint else None,
    )
    return Trace(run if run and is_direct else compiled, calling, tracer.function)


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


class _Tracer:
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
        self.outline: Outline | None = None  # while it is being traced
        self.joint: Joint | None = None
        self.function: Any = None  # the `autograd.Function` of a training graph

    def run(
        self, module: fx.GraphModule, examples: Sequence[Any], eager_backward: bool
    ) -> Callable[..., Any]:
        earlier = set(torch.autograd.Function.__subclasses__())
        # `aot_compile` turns on AOTAutograd's own cache, which cannot hold our programs.
        settings = aot.config.patch(
            force_non_lazy_backward_lowering=eager_backward, force_autograd_cache=False
        )
        kernels = python_kernels(TRACING_KERNELS)
        with settings, aot.keeping_random_draws(), kernels, keeping_python_arithmetic():
            try:
                compiled = self._trace_outline(module, examples) or self._trace(module, examples)
            except (*aot.HANDLED_BY_DYNAMO, CompileError):
                raise
            except Exception as error:
                if self.metadata:  # it came from the compiler
                    raise
                cause = f"{type(error).__name__}: {error}".partition("\n")[0]
                raise TracingFailed(f"tracing failed with {cause}") from error
        if self.inference is None:
            self.function = wrappers.compiled_function(earlier)
            self.metadata = self.metadata or self.function.metadata
        return compiled

    def _trace(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        return aot.aot_autograd(
            fw_compiler=functools.partial(self._compile, role="forward"),
            bw_compiler=functools.partial(self.compiler, role="backward"),
            inference_compiler=functools.partial(self._compile, role="inference"),
            partition_fn=self._partition,
            decompositions=DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )(module, examples)

    def _trace_outline(self, module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        """Trace each repeated call once. Return None if the graph is better traced whole."""
        if runs_users_code_in_tracing(module) or wrappers.has_trial_run():
            return None
        try:
            if outline := outline_of(module):
                self.outline = outline
                with outline:
                    return self._trace(outline.module, examples)
        except FloatRestart:
            raise
        except Exception:
            if self.metadata:  # it came from the compiler
                raise
            log.info("a graph with repeated calls is traced whole", exc_info=True)
        finally:
            self.outline = None
        return None

    def _partition(
        self, module: fx.GraphModule, _: Any, *, num_fwd_outputs: int, **hints: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        if self.outline:
            raise Mismatch("an outline has no gradient")
        split_complex(module)
        self.joint = Joint(module, num_fwd_outputs)  # the outermost graph comes last
        forward, backward = self.partitioner(module, num_fwd_outputs)
        forward.graph.output_node().meta[FIRST_SAVED] = num_fwd_outputs
        return forward, backward

    def _compile(self, module: fx.GraphModule, examples: Sequence[Any], role: str) -> Run:
        if self.outline:
            self.outline.fill_in(module)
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
