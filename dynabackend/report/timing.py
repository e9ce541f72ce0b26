"""Measures each step of the programs that `explain` compiles."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from dynabackend.graph.graph import Node, reachable, tensors_in
from dynabackend.pipeline import Compilation
from dynabackend.report.findings import Findings, Step, Timing
from dynabackend.targets.target import WrappedKernel
from dynabackend.torch_api.core import tree_leaves

CALLS = 7
_MOST_SAMPLES = 255  # of each step, since a script may run for long


class Stopwatch:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._samples: dict[Step, deque[float]] = defaultdict(lambda: deque(maxlen=_MOST_SAMPLES))
        self._runs = Counter[Step]()
        self._in_steps = 0.0

    def instrument(self, compilation: Compilation, steps: Iterable[Step]) -> None:
        """Have the steps of a compilation timed in the program that is about to be written."""
        timed: dict[Any, Node] = {}
        for item, step in zip(compilation.plan.runs, steps, strict=True):
            if isinstance(item, Node):
                devices = {tensor.device for tensor in tensors_in((item.args, item.result))}
                op = self._timed(item.op, step, devices)
                op.__name__ = item.op_name
                timed[item] = replace(item, op=op)
            elif not item.is_frozen:
                kernel = compilation.kernels[item]
                run = self._timed(kernel.run, step, [item.device])
                compilation.kernels[item] = WrappedKernel(kernel, run)
        plan = compilation.plan
        compilation.plan = replace(plan, steps=[timed.get(item, item) for item in plan.steps])

    def _timed(
        self, function: Callable[..., Any], step: Step, devices: Iterable[torch.device]
    ) -> Callable[..., Any]:
        gpus = [device for device in devices if device.type == "cuda"]

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = _now(gpus)
            result = function(*args, **kwargs)
            seconds = _now(gpus) - start
            self._samples[step].append(seconds)
            self._runs[step] += 1
            self._in_steps += seconds
            return result

        return timed

    def time_calls(self, function: Callable[[], Any], arguments: Any) -> None:
        """Time `function`, which has run once. If it runs no backward pass, that is added."""
        graphs = self._findings.graphs
        backward = [step for graph in graphs if graph.role == "backward" for step in graph.steps]
        differentiates = bool(backward) and not any(self._runs[step] for step in backward)
        self._samples.clear()
        self._runs.clear()
        outside = []
        for _ in range(CALLS):
            self._in_steps, start = 0.0, time.perf_counter()
            result = function()
            seconds = time.perf_counter() - start
            if differentiates:
                seconds += _backward_seconds(result, arguments)
            outside.append(max(seconds - self._in_steps, 0.0))
            del result  # its memory serves the next call, as it would in a loop
        self.finish(Timing(CALLS, statistics.median(outside)))

    def finish(self, timing: Timing) -> None:
        """Give each step its median time, multiplied by the number of its runs in a call."""
        self._findings.timing = timing
        for step in self._findings.steps:
            median = statistics.median(self._samples[step] or [0.0])
            step.measured = median * self._runs[step] / (timing.calls or 1)


def _now(gpus: Iterable[torch.device]) -> float:
    for device in gpus:
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _backward_seconds(result: Any, arguments: Any) -> float:
    """Run the backward pass of a call in a way that changes no `.grad`, and return its time."""
    outputs, given = (
        [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.requires_grad]
        for tree in (result, arguments)
    )
    sources = [x for x in given if x.grad_fn]
    ends = {None, *(x.grad_fn for x in sources)}
    earlier = lambda node: (x for x, _ in node.next_functions if x not in ends)
    nodes = reachable((x.grad_fn for x in outputs if x.grad_fn not in ends), earlier)
    sources += [node.variable for node in nodes if node and hasattr(node, "variable")]
    if not (outputs and sources):
        return 0.0
    seeds = [torch.ones_like(output) for output in outputs]
    start = time.perf_counter()
    # Part of the graph may be older than this call, and still be needed.
    torch.autograd.grad(outputs, sources, seeds, retain_graph=True, allow_unused=True)
    return time.perf_counter() - start
