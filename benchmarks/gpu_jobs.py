"""What the worker processes of `scripts/gpu-check` do."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.jobs import Result

CHECKOUT = Path(__file__).resolve().parent.parent
TESTS = CHECKOUT / "tests" / "gpu" / "test_on_device.py"


def survey(_: str) -> Result:
    """Describes the GPU, after proving that Triton can build its driver for it."""
    import triton

    torch.ones(1, device="cuda").item()
    triton.runtime.driver.active.get_current_target()

    from benchmarks.gpu import copy_bandwidth

    bandwidth = copy_bandwidth(torch.device("cuda"))
    return Result("passed", data={"card": torch.cuda.get_device_name(), "bandwidth": bandwidth})


class _Recorder:
    """A pytest plugin."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.reports: list[Any] = []

    def pytest_collection_finish(self, session: Any) -> None:
        self.names = [item.name for item in session.items]

    def pytest_collectreport(self, report: Any) -> None:
        self.reports.append(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.reports.append(report)


def _pytest(*arguments: str) -> Result:
    import pytest

    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="")
    recorder = _Recorder()
    code = pytest.main(["-qq", "--tb=short", "-p", "no:cacheprovider", *arguments], [recorder])
    if code == pytest.ExitCode.NO_TESTS_COLLECTED:
        return Result("failed", "no test matches")
    if code:
        failures = [report.longreprtext for report in recorder.reports if report.failed]
        return Result("failed", "\n".join(failures) or f"pytest ended with status {int(code)}")
    if skipped := [report for report in recorder.reports if report.skipped]:
        return Result("skipped", skipped[0].longrepr[-1])
    return Result("passed", data=recorder.names)


def list_tests(pattern: str) -> Result:
    return _pytest("--collect-only", "-k", pattern, str(TESTS))


def run_test(name: str) -> Result:
    result = _pytest(f"{TESTS}::{name}")
    return replace(result, data=None, ends_process=_has_lost_the_device())


def race(name: str) -> Result:
    from benchmarks.gpu import race_on_gpu

    outcome = race_on_gpu(name)
    detail = "; ".join(f"{who}: {reason}" for who, reason in outcome.failures.items())
    return Result("failed" if detail else "passed", detail, outcome, _has_lost_the_device())


def compile_only(name: str) -> Result:
    """A rehearsal's stand-in for a race: the workload's kernels are compiled for an H100."""
    from benchmarks import gpu_counts
    from benchmarks.workloads import WORKLOADS

    compilations = gpu_counts.compilations_of(WORKLOADS[name], gpu_counts.COUNTED_TARGET)
    functions = gpu_counts.our_code(compilations).functions
    return Result("passed" if functions else "failed", f"{functions} Triton functions compiled")


def _has_lost_the_device() -> bool:
    """After a failed assertion or an illegal address, every later use in this process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
