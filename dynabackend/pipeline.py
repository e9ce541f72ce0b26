"""Every stage of the compiler, in order: from Dynamo's graph to a function that runs kernels."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from dynabackend.autodiff.partition import partition
from dynabackend.errors import CompileError
from dynabackend.frontend.capture.autograd import compile_with_autograd
from dynabackend.frontend.importing.importer import LoweringFailed, import_graph
from dynabackend.frontend.importing.signature import Inputs, Signature
from dynabackend.frontend.importing.splitting import split_complex
from dynabackend.graph.graph import Graph
from dynabackend.graph.verify import verify
from dynabackend.ops.registry import Context
from dynabackend.options import Options
from dynabackend.planning.analysis import Analysis, analyse
from dynabackend.planning.capturing import plan_capture
from dynabackend.planning.fusion.planner import form_regions
from dynabackend.planning.in_place import find_destinations
from dynabackend.planning.plan import Launch, Plan, make_plan
from dynabackend.runtime.cuda_graphs import with_cuda_graphs
from dynabackend.runtime.determinism import unless_deterministic
from dynabackend.runtime.fallback import through_aten, warn_of_declined, warn_of_graph
from dynabackend.runtime.frozen import with_frozen_values
from dynabackend.runtime.program import Program, Run
from dynabackend.runtime.variants import Variants
from dynabackend.runtime.verify import Verifier
from dynabackend.shapes.env import SizeEnv
from dynabackend.targets.building import compile_kernels
from dynabackend.targets.selection import targets_for
from dynabackend.targets.target import CompiledKernel, Target, Targets
from dynabackend_codegen.choices import Policy, by_cost
from dynabackend_codegen.cost.machine import Machine

log = logging.getLogger(__name__)


@dataclass
class Compilation:
    """One variant of one ATen graph, as reports and tests see it."""

    role: str  # "inference", "forward" or "backward"
    inputs: Inputs
    plan: Plan
    targets: dict[Launch, Target]
    kernels: dict[Launch, CompiledKernel]
    machine_for: Callable[[torch.device], Machine | None]
    seconds: dict[str, float] = field(default_factory=dict)  # for each stage


# It runs before the program is written, and `explain` may swap in a plan and kernels that time it.
Observer = Callable[[Compilation], None]


@dataclass(frozen=True)
class Pipeline:
    """The compiler with its settings. Tests supply targets and a policy of their own."""

    options: Options
    observer: Observer | None = None  # it is shown each compilation
    targets: Targets | None = None
    policy: Policy = by_cost  # it makes the plan's decisions

    def compile_captured(self, module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        """Trace Dynamo's graph to functional ATen graphs, partition them, and compile each."""
        return compile_with_autograd(
            module,
            examples,
            partitioner=functools.partial(partition, analyse=self._analyse_joint),
            compiler=self.compile_aten_graph,
            eager_backward=self.observer is not None,
        )

    def _analyse_joint(self, module: fx.GraphModule) -> tuple[Graph, Analysis, Context]:
        """Plan a joint graph as far as the partitioner needs: routes, and what is pairwise."""
        examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        signature, declined = Signature(examples), dict[str, str]()
        while True:
            inputs = signature.instantiate(
                signature.likely_values, fix_short_extents=False, plans_ahead=False
            )
            context = self._context(inputs.env, self.targets or targets_for(self.options), True)
            try:
                graph = import_graph(module, inputs, context, declined)
            except LoweringFailed as failure:  # it is reported when the halves are compiled
                declined[failure.node.name] = str(failure)
                continue
            return graph, analyse(graph, context), context

    def compile_aten_graph(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        role: str = "inference",
        parameters: Collection[int] = (),
    ) -> Run:
        """Return a boxed function for an ATen graph whose inputs have the types of `examples`.

        `parameters` holds the positions of the inputs that the `freeze` option applies to.
        """
        if role == "inference":  # a training graph was split before it was partitioned
            split_complex(module)
        frozen = parameters if self.options.freeze else ()
        compiler = functools.partial(self._compile_variant, module, role)
        # A saved tensor may come back as a copy, made by a hook or by the forward graph.
        signature = Signature(examples, trusts_strides=role != "backward")
        return Variants(module, signature, frozen, compiler).first()

    def _compile_variant(
        self,
        module: fx.GraphModule,
        role: str,
        make_inputs: Callable[[], Inputs],
        next_variant: Callable[[], Run],
    ) -> Run:
        """Compile the graph for one class of sizes, and write the program that runs it."""
        options = self.options
        try:
            done = self.compile_module(module, role, make_inputs)
            if self.observer:
                self.observer(done)
            if options.dry_run:
                return through_aten(module)
            verifier = Verifier(done.plan, role, options) if options.verify else None
            sources = done.inputs.sources
            program = Program(done.plan, done.kernels, sources, role == "backward", verifier)
            run = (program if verifier else with_frozen_values(program)).function(next_variant())
            run = with_cuda_graphs(run, plan_capture(done.plan, role, options))
            return unless_deterministic(run, done.targets, next_variant())
        except Exception as error:
            if options.strict:
                raise
            warn_of_graph(module, f"compiling a graph failed with {type(error).__name__}: {error}")
            return through_aten(module)

    def compile_module(
        self, module: fx.GraphModule, role: str, make_inputs: Callable[[], Inputs]
    ) -> Compilation:
        """Import, plan and generate code. An op that fails is left to ATen in another attempt."""
        seconds: dict[str, float] = {}
        declined: dict[str, str] = {}
        targets = self.targets or targets_for(self.options)

        def decline(names: list[str], failure: CompileError) -> None:
            if self.options.strict or declined.keys() >= set(names):
                raise failure
            declined.update(dict.fromkeys(names, str(failure)))

        while True:
            inputs = make_inputs()
            context = self._context(inputs.env, targets, is_training=role != "inference")
            try:
                with _timed(seconds, "import"):
                    graph = verify(import_graph(module, inputs, context, declined))
            except LoweringFailed as failure:
                decline([failure.node.name], failure)
                continue
            with _timed(seconds, "fusion"):
                analysis = analyse(graph, context)
                layout = form_regions(graph, analysis, context)
                plan = make_plan(graph, layout, find_destinations(graph, layout, context), context)
            with _timed(seconds, "code generation"):
                chosen = {x: target for x in plan.launches if (target := targets(x.device))}
                kernels, failures = compile_kernels(chosen)
            if not failures:
                break
            for launch, error in failures.items():
                decline([node.name for node in launch.nodes], error)

        if declined:
            warn_of_declined(graph, declined)
        log.info("compiled a %s graph into %d kernels: %s", role, len(kernels), seconds)
        return Compilation(role, inputs, plan, chosen, kernels, context.machine_for, seconds)

    def _context(self, env: SizeEnv, targets: Targets, is_training: bool) -> Context:
        def machine_for(device: torch.device) -> Machine | None:
            target = targets(device)
            return target.machine if target else None

        return Context(env, self.options, machine_for, self.policy, is_training)


@contextmanager
def _timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        seconds[stage] = seconds.get(stage, 0.0) + time.perf_counter() - start
