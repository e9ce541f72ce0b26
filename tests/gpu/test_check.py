"""`scripts/gpu-check`: rehearsed for real, and its run on a GPU with made-up results."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from benchmarks.gpu import card, check, race
from benchmarks.harness.contestants import Contestant
from benchmarks.harness.jobs import Pool, Result


@pytest.fixture
def command(pytestconfig, tmp_path):
    def run(*arguments, python=sys.executable):
        script = pytestconfig.rootpath / "scripts" / "gpu-check"
        environment = os.environ | {"PYTHON": str(python), "PYTHONPATH": ""}
        settings = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        return subprocess.run([script, "out", *arguments], **settings)

    return run


def test_a_rehearsal_tests_and_races(command, tmp_path):
    chosen = ["--tests=outer_product", "--samples=1", "--workloads=swiglu_step", "--processes=1"]
    done = command("--rehearse", *chosen)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    parts = (results[part].values() for part in ("tests", "OpInfo", "fuzzer", "workloads"))
    assert [each["status"] for part in parts for each in part] == ["passed"] * 5
    data = results["workloads"]["swiglu_step"]["data"]
    assert len(data["kernels"]) == 2 and data["work"] == {"copy": 5 * 128 * 90 * 2}
    assert all(x["error"] and x["device_seconds"] for x in data["entries"].values())


def test_missing_packages_are_named(command, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    done = command(python=tmp_path / "bare" / "bin" / "python")
    assert done.returncode == 1 and "lacks torch, triton, numpy" in done.stderr


def test_a_wrong_result_fails_its_row_and_is_not_timed(monkeypatch):
    wrong = Contestant("dynabackend", lambda module, examples: lambda x: (x,))
    monkeypatch.setattr(race, "CONTESTANTS", (wrong, Contestant("eager")))
    monkeypatch.setattr(race, "SECONDS", 0)
    monkeypatch.setattr(card, "IS_REHEARSAL", True)
    monkeypatch.setattr(card, "DEVICE", "cpu")
    result = race.measure("softmax")
    assert result.status == "failed" and result.detail.startswith("dynabackend: WrongResult")
    assert [bool(x["device_seconds"]) for x in result.data["entries"].values()] == [False, True]


def test_an_interrupted_run_keeps_its_results(monkeypatch, tmp_path):
    rates = {"copy": 1e12, "torch.float32": 5e13, "torch.bfloat16": 5e14}
    answers = {
        "": Result("passed", data={"name": "A mock", "memory": 16 << 30, "rates": rates}),
        "some": Result("passed", data=["good", "bad", "slow"]),
        "good": Result("passed"),
        "bad": Result("failed", "in test_bad\nE   AssertionError: wrong\nE   more"),
    }

    def run(pool, jobs, deadline):
        yield from ((job, answers[job.argument]) for job in jobs if job.argument in answers)

    def run_in_waves(pool, pairs, *limits):
        seconds = {"eager": 4e-3, "inductor": 2e-3, "dynabackend": 1e-3}
        entries = {name: {"device_seconds": each} for name, each in seconds.items()}
        work = {"copy": 1e8, "torch.bfloat16": 2.5e11}
        yield pairs[0][1], Result("passed", data={"entries": entries, "work": work})
        raise KeyboardInterrupt

    monkeypatch.setattr(Pool, "run", run)
    monkeypatch.setattr(Pool, "run_in_waves", run_in_waves)
    chosen = ["--tests=some", "--samples=0", "--workloads", "swiglu", "softmax"]
    assert check.main([str(tmp_path), *chosen]) == 1

    summary = json.loads((tmp_path / "results.json").read_text())["summary"]
    assert summary.splitlines()[-4:] == [
        "- The run was interrupted",
        "- tests: 1 passed, 1 failed, 1 out of time",
        "  - bad, failed: AssertionError: wrong",
        "- workloads: 1 passed, 1 out of time",
    ]
    rows = summary.replace(" ", "").splitlines()
    assert "|swiglu|4ms|2ms|-|1ms|-|4.00x|2.00x|-|50%ofGEMM|" in rows
    assert "|bandwidth|-|-|-|" in rows  # a mean must not gain from a missing row
