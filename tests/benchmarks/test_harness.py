"""The harness refuses what is wrong, and reports what it measured."""

import json
import math
from dataclasses import dataclass
from typing import Any

import pytest
import torch

from benchmarks.harness import race as racing
from benchmarks.harness.accuracy import Reference, WrongResult
from benchmarks.harness.contestants import CONTESTANTS, Contestant, graphs_compiled
from benchmarks.harness.output import publish
from benchmarks.harness.race import Outcome, Timing, race
from benchmarks.harness.standings import Standings, mean_speedup
from benchmarks.workloads import Workload, select

EAGER = Contestant("eager")


@dataclass(frozen=True)
class Substitute(Contestant):
    """Runs another function in place of the workload's."""

    fn: Any = None

    def compile(self, fn):
        return self.fn


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(racing, "TURN_SECONDS", 0)


def run(fn, *contestants, suite="elementwise"):
    build = lambda: (fn, (torch.randn(100, requires_grad=suite == "training"),))
    return race(Workload("example", suite, build), contestants, seconds=0)


def outcome(name, suite, **seconds):
    timings = {who: Timing(time, [time], 0.0) for who, time in seconds.items()}
    return Outcome(name, suite, bytes_moved=1000, timings=timings)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x.exp() * 1.001,
        lambda x: x.half().exp().float(),
        lambda x: x.exp().index_fill(0, torch.tensor(7), math.nan),
        lambda x: x.exp().double(),
        lambda x: x.exp()[None],
        lambda x: (x.exp(), x),
        lambda x: x.exp_(),
    ],
    ids=["scaled", "half", "nan", "dtype", "shape", "count", "overwrites-input"],
)
def test_a_wrong_result_is_refused_and_not_timed(wrong):
    found = run(lambda x: x.exp(), EAGER, Substitute("wrong", fn=wrong))
    assert found.failures["wrong"].startswith("WrongResult")
    assert list(found.timings) == ["eager"]


def test_a_training_step_is_refused_only_if_every_draw_is_wrong():
    first = Workload("example", "training", lambda: (None, torch.randn(100))).build()[1]
    unlucky = Substitute("unlucky", fn=lambda x: x.exp() + torch.equal(x, first))
    wrong = Substitute("wrong", fn=lambda x: x.expm1())
    found = run(lambda x: x.exp(), unlucky, wrong, suite="training")
    assert list(found.timings) == ["unlucky"] and found.failures["wrong"].startswith("WrongResult")


def test_other_rounding_is_accepted():
    found = run(lambda x: x.exp(), Substitute("other", fn=lambda x: (x / 2).exp().square()))
    assert 0 < found.timings["other"].error < 1e-6
    assert len(found.timings["other"].rounds) == racing.MIN_ROUNDS


def test_dynabackend_gets_none_of_the_leeway_of_its_peers():
    reference = Reference({"sum": torch.ones(3)}, {"sum": torch.ones(3).double()})
    rough = {"sum": torch.ones(3) * 1.00006}
    assert reference.check(rough, CONTESTANTS["inductor"].leeway) == pytest.approx(3e-5, rel=0.01)
    for name in ("dynabackend", "dynabackend-dynamic", "dynabackend-freeze"):
        with pytest.raises(WrongResult):
            reference.check(rough, CONTESTANTS[name].leeway)


def test_a_wrong_gradient_is_refused():
    wrong = Substitute("wrong", fn=lambda x: x * x.detach())
    found = run(lambda x: x * x, EAGER, wrong, suite="training")
    assert list(found.failures) == ["wrong"]
    assert "gradient of input 0" in found.failures["wrong"]


def test_a_missing_update_of_an_input_is_refused():
    found = run(lambda x: x.mul_(2), EAGER, Substitute("wrong", fn=lambda x: x * 2))
    assert list(found.failures) == ["wrong"]
    assert "input 0" in found.failures["wrong"]
    assert found.bytes_moved == 800  # read once and written once, though also returned


def test_updated_inputs_are_restored_before_they_overflow():
    assert "eager" in run(lambda x: x.mul_(1e10), EAGER).timings
    with pytest.raises(WrongResult, match="non-finite"):
        run(lambda x: x.mul_(1e30), EAGER)


def test_a_backend_that_compiled_nothing_is_refused():
    found = run(lambda x: x + 1, Substitute("idle", backend="eager", fn=lambda x: x + 1))
    assert found.failures == {"idle": "NotCompiled: Dynamo compiled nothing for idle"}


def test_an_index_must_be_that_of_eager_or_of_float64():
    reference = Reference({"index": torch.tensor([1, 2])}, {"index": torch.tensor([1, 3])})
    assert reference.check({"index": torch.tensor([1, 3])}) == 0
    with pytest.raises(WrongResult, match="1 elements"):
        reference.check({"index": torch.tensor([0, 2])})


def test_the_mean_is_geometric_and_needs_every_workload():
    outcomes = [outcome("a", "outer", peer=8, ours=1), outcome("b", "outer", peer=1, ours=2)]
    assert mean_speedup(outcomes, "ours", over="peer") == pytest.approx(2)
    assert mean_speedup([*outcomes, outcome("c", "outer", peer=1)], "ours", over="peer") is None


def test_the_written_report(tmp_path):
    outcomes = [
        outcome("a", "elementwise", inductor=9, dynabackend=1, **{"dynabackend-dynamic": 2}),
        outcome("b", "reduction", inductor=4, dynabackend=4, **{"dynabackend-dynamic": 8}),
        Outcome("c", "outer", 0, failures={"dynabackend": "WrongResult: output 0"}),
    ]
    standings = Standings(outcomes, ["dynabackend", "inductor", "dynabackend-dynamic"], 2000)
    publish(tmp_path / "speed", "Speed", standings.sections(), standings.data())

    data = json.loads((tmp_path / "speed.json").read_text())
    assert data["host"]["versions"]["torch"] in torch.__version__
    assert data["host"]["threads"] == torch.get_num_threads()
    assert data["workloads"][0]["speedup"]["dynabackend"] == pytest.approx(9)
    assert data["workloads"][0]["bandwidth_share"]["dynabackend"] == 0.5
    together = data["geometric_means"]["elementwise+reduction"]
    assert together["speedup"]["dynabackend"] == pytest.approx(3)
    assert together["dynamic_over_static"] == pytest.approx(0.5)
    text = (tmp_path / "speed.md").read_text()
    assert "3.00x" in text
    assert "FAILED: dynabackend on c: WrongResult: output 0" in text


def test_an_earlier_call_comes_first_and_makes_sizes_dynamic():
    seen = []

    def backend(module, examples):
        def run(*args):
            seen.append(max(len(x) for x in args if isinstance(x, torch.Tensor)))
            return module(*args)

        return run

    def build():
        w = torch.randn(3, 3)  # the reference needs it in float64 too
        return lambda x: x @ w, (torch.randn(50, 3),)

    workload = Workload("example", "size_changes", build, earlier=lambda: (torch.randn(5, 3),))
    graphs = graphs_compiled()
    assert not race(workload, [Contestant("peer", backend)], seconds=0).failures
    assert seen[:2] == [5, 50] and graphs_compiled() == graphs + 1


def test_floors_and_the_first_order_contestant_are_timed():
    names = ["do-nothing", "only-allocate-dynamic", "dynabackend-first-order"]
    for workload, entered in zip(
        select(["short_chain", "short_step"]), (names, names[2:]), strict=True
    ):
        found = race(workload, [CONTESTANTS[name] for name in names], seconds=0)
        assert [*found.timings] == entered and not found.failures


def test_selection_by_suite_and_by_name():
    names = [each.name for each in select(["training", "softmax", "kernel_mmd"])]
    assert names == ["softmax", "decoder_layer", "gated_norm", "kernel_mmd"]
    with pytest.raises(ValueError, match=r"unknown name sofmax.*softmax"):
        select(["sofmax"])
