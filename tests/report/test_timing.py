"""Steps are timed, named by module and line, folded across layers, and ranked."""

import time

import pytest
import torch
from torch import nn, randn

from dynabackend import explain
from dynabackend.report.ranking import merged_path, pattern
from dynabackend.report.timing import CALLS

PAUSE = 0.01  # a sleep takes at least this long, however busy the machine is


@torch.library.custom_op("dynabackend_tests::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    time.sleep(PAUSE)
    return x.clone()


pause.register_fake(torch.empty_like)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 96), nn.Linear(96, 64)

    def forward(self, x):
        hidden = self.up(self.norm(x)).relu()
        return x + self.down(hidden)


def test_a_slow_step_that_the_cost_model_takes_for_quick():
    def program(x):
        y = x.softmax(0)
        for _ in range(2):
            y = pause(y[:2])
        return y + 1

    x = randn(2000, 200)
    assert explain(program)(x).ranking[0].ops == "softmax"
    report = explain(program, timed=True)(x)
    first, *others = report.ranking
    assert (first.ops, first.shape, first.line.text) == ("pause", "f32[2, 200]", "y = pause(y[:2])")
    assert len(first.steps) == 2 and first.seconds >= 2 * PAUSE
    assert len(others) == 2 and all(cost.seconds > 0 for cost in others)
    outside = report.timing.outside_seconds / report.seconds
    assert outside > 0 and sum(cost.share for cost in report.ranking) + outside == pytest.approx(1)
    assert f"as measured over {CALLS} calls" in str(report)


def test_time_between_graphs_and_graphs_that_run_twice():
    calls = []

    def step(x):
        return pause(x + 1)

    def program(x):
        calls.append(None)
        for _ in range(2):
            torch.compiler.disable(time.sleep)(PAUSE / 2)
            x = step(x)
        return x

    report = explain(program, timed=True)(randn(3))
    assert len(calls) == 1 + CALLS and len(report.graphs) == 1
    assert report.ranking[0].seconds >= 2 * PAUSE and report.timing.outside_seconds >= PAUSE


@pytest.mark.parametrize("differentiates", [False, True])
def test_layers_are_folded_and_the_backward_pass_is_timed(differentiates):
    model = nn.Sequential(*(Block() for _ in range(3)))
    upstream = randn(32, 64, requires_grad=True)
    x = upstream.exp()

    def train(x):
        loss = model(x.detach()).sum()
        loss.backward()
        return loss

    report = explain(train if differentiates else model, timed=True)(x)
    assert all(cost.seconds > 0 for cost in report.ranking)
    for role in ("forward", "backward"):
        (up, *_) = [c for c in report.ranking if c.graph.role == role and "0-2.up" in c.module]
        assert up.module.removeprefix("model.") == "0-2.up" and len(up.steps) == 3
        assert up.line.text == "hidden = self.up(self.norm(x)).relu()"
    assert (model[0].up.weight.grad is not None) == differentiates and upstream.grad is None
    x.sum().backward()  # the graph behind the input is still there


def test_timed_programs_give_the_usual_results():
    def program(x, total):
        total += (x.mode(0).values.sin() + 1).sum()

    x, total, expected = randn(5, 7), torch.zeros(()), torch.zeros(())
    explain(program, "cpu", timed=True, options={"strict": True})(x, total)
    program(x, expected)
    torch.testing.assert_close(total, expected * (1 + CALLS))


def test_only_kernels_that_run_alone_can_be_timed():
    with pytest.raises(ValueError, match="only kernels that run"):
        explain(torch.sin, "cuda:90", timed=True)
    with pytest.raises(ValueError, match="'verify'"):
        explain(torch.sin, timed=True, options={"verify": True})


def test_paths_fold_by_their_numbers():
    assert pattern("layer1.10.fc2.0") == "layer1.*.fc2.*"
    assert merged_path(f"h.{n}.mlp.0" for n in (10, 0, 1, 2, 9, 5)) == "h.0-2,5,9-10.mlp.0"
