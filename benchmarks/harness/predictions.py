"""Sets the cost model's prediction for each workload beside its measured time."""

from collections.abc import Sequence

import torch

import dynabackend
from benchmarks.harness.output import duration, ratio, table
from benchmarks.harness.race import Outcome
from benchmarks.harness.standings import STATIC
from benchmarks.workloads import WORKLOADS

CLOSE = 1.5


def predicted_seconds(name: str) -> float:
    workload = WORKLOADS[name]
    fn, args = workload.build()
    with torch.set_grad_enabled(workload.trains):
        return sum(graph.predicted_seconds for graph in dynabackend.explain(fn)(*args).graphs)


def sections(outcomes: Sequence[Outcome], predictions: dict[str, float]) -> list[str]:
    rows, close = [], 0
    for outcome in outcomes:
        measured, predicted = outcome.timings[STATIC].seconds, predictions[outcome.workload]
        rows.append(
            [outcome.workload, *map(duration, (predicted, measured)), ratio(predicted / measured)]
        )
        close += 1 / CLOSE <= predicted / measured <= CLOSE
    header = ["workload", "predicted", "measured", "predicted / measured"]
    return [table(header, rows), f"{close} of {len(rows)} are within a factor of {CLOSE}."]
