"""Neither the plan that serves a call nor its memory depends much on the calls before it."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.fx import symbolic_trace

from dynabackend import compile_graph
from dynabackend.backend import backend
from dynabackend.planning.ranges import reach_of
from dynabackend.runtime import variants
from tests.planning.plans import kernel_ops
from tests.support import compare, compile_strict

BUDGET = 4 << 20
CLOSE = {"rtol": 1e-3, "atol": 1e-3}


def weight(*shape):
    return torch.nn.Parameter(randn(shape) / shape[-1] ** 0.5)


def largest_allocation(step):
    """Return the bytes of the largest tensor that a second run of `step` makes."""
    step()
    backend.reset()  # forgets the blocks that it would reuse
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = profile.profiler.kineto_results.events()
    return max(event.nbytes() for event in events if event.name() == "[memory]")


def attention(q, k, v):
    return (q @ k.T / 8).softmax(-1) @ v


def nearest(x, y, k=3):
    return (x[:, None] - y).square().sum(-1).topk(k, largest=False).values


@pytest.mark.parametrize("sizes", [(3, 600), (600, 3)])
@torch.no_grad()
def test_a_far_size_gets_the_plan_of_a_fresh_compile(sizes):
    up, down = weight(512, 128), weight(128, 512)
    fn = lambda x: F.linear(F.linear(x, up).relu(), down)

    def last_plan(*rows):
        compiled = compile_strict(fn, dynamic=True)
        for n in rows:
            compare(compiled, fn, randn(n, 128), **CLOSE)
        plan = compiled.compilations[-1].plan
        return [getattr(step, "fingerprint", None) or step.op for step in plan.steps]

    assert last_plan(*sizes) == last_plan(sizes[1]) != last_plan(sizes[0])


@torch.no_grad()
def test_a_creeping_length_compiles_a_few_times_and_not_while_it_hardly_matters():
    w = weight(1024, 1024)
    fn = lambda x, keys: attention((x @ w)[:, :32], keys, keys)
    compiled, x, keys = compile_strict(fn, dynamic=True), randn(1, 1024), randn(20000, 32)
    for length in range(40, 2000):
        compiled(x, keys[:length].clone())
    assert len(compiled.compilations) == 1
    for length in range(2000, 20000, 100):
        compiled(x, keys[:length].clone())
    assert 2 <= len(compiled.compilations) <= 4


def test_a_length_that_grows_by_ones_stays_within_the_limit_on_variants():
    reaches = []
    for n in range(2, 8000):
        if not any(least <= n <= most for least, most in reaches):
            reaches.append(reach_of(n))
    assert len(reaches) <= variants.PINNING_VARIANTS
    for first, later in [(5, 8), (8, 5), (9, 8), (16, 10), (33, 32)]:  # their tiles differ
        assert not reach_of(first)[0] <= later <= reach_of(first)[1]


def test_under_a_stance_a_correct_variant_serves_sizes_that_it_does_not_suit():
    fn = lambda x: x.sin().sum(0)
    compiled = compile_strict(fn, dynamic=True)
    compiled(randn(3000, 100))
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(compiled, fn, randn(5, 30))
    assert len(compiled.compilations) == 1
    compare(compiled, fn, randn(5, 30))
    assert len(compiled.compilations) == 2


def test_a_product_that_was_too_small_to_stream_is_held_to_the_budget():
    compiled = compile_strict(attention, dynamic=True, memory_budget=BUDGET)
    compiled(*randn(3, 500, 64).unbind())
    large = randn(3, 1500, 64).unbind()  # within the range that the first plan suits
    assert largest_allocation(lambda: compiled(*large)) <= BUDGET
    assert largest_allocation(lambda: attention(*large)) > BUDGET


@pytest.mark.parametrize("marks", [None, {"min": 2, "max": 5000}])
def test_what_is_saved_after_a_small_call_is_held_to_the_budget(marks):
    def operands(n):
        found = [randn(n, 64, requires_grad=True) for _ in range(3)]
        for x in found if marks else ():
            torch._dynamo.mark_dynamic(x, 0, **marks)
        return found

    compiled = compile_strict(attention, dynamic=None if marks else True, memory_budget=BUDGET)
    for n in (30, 100):
        compiled(*operands(n)).sum().backward()
    assert compiled.dynamo_graphs == 1
    large = operands(1500)
    compare(compiled, attention, *large, **CLOSE)
    assert largest_allocation(lambda: compiled(*large).sum().backward()) <= BUDGET
    assert compiled.dynamo_graphs == (1 if marks else 2)


@pytest.mark.parametrize(
    ("fn", "rows", "features"),
    [(lambda x, y: nearest(x, y), 4, 3), (lambda x, y: torch.cdist(x, y).amin(1), 30, 40)],
    ids=["topk", "cdist"],
)
def test_the_gradient_of_a_few_distances_saves_no_matrix_of_many(fn, rows, features):
    compiled = compile_strict(fn, dynamic=True, memory_budget=BUDGET)
    for n, m in [(rows, 50), (1500, 1600)]:
        x, y = randn(n, features, requires_grad=True), randn(m, features)
        compiled(x, y).sum().backward()
    assert largest_allocation(lambda: compiled(x, y).sum().backward()) <= BUDGET


def test_the_limits_on_variants_give_way_to_the_budget(monkeypatch):
    monkeypatch.setattr(variants, "PINNING_VARIANTS", 1)
    monkeypatch.setattr(variants, "MOST_VARIANTS", 2)
    fn = lambda x, y, p: (x[:, None] - y).square().sum(-1).roll(p, 1)[:, 1:].amin(1)
    compiled = compile_strict(fn, dynamic=True, memory_budget=BUDGET)
    for p in (5, 45):
        compare(compiled, fn, randn(20, 3), randn(30, 3), p)
    assert "roll" in str(compiled.fallbacks)
    compare(compiled, fn, randn(1500, 3), randn(1400, 3), 5)
    assert "roll" in kernel_ops(compiled)[-1]


def test_a_function_that_is_compiled_ahead_saves_no_matrix():
    def operands(n):
        return tuple(randn(n, 64, requires_grad=True) for _ in range(3))

    options = {"strict": True, "memory_budget": BUDGET}
    compiled = torch.compile(attention, backend=backend, fullgraph=True, options=options)
    for x in (small := operands(30)):
        torch._dynamo.mark_dynamic(x, 0)
    with torch._dynamo.config.patch(enable_aot_compile=True):  # it is off in torch 2.11
        function, large = compiled.aot_compile((small, {})), operands(1500)
    assert largest_allocation(lambda: function(*large).sum().backward()) <= BUDGET


def test_compile_graph_keeps_to_the_budget_after_small_calls():
    run = compile_graph(symbolic_trace(attention), {"strict": True, "memory_budget": BUDGET})
    for n in (400, 500, 1500):
        run(*(args := [randn(n, 64) for _ in range(3)]))
    assert run.variant_count == 2 and largest_allocation(lambda: run(*args)) <= BUDGET
