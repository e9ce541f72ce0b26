"""The tuner on the CPU. No test reads a real clock."""

import json
import math
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch._higher_order_ops.scan import scan

import dynabackend
from dynabackend.graph.graph import Route
from dynabackend.pipeline import Pipeline
from dynabackend.planning import decision, routes
from dynabackend.planning.decision import Choice
from dynabackend.planning.fusion import planner
from dynabackend.targets.cpu import CpuTarget, NativeKernel
from dynabackend.tuning import clocks
from tests.gpu.programs import deterministic
from tests.support import assert_same, check, compare, compile_strict
from tests.tuning.clock import MODE, clock, outcome


def row_sums(x, y):
    return (x * y).sum(1)


def layer(x, w):
    return (x @ w).relu()


def distances(x, y):
    return (x[:, None] - y).abs().sum(1)


def calls(compilation):
    return [node.op_name for node in compilation.plan.graph.calls if node.route is not Route.PYTHON]


def configs(compilation):
    return [getattr(each.kernel.policy, "values", {}) for each in compilation.kernels.values()]


def plan_route(monkeypatch, planned):
    def decide(subject, name, options, policy):
        return decision.decide(subject, name, {**options, planned: 0.0}, policy)

    monkeypatch.setattr(routes, "decide", decide)


def test_the_quickest_config_runs_in_a_native_batch_and_is_remembered():
    args = randn(40, 500), randn(40, 500)
    with clock(4, copies=0.5) as timed:
        tuned = outcome(compiled := check(row_sums, *args, **MODE, rtol=1e-4, atol=1e-4))
        (config,) = configs(tuned)
        assert config == tuned.trials[0].config and all("copies" in name for name in config)
        timed.clear()
        with mock.patch.object(NativeKernel, "run", pytest.fail):
            compare(compiled, row_sums, *args, rtol=1e-4, atol=1e-4)
        assert not timed
        assert configs(outcome(check(row_sums, *args, **MODE, rtol=1e-4, atol=1e-4))) == [config]
        assert {*timed} == {"default", "tuned"}


@pytest.mark.parametrize("fault", ["is off", "writes nothing", "raises", "takes memory"])
def test_a_fast_candidate_is_rejected_if_it(fault, monkeypatch):
    build = CpuTarget.build

    def faulty(target, launch):
        kernel = build(target, launch)
        run = kernel.run

        def off(tensors, *others):
            code = run(tensors, *others)
            tensors[launch.tensors.index(launch.written[0])][7] += 0.01
            return code

        if hasattr(target.policy, "values"):
            if fault == "raises":
                raise MemoryError("out of registers")
            kernel.run = {"is off": off, "writes nothing": lambda *_: 0}.get(fault, run)
            kernel.scratch_bytes = lambda _: (fault == "takes memory") << 40
        return kernel

    monkeypatch.setattr(CpuTarget, "build", faulty)
    with clock(1, out0=0.1):
        tuned = outcome(check(row_sums, randn(41, 50), randn(41, 50), **MODE))
    ((name, reason),) = tuned.trials[0].rejected.items()
    expected = {"raises": "out of registers", "takes memory": "budget"}.get(fault, "rounding")
    assert expected in reason and "out0" in name and configs(tuned) == [{}]


def test_updates_and_draws_happen_once():
    def step(total, index, x):
        total.index_add_(0, index, x * torch.rand_like(x))
        return total.mul_(2).sum()

    args = randn(9, 64), torch.randint(9, (30,)), randn(30, 64)
    with clock(2, library=0.1, out=0.5) as timed:
        compiled = compile_strict(step, **MODE)
        for _ in range(4):
            compare(compiled, step, *args, rtol=1e-4, atol=1e-4)
    assert "library" in timed and "aten.sum.default" in calls(outcome(compiled))


def test_a_call_that_fails_raises_as_usual_and_a_later_one_tunes():
    with clock(library=0.1):
        compiled = compile_strict(lambda x, i: x[i].sum(0), **MODE)
        with pytest.raises(IndexError):
            compiled(randn(5, 8), torch.tensor([1, 5]))
        compare(compiled, lambda x, i: x[i].sum(0), randn(5, 8), torch.tensor([1, 4]))
    assert calls(outcome(compiled))


@pytest.mark.parametrize(
    ("planned", "seconds", "expected"),
    [(Choice.GEMM, {"library": 0.1}, ["aten.mm.default"]), (Choice.LIBRARY, {"own": 0.1}, [])],
)
def test_a_product_takes_the_route_that_is_quicker(planned, seconds, expected, monkeypatch):
    plan_route(monkeypatch, planned)
    args = randn(40, 48, requires_grad=True), randn(48, 56)
    with clock(**seconds):
        compiled = check(layer, *args, **MODE, rtol=1e-4, atol=1e-4)
    assert calls(compiled.compilations[0]) != expected
    for role in ("forward", "backward"):
        assert calls(outcome(compiled, role)) == expected and outcome(compiled, role).kernels


def test_products_that_span_several_kernels_go_to_the_library(monkeypatch):
    plan_route(monkeypatch, Choice.GEMM)
    convolutions = [nn.Conv2d(8, 8, 3, padding=1) for _ in range(2)]
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(512, 32), nn.LayerNorm(32))
    with clock(library=0.1), torch.no_grad():
        compiled = check(model, randn(12, 8, 8, 8), **MODE, fallbacks=1, rtol=1e-4, atol=1e-4)
    assert not calls(compiled.compilations[0])
    assert calls(outcome(compiled))[:3] == [*["aten.convolution.default"] * 2, "aten.addmm.default"]


def test_regions_go_to_aten_only_within_the_budget():
    with clock(library=0.1):
        compiled = compile_strict(distances, dynamic=True, memory_budget=1 << 20, **MODE)
        compare(compiled, distances, randn(200), randn(210))
        assert "aten.sum.dim_IntList" in calls(outcome(compiled))
        compare(compiled, distances, randn(400), randn(410))
    tuned = outcome(compiled)
    assert not calls(tuned) and "budget" in tuned.trials[0].rejected["library"]


def test_recomputed_values_keep_their_bits():
    def nearest(x, y):
        return (x[:, None] - y).square().sum(-1).exp().amin(1)

    args = randn(300, 20).div(5).requires_grad_(), randn(310, 20) / 5
    with clock(library=0.1):
        compiled = check(nearest, *args, **MODE, fallbacks=3, rtol=1e-4, atol=1e-4)
    assert calls(outcome(compiled, "forward")) == ["aten.amin.default"]
    for role in ("forward", "backward"):
        assert not any(node.replicated for node in outcome(compiled, role).plan.graph.calls)
        reasons = [trial.rejected.get("library", "") for trial in outcome(compiled, role).trials]
        assert any("same bits" in reason for reason in reasons)


@pytest.mark.parametrize("trains", [False, True])
def test_a_librarys_attention_meets_our_kernel(trains, monkeypatch):
    plan_route(monkeypatch, Choice.LIBRARY)
    args = [randn(1, 2, 40, 16, requires_grad=trains) for _ in range(3)]
    attend = lambda *x: F.scaled_dot_product_attention(*x)
    with clock():
        compare(usual := compile_strict(attend, **MODE), attend, *args)
    assert all(map(calls, usual.compilations))
    with clock(own=0.1), torch.compiler.config.patch(cache_key_tag="other trials"):
        compare(compiled := compile_strict(attend, **MODE), attend, *args)
    for role in ("forward", "backward") if trains else ["inference"]:
        assert not calls(outcome(compiled, role)) and outcome(compiled, role).kernels


def test_both_passes_take_the_librarys_attention_and_the_race_leaves_no_trace(monkeypatch):
    def step(x, count):
        count.add_(1)
        return F.scaled_dot_product_attention(x, F.dropout(x), x)

    plan_route(monkeypatch, Choice.FUSE)
    with clock(**{"library attention": 0.1}):
        compiled = compile_strict(step, dynamic=True, **MODE)
        for length in (40, 200):  # each variant follows the winner
            compare(compiled, step, randn(1, 2, length, 17, requires_grad=True), torch.zeros(()))
    assert all("attention" in " ".join(calls(done)) for done in compiled.compilations)
    assert outcome(compiled, "forward").trials[0].winner == "library attention"


@pytest.mark.parametrize("budget", [1 << 18, 64 << 20])
def test_a_sum_that_both_passes_compute_may_be_saved_within_the_budget(budget):
    def nearest(x, y):
        return (x[:, None] - y).square().sum(-1).amin(1)

    args = randn(300, 3, requires_grad=True), randn(310, 3)
    with clock(saved=0.1, library=0.1):
        compare(compiled := compile_strict(nearest, memory_budget=budget, **MODE), nearest, *args)
    forward, fits = outcome(compiled, "forward"), budget > 1 << 20
    assert any(node.replicated for node in forward.plan.graph.nodes) != fits
    assert ("aten.sum.dim_IntList" in calls(forward)) == fits


def test_a_sum_that_one_graph_repeats_may_go_to_aten():
    def ends(x, y):
        squares = (x[:, None] - y).square().sum(-1)
        return squares.amin(0), squares.amin(1).cumsum(0), (squares == squares.amax()).sum()

    with clock(library=0.1), mock.patch.object(planner, "_LEAST_GAIN_FROM_MEMORY", math.inf):
        compiled = compile_strict(ends, **MODE)
        compare(compiled, ends, randn(700, 3), randn(800, 3), rtol=1e-4, atol=1e-4)
    nests = (
        nest for launch in compiled.compilations[0].plan.launches for nest in launch.kernel.nests
    )
    assert any(getattr(node, "fixed_order", False) for nest in nests for node in nest.nodes)
    assert "aten.sum.dim_IntList" in calls(outcome(compiled))


def test_a_recurrence_meets_a_loop_whose_body_is_then_tuned():
    def decay(state, inputs):
        return scan(lambda h, x: (h * 0.5 + x, (h * x).sum(1)), state, inputs)

    args = randn(8, 64), randn(5, 8, 64)
    with clock(loop=0.1, library=0.1), torch.no_grad():
        compiled = check(decay, *args, **MODE, fallbacks=2, rtol=1e-4, atol=1e-4)
    assert compiled.compilations[0].plan.launches[0].kernel.recurrence
    assert outcome(compiled).trials[-1].winner == "loop of launches"
    assert "aten.sum.dim_IntList" in calls(outcome(compiled, "body"))


def test_a_program_that_is_slower_as_a_whole_is_dropped():
    with clock(library=0.1, tuned=1.01):
        tuned = outcome(check(row_sums, randn(40, 50), randn(40, 50), **MODE))
    assert not calls(tuned) and tuned.trials[0].winner == "library"


def test_nothing_is_timed_under_deterministic_algorithms_or_in_a_capture(monkeypatch):
    args = randn(40, 50), randn(40, 50)
    with clock() as timed:
        with deterministic():
            check(row_sums, *args, **MODE)
        with monkeypatch.context() as patch:
            patch.setattr(clocks, "is_capturing", lambda: True)
            compiled = check(row_sums, *args, **MODE)
        assert not timed
        compiled(*args)
        assert timed


def test_other_threads_go_on_while_one_tunes(monkeypatch):
    args, results = (randn(40, 50), randn(40, 50)), []
    compiled = compile_strict(row_sums, **MODE)

    def measure(work):
        if not results:
            thread = threading.Thread(target=lambda: results.append(compiled(*args)))
            thread.start()
            thread.join()
        return 1e-6

    monkeypatch.setattr(clocks, "clock_for", lambda *_: measure)
    assert_same([compiled(*args), *results], [row_sums(*args)] * 2)


def test_a_warm_start_runs_the_winners_without_compiling():
    args = randn(40, 50), randn(40, 50)

    def start():
        torch._dynamo.reset()
        compiled = torch.compile(row_sums, backend="dynabackend", options={"strict": True, **MODE})
        assert_same(compiled(*args), row_sums(*args))
        return compiled

    with clock(library=0.1) as timed:
        start()
        timed.clear()
        with mock.patch.object(Pipeline, "build", pytest.fail):
            compiled = start()
        with torch.profiler.profile() as profile:
            compiled(*args)
    assert not timed and "aten::sum" in {event.name for event in profile.events()}


def test_explain_prints_and_exports_the_trials(tmp_path):
    with clock(1, library=2.0, out0=0.25):
        report = dynabackend.explain(row_sums, **MODE)(randn(40, 500), randn(40, 500))
    (graph,) = report.graphs
    trial = graph.trials[0]
    assert f"{trial.winner} wins" in str(report) and "library: 2 s" in str(report)
    report.save_trials(tmp_path / "trials.json")
    saved = json.loads((tmp_path / "trials.json").read_text())
    assert saved[0]["seconds"] == {"default": 1.0, trial.winner: 0.25, "library": 2.0}
