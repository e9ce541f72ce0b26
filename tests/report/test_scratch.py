"""`temporary_bytes` includes the memory that kernels take for themselves."""

import re

import pytest
import torch
import torch.nn.functional as F

from dynabackend import explain
from tests.support import own_kernels

randn = torch.randn


def chamfer(x, y):
    squared = (x[:, None] - y).square()
    return squared.amin(0).sum() + squared.amin(1).sum()


PROGRAMS = {
    "partial results": (lambda x: x.sum(0), [(4000, 1000)]),
    "arrays": (chamfer, [(256,), (100_000,)]),
    "packed panels": (F.linear, [(200, 2000), (200, 2000)]),
}


@pytest.fixture
def threads():
    count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(count)


@pytest.mark.parametrize("name", PROGRAMS)
def test_cpu_scratch_is_what_the_code_allocates(name, threads, monkeypatch):
    own_kernels(monkeypatch)
    program, shapes = PROGRAMS[name]
    for count in (1, 2):
        threads(count)
        report = explain(program)(*map(randn, shapes))
        kernel = max(report.kernels, key=lambda kernel: kernel.scratch_bytes)
        blocks = {"kernel": [0], "phase": [0]}
        for function in kernel.source.split("\ndefine ")[1:]:
            sizes = re.findall(r"@malloc\(i64 (\d+)\)", function)
            blocks[re.search(r"@(kernel|phase|)", function)[1] or "phase"] += map(int, sizes)
        allocated = max(blocks["kernel"]) + count * max(blocks["phase"])
        assert allocated > 0
        assert 0 <= allocated - kernel.scratch_bytes < 1024  # blocks are padded for alignment
        assert report.temporary_bytes >= kernel.scratch_bytes and "scratch: " in str(report)


def test_symbolic_sizes_count_as_those_of_the_call():
    x, y = randn(256), randn(100_000)
    static, dynamic = (explain(chamfer, dynamic=d)(x, y).temporary_bytes for d in (False, True))
    assert dynamic == pytest.approx(static, rel=0.01) and static > 2 * y.nbytes


@pytest.mark.parametrize("dynamic", [False, True])
def test_gpu_scratch(dynamic):
    x = randn(4000, 1000)
    report = explain(lambda x: x.sum(0), "cuda:90", dynamic=dynamic)(x)
    parts, rest = divmod(report.temporary_bytes, x[0].nbytes)
    assert parts > 1 and rest == 0 and "partial_" in report.kernels[0].source


def test_the_interpreter_holds_pairwise_values_whole():
    report = explain(chamfer, options={"target": "reference"})(randn(300), randn(200))
    assert report.temporary_bytes >= 2 * 4 * 300 * 200
