"""The GPU benchmarks, as far as they go without a GPU."""

import itertools
import json

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import gpu_counts
from benchmarks.gpu import instructions, race, resources, workloads
from benchmarks.gpu.counts import Counts
from benchmarks.gpu.requirements import PROGRAMS, REQUIREMENTS
from benchmarks.workloads import WORKLOADS
from dynabackend.report.traffic import temporary_bytes
from dynabackend_codegen.gpu.arch import GpuArch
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


def test_each_kernel_is_timed_on_its_own():
    compiled = compile_strict(torch.sin, target="cuda:90")
    x = torch.empty(1000, device="meta", requires_grad=True)
    readings = itertools.cycle([1.0, 3.0])

    def timer(work):
        work()
        return next(readings)

    step = lambda: torch.autograd.grad(compiled(x), x, torch.empty_like(x))
    step()  # as in a race, the kernels are compiled before they are timed
    forward, backward = race.time_kernels(step, timer)
    assert forward == ("sin_kernel", 1.0) and backward[1] == 3.0


# The matrices have 512 MiB or more. Of the loss's, 4,096 rows are stored, beside their gradients.
@pytest.mark.parametrize(
    ("name", "mebibytes"), [("causal_attention_step", 64), ("contrastive_loss_step", 128 + 32)]
)
def test_matrices_stream_on_ordinary_cards(name, mebibytes):
    cards = ["cuda:75", "cuda:86", "cuda:120"]
    for plans in resources.plans_of(workloads.WORKLOADS[name], cards).values():
        assert [each.role for each in plans] == ["forward", "backward"]
        assert all(each.kernels for each in plans)
        assert resources.largest_bytes(plans) <= mebibytes << 20


def test_a_vocabulary_loss_takes_three_products_and_one_chunk():
    plans = resources.plans_of(workloads.WORKLOADS["linear_cross_entropy_step"], ["cuda:90"])
    forward, backward = plans = plans["cuda:90"]
    calls = [
        [runs for x, runs in each.plan.runs.items() if x not in each.kernels] for each in plans
    ]
    assert calls == [[2, 2, 2], []] and gpu_counts.our_counts(plans).launches <= 20
    assert temporary_bytes(forward.plan, forward.plan.graph.returned) < 4100 * 50304 * 2
    assert not any("tl.dot" in kernel.source for kernel in backward.kernels.values())


def missed(name, reads_code):
    counts = Counts(PROGRAMS[name])
    own = [x for x in REQUIREMENTS if name in x.names and x.reads_code <= reads_code]
    assert len(own) > 1 + reads_code and counts.launches
    return [each.text for each in own if not each.holds(counts)]


@pytest.mark.parametrize(
    "name",
    [
        *("head_40", "additive_mask", "einsum", "cross_77_keys", "documents", "decode_grouped"),
        *("softmax_scan", "product_softmax", "smoothed_cross_entropy_step", "three_scans"),
    ],
)
def test_plans_meet_their_requirements(name):
    assert missed(name, reads_code=False) == []


@pytest.mark.parametrize(
    "name", ["causal_attention", "sinkhorn_step", "nearest_neighbours", "wide_soft_minima"]
)
def test_machine_code_meets_its_requirements(name):
    assert missed(name, reads_code=True) == []


def test_the_table_names_what_misses_a_requirement(tmp_path, monkeypatch):
    monkeypatch.setattr(GpuArch, "processors", 1)  # so that nothing is split
    instructions.main(["decode_attention", "--output", str(tmp_path / "table")])
    verdicts = json.loads((tmp_path / "table.json").read_text())["requirements"]
    assert [(row[2], row[4]) for row in verdicts[:2]] == [("yes", "-"), ("no", "decode_attention")]


def test_decoding_and_soft_caps_take_few_instructions():
    decoding, capped = (Counts(PROGRAMS[x]) for x in ("decode_attention", "softcap_attention"))
    limit = 1.25 * decoding.by_hand[0].instructions[0]
    assert 2 < decoding.busiest[0].loops.instructions[0] <= limit
    assert 8 < capped.busiest[0].loops.instructions[0] <= 20


def test_heads_that_share_keys_sum_their_gradients_afterwards():
    stages = [x.stages[0] for x in Counts(PROGRAMS["grouped_queries"]).launches if x.products]
    assert [len(stage.loops(stage.mappings)) for stage in stages] == [1, 1, 1]


def test_a_sort_of_stored_rows_takes_large_chunks():
    assert Counts(PROGRAMS["top_p_filter"]).launch_count() <= 16


@pytest.mark.parametrize(
    ("name", "launches", "programs"),
    [
        ("cross_entropy_step", 3, 512),
        ("decode_attention", 2, 256),
        ("contrastive_loss_step", 29, 128),
        ("long_cumsum", 2, 528),
    ],
)
def test_few_launches_fill_the_device(name, launches, programs):
    plans = resources.plans_of(workloads.WORKLOADS[name], ["cuda:90"])["cuda:90"]
    is_large = lambda launch: any(x.estimated_numel > 1 << 16 for x in launch.tensors)
    kernels = [k for launch, k in gpu_counts.gpu_kernels(plans).items() if is_large(launch)]
    assert gpu_counts.our_counts(plans).launches <= launches
    looping = [s for k in kernels for s in k.schedule.stages if s.grid and s.loops(s.mappings)]
    assert min(stage.programs({}) for stage in looping) >= programs


def test_attention_at_full_size_fits_ordinary_cards(monkeypatch):
    found = resources.usages_of(workloads.WORKLOADS["causal_attention"], ["cuda:75", "cuda:89"])
    for usage in found.values():
        assert usage.launches and usage.registers and not (usage.failures or usage.spilled_bytes)
    monkeypatch.setattr(GpuArch, "shared_bytes", 0)
    usage = resources.usages_of(workloads.WORKLOADS["softmax"], ["cuda:75"])["cuda:75"]
    assert "more shared memory" in usage.failures[0]
