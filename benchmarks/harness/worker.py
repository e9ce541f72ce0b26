"""A process that runs one source tree's dynabackend, and is suspended between its turns."""

import compileall
import importlib
import os
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.contestants import CONTESTANTS
from benchmarks.harness.race import (
    Runner,
    Timing,
    checked_step,
    describe,
    reference_for,
    undisturbed,
)
from benchmarks.workloads import WORKLOADS, Workload

CHECKOUT = Path(__file__).resolve().parents[2]
# Each package, and the folder of a source tree that holds it.
PACKAGES = {"dynabackend": ".", "dynabackend_codegen": "codegen"}


class WorkerFailed(Exception):
    pass


class Worker:
    """Its process starts at the first request, and again at the one after a crash."""

    def __init__(self, tree: Path, cache: Path, contestant: str) -> None:
        self._tree, self._cache, self._contestant = tree, cache, contestant
        self.process: subprocess.Popen[bytes] | None = None

    def ask(self, request: str, *args: Any) -> Any:
        """Calls the method of `Side` that `request` names. The process runs only meanwhile."""
        process = self.process or self._start()
        try:
            process.send_signal(signal.SIGCONT)
            self._connection.send((request, args))
            failure, answer = self._connection.recv()
        except (EOFError, OSError):
            status = process.wait()
            self.close()
            raise WorkerFailed(f"its process ended with status {status}") from None
        # OpenMP's threads spin after their work. Telling them to sleep would change the timings.
        os.kill(process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if failure:
            raise WorkerFailed(failure)
        return answer

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
            self._connection.close()
            self.process = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = Pipe()
        folders = [*(self._tree / folder for folder in PACKAGES.values()), CHECKOUT]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "DYNABACKEND_CACHE_DIR": str(self._cache / "kernels"),
            "TORCHINDUCTOR_CACHE_DIR": str(self._cache / "torch"),
        }
        arguments = [str(theirs.fileno()), str(self._tree), self._contestant]
        with theirs:
            # -P keeps the current folder off the path. In a group of its own, a suspended process
            # is sent SIGHUP if this one dies.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "benchmarks.harness.worker", *arguments],
                env=environment,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        return self.process


class Side:
    """What a worker's process does on request."""

    def __init__(self, tree: Path, contestant: str) -> None:
        self._tree, self._contestant = tree, CONTESTANTS[contestant]
        self._is_warm = False
        self._runner: Runner | None = None

    def enter(self, name: str) -> float:
        """Compiles and checks a workload, and returns the seconds of its first call."""
        if not self._is_warm:
            self._warm_up()
        return self._enter(WORKLOADS[name])

    def take_turn(self) -> None:
        assert self._runner
        with undisturbed():
            self._runner.take_turn()

    def timing(self) -> Timing:
        assert self._runner
        runner, self._runner = self._runner, None
        return runner.timing()

    def _enter(self, workload: Workload) -> float:
        self._runner = None
        torch.compiler.reset()
        torch.set_grad_enabled(workload.trains)
        reference, initial, _ = reference_for(workload)
        step, error, seconds = checked_step(workload, self._contestant, reference)
        self._runner = Runner(step, error, initial)
        return seconds

    def _warm_up(self) -> None:
        """Pays for imports, which would otherwise count in the first workload's first call."""
        for name, folder in PACKAGES.items():
            found = Path(importlib.import_module(name).__path__[0])
            if found != self._tree / folder / name:
                raise ImportError(f"{name} was imported from {found}, not from {self._tree}")
            compileall.compile_dir(found, quiet=1)  # a fresh copy of a commit has no bytecode
        self._enter(Workload("warm-up", "", lambda: (lambda x: x.cos().sum(), (torch.randn(9),))))
        self._is_warm = True


def serve(connection: Connection, side: Side) -> None:
    while True:
        try:
            request, args = connection.recv()
        except EOFError:
            return
        try:
            reply = None, getattr(side, request)(*args)
        except Exception as failure:  # a compiler can fail in any way; the race goes on
            traceback.print_exc()
            reply = describe(failure), None
        connection.send(reply)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), Side(Path(sys.argv[2]), sys.argv[3]))
