"""Runs jobs in worker processes against a deadline. A job that hangs or crashes costs only itself.

This module uses the standard library alone.
"""

import os
import pkgutil
import signal
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Literal

Status = Literal["passed", "failed", "skipped", "out of time"]


@dataclass(frozen=True)
class Result:
    status: Status
    detail: str = ""  # its last line is the gist
    data: Any = None
    ends_process: bool = False  # the process is unfit for another job
    seconds: float = 0.0


class _Worker:
    def __init__(self, function: str, log: Path, environment: Mapping[str, str]) -> None:
        self.connection, theirs = Pipe()
        self.job, self.started = "", time.monotonic()
        python = [sys.executable, "-P", "-u", "-X", "faulthandler"]
        with theirs, log.open("a") as output:
            # In a group of its own, it can be ended together with the compilers that it starts.
            self._process = subprocess.Popen(
                [*python, "-m", __name__, str(theirs.fileno()), function],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def begin(self, job: str) -> None:
        self.job, self.started = job, time.monotonic()
        with suppress(OSError):  # `result` reports a process that has ended
            self.connection.send(job)

    def result(self) -> Result:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
            detail = f"its process ended with status {self._process.returncode}"
            return Result("failed", detail, ends_process=True)

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver ends late
            self._process.wait(2)
        self.connection.close()


def run_jobs(
    function: str,
    jobs: Sequence[str],
    *,
    deadline: float,
    seconds_each: float,
    log: Path,
    environment: Mapping[str, str],
    processes: int = 1,
) -> Generator[tuple[str, Result], None, None]:
    """Calls `function`, given as "module:name", on each job, and yields results as they come.

    Jobs that are not done when `time.monotonic()` reaches `deadline` yield nothing.
    """
    waiting = deque(jobs)
    workers: list[_Worker] = []
    try:
        while (waiting or workers) and time.monotonic() < deadline:
            while waiting and len(workers) < processes:
                workers.append(_Worker(function, log, environment))
                workers[-1].begin(waiting.popleft())
            alarm = min(deadline, *(worker.started + seconds_each for worker in workers))
            wait([worker.connection for worker in workers], max(0, alarm - time.monotonic()))
            for worker in workers[:]:
                job, seconds = worker.job, time.monotonic() - worker.started
                if worker.connection.poll():
                    result = worker.result()
                elif seconds >= seconds_each:
                    detail = f"it was stopped after {seconds_each:.0f} s"
                    result = Result("failed", detail, ends_process=True)
                else:
                    continue
                if waiting and not result.ends_process:
                    worker.begin(waiting.popleft())
                else:
                    worker.close()
                    workers.remove(worker)
                yield job, replace(result, seconds=round(seconds, 2))
    finally:
        for worker in workers:
            worker.close()


def serve(connection: Connection, function: str) -> None:
    os.set_inheritable(connection.fileno(), False)  # a child that held it open would hide a crash
    with suppress(EOFError):
        while True:
            job = connection.recv()
            print(f"==== {job}")
            try:
                result = pkgutil.resolve_name(function)(job)
            except Exception:
                traceback.print_exc()
                result = Result("failed", traceback.format_exc(), ends_process=True)
            connection.send(result)


if __name__ == "__main__":
    from benchmarks import jobs  # so that results are pickled under this module's real name

    jobs.serve(Connection(int(sys.argv[1])), sys.argv[2])
