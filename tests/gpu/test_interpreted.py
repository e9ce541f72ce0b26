"""The runtime that launches on a GPU, with Triton's interpreter standing in for the device."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu.programs import PROGRAMS

pytest.importorskip("triton")
pytestmark = pytest.mark.xdist_group("triton-programs")


@pytest.fixture(scope="module")
def report(pytestconfig):
    command = [sys.executable, "-m", "tests.gpu.programs"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_agree_with_eager(name, report):
    assert report["failures"][name] is None, report["failures"][name]


def test_gpu_programs_do_not_import_llvmlite(report):
    assert not report["imported_llvmlite"]
