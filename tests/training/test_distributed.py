"""DDP, FSDP2 and functional collectives, in two processes that talk over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist


@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")
def test_two_processes_train_as_eager_does(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.training.distributed_worker", rank, tmp_path / "store"],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        for worker in workers:
            passed, errors = worker.communicate(timeout=300)
            assert worker.returncode == 0, errors
            assert passed.split() == ["functional_collectives", "ddp", "fsdp2"]
    finally:
        for worker in workers:
            worker.kill()
