"""`scripts/gpu-check`: rehearsed for real, and its run on a GPU with made-up results."""

import json
import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import gpu, gpu_check
from benchmarks.jobs import Result


@pytest.fixture
def command(pytestconfig, tmp_path):
    def run(*arguments, python=sys.executable):
        script = pytestconfig.rootpath / "scripts" / "gpu-check"
        environment = os.environ | {"PYTHON": str(python), "PYTHONPATH": ""}
        done = subprocess.run(
            [script, "out", *arguments], cwd=tmp_path, env=environment, capture_output=True
        )
        return done.returncode, json.loads((tmp_path / "out" / "results.json").read_text())

    return run


def statuses(part):
    return [result["status"] for result in part.values()]


def test_a_rehearsal_runs_tests_and_compiles_workloads(command):
    status, results = command("--rehearse", "--tests=outer_product", "--workloads=tiny_chain")
    assert status == 0, results
    assert statuses(results["tests"]) == ["passed"] * 2  # aligned and unaligned
    assert results["benchmarks"]["tiny_chain"]["detail"] == "1 Triton functions compiled"


def test_missing_packages_are_named(command, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    status, results = command(python=tmp_path / "bare" / "bin" / "python")
    assert status == 1
    assert [problem.split()[0] for problem in results["problems"]] == ["torch", "triton", "numpy"]


def test_an_interrupted_run_keeps_its_results(monkeypatch, tmp_path):
    def run_jobs(function, jobs, **settings):
        if function.endswith("survey"):
            yield jobs[0], Result("passed", data={"card": "A mock", "bandwidth": 1e12})
        elif function.endswith("list_tests"):
            yield jobs[0], Result("passed", data=["good", "bad", "slow"])
        elif function.endswith("run_test"):
            yield "good", Result("passed")
            yield "bad", Result("failed", "in test_bad\nE   AssertionError: wrong\nE   more")
        else:
            outcome = gpu.Outcome(jobs[0], "elementwise", seconds=dict.fromkeys(gpu.RACED, 1e-3))
            yield jobs[0], Result("passed", data=outcome)
            raise KeyboardInterrupt

    monkeypatch.setattr(gpu_check, "run_jobs", run_jobs)
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--workloads", "swiglu", "softmax"])
    assert gpu_check.main() == 1

    assert (tmp_path / "summary.md").read_text().splitlines()[-4:] == [
        "- The run was interrupted",
        "- tests: 1 passed, 1 failed, 1 out of time",
        "  - `bad`: AssertionError: wrong",
        "- benchmarks: 1 passed, 1 out of time",
    ]
    speed = (tmp_path / "speed.md").read_text()
    assert "|swiglu|1ms|1ms|1ms|1.00x|1.00x|" in speed.replace(" ", "")
    assert "- softmax, all: out of time" in speed
