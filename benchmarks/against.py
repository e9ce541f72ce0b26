"""Races the working tree against a commit, after checking each one's results against float64."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.contestants import CONTESTANTS
from benchmarks.harness.output import (
    ABSENT,
    command_line,
    duration,
    progress,
    publish,
    ratio,
    table,
)
from benchmarks.harness.race import Outcome, Timing, take_turns
from benchmarks.harness.standings import mean_speedup, speedup
from benchmarks.harness.worker import CHECKOUT, PACKAGES, Worker, WorkerFailed
from benchmarks.workloads import SUITES, Workload, select

OURS = "working tree"


class Duel(NamedTuple):
    calls: Outcome
    first_calls: Outcome


def export(commit: str, folder: Path, repository: Path = CHECKOUT) -> str:
    """Copies a commit's packages into `folder`, and returns its short name."""

    def git(*arguments: str) -> bytes:
        done = subprocess.run(["git", "-C", repository, *arguments], capture_output=True)
        if done.returncode:
            raise ValueError(f"cannot export {commit}: {done.stderr.decode().strip()}")
        return done.stdout

    found = git("rev-parse", "--short", "--verify", "--end-of-options", f"{commit}^{{commit}}")
    name = found.decode().strip()
    archive = git("archive", name, *(str(Path(at, package)) for package, at in PACKAGES.items()))
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return name


def duel(workload: Workload, workers: Mapping[str, Worker], seconds: float) -> Duel:
    """A side that fails, crashes or is wrong is recorded under `failures`, and has no timing."""
    calls, first_calls = (Outcome(workload.name, workload.suite, 0) for _ in range(2))

    def ask(side: str, request: str, *args: Any) -> Any:
        if side not in calls.failures:
            try:
                return workers[side].ask(request, *args)
            except WorkerFailed as failure:
                calls.failures[side] = str(failure)
        return None

    for side in workers:
        if (first := ask(side, "enter", workload.name)) is not None:
            first_calls.timings[side] = Timing(first, [first], 0.0)
    if first_calls.timings:
        take_turns([partial(ask, side, "take_turn") for side in workers], seconds)
    calls.timings = {side: timing for side in workers if (timing := ask(side, "timing"))}
    return Duel(calls, first_calls)


def means(duels: Sequence[Duel], commit: str) -> dict[str, dict[str, float | None]]:
    """For each suite, the working tree's speed relative to the commit's, by field of `Duel`."""
    suites: dict[str, list[Duel]] = {}
    for each in duels:
        suites.setdefault(each.calls.suite, []).append(each)
    return {
        suite: {
            kind: mean_speedup([getattr(each, kind) for each in members], OURS, commit)
            for kind in Duel._fields
        }
        for suite, members in suites.items()
    }


def sections(duels: Sequence[Duel], commit: str) -> list[str]:
    def cells(outcome: Outcome) -> list[str]:
        timings = map(outcome.timings.get, (commit, OURS))
        times = [duration(timing.seconds) if timing else ABSENT for timing in timings]
        return [*times, ratio(speedup(outcome, OURS, commit))]

    rows = []
    for suite, mean in means(duels, commit).items():
        members = [each for each in duels if each.calls.suite == suite]
        rows += [[calls.workload, *cells(calls), *cells(first)] for calls, first in members]
        ratios = [cell for value in mean.values() for cell in ("", "", ratio(value))]
        rows.append([f"**{suite}** (mean of {len(members)})", *ratios])
    header = ["workload", commit, OURS, "speed", f"{commit}, cold", f"{OURS}, cold", "speed"]
    legend = (
        "Median time of a call, and then the first call, with an empty cache and imports left out."
        f"\nSpeeds are the {OURS}'s relative to {commit}: above 1 is faster. Means are geometric."
    )
    failures = [
        f"- FAILED: {side} on {each.calls.workload}: {reason}"
        for each in duels
        for side, reason in each.calls.failures.items()
    ]
    return [table(header, rows), legend, *["\n".join(failures)] * bool(failures)]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command_line("benchmarks.against", __doc__, "against")
    parser.add_argument("commit", help="any name that git knows, such as main or HEAD~3")
    parser.add_argument(
        "names",
        nargs="*",
        default=SUITES,
        help=f"workloads, or suites: {', '.join(SUITES)} (default: all)",
    )
    parser.add_argument(
        "--contestant",
        choices=[name for name, each in CONTESTANTS.items() if each.backend == "dynabackend"],
        default="dynabackend",
        help="how both sides compile (default: dynabackend)",
    )
    parser.add_argument(
        "--seconds", type=float, default=3.0, help="timing for each workload (default: 3)"
    )
    options = parser.parse_intermixed_args(arguments)

    duels = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        try:
            workloads = select(options.names)
            commit = export(options.commit, folder / "source")
        except ValueError as mistake:
            parser.error(str(mistake))
        workloads = [*filter(CONTESTANTS[options.contestant].enters, workloads)]
        if not workloads:
            parser.error(f"{options.contestant} does not train")
        workers = {
            side: stack.enter_context(closing(Worker(tree, folder / side, options.contestant)))
            for side, tree in ((commit, folder / "source"), (OURS, CHECKOUT))
        }
        for number, workload in enumerate(workloads, 1):
            progress(f"[{number}/{len(workloads)}] {workload.name}:", end="")
            duels.append(duel(workload, workers, options.seconds))
            progress(f" {ratio(speedup(duels[-1].calls, OURS, commit))}")
            workers = dict(reversed(workers.items()))  # neither side always compiles first

    data = {
        "commit": commit,
        **{kind: [asdict(getattr(each, kind)) for each in duels] for kind in Duel._fields},
        "geometric_means": means(duels, commit),
    }
    publish(options.output, f"The {OURS} against {commit}", sections(duels, commit), data)
    return int(any(each.calls.failures for each in duels))


if __name__ == "__main__":
    sys.exit(main())
