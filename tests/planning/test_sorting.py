"""What fuses with a sort, and that a sort of pairs takes linear memory."""

import math

import pytest
import torch
from torch import randn

from benchmarks.programs.indexed import top_p_filter
from tests.planning.plans import largest_temporary
from tests.recurrence.programs import recurrences_in, scanned
from tests.support import IS_OLD_TORCH, check, compile_strict


def squared(x, y):
    return (x[:, None] - y).square().sum(-1)


def ordered(x, dim=1):
    return x.sort(dim=dim, stable=True).values


def weighted(x):
    return x * torch.linspace(0, 1, x.size(1))


OF_PAIRS = {
    "weights by rank": (3, lambda x, y: weighted(ordered(squared(x, y))).sum(1)),
    "one loss": (24, lambda x, y: weighted((x @ y.T).sort(descending=True).values).mean()),
    "down columns": (3, lambda x, y: ordered(squared(x, y), 0)[100:-100].mean(0)),
    "quantile": (3, lambda x, y: squared(x, y).quantile(0.3, 1)),
    "gaps": (3, lambda x, y: ordered(squared(x, y)).diff().amax(1)),
    "one set": (3, lambda x, y: weighted(ordered(squared(y, y))).mean(1) + x[0, 0]),
    "gathered": (3, lambda x, y: weighted(y[:, 0][squared(x, y).argsort(stable=True)]).mean(1)),
    "wide neighbours": (40, lambda x, y: torch.cdist(x.double(), y.double()).kthvalue(100).values),
    "many neighbours": (24, lambda x, y: (x @ y.T).topk(800).values.tanh().mean(1)),
}


@pytest.mark.parametrize("name", OF_PAIRS)
def test_a_sort_of_pairs_streams_forward_and_backward(name):
    if name == "quantile" and IS_OLD_TORCH:
        pytest.skip("Dynamo cannot trace its gradient")
    features, fn = OF_PAIRS[name]
    x, y = (randn(rows, features, requires_grad=True) for rows in (1201, 1800))
    compiled = check(fn, x, y, memory_budget=0, rtol=1e-3, atol=1e-3)
    assert largest_temporary(compiled) < 1201 * 1800 / 8


def test_scratch_memory_does_not_grow_with_the_rows():
    _, fn = OF_PAIRS["weights by rank"]
    most = []
    for rows in (3000, 12_000):
        compiled = compile_strict(fn, memory_budget=0)
        x, y = (randn(n, 3, requires_grad=True) for n in (rows, 1000))
        compiled(x, y).sum().backward()
        assert largest_temporary(compiled) <= 3 * rows and len(compiled.compilations) == 2
        kernels = [each.kernel for c in compiled.compilations for each in c.kernels.values()]
        most.append(max(kernel.scratch_bytes([], 2) for kernel in kernels))
    assert 0 < most[1] <= 1.5 * most[0]


def test_a_value_equals_its_own_median():
    def fn(x, y):
        d = (x @ y.T).tanh()
        return (d == d.median(1, True).values).any(1)

    check(fn, randn(600, 40) / 8, randn(1000, 40), memory_budget=0)


def top_p(logits):
    values, order = logits.sort(stable=True)
    is_dropped = values.softmax(-1).cumsum(-1) <= 0.1
    return logits.masked_fill(is_dropped.scatter(1, order, is_dropped), -math.inf)


def top_k(logits):
    return logits.masked_fill(logits < logits.topk(50).values[:, -1:], -math.inf).softmax(-1)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("fn", [top_p, top_k, top_p_filter()[0]])
def test_a_sampling_filter_takes_three_kernels_at_most(fn, rows):
    assert len(check(fn, randn(rows, 5003) * 3, rtol=1e-3, atol=1e-5).launches) <= 3


def test_top_p_assembles_for_a_gpu_without_spills():
    pytest.importorskip("triton")
    fn, (logits,) = top_p_filter()
    compiled = compile_strict(fn, target="cuda:90")
    compiled(logits[:, :2049].to("meta"))
    assert len(compiled.launches) == 3 and not compiled.fallbacks + compiled.library_calls
    kernel = next(iter(compiled.compilations[0].kernels.values())).kernel
    assert {binary.spilled_bytes for binary in kernel.compile_ahead_of_time()} == {0}


def test_an_input_is_sorted_in_place():
    def fn(x):
        total = (x.sort().values * x).sum(0)
        x.copy_(x.sort().values)
        return total

    check(fn, randn(900, 700), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("width", "is_one_kernel"), [(5, True), (100, False)])
def test_a_recurrence_takes_short_rows(width, is_one_kernel):
    def fn(xs):
        step = lambda h, x: ((h / 2 + x).sort().values, h.median(1).values)
        return scanned(step, torch.zeros_like(xs[0]), xs)

    compiled = check(fn, randn(9, 20, width), fallbacks=not is_one_kernel)
    assert bool(recurrences_in(compiled)) == is_one_kernel


@pytest.mark.cpu_only
def test_the_library_is_called_where_it_is_quicker():
    x = randn(4, 30_000, dtype=torch.float64)
    assert check(lambda x: (x.topk(50), x + 1), x).library_calls == ["aten.topk.default"]
    assert not check(lambda x: x.topk(50), x.float()).library_calls
