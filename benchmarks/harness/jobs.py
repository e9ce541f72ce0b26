"""Runs jobs in worker processes against a deadline. A job that hangs or crashes costs only itself.

This module uses the standard library alone.
"""

import math
import os
import pkgutil
import signal
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Literal, NamedTuple

Status = Literal["passed", "failed", "skipped", "out of time"]


class Job(NamedTuple):
    function: str  # as "module:name"; it takes `argument` and returns a `Result`
    argument: str
    seconds: float  # it is stopped after this long


@dataclass(frozen=True)
class Result:
    status: Status
    detail: str = ""  # its last line is the gist
    data: Any = None
    ends_process: bool = False  # the process is unfit for another job
    seconds: float = 0.0


Results = Generator[tuple[Job, Result], None, None]


class _Worker:
    def __init__(self, log: Path, environment: Mapping[str, str]) -> None:
        self.connection, theirs = Pipe()
        python = [sys.executable, "-P", "-u", "-X", "faulthandler"]
        with theirs, log.open("a") as output:
            # In a group of its own, it can be ended together with the compilers that it starts.
            self._process = subprocess.Popen(
                [*python, "-m", __name__, str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def begin(self, job: Job, deadline: float) -> None:
        self.job, self._started = job, time.monotonic()
        self.limit = min(deadline, self._started + job.seconds)
        with suppress(OSError):  # `result` reports a process that has ended
            self.connection.send((job.function, job.argument))

    def result(self) -> Result:
        """Return the job's result, or stop it if it has none yet."""
        seconds = time.monotonic() - self._started
        try:
            if self.connection.poll():
                result = self.connection.recv()
            else:
                status: Status = "failed" if seconds >= self.job.seconds else "out of time"
                result = Result(status, f"it was stopped after {seconds:.0f} s", ends_process=True)
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
            detail = f"its process ended with status {self._process.returncode}"
            result = Result("failed", detail, ends_process=True)
        if result.ends_process:
            self.close()
        return replace(result, seconds=round(seconds, 2))

    def close(self) -> None:
        if not self.connection.closed:
            self.connection.close()
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver ends late
                self._process.wait(2)


def _next_done(busy: list[_Worker]) -> _Worker:
    """Wait for a worker that has a result or is out of time, and take it from the list."""
    worker = min(busy, key=lambda each: each.limit)
    ready = wait([each.connection for each in busy], max(0, worker.limit - time.monotonic()))
    worker = next((each for each in busy if each.connection in ready), worker)
    busy.remove(worker)
    return worker


@dataclass(frozen=True)
class Pool:
    """Yields results as they come. A job that is not begun by the deadline yields nothing."""

    processes: int
    log: Path
    environment: Mapping[str, str]

    def run(self, jobs: Sequence[Job], deadline: float) -> Results:
        """Run jobs side by side, each in the first process that is free."""
        waiting, idle, busy = deque(jobs), list[_Worker](), list[_Worker]()
        with ExitStack() as stack:
            while True:
                while waiting and len(busy) < self.processes and time.monotonic() < deadline:
                    busy.append(idle.pop() if idle else self._start(stack))
                    busy[-1].begin(waiting.popleft(), deadline)
                if not busy:
                    return
                worker = _next_done(busy)
                result = worker.result()
                idle += [] if result.ends_process else [worker]
                yield worker.job, result

    def run_in_waves(
        self, pairs: Sequence[tuple[Job, Job]], deadline: float, reserved: float
    ) -> Results:
        """Give each pair a process. First jobs run side by side, and then second jobs run alone.

        A first job that does not pass gives its result to the second. First jobs are stopped in
        time to leave `reserved` seconds for each second job that is ready.
        """
        waves = math.ceil(len(pairs) / self.processes)
        for number in range(waves):
            wave = pairs[len(pairs) * number // waves : len(pairs) * (number + 1) // waves]
            if time.monotonic() >= deadline:
                return
            with ExitStack() as stack:
                seconds = {self._start(stack): second for _, second in wave}
                busy, ready = list(seconds), []
                for worker, (first, _) in zip(busy, wave, strict=True):
                    worker.begin(first, deadline)
                while busy:
                    worker = _next_done(busy)
                    result = worker.result()
                    if result.status != "passed":
                        worker.close()
                        yield seconds[worker], result
                        continue
                    ready.append(worker)
                    for other in busy:
                        other.limit = min(other.limit, deadline - reserved * len(ready))
                for worker in ready:
                    worker.begin(seconds[worker], deadline)
                    result = _next_done([worker]).result()
                    worker.close()
                    yield worker.job, result

    def _start(self, stack: ExitStack) -> _Worker:
        return stack.enter_context(closing(_Worker(self.log, self.environment)))


def serve(connection: Connection) -> None:
    os.set_inheritable(connection.fileno(), False)  # a child that held it open would hide a crash
    with suppress(EOFError):
        while True:
            function, argument = connection.recv()
            print(f"==== {function} {argument}")
            try:
                result = pkgutil.resolve_name(function)(argument)
            except Exception as error:
                traceback.print_exc()
                result = Result("failed", traceback.format_exc(), ends_process=True)
                if isinstance(error, ModuleNotFoundError) and _is_optional(error.name):
                    result = Result("skipped", f"{error.name} is not installed")
            connection.send(result)


def _is_optional(module: str | None) -> bool:
    return module in ("expecttest", "llvmlite", "pytest", "timm", "torchvision", "transformers")


if __name__ == "__main__":
    from benchmarks.harness import jobs  # so that results are pickled under this module's real name

    jobs.serve(Connection(int(sys.argv[1])))
