"""Triton kernels give what the reference interpreter gives."""

import json
import os
import subprocess
import sys

import pytest

from tests.codegen.gpu.interpreted import NAMES

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def failures(pytestconfig):
    command = [sys.executable, "-m", "tests.codegen.gpu.interpreted"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.xdist_group("triton-interpreter")
@pytest.mark.parametrize("name", NAMES)
def test_in_tritons_interpreter(name, failures):
    assert failures[name] is None, failures[name]
