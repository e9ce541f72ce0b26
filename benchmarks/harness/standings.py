"""Turns the outcomes of races into ratios, geometric means and a table."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks.harness.output import ABSENT, duration, ratio, table
from benchmarks.harness.race import Outcome
from benchmarks.workloads import MEMORY_BOUND_SUITES

STATIC, DYNAMIC = "dynabackend", "dynabackend-dynamic"


def speedup(outcome: Outcome, name: str, over: str) -> float | None:
    if name not in outcome.timings or over not in outcome.timings:
        return None
    return outcome.timings[over].seconds / outcome.timings[name].seconds


def mean_speedup(outcomes: Sequence[Outcome], name: str, over: str) -> float | None:
    """The geometric mean. There is none if a workload is missing: a failure must not help."""
    speedups = [found for each in outcomes if (found := speedup(each, name, over)) is not None]
    return statistics.geometric_mean(speedups) if len(speedups) == len(outcomes) else None


@dataclass(frozen=True)
class Standings:
    outcomes: Sequence[Outcome]
    names: Sequence[str]
    copy_bandwidth: float
    # The same races with an allocator that keeps freed memory, so that nobody pays page faults.
    cached: Sequence[Outcome] = ()

    @property
    def baseline(self) -> str:
        return "inductor" if "inductor" in self.names else self.names[0]

    def groups(self) -> dict[str, list[Outcome]]:
        """The outcomes of each suite, and then those of the memory-bound suites together."""
        groups: dict[str, list[Outcome]] = {}
        for outcome in self.outcomes:
            groups.setdefault(outcome.suite, []).append(outcome)
        if all(suite in groups for suite in MEMORY_BOUND_SUITES):
            together = [each for suite in MEMORY_BOUND_SUITES for each in groups[suite]]
            groups["+".join(MEMORY_BOUND_SUITES)] = together
        return groups

    def bandwidth_shares(self, outcome: Outcome) -> dict[str, float]:
        if outcome.suite not in MEMORY_BOUND_SUITES:
            return {}
        return {
            name: outcome.bytes_moved / timing.seconds / self.copy_bandwidth
            for name, timing in outcome.timings.items()
        }

    def cached_speedup(self, outcomes: Sequence[Outcome]) -> float | None:
        names = {each.workload for each in outcomes}
        again = [each for each in self.cached if each.workload in names]
        return mean_speedup(again, STATIC, self.baseline) if again else None

    def data(self) -> dict[str, Any]:
        def ratios(outcomes: Sequence[Outcome]) -> dict[str, Any]:
            return {
                "speedup": {
                    name: mean_speedup(outcomes, name, self.baseline) for name in self.names
                },
                "speedup_with_caching_allocator": self.cached_speedup(outcomes),
                "dynamic_over_static": mean_speedup(outcomes, DYNAMIC, STATIC),
            }

        return {
            "baseline": self.baseline,
            "copy_bandwidth": self.copy_bandwidth,
            "workloads": [
                {**asdict(each), **ratios([each]), "bandwidth_share": self.bandwidth_shares(each)}
                for each in self.outcomes
            ],
            "geometric_means": {group: ratios(each) for group, each in self.groups().items()},
        }

    def sections(self) -> list[str]:
        ours = STATIC if STATIC in self.names else self.baseline
        dynamic = STATIC in self.names and DYNAMIC in self.names
        header = ["workload", *self.names, "bandwidth", *["dynamic / static"] * dynamic]
        cached = bool(self.cached)
        header += ["with a caching allocator"] * cached
        rows = []
        for group, outcomes in self.groups().items():
            for each in outcomes:
                if each.suite == group:
                    share = self.bandwidth_shares(each).get(ours)
                    cells = [self._cell(each, name) for name in self.names]
                    cells.append("" if share is None else f"{share:.0%}")
                    cells += [ratio(speedup(each, DYNAMIC, STATIC))] * dynamic
                    cells += [ratio(self.cached_speedup([each]))] * cached
                    rows.append([each.workload, *cells])
            means = [ratio(mean_speedup(outcomes, name, self.baseline)) for name in self.names]
            means += ["", *[ratio(mean_speedup(outcomes, DYNAMIC, STATIC))] * dynamic]
            means += [ratio(self.cached_speedup(outcomes))] * cached
            rows.append([f"**{group}** (mean of {len(outcomes)})", *means])
        legend = (
            f"Median time of a call, and speed relative to {self.baseline}: above 1 is faster. "
            f"Means are geometric.\nBandwidth is the bytes of inputs and outputs that {ours} moves "
            f"per second, as a share of a large copy ({self.copy_bandwidth / 1e9:.1f} GB/s);\n"
            "it passes 100% when the data fits in the caches or is mostly read."
        )
        failures = [
            f"- FAILED: {name} on {each.workload}: {reason}"
            for each in self.outcomes
            for name, reason in each.failures.items()
        ]
        return [table(header, rows), legend, *["\n".join(failures)] * bool(failures)]

    def _cell(self, outcome: Outcome, name: str) -> str:
        if name not in outcome.timings:
            return "FAILED" if name in outcome.failures else ABSENT
        time = duration(outcome.timings[name].seconds)
        if name == self.baseline:
            return time
        return f"{time} {ratio(speedup(outcome, name, self.baseline)):>6}"
