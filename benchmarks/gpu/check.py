"""Runs the device tests, samples of OpInfo and of the fuzzer, and then races the GPU workloads.

It keeps to a time limit, installs nothing and needs no network.
"""

import argparse
import os
import signal
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu.record import RACE, Record, gist
from benchmarks.gpu.workloads import select
from benchmarks.harness.contestants import NO_COMPILE_WORKERS
from benchmarks.harness.jobs import Job, Pool, Result, Results
from benchmarks.harness.output import progress

TESTS_SHARE = 0.3  # of the time at most; the race gets what is left
SECONDS_FOR_A_TEST, SECONDS_TO_COMPILE, SECONDS_TO_MEASURE = 90, 240, 90
USUAL_SECONDS_TO_MEASURE = 5
SLOWNESS_OF_A_REHEARSAL = 6
MOST_PROCESSES = 16
BYTES_FOR_A_PROCESS = 4 << 30  # of the host's memory, and of the card's

_UNFINISHED = Result("out of time")


class Check:
    def __init__(self, record: Record, options: argparse.Namespace) -> None:
        self.record, self.options = record, options
        self.slowness = SLOWNESS_OF_A_REHEARSAL if options.rehearse else 1
        self.seconds = 60 * (options.minutes or 9 * self.slowness)
        self.deadline = record.started + 0.97 * self.seconds  # the rest is for imports and ending
        environment = os.environ | NO_COMPILE_WORKERS | {"OMP_NUM_THREADS": "1"}
        environment |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(options.rehearse))}
        self.pool = Pool(1, record.log, environment)

    def run(self) -> None:
        survey = self._ask("card:survey", "")
        if survey.status != "passed":
            self.record.problems.append(f"The GPU cannot be used: {gist(survey)}")
            return
        self.record.card = survey.data
        processes = self.options.processes or _processes(survey.data["memory"])
        self.pool = replace(self.pool, processes=processes)
        if self.options.only != "benchmarks":
            share = 1 if self.options.only else TESTS_SHARE
            self._test(min(self.deadline, time.monotonic() + self.seconds * share))
        if self.options.only != "tests":
            self._race()

    def _test(self, deadline: float) -> None:
        listing, seeds = self._ask("testing:list_tests", self.options.tests), self.options.samples
        if listing.status != "passed":
            self.record.parts["tests"] = {"all": listing}
        parts = {
            "tests": [self._job("testing:run_test", name) for name in listing.data or ()],
            "OpInfo": [self._job("testing:run_op_info", str(n)) for n in range(seeds)],
            "fuzzer": [self._job("testing:run_random_program", str(n)) for n in range(seeds)],
        }
        jobs = {job: part for part, members in parts.items() for job in members}
        self._follow(jobs, self.pool.run([*jobs], deadline))

    def _race(self) -> None:
        pairs = [
            (
                self._job("race:prepare", each.name, SECONDS_TO_COMPILE),
                self._job("race:measure", each.name, SECONDS_TO_MEASURE),
            )
            for each in select(self.options.workloads)
        ]
        results = self.pool.run_in_waves(pairs, self.deadline, USUAL_SECONDS_TO_MEASURE)
        self._follow({second: RACE for _, second in pairs}, results)

    def _job(self, function: str, argument: str, seconds: float = SECONDS_FOR_A_TEST) -> Job:
        return Job(f"benchmarks.gpu.{function}", argument, seconds * self.slowness)

    def _ask(self, function: str, argument: str) -> Result:
        job = self._job(function, argument)
        return dict(self.pool.run([job], self.deadline)).get(job, _UNFINISHED)

    def _follow(self, parts: Mapping[Job, str], results: Results) -> None:
        for job, part in parts.items():
            self.record.parts.setdefault(part, {})[job.argument] = _UNFINISHED
        with closing(results):
            for number, (job, result) in enumerate(results, 1):
                self.record.parts[parts[job]][job.argument] = result
                progress(f"[{number}/{len(parts)}] {parts[job]}, {job.argument}: {result.status}")
                self.record.write()


def _processes(card_bytes: int | None) -> int:
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    fitting = min(host_bytes, card_bytes or host_bytes) // BYTES_FOR_A_PROCESS
    return max(1, min(MOST_PROCESSES, len(os.sched_getaffinity(0)), fitting))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="where the results are written")
    add("--rehearse", action="store_true", help="with no GPU: small sizes in Triton's interpreter")
    add("--minutes", type=float, help="the limit for the whole run (default: 9, or 54 to rehearse)")
    add("--only", choices=("tests", "benchmarks"), help="give all the time to one part")
    add("--tests", default="", metavar="PATTERN", help="select device tests as pytest's -k does")
    add("--samples", type=int, default=48, help="of OpInfo, and of the fuzzer (default: 48)")
    add("--workloads", nargs="+", default=[], metavar="NAME", help="workloads or suites to race")
    add("--processes", type=int, help="how many run at once (default: as cores and memory allow)")
    options = parser.parse_args(arguments)
    if any(n is not None and not n > 0 for n in (options.minutes, options.processes)):
        parser.error("--minutes and --processes must be positive")
    try:
        select(options.workloads)
        record = Record(options.folder, options.rehearse)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    try:
        Check(record, options).run()
    except KeyboardInterrupt:
        record.problems.append("The run was interrupted")
    except Exception as error:
        traceback.print_exc()
        record.problems.append(f"The run stopped with {type(error).__name__}: {error}")
    record.write()
    print(f"{record.summary()}\nAll of this is in {record.results}, which is the file to send.")
    return int(not record.has_passed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are ended too
    sys.exit(main())
