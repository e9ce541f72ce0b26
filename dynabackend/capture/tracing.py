"""Runs AOTAutograd, which traces Dynamo's graph to functional forward and backward graphs."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from dynabackend.autodiff.joint import Joint, has_effect, is_random, is_size
from dynabackend.autodiff.traced import estimated_numel
from dynabackend.calling.direct import DirectCall, needs_no_wrapper
from dynabackend.calling.operators import take_over_operators
from dynabackend.calling.overlap import quick_overlap_test, traced_overlaps
from dynabackend.calling.replay import JointSummary
from dynabackend.calling.unused import mark_custom_backwards, tangents_behind
from dynabackend.calling.wrapping import Calling, Captured, is_module_state
from dynabackend.capture.nodes import value_of
from dynabackend.capture.old_torch import mend_for_old_torch
from dynabackend.capture.overrides import tracing_kernels
from dynabackend.capture.repeats.outline import Outline, outline_of
from dynabackend.capture.repeats.samples import Mismatch
from dynabackend.capture.rolling.rewriting import with_rolled_loops
from dynabackend.capture.screening import screen, screen_backward
from dynabackend.errors import LeftToEager, TracingFailed
from dynabackend.graph.traced import ancestors, graphs_in, is_view, tensors_of
from dynabackend.importing.importer import FIRST_SAVED
from dynabackend.importing.splitting import split_complex
from dynabackend.ops.registry import DECOMPOSITIONS, aten
from dynabackend.runtime.aten_graph import TracedGraph
from dynabackend.runtime.executable import Run
from dynabackend.torch_api import aot, core, wrappers
from dynabackend.torch_api.floats import keeping_python_arithmetic
from dynabackend.torch_api.ops import python_kernels
from dynabackend.torch_api.settings import runs_users_code_in_tracing
from dynabackend.torch_api.shape_effects import FloatRestart, restart_early

log = logging.getLogger(__name__)

# Takes a joint graph and the number of its forward outputs; returns a forward and a backward graph.
Partitioner = Callable[[fx.GraphModule, int], tuple[fx.GraphModule, fx.GraphModule]]


def trace(
    module: fx.GraphModule, examples: Sequence[Any], partitioner: Partitioner, freezes: bool
) -> Captured:
    """Trace and partition Dynamo's graph. It may raise `LeftToEager`.

    With `freezes`, an inference graph takes the parameters that it does not update as constants.
    """
    restart_early(module)
    screen(module)
    mend_for_old_torch(module)
    mark_custom_backwards(module)
    take_over_operators(module, takes_layers=True)
    for each in graphs_in(module):
        each.recompile()
    tracer, earlier = _Tracer(partitioner), set(torch.autograd.Function.__subclasses__())
    with wrappers.recording_wrappers() as recorded:
        compiled = tracer.run(with_rolled_loops(module), examples)
    graphs, runs, inference = tracer.graphs, tracer.runs, tracer.graphs.get("inference")
    if backward := graphs.get("backward"):
        screen_backward(backward.module)
    function = None if inference else wrappers.compiled_function(earlier)
    metadata = tracer.metadata or (function and function.metadata)
    calling = None
    # Compiled autograd passes lists, which AOTAutograd flattens behind a wrapper of its own.
    if metadata and not any(isinstance(x, list | tuple | dict) for x in examples):
        calling = _calling(module, examples, metadata, graphs, tracer.joint if function else None)
        input_count = len(metadata.input_info)
        if freezes and inference and len(inference.examples) == len(examples) == input_count:
            state = map(is_module_state, module.graph.find_nodes(op="placeholder"), examples)
            frozen = [n for n, is_one in enumerate(state) if is_one and n not in calling.mutated]
            graphs["inference"] = replace(inference, frozen=frozen)

    def wrap(given: Mapping[str, Run]) -> wrappers.Wrapped:
        runs.update(given)
        # No frame in it is compiled anyway, so its own shield against Dynamo would only take time.
        return getattr(compiled, "__wrapped__", compiled), function

    pickled = recorded[-1] if recorded else ValueError("this version of torch hides its wrappers")
    return Captured(graphs, calling, None if calling and calling.direct else pickled, wrap)


def _calling(
    module: fx.GraphModule,
    examples: Sequence[Any],
    metadata: aot.ViewAndMutationMeta,
    graphs: Mapping[str, TracedGraph],
    joint: Joint | None,
) -> Calling:
    updates = (info.mutates_data or info.mutates_metadata for info in metadata.input_info)
    mutated = [n for n, is_updated in enumerate(updates) if is_updated]
    if mutated and len(metadata.input_info) != len(examples):
        mutated = list(range(len(examples)))  # the positions are those of rearranged arguments
    first = graphs.get("inference") or graphs["forward"]
    results = map(value_of, module.graph.output_node().all_input_nodes)
    gives_subclass = any(map(core.is_traceable_wrapper_subclass, results))
    is_direct = not (joint or gives_subclass) and needs_no_wrapper(metadata, examples)
    return Calling(
        mutated=mutated,
        overlaps=traced_overlaps(examples, set(mutated)),
        is_static=not has_free_symbols([x for x in first.examples if isinstance(x, torch.Tensor)]),
        direct=DirectCall.of(metadata) if is_direct else None,
        overlap_test=quick_overlap_test(examples, first.examples, mutated) if is_direct else None,
        joint=_summary(joint) if joint else None,
    )


def _summary(joint: Joint) -> JointSummary:
    draws = [node for node in joint.forward if is_random(node)]
    read = ancestors([*joint.needed, *draws], lambda node: not is_size(node))
    values = (x for node in joint.forward if not _is_gathered(node) for x in tensors_of(node))
    tangents = (tangent.meta["val"] for tangent in joint.tangents)
    behind = tangents_behind(joint.nodes, joint.tangents)
    return JointSummary(
        is_read=[primal in read for primal in joint.primals],
        is_saved=[primal in joint.saved_by_eager for primal in joint.primals],
        device_types={t.device.type for node in joint.primals for t in tensors_of(node)},
        random_devices=list({t.device for node in draws for t in tensors_of(node)}),
        has_effects=any(map(has_effect, joint.forward)),
        forward_bytes=sum(estimated_numel(t) * t.dtype.itemsize for t in values),
        tangent_types=[(tangent.dtype, tangent.device) for tangent in tangents],
        tangents_behind=[behind.get(node, 0) for node in joint.gradients],
    )


def _is_gathered(node: fx.Node) -> bool:
    """Return whether a node only repeats what an index picks, which kernels read in place."""
    moves = lambda each: is_view(each) or each.target is aten.clone.default
    gathers = aten.index.Tensor, aten.index_select.default, aten.embedding.default
    return any(each.target in gathers for each in ancestors([node], moves))


class _Tracer:
    """Runs AOTAutograd once. In place of compiling each graph, it keeps it and leaves a slot."""

    def __init__(self, partitioner: Partitioner) -> None:
        self.partitioner = partitioner
        self.graphs: dict[str, TracedGraph] = {}
        self.runs: dict[str, Run] = {}  # the slots, which AOTAutograd's wrappers call
        self.metadata: aot.ViewAndMutationMeta | None = None
        self.outline: Outline | None = None  # while it is being traced
        self.joint: Joint | None = None

    def run(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        # `aot_compile` turns on AOTAutograd's own cache, which cannot hold our programs.
        lowering = aot.config.patch(
            force_non_lazy_backward_lowering=True, force_autograd_cache=False
        )
        kernels = python_kernels(tracing_kernels(examples))
        try:
            with lowering, kernels, aot.keeping_random_draws(), keeping_python_arithmetic():
                return self._trace_outline(module, examples) or self._trace(module, examples)
        except (LeftToEager, *aot.HANDLED_BY_DYNAMO):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise TracingFailed(f"tracing failed with {cause}") from error

    @core.restoring_modes()
    def _trace(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        return aot.aot_autograd(
            fw_compiler=functools.partial(self._keep, role="forward"),
            bw_compiler=functools.partial(self._keep, role="backward"),
            inference_compiler=functools.partial(self._keep, role="inference"),
            partition_fn=self._partition,
            decompositions=DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )(module, examples)

    def _trace_outline(self, module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        """Trace each repeated call once. Return None if the graph is better traced whole."""
        if runs_users_code_in_tracing(module) or wrappers.has_trial_run():
            return None
        try:
            self.outline = outline_of(module)
            return self.outline and self._trace(self.outline.module, examples)
        except FloatRestart:
            raise
        except Exception:
            log.info("a graph with repeated calls is traced whole", exc_info=True)
            self.graphs.clear()
            return None
        finally:
            self.outline = None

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

    def _keep(self, module: fx.GraphModule, examples: Sequence[Any], role: str) -> Run:
        if self.outline:
            self.outline.fill_in(module)
        if role == "inference":  # a training graph was split before it was partitioned
            split_complex(module)
        if role != "backward":
            self.metadata = aot.traced_metadata()
        if self.metadata:  # our backward pass follows the setting, so torch need not refuse it
            self.metadata.deterministic = None
        self.graphs[role], runs = TracedGraph(role, (), module, list(examples)), self.runs

        def run(args: list[Any]) -> Any:
            return runs[role](args)

        setattr(run, wrappers.BOXED_FLAG, True)
        return run
