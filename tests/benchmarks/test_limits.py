"""The hardware's limit beside a time, and the sweep of half precision against float32."""

import json
import sys

import pytest
import torch

from benchmarks import half_rows
from benchmarks.harness import limits
from benchmarks.harness.race import Outcome, Timing
from benchmarks.workloads import Workload


@pytest.mark.parametrize(("rows", "limit"), [(1, 1024), (10, 5120)])
def test_the_limit_is_the_longer_of_reading_and_multiplying(rows, limit, monkeypatch):
    mlp = Workload("mlp", "half_language", lambda: half_rows.mlp(rows, 8, torch.bfloat16))
    monkeypatch.setitem(limits.WORKLOADS, "mlp", mlp)
    monkeypatch.setattr(limits, "read_bandwidth", lambda: 1)
    monkeypatch.setattr(limits, "peak", lambda dtype: 1)
    outcome, data = Outcome("mlp", mlp.suite, 0, {"dynabackend": Timing(2 * limit, [], 0)}), {}
    assert "2.00x" in limits.sections([outcome], data)[0]
    assert data == {"limits": {"mlp": limit}}


def test_the_sweep_times_three_types(tmp_path, monkeypatch):
    arguments = ["3", "--width=8", "--seconds=0", f"--output={tmp_path / 'rows'}"]
    monkeypatch.setattr(sys, "argv", ["half_rows", *arguments])
    half_rows.main()
    assert len(json.loads((tmp_path / "rows.json").read_text())["3"]) == 3
