"""Tracing repeated calls once gives the graph that tracing all of them gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from dynabackend.capture import tracing
from dynabackend.capture.repeats import outline
from dynabackend.importing.signature import expression
from dynabackend.pipeline import Pipeline
from tests.support import compare, compile_strict


def formulas(module, numbers):
    """Number the outputs and the effects of a graph, such that equal formulas get equal numbers."""
    found, effects = {}, []
    for place, node in enumerate(module.graph.nodes):
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            found[node] = expression(value)
            continue
        args = torch.fx.map_arg((node.args, node.kwargs), found.get)
        target = place if node.op == "placeholder" else node.target
        found[node] = f"#{numbers.setdefault(repr((target, args)), len(numbers))}"
        effects += [found[node]] * (node.op != "placeholder" and node.is_impure())
    return effects


@pytest.fixture
def outlined(monkeypatch):
    """Outlines even a small graph, compares with its whole trace, and lists the outlines used."""
    for name in ("RUN_COST", "SAMPLE_COST", "STRETCH_COST"):
        monkeypatch.setattr(outline, name, 0)
    filled = []

    def fill_in(self, traced, real=outline.Outline.fill_in):
        real(self, traced)
        filled.append(self)

    def trace(self, module, examples, real=Pipeline.trace):
        with monkeypatch.context() as whole:
            whole.setattr(tracing, "outline_of", lambda _: None)
            expected = real(self, module, examples)
        actual, numbers = real(self, module, examples), {}
        assert actual.calling == expected.calling
        for role, graph in expected.graphs.items():
            assert formulas(actual.graphs[role].module, numbers) == formulas(graph.module, numbers)
        return actual

    monkeypatch.setattr(outline.Outline, "fill_in", fill_in)
    monkeypatch.setattr(Pipeline, "trace", trace)
    return filled


def steps(x, w):
    for _ in range(3):
        low, high = (x @ w).chunk(2, -1)
        x = torch.cat([high.max(0, keepdim=True).values + low, high * 1], -1)
        x = x.reshape(x.size(0) * 2, -1).softmax(-1).view_as(x) * 1.0
    return x, low


def updates(x, w):
    views = [torch.zeros(4).add_(w[0])]
    for _ in range(2):
        y = (x @ w).tanh_().mul_(x)  # nothing can see these
        x[0].neg_()
        views.append(y.t()[1:])
        y.add_(1)  # the view above sees it
        F.relu(y[0], True)  # only its sample shows that this mutates
        x[1:].mul_(y[:-1].sin())
    return x.t(), views


def modes(x, w):
    for _ in range(2):
        x = F.dropout((x @ w).sin())
        with torch.autocast("cpu"):
            x = (x @ w).float()
        x = F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]
        x = x * x.sum().gt(0) + torch.ones(x.shape)
    return x


@pytest.mark.parametrize(("fn", "dynamic"), [(steps, True), (updates, False), (modes, False)])
def test_programs(fn, dynamic, outlined):
    compiled = compile_strict(fn, dynamic=dynamic)
    for rows in (3, 5)[: 1 + dynamic]:
        compare(compiled, fn, randn(rows, 4), randn(4, 4))
    assert compiled.launches and len(outlined) == 1


def test_layers_are_sampled_once_and_keep_their_own_source(monkeypatch):
    sampled = []

    def trace_samples(calls, real=outline.trace_samples):
        sampled.append((len(calls), len(samples := real(calls))))
        return samples

    monkeypatch.setattr(outline, "trace_samples", trace_samples)
    model = nn.Sequential(*(each for _ in range(12) for each in (nn.Linear(4, 4), nn.Tanh())))
    compiled = compile_strict(model)
    with torch.no_grad():
        compare(compiled, model, randn(3, 4))
    assert sampled == [(24, 2)] and compiled.launches
    nodes = compiled.compilations[0].plan.graph.nodes
    assert len({node.modules for node in nodes}) == 24


@pytest.mark.parametrize(
    "alias",
    [
        lambda x: (2 * x).set_(x),
        lambda x: torch.ops.aten._unsafe_view(x, [8]),
        lambda x: torch.ops.aten.lift_fresh(x),
    ],
)
def test_an_alias_after_repeated_blocks_sees_an_update(alias):
    def fn(x):
        for _ in range(20):
            x = x.sin() + 1
        y = alias(x)
        x.add_(1)
        return y + x

    compiled = compile_strict(fn)
    compare(compiled, fn, randn(8))
    assert compiled.launches
