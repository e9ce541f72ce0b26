"""Large kernels have enough tasks of equal size for 64 cores, whatever this machine has."""

import math
from dataclasses import replace

import pytest
import torch
from torch import randint, randn

from dynabackend_codegen.cost.work import Estimator
from dynabackend_codegen.cpu.host import named_host
from dynabackend_codegen.cpu.machine import machine_of
from dynabackend_codegen.cpu.schedule.schedule import choose
from tests.support import check

CORES = 64
HOST = replace(named_host("avx2"), cores=CORES)

PROGRAMS = {
    "a softmax of few long rows": (lambda x: x.softmax(1), lambda: [randn(8, 128_000)]),
    "norms of few long rows": (lambda x: x.norm(dim=1), lambda: [randn(20, 100_000)]),
    "column sums": (lambda x: x.sum(0), lambda: [randn(1024, 8192)]),
    "one row times a matrix": (torch.mm, lambda: [randn(1, 1024), randn(1024, 4096)]),
    "a total": (lambda x: x.sin().sum(), lambda: [randn(1_000_000)]),
    "rows added by index": (
        lambda table, index, rows: table.index_add_(0, index, rows),
        lambda: [randn(500, 512), randint(500, (5000,)), randn(5000, 512)],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_work_is_shared_evenly_among_many_cores(name):
    fn, make = PROGRAMS[name]
    total = longest = 0
    for launch in check(fn, *make(), rtol=1e-3, atol=1e-3).launches:
        sizes = Estimator(launch.kernel.hints)
        for stage in choose(launch.kernel, HOST, machine_of(HOST)).stages:
            counts = (math.ceil(sizes.extent(loop.var) / loop.step) for loop in stage.tree.parallel)
            tasks, work = math.prod(counts), sizes.size(stage.work)
            total += work
            longest += work * math.ceil(tasks / CORES) / tasks
    assert total / longest >= 0.7 * CORES


@pytest.mark.parametrize("name", PROGRAMS)
def test_any_number_of_threads_gives_the_same_bits(name):
    fn, make = PROGRAMS[name]
    args, threads, results = make(), torch.get_num_threads(), []
    compiled = check(fn, *args, rtol=1e-3, atol=1e-3)
    try:
        for count in (1, 3, CORES):
            torch.set_num_threads(count)
            results.append(compiled(*(arg.clone() for arg in args)))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(results[0], result) for result in results[1:])
