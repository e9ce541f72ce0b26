"""The GPU benchmarks, as far as they go without a GPU."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import gpu, gpu_counts
from benchmarks.workloads import WORKLOADS


def test_a_kernel_product_moves_a_tenth_of_inductors_bytes():
    workload = WORKLOADS["gaussian_matvec"]
    ours = gpu_counts.our_counts(gpu_counts.compilations_of(workload, "cuda:90"))
    theirs = gpu_counts.inductor_counts(workload)
    assert 0 < ours.launches <= theirs.launches
    assert 4096 * (3 + 3 + 4 + 4) * 4 <= ours.bytes <= theirs.bytes / 10


@pytest.mark.parametrize("name", gpu.GROWTH)
def test_enlarged_arguments_fit_their_programs(name):
    with torch.device("meta") as device:
        _, usual = WORKLOADS[name].build()
        fn, args = gpu.enlarged(WORKLOADS[name], device).build()
        fn(*args)
    assert args[0].numel() >= 4 * usual[0].numel()


def test_a_failed_contestant_leaves_no_mean():
    times = {"eager": 4e-3, "inductor": 2e-3, "dynabackend": 1e-3}
    outcomes = [
        gpu.Outcome("fine", "outer", 10**9, times),
        gpu.Outcome("broken", "reduction", 10**9, {"eager": 1e-3}, {"dynabackend": "wrong"}),
    ]
    rows, means, failures = gpu.sections(outcomes, bandwidth=2e12)
    assert rows.splitlines()[2].replace(" ", "").endswith("|4.00x|2.00x|50%|")
    assert [line.split("|")[2].strip() for line in means.splitlines()[2:]] == ["2.00x", "-"]
    assert failures == "- broken, dynabackend: wrong"
