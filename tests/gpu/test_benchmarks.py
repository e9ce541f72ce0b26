"""The GPU benchmarks, as far as they go without a GPU."""

import itertools

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import gpu, gpu_counts
from benchmarks.workloads import WORKLOADS
from tests.support import compile_strict


def test_inductor_is_counted_where_eager_cannot_run_its_graph():
    counts = gpu_counts.inductor_counts(WORKLOADS["lennard_jones"])
    assert counts.launches and counts.bytes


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


def test_each_kernel_is_timed_on_its_own():
    compiled = compile_strict(torch.sin, target="cuda:90")
    x = torch.empty(1000, device="meta", requires_grad=True)
    readings = itertools.cycle([1.0, 3.0])

    def timer(work, device):
        work()
        return next(readings)

    step = lambda: torch.autograd.grad(compiled(x), x, torch.empty_like(x))
    forward, backward = gpu.time_kernels(step, x.device, timer)
    assert forward == gpu.KernelTime("sin_kernel", 8000, 1.0)
    assert (backward.bytes_moved, backward.seconds) == (12000, 3.0)


def test_a_failed_contestant_leaves_no_mean():
    times = {"eager": 4e-3, "inductor": 2e-3, "dynabackend": 1e-3}
    outcomes = [
        gpu.Outcome("fine", "outer", [gpu.KernelTime("add_kernel", 10**9, 1e-3)], times),
        gpu.Outcome("broken", "reduction", [], {"eager": 1e-3}, {"dynabackend": "wrong"}),
    ]
    rows, means, kernels, failures = gpu.sections(outcomes, bandwidth=2e12)
    assert rows.splitlines()[2].replace(" ", "").endswith("|4.00x|2.00x|")
    assert kernels.replace(" ", "").splitlines()[2:] == ["|fine|add_kernel|1000.000|1ms|50%|"]
    assert [line.split("|")[2].strip() for line in means.splitlines()[2:]] == ["2.00x", "-"]
    assert failures == "- broken, dynabackend: wrong"
