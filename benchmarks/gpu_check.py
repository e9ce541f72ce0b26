"""Runs the GPU tests, then the GPU benchmarks, within a time limit. Installs nothing."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from benchmarks.jobs import Result, run_jobs

# Nothing that needs these is imported until they are known to be there.
REQUIRED = {
    "torch": "everything needs it",
    "triton": "it compiles the GPU kernels",
    "numpy": "the code generator imports it",
}
FILES = ("summary.md", "results.json", "speed.md", "speed.json", "tests.log", "benchmarks.log")

TESTS_SHARE = 0.4  # of the time; the benchmarks get whatever is left
SECONDS_FOR_A_TEST = 90
SECONDS_FOR_A_WORKLOAD = 150
MOST_TEST_PROCESSES = 8

_UNFINISHED = Result("out of time")


class Check:
    """The results so far. They are written again after each job, so an interrupted run has them."""

    def __init__(self, folder: Path, is_rehearsal: bool) -> None:
        self.folder, self.is_rehearsal = folder, is_rehearsal
        self.started = time.monotonic()
        self.machine = {"Python": platform.python_version(), **_versions()}
        self.problems: list[str] = []
        self.parts: dict[str, dict[str, Result]] = {}

    @property
    def has_passed(self) -> bool:
        fine = {"passed", "skipped"} if self.is_rehearsal else {"passed"}
        statuses = {result.status for part in self.parts.values() for result in part.values()}
        return not self.problems and statuses <= fine

    def ask(self, part: str, function: str, job: str, deadline: float, what: str) -> Any:
        """The data of one job that prepares `part`, or None once its failure has been noted."""
        results = dict(self._jobs(part, function, [job], deadline, SECONDS_FOR_A_TEST, 1))
        result = results.get(job, _UNFINISHED)
        if result.status != "passed":
            self.problems.append(f"{what} ({part}.log has more): {_gist(result)}")
        return result.data

    def run(
        self,
        part: str,
        function: str,
        jobs: Sequence[str],
        deadline: float,
        seconds_each: float,
        processes: int = 1,
        after_each: Callable[[], None] = lambda: None,
    ) -> None:
        results = self.parts[part] = dict.fromkeys(jobs, _UNFINISHED)
        self.write()
        with closing(self._jobs(part, function, jobs, deadline, seconds_each, processes)) as done:
            for number, (job, result) in enumerate(done, 1):
                results[job] = result
                print(f"[{number}/{len(jobs)}] {job}: {result.status}", file=sys.stderr, flush=True)
                self.write()
                after_each()

    def _jobs(
        self,
        part: str,
        function: str,
        jobs: Sequence[str],
        deadline: float,
        seconds_each: float,
        processes: int,
    ) -> Generator[tuple[str, Result], None, None]:
        environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
        if self.is_rehearsal and part == "tests":
            environment["TRITON_INTERPRET"] = "1"
        return run_jobs(
            f"benchmarks.gpu_jobs:{function}",
            jobs,
            deadline=deadline,
            seconds_each=seconds_each,
            log=self.folder / f"{part}.log",
            environment=environment,
            processes=processes,
        )

    def summary(self) -> str:
        lines = ["# GPU check", ""]
        if self.is_rehearsal:
            lines += ["A rehearsal: nothing ran on a GPU, and nothing was timed.", ""]
        machine = ", ".join(f"{name} {value}" for name, value in self.machine.items())
        lines += [f"{machine}. It took {time.monotonic() - self.started:.0f} s.", ""]
        lines += [f"- {problem}" for problem in self.problems]
        for part, results in self.parts.items():
            counts = Counter(result.status for result in results.values())
            lines.append(f"- {part}: {', '.join(f'{n} {status}' for status, n in counts.items())}")
            failed = {job: result for job, result in results.items() if result.status == "failed"}
            lines += [f"  - `{job}`: {_gist(result)}" for job, result in failed.items()]
        return "\n".join(lines) + "\n"

    def write(self) -> None:
        record = {
            "rehearsal": self.is_rehearsal,
            "machine": self.machine,
            "problems": self.problems,
        }
        parts = {
            part: {
                job: {"status": result.status, "seconds": result.seconds, "detail": result.detail}
                for job, result in results.items()
            }
            for part, results in self.parts.items()
        }
        (self.folder / "results.json").write_text(json.dumps(record | parts, indent=1) + "\n")
        (self.folder / "summary.md").write_text(self.summary())


def _versions() -> dict[str, str]:
    versions = {}
    for package in (*REQUIRED, "pytest"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _gist(result: Result) -> str:
    """One line: the first that pytest marks as the error, or else the last."""
    lines = result.detail.strip().splitlines() or [result.status]
    errors = (line[1:].strip() for line in lines if line.startswith("E ") and line[1:].strip())
    return next(errors, lines[-1])[:200]


def run_tests(check: Check, pattern: str, deadline: float, processes: int) -> None:
    if importlib.util.find_spec("pytest") is None:
        check.problems.append("pytest is not installed, so the tests did not run")
    elif names := check.ask("tests", "list_tests", pattern, deadline, "No tests were listed"):
        check.run("tests", "run_test", names, deadline, SECONDS_FOR_A_TEST, processes)


def run_benchmarks(check: Check, names: Sequence[str], deadline: float, gpu: Any) -> None:
    """One workload at a time, with the device to itself."""
    from benchmarks.gpu import Outcome, report
    from benchmarks.workloads import WORKLOADS

    def write_speed() -> None:
        outcomes = [
            result.data or Outcome(name, WORKLOADS[name].suite, failures={"all": _gist(result)})
            for name, result in check.parts["benchmarks"].items()
        ]
        report(check.folder / "speed", outcomes, gpu["card"], gpu["bandwidth"], quiet=True)

    if check.is_rehearsal:
        check.run("benchmarks", "compile_only", names, deadline, SECONDS_FOR_A_WORKLOAD)
    else:
        check.run("benchmarks", "race", names, deadline, SECONDS_FOR_A_WORKLOAD, 1, write_speed)


def run_all(check: Check, options: argparse.Namespace) -> None:
    deadline = check.started + 60 * options.minutes
    for package, reason in REQUIRED.items():
        if importlib.util.find_spec(package) is None:
            check.problems.append(f"{package} is not installed for {sys.executable}, and {reason}")
    if check.problems:
        return

    import torch

    from benchmarks.gpu import DEFAULT_SUITES
    from benchmarks.workloads import select

    try:
        workloads = [each.name for each in select(options.workloads or DEFAULT_SUITES)]
    except ValueError as unknown:
        check.problems.append(str(unknown))
        return

    gpu = None
    if not check.is_rehearsal:
        if not torch.cuda.is_available():
            check.problems.append("torch finds no GPU; --rehearse runs as much as needs none")
            return
        what = "The GPU cannot be used. Triton needs a C compiler and Python's headers"
        if not (gpu := check.ask("benchmarks", "survey", "survey", deadline, what)):
            return
        check.machine["GPU"] = gpu["card"]
    if options.only != "benchmarks":
        share = 1 if options.only else TESTS_SHARE
        tests_deadline = min(deadline, time.monotonic() + 60 * options.minutes * share)
        run_tests(check, options.tests, tests_deadline, options.processes)
    if options.only != "tests":
        run_benchmarks(check, workloads, deadline, gpu)


def parse_arguments() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="where the results are written")
    add("--minutes", type=float, default=9, help="the limit for the whole run (default: 9)")
    add("--rehearse", action="store_true", help="with no GPU: interpret tests, compile workloads")
    add("--only", choices=("tests", "benchmarks"), help="give all the time to one part")
    add("--tests", default="", metavar="PATTERN", help="select tests as pytest's -k does")
    add("--workloads", nargs="+", metavar="NAME", help="the workloads or suites to race")
    add(
        "--processes",
        type=int,
        default=min(MOST_TEST_PROCESSES, max(1, cores // 2)),
        help="how many tests run at once (default here: %(default)s)",
    )
    options = parser.parse_args()
    if not (options.minutes > 0 and options.processes > 0):
        parser.error("--minutes and --processes must be positive")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        for name in FILES:  # an earlier run's results must not pass for this one's
            (options.folder / name).unlink(missing_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {options.folder}: {error.strerror}")
    return options


def main() -> int:
    options = parse_arguments()
    check = Check(options.folder, options.rehearse)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are ended too
    try:
        run_all(check, options)
    except KeyboardInterrupt:
        check.problems.append("The run was interrupted")
    except Exception as error:
        traceback.print_exc()
        check.problems.append(f"The run stopped with {type(error).__name__}: {error}")
    check.write()
    if (speed := options.folder / "speed.md").exists():
        print(speed.read_text())
    print(f"{check.summary()}\nThe results are in {options.folder}.")
    return int(not check.has_passed)


if __name__ == "__main__":
    sys.exit(main())
