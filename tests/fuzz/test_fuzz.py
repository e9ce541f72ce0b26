"""A seeded slice of the fuzzer, and checks that it finds faults which are planted for it."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from dynabackend.ops.promotion import pointwise
from dynabackend.ops.registry import LOWERINGS, Lowering
from dynabackend_codegen.cpu.host import native_host
from tests.fuzz import harness
from tests.fuzz.harness import check_script, guarded_empty
from tests.fuzz.inputs import tensor
from tests.fuzz.programs import Generator
from tests.support import assert_same, check
from tests.tracing import Traced, through_aten

ROOT = Path(__file__).parents[2]


def outcomes(features, seeds, target="cpu"):
    return [check_script(Generator(random.Random(n), features, target).script()) for n in seeds]


@pytest.mark.parametrize(
    ("features", "target", "seeds"),
    [
        (set(), "cpu", range(50)),
        (set(), "reference", range(50, 70)),
        ({"extremes"}, "cpu", range(100, 115)),
        ({"view chain"}, "cpu", range(200, 204)),
        ({"complex"}, "cpu", range(700, 710)),
    ],
)
def test_inference_programs_give_eagers_results(features, target, seeds):
    assert sum(outcome.kernels for outcome in outcomes(features, seeds, target)) >= len(seeds)


@pytest.mark.parametrize(
    ("features", "target", "seeds"),
    [
        (set(), "cpu", range(300, 320)),
        (set(), "reference", range(320, 325)),
        ({"extremes"}, "cpu", range(400, 408)),
        ({"updates"}, "cpu", range(500, 512)),
        ({"complex"}, "cpu", range(800, 805)),
    ],
)
def test_training_programs_give_eagers_gradients(features, target, seeds):
    found = outcomes({"training", *features}, seeds, target)
    assert sum(outcome.backward_kernels for outcome in found) >= len(seeds) // 2


@pytest.mark.parametrize("features", [set(), {"training"}])
def test_updates_through_aliases_give_eagers_results(features):
    assert sum(outcome.kernels for outcome in outcomes({"aliases", *features}, range(900, 906))) > 2


@pytest.mark.parametrize("features", [set(), {"training"}])
def test_one_compiled_program_serves_several_sizes(features):
    found = outcomes({"dynamic", *features}, range(600, 605))
    assert any(outcome.calls == 3 and outcome.kernels for outcome in found)


def test_sizes_that_break_one_guard_are_refused_though_another_guard_is_a_disjunction():
    def function(x):
        assert (x.shape[0] == 6) | (x.shape[0] > 9)
        assert x.shape[1] % 2 == 0
        return (x + 1,)

    traced = Traced(function, through_aten, dynamic=True)
    traced(torch.ones(6, 4))
    assert traced.accepts([torch.ones(10, 8)]) and not traced.accepts([torch.ones(6, 5)])


def test_a_slightly_wrong_gradient_is_found(monkeypatch):
    def program(x):
        return (x.tanh().sum(1),)

    calls = [[tensor([8, 33], torch.float32, "normal", 0, grad=True)]]
    assert harness.check(program, calls).backward_kernels
    formula = lambda grad, y: grad * (1.0 - y * y) * 1.00001
    wrong = Lowering(lambda grad, y: pointwise(formula, grad, y), takes_context=False)
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.tanh_backward.default, wrong)
    with pytest.raises(AssertionError, match=r"^gradient of x0: \d+ of 264 elements"):
        harness.check(program, calls)


@pytest.mark.parametrize("state", [[], [1]])
@pytest.mark.parametrize(("update", "error"), [("data", AssertionError), ("detach", RuntimeError)])
def test_a_backward_pass_that_reads_an_unsaved_input_is_found(update, error, state, monkeypatch):
    def program(x, gain):
        return (x * (gain + 1),)

    def recomputing(module, examples, **_):
        return lambda *inputs: checkpoint(module, *inputs, use_reentrant=False)

    calls = [[tensor([8], torch.float32, "normal", n, grad=n == 0) for n in range(2)]]
    monkeypatch.setattr(harness.Pipeline, "compile_captured", staticmethod(recomputing))
    assert harness.check(program, calls, state=state).calls == 1
    with pytest.raises(error, match=r"gradient of x0|modified by an inplace"):
        harness.check(program, calls, update=update, state=state)


def test_a_failure_carries_a_script_that_runs_on_its_own(monkeypatch):
    monkeypatch.setattr(harness, "faults", lambda *_: {"result 0": "planted"})
    with pytest.raises(AssertionError, match="planted") as failure:
        outcomes({"training"}, [300])
    script = failure.value.__notes__[-1]
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.startswith("Outcome(calls=1,"), done.stderr[-2000:]


def test_a_run_goes_on_after_a_crash_and_a_hang():
    planted = """
import os, signal, sys, time
from tests.fuzz import __main__ as fuzz, harness

def check_script(script):
    if script == scripts[0]:
        os.kill(os.getpid(), signal.SIGSEGV)
    if script == scripts[1]:
        time.sleep(600)
    return harness.Outcome(calls=1)

class Generator(fuzz.Generator):
    def script(self):
        return str(self.random.random())

choices = [fuzz.random.Random(seed) for seed in range(3)]
scripts = [Generator(c, fuzz.random_features(c)).script() for c in choices]
fuzz.check_script, fuzz.Generator = check_script, Generator
sys.exit(fuzz.main())
"""
    command = [sys.executable, "-c", planted, "0", "3", "--seconds", "3"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "FAILED: seed 0\nIt crashed" in done.stdout, done.stderr[-2000:]
    assert "FAILED: seed 1\nIt took more than 3 s" in done.stdout
    assert "| all | 1 | 2 |" in done.stdout and done.returncode == 1


def test_a_product_of_sizes_is_first_needed_inside_a_branch():
    x = torch.arange(2 * 33 * 65 * 3).view(2, 33, 65, 3)[..., 0].permute(1, 2, 0)
    check(lambda x, i: x.clone().index_fill(0, i, 2), x, torch.tensor([3, 1, 3]), dynamic=True)


@pytest.mark.parametrize("level", ["avx2", "avx512"])
def test_masked_vectors_read_nothing_past_the_last_element(level, monkeypatch):
    if not native_host().has("avx512vl" if level == "avx512" else level):
        pytest.skip(f"this CPU lacks {level}")
    monkeypatch.setenv("DYNABACKEND_CPU", level)
    a, b = torch.randn(65, 32, 4), guarded_empty((4, 4), (12, 3), torch.float32).fill_(1)
    compiled = check(lambda a, b: (a @ b).cumsum(0), a, b, rtol=1e-4, atol=1e-4)
    assert_same(compiled(a, b), (a @ b).cumsum(0), rtol=1e-4, atol=1e-4)
    wide = guarded_empty((100,), (1,), torch.int64).fill_(1)
    assert_same(check(lambda x: x.clone(), wide)(wide), wide)
