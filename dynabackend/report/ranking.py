"""Folds the steps that repeat in each layer or turn of a loop, and ranks them by their time."""

from __future__ import annotations

import itertools
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from dynabackend.graph.source_lines import SourceLine
from dynabackend.report.findings import Findings, GraphReport, Kernel, Step, grouped, kind_of


@dataclass(frozen=True, eq=False)
class Cost:
    """Describes steps with one main op, shape and line, at the same place in each layer."""

    graph: GraphReport
    steps: list[Step]
    ops: str
    module: str  # the numbers of layers are ranges, as in "layers.0-11.mlp"
    shape: str
    line: SourceLine | None
    seconds: float  # of all of them together
    share: float  # of the whole report's time


def folded(findings: Findings) -> list[Cost]:
    """Return the folded steps of every graph, in the order in which each first runs."""
    total, costs = findings.seconds or 1.0, []
    for graph in findings.graphs:
        for steps in grouped(graph.steps, _place_in_a_layer):
            first, seconds = steps[0].label, sum(step.seconds for step in steps)
            module = merged_path(step.label.module for step in steps)
            where = statistics.mode(step.label.ops for step in steps), module, first.shape
            costs.append(Cost(graph, steps, *where, first.line, seconds, seconds / total))
    return costs


def _place_in_a_layer(step: Step) -> object:
    ops, shape, module, _, line = step.label
    kind = (ops.partition(",")[0], shape) if isinstance(step, Kernel) else kind_of(step)
    return kind, pattern(module), line


def ranked(costs: Iterable[Cost]) -> list[Cost]:
    return sorted(costs, key=lambda cost: -cost.seconds)


def pattern(path: str) -> str:
    """Return what the paths of one module in different layers have in common."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def merged_path(paths: Iterable[str]) -> str:
    """Write paths with one pattern as a single one, such as "layers.0-3,5.mlp"."""
    columns = map(set, zip(*(path.split(".") for path in paths), strict=True))
    return ".".join(min(parts) if len(parts) == 1 else _ranges(parts) for parts in columns)


def _ranges(numbers: Iterable[str]) -> str:
    steps = itertools.groupby(enumerate(sorted(map(int, numbers))), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in run] for _, run in steps)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
