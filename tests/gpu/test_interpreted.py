"""The runtime that launches on a GPU, with Triton's interpreter standing in for the device."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu.programs import FUZZ_SEEDS, PROGRAMS

pytest.importorskip("triton")
pytestmark = pytest.mark.xdist_group("triton-programs")

# Those whose sizes the interpreter gets through in seconds.
RETARGETED = {
    "ops": (
        *("creation", "distances", "indexing", "joining", "norms"),
        *("pointwise_compiled", "random", "reductions", "softmax"),
    ),
    "robustness": ("aliasing", "nested", "profiler", "sizes", "unusual_ops"),
    "planning": ("in_place", "outer_products", "regions"),
    "training": ("gradients",),
    "codegen": ("reducers",),
}


def interpreted(pytestconfig, *arguments):
    command = [sys.executable, "-m", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()[-1]


@pytest.fixture(scope="module")
def report(pytestconfig):
    return json.loads(interpreted(pytestconfig, "tests.gpu.programs"))


@pytest.mark.parametrize("suite", RETARGETED)
def test_the_tests_of_the_cpu_target_pass_on_triton(suite, pytestconfig):
    folder = pytestconfig.rootpath / "tests" / suite
    files = [next(folder.rglob(f"test_{name}.py")) for name in RETARGETED[suite]]
    plugins = ["-p", "tests.gpu.retarget", "-p", "no:cacheprovider"]
    assert " passed" in interpreted(
        pytestconfig, "pytest", "-q", "--show-capture=no", *plugins, *files
    )


def test_recurrences_and_their_gradients_agree_with_the_loop(pytestconfig):
    file = pytestconfig.rootpath / "tests" / "recurrence" / "test_scan.py"
    chosen = "one_kernel_each and (delta_rule or gated_cell or forward_algorithm)"
    plugins = ["-p", "tests.gpu.retarget", "-p", "no:cacheprovider"]
    assert "3 passed" in interpreted(pytestconfig, "pytest", "-q", *plugins, file, "-k", chosen)


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("chunks", "half_types and 3 or any_tangent or two_sweeps"),
        ("small_matrices", "chain or kalman or records"),
    ],
)
def test_some_tests_of_planning_pass_on_triton(name, chosen, pytestconfig):
    file = pytestconfig.rootpath / "tests" / "planning" / f"test_{name}.py"
    plugins = ["-p", "tests.gpu.retarget", "-p", "no:cacheprovider"]
    assert " passed" in interpreted(pytestconfig, "pytest", "-q", *plugins, file, "-k", chosen)


@pytest.mark.parametrize("name", [*PROGRAMS, *(f"seed {seed}" for seed in FUZZ_SEEDS)])
def test_programs_agree_with_eager(name, report):
    assert report["failures"][name] is None, report["failures"][name]


def test_random_programs_run_kernels(report):
    assert report["random_kernels"] > len(FUZZ_SEEDS)


def test_gpu_programs_do_not_import_llvmlite(report):
    assert not report["imported_llvmlite"]
