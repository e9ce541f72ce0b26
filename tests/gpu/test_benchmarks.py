"""The GPU benchmarks, as far as they go without a GPU."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from benchmarks import gpu, gpu_counts
from benchmarks.harness.contestants import CONTESTANTS, Contestant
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


LIBRARY_MODELS = ("models", "vision", "vision_training", "language", "language_extra")


@pytest.mark.parametrize(
    "name", [each.name for each in WORKLOADS.values() if each.suite not in LIBRARY_MODELS]
)
def test_programs_make_their_tensors_where_their_arguments_are(name):
    """Dynamo in torch 2.11 does not follow `with device:`, so the programs cannot rely on it."""
    with torch.device("meta") as device:
        fn, args = gpu.enlarged(WORKLOADS[name], device).build()
    assert all(result.is_meta for result in tree_leaves(fn(*args)))


def test_each_kernel_is_timed_on_its_own():
    compiled = compile_strict(torch.sin, target="cuda:90")
    x = torch.empty(1000, device="meta", requires_grad=True)
    readings = itertools.cycle([1.0, 3.0])

    def timer(work, device):
        work()
        return next(readings)

    step = lambda: torch.autograd.grad(compiled(x), x, torch.empty_like(x))
    step()  # as in a race, the kernels are compiled before they are timed
    forward, backward = gpu.time_kernels(step, x.device, timer)
    assert forward == gpu.KernelTime("sin_kernel", 8000, 1.0)
    assert (backward.bytes_moved, backward.seconds) == (12000, 3.0)


def test_a_race_checks_and_times_each_contestant(monkeypatch):
    """On the CPU, with a peer that gives wrong results."""
    wrong = Contestant("inductor", lambda module, examples: lambda x, y: (x,))
    monkeypatch.setitem(CONTESTANTS, "inductor", wrong)
    device = torch.device("cpu")
    outcome = gpu.race(gpu.enlarged(WORKLOADS["tiny_chain"], device), device, lambda *_: 1.0)
    assert outcome.seconds == {"eager": 1.0, "dynabackend": 1.0}
    assert outcome.wall_seconds.keys() == outcome.seconds.keys()
    assert outcome.failures["inductor"].startswith("WrongResult")


def test_a_failed_contestant_leaves_no_mean():
    times = {"eager": 4e-3, "inductor": 2e-3, "dynabackend": 1e-3}
    walls = times | {"dynabackend": 3e-3}
    outcomes = [
        gpu.Outcome("fine", "outer", [gpu.KernelTime("add_kernel", 10**9, 1e-3)], times, walls),
        gpu.Outcome("broken", "reduction", [], {"eager": 1e-3}, {}, {"dynabackend": "wrong"}),
    ]
    rows, means, walls, kernels, failures = gpu.sections(outcomes, bandwidth=2e12)
    assert rows.splitlines()[2].replace(" ", "").endswith("|4.00x|2.00x|")
    assert kernels.replace(" ", "").splitlines()[2:] == ["|fine|add_kernel|1000.000|1ms|50%|"]
    assert [line.split("|")[2].strip() for line in means.splitlines()[2:]] == ["2.00x", "-"]
    assert walls.replace(" ", "").splitlines()[2] == "|fine|4ms|2ms|3ms|"
    assert failures == "- broken, dynabackend: wrong"
