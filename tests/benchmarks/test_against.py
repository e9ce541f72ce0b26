"""The race between two source trees runs each tree's own code, one tree at a time."""

import json
import subprocess
from contextlib import closing

import pytest

from benchmarks import against
from benchmarks.against import OURS, Duel
from benchmarks.harness.host import proc_field
from benchmarks.harness.race import MIN_ROUNDS, Outcome, Timing
from benchmarks.harness.worker import CHECKOUT, Worker
from benchmarks.workloads import WORKLOADS

# Slow on tiny_chain, wrong on lstm_gates, and fatal on softmax.
FLAWED_BACKEND = """
import os, time

def backend(module, examples, options):
    def run(*args):
        time.sleep(0.05)
        if args[0].shape == (4096, 1000):
            os._exit(7)
        return [result * 2 if result.ndim == 2 else result for result in module(*args)]
    return run
"""


def git(repository, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", "-C", repository, *identity, *arguments], check=True)


@pytest.fixture
def repository(tmp_path):
    """Its one commit has the flawed backend, which its working tree has since lost."""
    root = tmp_path / "repository"
    for package in ("dynabackend", "codegen/dynabackend_codegen"):
        (root / package).mkdir(parents=True)
        (root / package / "__init__.py").touch()
    (root / "dynabackend/backend.py").write_text(FLAWED_BACKEND)
    git(root, "init", "-q")
    git(root, "add", ".")
    git(root, "commit", "-qm", "Add a backend")
    (root / "dynabackend/backend.py").unlink()
    return root


def test_the_command_races_a_commit_against_the_working_tree(repository, tmp_path, monkeypatch):
    export = against.export
    monkeypatch.setattr(against, "export", lambda *given: export(*given, repository))
    output = ["--output", str(tmp_path / "out"), "--seconds", "0"]
    assert against.main(["HEAD", *output, "tiny_chain", "lstm_gates"]) == 1

    data = json.loads((tmp_path / "out.json").read_text())
    commit, (wrong, slow) = data["commit"], data["calls"]
    assert wrong["failures"][commit].startswith("WrongResult")
    assert list(wrong["timings"]) == [OURS]
    assert slow["timings"][commit]["seconds"] >= 0.05 > slow["timings"][OURS]["seconds"]
    assert [len(each["rounds"]) for each in slow["timings"].values()] == [MIN_ROUNDS] * 2
    assert data["first_calls"][1]["timings"].keys() == {commit, OURS}
    assert f"FAILED: {commit} on lstm_gates: WrongResult" in (tmp_path / "out.md").read_text()


def test_a_worker_outlives_a_crash_and_is_suspended_while_it_waits(repository, tmp_path):
    against.export("HEAD", tmp_path / "source", repository)
    with closing(Worker(tmp_path / "source", tmp_path / "cache", "dynabackend")) as worker:
        crashed = against.duel(WORKLOADS["softmax"], {"old": worker}, 0)
        assert crashed.calls.failures == {"old": "its process ended with status 7"}
        assert against.duel(WORKLOADS["tiny_chain"], {"old": worker}, 0).calls.timings
        process = worker.process
        assert proc_field(f"{process.pid}/status", "State").startswith("T")
    assert process.poll() is not None


def test_another_copy_of_the_package_cannot_stand_in_for_a_tree(tmp_path):
    with closing(Worker(tmp_path, tmp_path, "dynabackend")) as worker:
        found = against.duel(WORKLOADS["tiny_chain"], {"empty": worker}, 0)
    assert f"imported from {CHECKOUT}" in found.calls.failures["empty"]


def test_an_unknown_commit_is_refused(repository, tmp_path):
    with pytest.raises(ValueError, match="cannot export nowhere"):
        against.export("nowhere", tmp_path / "source", repository)


def test_the_table_has_ratios_and_a_mean_for_each_suite():
    def outcome(name, suite, old, new):
        return Outcome(name, suite, 0, {"old": Timing(old, [], 0), OURS: Timing(new, [], 0)})

    duels = [
        Duel(outcome("a", "outer", 8, 1), outcome("a", "outer", 1, 2)),
        Duel(outcome("b", "outer", 1, 2), outcome("b", "outer", 1, 8)),
        Duel(outcome("c", "models", 3, 1), outcome("c", "models", 1, 1)),
    ]
    rows = against.sections(duels, "old")[0].replace(" ", "").splitlines()
    assert rows[2] == "|a|8s|1s|8.00x|1s|2s|0.50x|"
    assert rows[4] == "|**outer**(meanof2)|||2.00x|||0.25x|"
    assert rows[6] == "|**models**(meanof1)|||3.00x|||1.00x|"
