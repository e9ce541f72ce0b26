"""Tunes each variant of a graph in its first calls, and then puts the best program in its place."""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from dynabackend.calling.wrapping import Captured
from dynabackend.graph.graph import Node, Route, leaves
from dynabackend.graph.traced import likely
from dynabackend.graph.values import Opaque
from dynabackend.pipeline import Compilation, Pipeline
from dynabackend.planning.plan import Plan
from dynabackend.runtime.aten_graph import AtenGraph
from dynabackend.runtime.draws import is_draw
from dynabackend.runtime.executable import Executable, Request, Run, Tuned, define
from dynabackend.torch_api.core import PROFILER_FLAG
from dynabackend.torch_api.dynamo import current_stance
from dynabackend.torch_api.wrappers import without_autocast
from dynabackend.tuning import clocks, rounds
from dynabackend.tuning.clocks import Clock, Work, wins
from dynabackend.tuning.passes import Notes, alternatives, step_of
from dynabackend.tuning.rounds import REFUSED, Round, clock_on, compile_tuned, with_configs
from dynabackend.tuning.trials import DEFAULT, Trial, Trials

log = logging.getLogger(__name__)

TUNED, LOOP = "tuned", "loop of launches"
_MOST_ROUNDS = 3  # a round that moves ops to or from the library leaves new regions for the next
_timing = threading.Lock()  # timings need the device to themselves


@dataclass(frozen=True)
class TuningPipeline(Pipeline):
    software: str = ""  # it differs between versions of all code that a trial depends on
    notes: Notes = field(default_factory=dict)  # for the nodes of a joint graph

    def trace(self, module: fx.GraphModule, examples: Sequence[Any]) -> Captured:
        """Trace a training graph in the way whose step is the quickest, once it is tuned."""
        usual, options = Pipeline.trace(self, module, examples), self.options
        devices = {x.device for x in examples if isinstance(x, torch.Tensor)}
        if options.verify or options.dry_run or not (_may_time() and self._clock(devices)):
            return usual
        if not (others := alternatives(usual, examples, options.memory_budget)):
            return usual
        unseen = replace(self, options=options.for_bodies, observer=None)

        @functools.cache
        def traced(name: str) -> Captured:
            notes = others.get(name, {})
            return Pipeline.trace(replace(self, notes=notes), module, examples) if notes else usual

        def work(name: str) -> Work:
            step = step_of(unseen, traced(name), examples)
            for _ in range(_MOST_ROUNDS):
                step()
            return Work(name, step)

        def hold(trial: Trial) -> None:
            clock, gpus = self._clock(devices), [x for x in devices if x.type == "cuda"]
            with torch.random.fork_rng(gpus), without_autocast(), trial.trying(DEFAULT):
                best = work(DEFAULT)
                for name in others:
                    with trial.trying(name):
                        if clock and wins(trial, clock, best, other := work(name)):
                            trial.winner, best = name, other

        sizes = [[*map(likely, getattr(x, "shape", [x]))] for x in examples]
        facts = [graph.module.code for graph in usual.graphs.values()], sizes, options
        trial = Trials(self.software).hold("both passes", _foremost(devices)[0], facts, hold)
        traced(trial.winner).graphs["forward"].module.meta["trials"] = [trial]
        return traced(trial.winner)

    def partition(self, joint: fx.GraphModule, result_count: int) -> Any:
        for node in joint.graph.nodes:
            node.meta.update(self.notes.get(node.name, {}))
        return super().partition(joint, result_count)

    def finish(self, done: Compilation, graph: AtenGraph, request: Request) -> Executable | None:
        untouched = replace(done, kernels=dict(done.kernels))  # an observer may change `done`
        executable = super().finish(done, graph, request)
        is_general = request.is_general or not request.pins_sizes  # no call stands for its sizes
        if not executable or is_general or self.options.verify or request.tuned:
            return executable
        results = leaves([node.result for node in untouched.plan.graph.calls])
        devices = {x.device for x in (*untouched.plan.launches, *results) if hasattr(x, "device")}
        if torch.are_deterministic_algorithms_enabled() or not (clock := self._clock(devices)):
            return executable
        executable.is_storable = False
        executable.tuning = _Tuner(self, graph, untouched, executable, clock).function
        return executable

    def compile_variant(self, graph: AtenGraph, request: Request) -> Compilation:
        return with_configs(compile_tuned(self, graph, request), request.tuned or Tuned())

    def _clock(self, devices: Collection[torch.device]) -> Clock | None:
        found = filter(None, (clock_on(self, device) for device in _foremost(devices)))
        return next((clock for _, clock in found), None)


def _foremost(devices: Collection[torch.device]) -> list[torch.device]:
    """Work on a GPU and a CPU is timed on the GPU."""
    return sorted(devices, key=lambda device: device.type == "cpu")


class _Tuner:
    def __init__(
        self,
        pipeline: TuningPipeline,
        graph: AtenGraph,
        default: Compilation,
        executable: Executable,
        clock: Clock,
    ) -> None:
        self._pipeline, self._graph, self._clock = pipeline, graph, clock
        self._default, self._executable = default, executable
        self._trials = Trials(pipeline.software)
        self._tuned, self._done = Tuned(), default
        self._rounds_left = _MOST_ROUNDS
        self._seconds = 0.0

    def function(self, otherwise: Run) -> Run:
        """Return a function that tunes while it runs, and that becomes the tuned program."""
        executable = self._executable
        usual = replace(executable, tuning=None).function(otherwise)

        def until_tuned(args: list[Any]) -> Any:
            result = REFUSED
            if _may_time() and _timing.acquire(blocking=False):
                try:
                    result = self._tune(args) if executable.tuning else REFUSED
                finally:
                    _timing.release()
            if executable.tuning:
                return usual(args) if result is REFUSED else result
            _become(run, executable.function(otherwise))
            return run(args) if result is REFUSED else result

        run = define("def run(args):\n    return current(args)\n", {"current": until_tuned})
        return run

    def _tune(self, args: list[Any]) -> Any:
        """Hold rounds. Return the call's result, or `REFUSED` if the call is still to be made."""
        start, is_repeatable = time.perf_counter(), _is_repeatable(self._default.plan)
        if (result := self._round.run([*args] if is_repeatable else args)) is REFUSED:
            return REFUSED
        try:
            is_last = self._advance()
            if is_repeatable:  # the remaining rounds need not wait for further calls
                result = REFUSED
                while not is_last:
                    self._round.run([*args])
                    is_last = self._advance()
                self._confirm(args)
        except Exception:
            if self._pipeline.options.strict:
                raise
            log.info("a tuned plan has failed, so the default stays", exc_info=True)
            self._tuned, self._done, is_last = Tuned(), self._default, True
        self._seconds += time.perf_counter() - start
        self._publish(is_last)
        return result

    @functools.cached_property
    def _round(self) -> Round:
        return Round(self._pipeline, self._graph, self._done, self._tuned, self._trials)

    def _advance(self) -> bool:
        """Take up what the round has found, and return whether it was the last."""
        ended = vars(self).pop("_round")
        self._rounds_left -= 1
        if self._rounds_left > 0 and (tuned := ended.next_plan) != self._tuned:
            self._done = compile_tuned(self._pipeline, self._graph, self._request(tuned))
            self._tuned = tuned
            return False
        self._tuned = replace(self._tuned, configs=ended.configs)
        self._done = with_configs(self._done, self._tuned)
        return True

    def _confirm(self, args: list[Any]) -> None:
        """Race the whole programs, since a region that is timed alone finds other caches.

        A recurrence has no rival by itself, and meets here the loop that compiles only its step.
        """
        places, calls = rounds.places_in(self._graph), self._done.plan.graph.calls
        is_free = self._graph.role == "inference"  # no backward pass repeats its steps
        loops = {places[call.name] for call in calls if call.route is Route.LOOP and is_free}
        if self._tuned == Tuned() and not loops:
            return
        device = next((each.device for each in self._trials.held.values()), "")
        trial = self._trials.held[TUNED] = Trial("the whole graph", device)

        def work(name: str, done: Compilation) -> Work:
            program = rounds.bare(self._pipeline, done, self._graph)
            return Work(name, lambda: program([*args]))

        if self._tuned != Tuned():
            wins(trial, self._clock, work(DEFAULT, self._default), work(TUNED, self._done))
            trial.winner = TUNED if trial.seconds[TUNED] <= trial.seconds[DEFAULT] else DEFAULT
        if trial.winner == DEFAULT:
            self._tuned, self._done = Tuned(), self._default
        if loops:
            tuned = replace(self._tuned, calls=self._tuned.calls | loops, configs={})
            done = compile_tuned(self._pipeline, self._graph, self._request(tuned))
            if wins(trial, self._clock, work(trial.winner, self._done), work(LOOP, done)):
                trial.winner, self._tuned, self._done = LOOP, tuned, done

    def _publish(self, is_last: bool) -> None:
        shown = replace(
            self._done,
            kernels=dict(self._done.kernels),
            seconds=self._default.seconds | {"tuning": self._seconds},
            trials=[*self._graph.module.meta.get("trials", ()), *self._trials.held.values()],
            replaces=self._default.inputs,
        )
        final = self._pipeline.finish(shown, self._graph, self._request(self._tuned))
        if is_last and final:
            when_tuned = self._executable.when_tuned
            vars(self._executable).update(vars(final))
            if when_tuned:
                when_tuned()

    def _request(self, tuned: Tuned) -> Request:
        return self._executable.request._replace(tuned=tuned)


def _may_time() -> bool:
    return not (
        torch.are_deterministic_algorithms_enabled()
        or clocks.is_capturing()
        or getattr(torch.autograd.profiler, PROFILER_FLAG)
        or current_stance() in ("eager_on_recompile", "fail_on_recompile")
    )


def _is_repeatable(plan: Plan) -> bool:
    """Return whether a run changes nothing, so that nobody can tell how many there were."""
    graph = plan.graph
    overwrites = any(x.origin is None for x in plan.destinations.values())
    has_objects = any(isinstance(x, Opaque) for x in graph.inputs)
    return not (graph.mutations or overwrites or has_objects) and all(map(_is_pure, graph.calls))


def _is_pure(call: Node) -> bool:
    is_ours = call.route in (Route.PYTHON, Route.LOOP)
    namespace = getattr(call.op, "namespace", "aten" if is_ours else None)
    has_effect = call.epoch or call.op_name.startswith("aten._print")
    return namespace in ("aten", "prims") and not (
        has_effect or is_draw(call.op, call.args, call.kwargs)
    )


def _become(function: Any, other: Any) -> None:
    """Make a generated function do what `other` does. Its callers then pay for no further call."""
    function.__globals__["current"] = other
    if other.__code__.co_filename == function.__code__.co_filename:  # it is generated too
        function.__globals__.update(other.__globals__)
        function.__code__ = other.__code__
