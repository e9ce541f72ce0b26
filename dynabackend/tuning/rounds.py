"""Runs a plan once, and holds the trial of each step just before that step runs."""

from __future__ import annotations

import copy
import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from dynabackend.graph.graph import Node, tensors_in
from dynabackend.graph.values import Tensor
from dynabackend.pipeline import Compilation, Pipeline
from dynabackend.planning.decision import Choice
from dynabackend.planning.plan import Launch
from dynabackend.runtime.aten_graph import AtenGraph, TracedGraph
from dynabackend.runtime.executable import Request, Run, Tuned
from dynabackend.targets.selection import targets_for
from dynabackend.targets.target import CompiledKernel, Target, WrappedKernel
from dynabackend.torch_api.ops import compile_lock
from dynabackend.tuning import clocks
from dynabackend.tuning.clocks import Clock, Work, race, wins
from dynabackend.tuning.configs import SHORTEST_TUNED, Bench, require_same, search
from dynabackend.tuning.library import Rival, Rivals, graph_of_call
from dynabackend.tuning.passes import ROUTE
from dynabackend.tuning.trials import LIBRARY, OWN_KERNEL, Rejected, Trial, Trials, reason_of
from dynabackend_codegen.choices import Supplied

log = logging.getLogger(__name__)

REFUSED = object()  # the result of a call that failed a guard, and so has done nothing
_MOST_SECONDS = 120.0  # after these, each further region gets only its default and the library
_REASON = "max-autotune found ATen's kernel to be quicker"


def places_in(graph: AtenGraph) -> dict[str, int]:
    """Number the nodes, since a graph that is read from the cache has other names for them."""
    return {node.name: n for n, node in enumerate(graph.module.graph.nodes)}


def compile_tuned(pipeline: Pipeline, graph: AtenGraph, request: Request) -> Compilation:
    """Plan a graph with the routes and calls of `request.tuned`. Kernels keep their defaults."""
    tuned, names = request.tuned or Tuned(), [*places_in(graph)]
    routes = {f"route.{x.name}": x.meta[ROUTE] for x in graph.module.graph.nodes if ROUTE in x.meta}
    if routes := routes | {f"route.{names[place]}": route for place, route in tuned.routes.items()}:
        pipeline = replace(pipeline, policy=Supplied(routes))
    with compile_lock:
        done = pipeline.compile_module(graph, request, {names[n]: _REASON for n in tuned.calls})
    for size in sorted(tuned.excesses, key=str):  # larger sizes get a variant of their own
        done.plan.graph.env.at_most(size, pipeline.options.memory_budget, True)
    return done


def with_configs(done: Compilation, tuned: Tuned) -> Compilation:
    """Return a compilation in which each launch has the kernel of its config."""
    kernels, targets, launches = dict(done.kernels), dict(done.targets), done.plan.launches
    for position, (config, sizes) in tuned.configs.items():
        launch = launches[position]
        targets[launch] = targets[launch].with_config(config, sizes)
        kernels[launch] = targets[launch].compile(launch)
    return replace(done, kernels=kernels, targets=targets)


def clock_on(pipeline: Pipeline, device: torch.device) -> tuple[Target, Clock] | None:
    target = (pipeline.targets or targets_for(pipeline.options))(device)
    clock = target and clocks.clock_for(target, device)
    return (target, clock) if target and clock else None


def bare(pipeline: Pipeline, done: Compilation, graph: AtenGraph) -> Run:
    """Return a program that is never captured, and that answers other calls with `REFUSED`."""
    executable = replace(pipeline.executable(done, graph, Request()), capture=None)
    return executable.function(lambda _: REFUSED)


class Round:
    """Gives a plan's usual results and effects. Afterwards, it knows what should change."""

    def __init__(
        self,
        pipeline: Pipeline,
        graph: AtenGraph,
        done: Compilation,
        tuned: Tuned,
        trials: Trials,
        tries_routes: bool = True,
    ) -> None:
        self.done = done
        self._pipeline, self._trials, self._tries_routes = pipeline, trials, tries_routes
        self._budget = pipeline.options.memory_budget
        self._rivals = Rivals(done.plan, graph.role != "inference", self._budget)
        self._places = places_in(graph)
        self.next_plan = copy.deepcopy(tuned)  # it gains the routes and calls that win
        self.configs: dict[int, Any] = {}  # as `Tuned` has them
        self._kept: list[CompiledKernel] = []  # so that none is built twice
        self._variables: dict[str, Any] = {}
        self._deadline = 0.0
        self._program = bare(pipeline, self._instrumented(), graph)

    def run(self, args: list[Any], deadline: float | None = None) -> Any:
        self._deadline = deadline or time.monotonic() + _MOST_SECONDS
        self._variables = {x.name: at.read(args) for x, at in self.done.inputs.sources.items()}
        return self._program(args)

    def _instrumented(self) -> Compilation:
        plan, kernels = self.done.plan, dict(self.done.kernels)
        used = {*tensors_in([plan.graph.inputs, [*plan.graph.constants]])}
        for step in plan.steps:
            if isinstance(step, Node):
                used.update(x.base for x in tensors_in((step.args, step.kwargs, step.result)))
            elif isinstance(step, Launch):
                clock = clocks.clock_for(self.done.targets[step], step.device)
                if clock and not step.is_frozen:
                    run = functools.partial(self._launch, step, clock, {*step.written} - used)
                    kernels[step] = WrappedKernel(kernels[step], run)
                used.update(step.tensors)
        calls: dict[Any, Node] = {}
        for decision in plan.decisions if self._tries_routes else ():
            node, others = decision.subject, decision.rejected
            own = [x for x in (Choice.GEMM, Choice.FUSE) if isinstance(others.get(x), float)]
            if isinstance(node, Node) and own and decision.choice is Choice.LIBRARY:
                is_settled = self._places[node.name] in self.next_plan.routes
                if not (is_settled or self._rivals.is_pinned(node)):
                    calls[node] = replace(node, op=functools.partial(self._call, node, own[0]))
        steps = [calls.get(step, step) for step in plan.steps]
        return replace(self.done, plan=replace(plan, steps=steps), kernels=kernels)

    def _launch(
        self,
        launch: Launch,
        clock: Clock,
        fresh: set[Tensor],
        tensors: Sequence[torch.Tensor],
        sizes: Sequence[int],
        scalars: Sequence[float],
    ) -> int:
        kernel, target = self.done.kernels[launch], self.done.targets[launch]
        rival: Rival | str = "it is tried in the library's place"
        try:
            if self._tries_routes:
                variables = self._variables | dict(zip(launch.scalars, scalars, strict=True))
                rival = self._rivals.of(launch, tensors, variables)
        except Exception as error:
            rival = reason_of(error)

        def hold(trial: Trial) -> None:
            bench = Bench(launch, tensors, sizes, scalars, fresh)
            best = search(trial, bench, target, kernel, clock, self._budget, self._deadline)
            with trial.trying(LIBRARY):
                if isinstance(rival, str):
                    raise Rejected(rival)
                run = functools.partial(rival.replay.function(), *rival.replay.inputs)
                if wins(trial, clock, best, Work(LIBRARY, run)):
                    trial.winner = LIBRARY

        size_class = [max(size - 1, 0).bit_length() for size in sizes]
        barred = rival if isinstance(rival, str) else None
        facts = (target.identity, launch.fingerprint, launch.ops, size_class, barred)
        written = [tensors[launch.tensors.index(x)] for x in launch.written[:1]]
        if trial := self._hold(launch.ops, written, facts, hold):
            if trial.config:
                self.configs[self.done.plan.launches.index(launch)] = trial.config, tuple(sizes)
                kernel = target.with_config(trial.config, sizes).compile(launch)
                self._kept.append(kernel)
            if trial.winner == LIBRARY and isinstance(rival, Rival):
                plan, places = self.next_plan, self._places
                plan.routes.update({places[x]: str(Choice.LIBRARY) for x in rival.products})
                plan.calls.update(places[x] for x in rival.others if x in places)
                plan.excesses.add(rival.excess)
        return kernel.run(tensors, sizes, scalars)

    def _call(self, node: Node, route: Choice, /, *args: Any, **kwargs: Any) -> Any:
        """Make a library's product or attention, and try our own `route` for it."""
        result, device = node.op(*args, **kwargs), tensors_in(node.result)[0].device
        if found := clock_on(self._pipeline, device):
            (target, clock), alone = found, graph_of_call(node, args, kwargs)
            types = [(x.shape, x.stride(), x.dtype) for x in alone.examples]
            facts = (target.identity, alone.module.code, alone.frozen, types)
            hold = functools.partial(self._try_own_kernel, alone, route, clock)
            trial = self._hold([node.op_name], alone.examples, facts, hold)
            if trial and trial.winner == OWN_KERNEL:
                self.next_plan.routes[self._places[node.name]] = str(route)
        return result

    def _try_own_kernel(
        self, alone: TracedGraph, route: Choice, clock: Clock, trial: Trial
    ) -> None:
        pipeline, inputs = self._pipeline, alone.examples
        library = Work(LIBRARY, lambda: alone.module(*inputs))
        trial.winner, trial.seconds[LIBRARY] = LIBRARY, clock(library)
        if trial.seconds[LIBRARY] < SHORTEST_TUNED or time.monotonic() > self._deadline:
            return

        def work(done: Compilation) -> Work:
            program = bare(pipeline, done, alone)
            return Work(OWN_KERNEL, lambda: program([*inputs]))

        with trial.trying(OWN_KERNEL):
            tuned = Tuned(routes={len(inputs): str(route)})
            done = compile_tuned(pipeline, alone, Request(tuned=tuned))
            if done.plan.graph.calls:
                raise Rejected("planning has no kernel for it")
            if not race(clock, library, own := work(done)).is_hopeless:
                inner = Round(pipeline, alone, done, tuned, self._trials, tries_routes=False)
                inner.run([*inputs], self._deadline)
                own = work(with_configs(done, Tuned(configs=inner.configs)))
            if wins(trial, clock, library, own):
                require_same(own.run(), library.run(), alone.module, inputs)
                trial.winner = OWN_KERNEL

    def _hold(
        self,
        ops: Sequence[str],
        tensors: Sequence[torch.Tensor],
        facts: Any,
        run: Callable[[Trial], None],
    ) -> Trial | None:
        types = (f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)
        region = f"{', '.join(ops) or 'copy'} on {', '.join(types)}"
        try:
            return self._trials.hold(region, tensors[0].device, (facts, self._budget), run)
        except Exception as error:
            # Copies may not fit, or the step may be about to fail on these inputs.
            is_expected = isinstance(error, Rejected | torch.OutOfMemoryError)
            if self._pipeline.options.strict and not is_expected:
                raise
            log.info("%s was not tuned", region, exc_info=True)
            return None
