"""Every stage of the compiler, in order: from Dynamo's graph to a function that runs kernels."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from dynabackend.autodiff.partition import partition
from dynabackend.calling.bypass import ONLY_CALLS, limits_of_bypass
from dynabackend.calling.wrapping import Captured
from dynabackend.capture.tracing import trace
from dynabackend.driver import Driver
from dynabackend.errors import CompileError
from dynabackend.graph.graph import Graph, tensors_in
from dynabackend.graph.values import Stored
from dynabackend.graph.verify import verify
from dynabackend.importing.importer import LoweringFailed, import_graph
from dynabackend.importing.signature import Inputs, Signature
from dynabackend.importing.splitting import split_complex
from dynabackend.ops.movement.determinism import depends_on_order
from dynabackend.ops.registry import Context
from dynabackend.planning.analysis import Analysis, analyse
from dynabackend.planning.capturing import plan_capture
from dynabackend.planning.failures import Failures
from dynabackend.planning.fusion.planner import form_regions
from dynabackend.planning.in_place import find_destinations
from dynabackend.planning.plan import Launch, Plan, make_plan
from dynabackend.runtime.aten_graph import CHECKED_ROLES, AtenGraph, TracedGraph
from dynabackend.runtime.bodies import compile_bodies
from dynabackend.runtime.executable import Executable, Request, Run
from dynabackend.runtime.fallback import warn_of_aten
from dynabackend.runtime.frozen import with_frozen_values
from dynabackend.runtime.program import Program
from dynabackend.runtime.seeds import seed_inputs
from dynabackend.runtime.verify import Verifier
from dynabackend.shapes.env import SizeEnv
from dynabackend.targets.building import compile_kernels
from dynabackend.targets.selection import targets_for
from dynabackend.targets.stack import with_stack_room
from dynabackend.targets.target import CompiledKernel, Target, Targets
from dynabackend.torch_api.cuda import allows_tf32
from dynabackend_codegen.choices import Policy, by_cost
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir.sizes import is_static
from dynabackend_codegen.staging.recurrences import Unsuited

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
    declined: dict[str, str] = field(default_factory=dict)  # the failure of each node that had one
    trials: list[Any] = field(default_factory=list)  # those by which it was tuned
    replaces: Inputs | None = None  # the `inputs` of the compilation that it was tuned from


# It runs before the program is written, and `explain` may swap in a plan and kernels that time it.
Observer = Callable[[Compilation], None]


@dataclass(frozen=True)
class Pipeline(Driver):
    """The compiler with its settings. Tests supply targets and a policy of their own."""

    targets: Targets | None = None
    policy: Policy = by_cost  # it makes the plan's decisions
    compile_body: Callable[[TracedGraph], Run] | None = None  # a cache stands in for `_body`

    @with_stack_room
    def trace(self, module: fx.GraphModule, examples: Sequence[Any]) -> Captured:
        captured = trace(module, examples, self.partition, self.options.freeze)
        traced = [graph.module for graph in captured.graphs.values()]
        return replace(captured, bypass=limits_of_bypass(module, examples, traced))

    def partition(self, joint: fx.GraphModule, result_count: int) -> Any:
        kinds: set[type] = set()

        def analysed(module: fx.GraphModule) -> tuple[Graph, Analysis, Context]:
            found = self._analyse_joint(module)
            kinds.update(map(type, found[1].tensors))
            return found

        halves = partition(joint, result_count, analysed)
        halves[0].graph.output_node().meta[ONLY_CALLS] = kinds <= {Stored}
        return halves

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

    def compile_aten_graph(self, module: fx.GraphModule, examples: Sequence[Any]) -> Run:
        """Return a boxed function for an ATen graph whose inputs have the types of `examples`."""
        split_complex(module)
        return self.variants(TracedGraph("inference", (), module, examples)).first()

    def _body(self, graph: TracedGraph) -> Run:
        return replace(self, options=self.options.for_bodies).variants(graph).first(is_lazy=True)

    @with_stack_room
    def build(self, graph: AtenGraph, request: Request) -> Executable | None:
        try:
            done = self.compile_variant(graph, request)
            return self.finish(done, graph, request)
        except Exception as error:
            if self.options.strict:
                raise
            cause = f"compiling a graph failed with {type(error).__name__}: {error}"
            warn_of_aten(graph.module, cause)
            return None

    def compile_variant(self, graph: AtenGraph, request: Request) -> Compilation:
        return self.compile_module(graph, request, {})

    def finish(self, done: Compilation, graph: AtenGraph, request: Request) -> Executable | None:
        if self.observer:
            self.observer(done)
        return None if self.options.dry_run else self.executable(done, graph, request)

    def executable(self, done: Compilation, graph: AtenGraph, request: Request) -> Executable:
        options, role = self.options, graph.role
        compile_bodies(done.plan.graph, self.compile_body or self._body)
        verifier = Verifier(done.plan, role, options) if options.verify else None
        plan = done.plan if verifier else with_frozen_values(done.plan, done.kernels)
        settings, is_checked = _settings_of(done.targets), role in CHECKED_ROLES
        program = Program(plan, done.kernels, done.inputs.sources, settings, is_checked, verifier)
        return replace(
            program.executable(),
            seeds=seed_inputs(graph.module),
            capture=plan_capture(done.plan, role, options),
            request=request,
            is_storable=not (verifier or done.declined),
        )

    def compile_module(
        self, source: AtenGraph, request: Request, calls: Mapping[str, str]
    ) -> Compilation:
        """Import, plan and generate code. An op that fails is left to ATen in another attempt.

        `calls` names the nodes that are left to ATen from the start, each with the reason.
        """
        module, role = source.module, source.role
        seconds: dict[str, float] = {}
        declined: dict[str, str] = {}
        failing = Failures()
        targets = self.targets or targets_for(self.options)

        def decline(names: list[str], failure: CompileError) -> None:
            if self.options.strict or declined.keys() >= set(names):
                raise failure
            declined.update(dict.fromkeys(names, str(failure)))

        while True:
            inputs = _inputs(source, request)
            context = self._context(inputs.env, targets, role in ("forward", "backward"))
            try:
                with _timed(seconds, "import"):
                    graph = verify(import_graph(module, inputs, context, {**calls, **declined}))
            except LoweringFailed as failure:
                decline([failure.node.name], failure)
                continue
            with _timed(seconds, "fusion"):
                if role != "backward":  # the forward pass has made its checks
                    failing.prepare(graph)
                layout = form_regions(
                    graph, analyse(graph, context, not self.options.verify), context
                )
                destinations = find_destinations(graph, layout, context)
                plan = make_plan(graph, layout, destinations, context)
                if role != "backward" and failing.revise(plan, layout, destinations, context):
                    continue
            with _timed(seconds, "code generation"):
                chosen = {x: target for x in plan.launches if (target := targets(x.device))}
                kernels, failures = compile_kernels(chosen)
            if not failures:
                break
            for launch, error in failures.items():
                cause = error.__cause__
                if isinstance(cause, Unsuited) and (scan := launch.nodes[0].name) not in calls:
                    calls = {**calls, scan: str(cause)}  # a loop of launches is better
                else:
                    decline([node.name for node in launch.nodes], error)

        if declined:
            warn_of_aten(module, "; ".join(dict.fromkeys(declined.values())), declined)
        log.info("compiled a %s graph into %d kernels: %s", role, len(kernels), seconds)
        machine_for = context.machine_for
        return Compilation(role, inputs, plan, chosen, kernels, machine_for, seconds, declined)

    def _context(self, env: SizeEnv, targets: Targets, is_training: bool) -> Context:
        def machine_for(device: torch.device) -> Machine | None:
            target = targets(device)
            return target.machine if target else None

        return Context(env, self.options, machine_for, self.policy, is_training)


def _inputs(graph: AtenGraph, request: Request) -> Inputs:
    plans_ahead = not request.pins_sizes
    inputs = graph.signature.instantiate(request.values, request.is_specialised, plans_ahead)
    inputs.env.pins_sizes, inputs.env.is_general = request.pins_sizes, request.is_general
    for tensor in tensors_in([inputs.values[position] for position in graph.frozen]):
        tensor.is_frozen = all(map(is_static, (*tensor.shape, *tensor.strides)))
    return inputs


def _settings_of(targets: Mapping[Launch, Target]) -> dict[Callable[[], bool], bool]:
    """Return the settings of torch that some kernels are valid for, each by its getter."""
    settings: dict[Callable[[], bool], bool] = {}
    for launch, target in targets.items():
        stores = (store for nest in launch.kernel.nests for store in nest.stores)
        if target.machine.writes_race and any(map(depends_on_order, stores)):
            settings[torch.are_deterministic_algorithms_enabled] = False
        if (tf32 := target.tf32_in(launch)) is not None:
            settings[allows_tf32] = tf32
    return settings


@contextmanager
def _timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        seconds[stage] = seconds.get(stage, 0.0) + time.perf_counter() - start
