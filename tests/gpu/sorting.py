"""Sorts on a GPU, or in Triton's interpreter. Runs are short, so that small rows need merges."""

from unittest import mock

from torch import randn

from dynabackend_codegen.gpu.schedule import sorting
from tests.gpu.streaming import kernels, program, stages, streamed
from tests.ops.reduction.test_sorting import assert_same_bits, awkward
from tests.support import check

short_runs = mock.patch.multiple(sorting, _LONGEST_HELD=32, _RUN=32, _PROBES=4)


@program
def a_program_sorts_the_rows_that_it_holds(device, **options):
    def fn(x):
        ordered, order = (x - x.amin(1, True)).sort(stable=True, descending=True)
        return ordered[:, 3:40], order, ordered[:, 7] + 0

    for each in (fn, lambda x: x.nanmedian(1).values, lambda x: x[:, :9].median(1).values):
        compiled = check(each, awkward(5, 50).to(device), exact=True, **options)
        assert len(stages(compiled)) == len(compiled.launches) <= 2


@program
@short_runs
def long_rows_are_merged(device, **options):
    x = awkward(2, 141).to(device)
    compiled = assert_same_bits(lambda x: x.sort(stable=True), x, dynamic=True, **options)
    assert sum(kernel.launch_count for kernel in kernels(compiled)) >= 4
    check(lambda x: x.nan_to_num().long().t().msort(), x[:, :70], exact=True, **options)
    check(lambda x: x.topk(20), randn(1, 200, device=device), exact=True, **options)


@program
def a_sort_of_pairs_streams(device, **options):
    def fn(x, y):
        return ((x[:, None] * y).sort().values * y).sum(1)

    args = (randn(size, device=device, requires_grad=True) for size in (70, 60))
    compiled = streamed(fn, *args, matrix=70 * 60, **options)
    assert any(stage.chunking for stage in stages(compiled))
