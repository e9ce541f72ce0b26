"""Runs one device test, one sample of OpInfo or one random program, for `scripts/gpu-check`."""

import os
from pathlib import Path
from random import Random
from typing import Any

import torch

from benchmarks.gpu import card
from benchmarks.harness.jobs import Result

TESTS = Path(__file__).resolve().parents[2] / "tests" / "gpu" / "test_on_device.py"
_MOST_DRAWS = 20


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
        detail = "\n".join(failures) or f"pytest ended with status {int(code)}"
        return Result("failed", detail, ends_process=card.is_lost())
    if skipped := [report for report in recorder.reports if report.skipped]:
        return Result("skipped", skipped[0].longrepr[-1])
    return Result("passed", data=recorder.names if "--collect-only" in arguments else None)


def list_tests(pattern: str) -> Result:
    return _pytest("--collect-only", "-k", pattern, str(TESTS))


def run_test(name: str) -> Result:
    return _pytest(f"{TESTS}::{name}")


def run_op_info(seed: str) -> Result:
    """Draw an entry, a dtype and a variant until one runs kernels, and check it against eager."""
    from tests.conformance.op_db import ENTRIES, applies, check_entry
    from tests.conformance.outcomes import Verdict

    random = Random(int(seed))
    for _ in range(_MOST_DRAWS):
        name = random.choice([*ENTRIES])
        dtype = random.choice([torch.float32, torch.float32, torch.bfloat16, torch.int64])
        variant = random.choice(["contiguous", "noncontiguous", "dynamic", "gradients"])
        case, label = (ENTRIES[name], dtype, variant), f"{name}, {dtype}, {variant}"
        if not applies(*case, card.DEVICE):
            continue
        print(label)
        outcomes = check_entry(*case, 2, int(seed), card.TARGET, card.DEVICE)
        wrong = [note for x in outcomes if x.verdict is Verdict.MISMATCH for note in x.notes]
        if (is_lost := card.is_lost()) or wrong:
            gist = " ".join(wrong[0].split()) if wrong else "the device was lost"
            return Result("failed", f"{label}: {gist}", ends_process=is_lost)
        if any(outcome.verdict is Verdict.GENERATED for outcome in outcomes):
            return Result("passed", label)
    return Result("skipped", "no draw ran a kernel")


def run_random_program(seed: str) -> Result:
    """Draw programs until one runs kernels, and check it against eager."""
    from tests.fuzz.harness import check_script
    from tests.fuzz.programs import Generator, random_features

    random = Random(int(seed))
    for _ in range(_MOST_DRAWS):
        script = Generator(random, random_features(random), card.TARGET).script()
        try:
            outcome = check_script(script, card.DEVICE)
        except AssertionError as error:
            return Result("failed", f"{script}\n{error}", ends_process=card.is_lost())
        if card.is_lost():  # the harness would take the error for eager's
            return Result("failed", f"{script}\nthe device was lost", ends_process=True)
        if outcome.kernels and not outcome.skipped:
            return Result("passed")
    return Result("skipped", "no draw ran a kernel")
