"""The real launch path, in a process of its own whose CUDA driver is a stand-in."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from tests.gpu.driven import PROGRAMS

pytestmark = [
    pytest.mark.xdist_group("stand-in-driver"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded"),
    pytest.mark.skipif(not shutil.which("cc"), reason="Triton needs a C compiler"),
]


@pytest.fixture(scope="module")
def failures(pytestconfig):
    command = [sys.executable, "-m", "tests.gpu.driven"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", PROGRAMS)
def test_launches_reach_the_driver(name, failures):
    assert failures[name] is None, failures[name]
