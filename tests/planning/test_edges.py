"""Edge networks multiply before they gather and as they scatter, and any thread count agrees."""

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

import dynabackend
from benchmarks.programs import indexed
from dynabackend.planning.decision import Choice
from tests.support import assert_same, check, compile_strict, own_kernels

CLOSE = {"rtol": 1e-3, "atol": 1e-3}
NODES, EDGES = 203, 15_001

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def no_library(monkeypatch):
    own_kernels(monkeypatch)


def graph(width=20, extra=0, grad=False):
    floats = randn(NODES, width), randn(2 * width + extra, 44) / 7, randn(44, 37) / 7
    return *randint(NODES, (2, EDGES)), *(x.requires_grad_(grad) for x in floats)


def layer(source, target, x, first, second, *features):
    messages = F.silu(torch.cat((x[source], *features, x[target]), -1) @ first) @ second
    return x.new_zeros(len(x), 37).index_add(0, target, messages)


def tabulated(compiled):
    plans = (each.plan for each in compiled.compilations)
    return [sum(each.choice is Choice.TABLES for each in plan.decisions) for plan in plans]


def stored_for_edges(compiled):
    written = (x for launch in compiled.launches for x in launch.written)
    return [x.shape[1:] for x in written if x.estimated_numel >= EDGES]


def test_a_training_step_stores_nothing_for_an_edge():
    compiled = check(layer, *graph(60, grad=True), **CLOSE)
    assert tabulated(compiled) == [1, 2]
    assert not stored_for_edges(compiled)


def test_a_sparse_graph_stores_nothing_for_an_edge():
    pytest.importorskip("triton")
    with torch.device("meta"):
        args = randn(250_000, 64), *randint(9, (2, 2_000_000)), randn(128, 256), randn(256, 64)
    report = dynabackend.explain(indexed.edge_network(1)[0], target="cuda:90")(*args)
    assert "-> f32[2000000" not in str(report)


@pytest.mark.parametrize("extra", [1, 11])
def test_an_edge_may_have_features_of_its_own(extra):
    def fn(source, target, x, first, second, features):
        return layer(source, target, x, first, second, features.square().sum(-1))

    compiled = check(fn, *graph(extra=extra), randn(EDGES, extra, 3) / 2, **CLOSE)
    assert tabulated(compiled) == [1]
    assert (37,) not in stored_for_edges(compiled)


def test_a_difference_of_two_gathers_is_multiplied_as_it_is():
    def fn(source, target, x, first, _):
        return torch.cat((x[source] - x[target], x[target] * 0), -1) @ first

    source, target, x, *weights = graph()
    assert tabulated(check(fn, source, target, x + 1e5, *weights, rtol=1e-5, atol=1e-5)) == [1]


def test_dynamic_sizes_and_a_node_that_no_edge_reads():
    source, target, x, *weights = graph()
    x[7] = torch.nan
    source, target = (torch.where(each == 7, 0, each) for each in (source, target))
    compiled = check(layer, source, target, x, *weights, dynamic=True, **CLOSE)
    assert tabulated(compiled) == [1]


def test_half_precision_rounds_a_product_once():
    def fn(source, target, x, first, _):
        return torch.cat((x[source], x[target]), -1) @ first

    source, target, *floats = graph(64)
    args = source, target, *((x * 8).round().bfloat16() for x in floats)  # whose sums are exact
    assert tabulated(check(fn, *args, exact=True)) == [1]


@pytest.mark.parametrize("which", [0, 1])
def test_a_bad_index_raises_eagers_error(which):
    args = graph()
    compiled = check(layer, *args, **CLOSE)
    args[which][5000] = NODES
    for run in (layer, compiled):
        with pytest.raises(IndexError):
            run(*args)


def test_a_bad_index_raises_before_a_product_is_added_to_an_input():
    def fn(total, target, x, weight):
        total.index_add_(0, target, x @ weight)

    args = torch.zeros(NODES, 37), randint(NODES, (EDGES,)), randn(EDGES, 44), randn(44, 37)
    compiled = check(fn, *args, **CLOSE)
    args[1][0] = -1
    for run in (fn, compiled):
        with pytest.raises(RuntimeError):
            run(*args)
        assert not args[0].any()


@pytest.mark.parametrize(
    ("places", "width", "words"), [(50, 1, "part <"), (50, 12, "part <"), (90_000, 12, ".sift")]
)
def test_narrow_rows_are_added_by_all_threads_with_the_same_bits(places, width, words):
    def fn(x, index, rows):
        return x.index_add(0, index, rows * 3)

    args = randn(places, width), randint(places, (70_001,)), randn(70_001, width)
    compiled, threads = check(fn, *args, exact=places > 50, **CLOSE), torch.get_num_threads()
    assert words in compiled.compilations[0].kernels[compiled.launches[-1]].source
    results = []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(compiled(*args))
    finally:
        torch.set_num_threads(threads)
    assert_same(results[1:], results[:-1], exact=True)
    args[1][-1] = places
    with pytest.raises(RuntimeError):
        compiled(*args)


def test_the_last_of_several_writes_wins_on_any_thread():
    rows, index = randn(40_000, 16), randint(9000, (40_000,))
    compiled = compile_strict(lambda x: x.index_copy(0, index, rows))
    last = torch.zeros(9000, dtype=torch.int64).scatter_reduce(
        0, index, torch.arange(40_000), "amax"
    )
    assert_same(compiled(torch.zeros(9000, 16))[index], rows[last[index]], exact=True)
    assert ".sift" in compiled.compilations[0].kernels[compiled.launches[-1]].source


@pytest.mark.parametrize("program", [indexed.edge_network, indexed.experts])
def test_a_gpu_multiplies_tiles_and_calls_nothing(program):
    pytest.importorskip("triton")
    with torch.device("meta"):
        fn, args = program(1 << 16)
    report = dynabackend.explain(fn, target="cuda:90")(*args)
    assert not report.fallbacks
    assert sum("tl.dot" in kernel.source for kernel in report.kernels) >= 2


def test_a_matrix_that_is_expanded_along_its_terms():
    source, target, x, first, second = graph(grad=True)
    first = first[:1].detach().expand_as(first).requires_grad_()
    check(layer, source, target, x, first, second, **CLOSE)
