"""Counts outcomes, and prints them as the table that the docs show."""

import collections

from tests.conformance.outcomes import Verdict


class Tally:
    def __init__(self, verbose=False):
        self.verbose = verbose
        self.rows = collections.defaultdict(collections.Counter)

    def add(self, row, name, outcomes):
        for outcome in outcomes:
            self.rows[row][outcome.verdict] += 1
            if self.verbose or outcome.verdict in (Verdict.MISMATCH, Verdict.ACCEPTED):
                notes = " ".join("; ".join(outcome.notes).split())[:400]
                print(f"{outcome.verdict.value}: {name}, {row}. {notes}", flush=True)

    @property
    def has_mismatch(self):
        return any(counts[Verdict.MISMATCH] for counts in self.rows.values())

    def table(self):
        reached = [verdict for verdict in Verdict if verdict is not Verdict.UNREACHED]
        lines = [["Samples", "Compiled", *(verdict.value for verdict in Verdict)]]
        lines.append(["---", *["---:"] * (len(Verdict) + 1)])
        for row, counts in self.rows.items():
            figures = [sum(counts[v] for v in reached), *(counts[v] for v in Verdict)]
            lines.append([row, *(f"{figure:,}" for figure in figures)])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)
