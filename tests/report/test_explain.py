import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter

import dynabackend
from dynabackend import explain
from dynabackend.graph.source_lines import SourceLine
from dynabackend.pipeline import Pipeline
from dynabackend.planning.decision import Choice
from tests.support import prefer

randn = torch.randn


def gaussian(x, y, bias=None):
    total = torch.exp(-((x[:, None] - y[None, :]) ** 2)).clamp(None, 0.9).sum(1)
    return total if bias is None else total + bias


def test_a_fused_outer_product():
    report = explain(gaussian, dynamic=True)(randn(300), randn(200))
    (kernel,), (graph,) = report.kernels, report.graphs
    assert kernel.ops == ["sub", "pow", "neg", "exp", "clamp", "sum"]
    assert "define i32 @kernel" in kernel.source
    assert (report.library_calls, report.fallbacks, report.temporary_bytes) == ([], [], 0)
    assert graph.bytes_moved == 4 * (300 + 200 + 300)
    assert graph.eager_bytes_moved == graph.bytes_moved + 4 * 10 * 300 * 200
    for expected in (
        "x: f32[s0]",
        "s0 = 300",
        "None arguments: bias",
        "None in ops: clamp(min)",
        f"test_explain.py:{gaussian.__code__.co_firstlineno + 1}  total = torch.exp(",
        "out0[i] = sum[j < n1](",
        "in1: f32[s1]",
        "because it is an output",
        "code generation",
    ):
        assert expected in str(report)


@pytest.mark.parametrize("target", ["cuda:90", "hip:gfx942"])
def test_cpu_inputs_stand_in_for_a_gpu(target):
    (kernel,) = explain(gaussian, target)(randn(30), randn(20)).kernels
    assert "@triton.jit" in kernel.source


def test_mistakes_are_reported_at_once():
    with pytest.raises(ValueError, match="Valid targets"):
        explain(gaussian, "tpu")
    with pytest.raises(ValueError, match="Valid options"):
        explain(gaussian, options={"fast": True})


def test_backward_is_included_and_leaves_no_gradient():
    x = randn(100, requires_grad=True)
    report = explain(lambda x: x.exp().sum())(x)
    assert [graph.role for graph in report.graphs] == ["forward", "backward"]
    assert x.grad is None
    saved = [b for b in report.kernels[0].buffers if b.reason == "it is saved for backward"]
    assert report.temporary_bytes == 400 * len(saved)


@pytest.mark.parametrize("route", ["ATen", "tiled kernel"])
def test_library_calls_and_temporaries(route, monkeypatch):
    prefer(monkeypatch, Choice.LIBRARY if route == "ATen" else Choice.GEMM)
    report = explain(lambda x, w, b: F.linear(x.sin(), w, b))(*randn(2, 200, 200), randn(200))
    assert [(c.op, c.route) for c in report.library_calls] == [("aten.addmm.default", route)]
    assert any("addmm" in kernel.ops for kernel in report.kernels) == (route != "ATen")
    panels = max(kernel.scratch_bytes for kernel in report.kernels)
    assert report.temporary_bytes == 4 * 200 * 200 + panels


def test_fallbacks_and_graph_breaks_come_with_advice():
    def program(x):
        if x.sum() > -1000:
            x = torch.mode(x + 1, 1).values
        return x * 2

    report = explain(program)(randn(4, 5))
    (fallback,), (graph_break,) = report.fallbacks, report.graph_breaks
    assert (fallback.op, fallback.reason) == ("aten.mode.default", "it has no lowering")
    assert graph_break.line.text == "if x.sum() > -1000:"
    assert "aten.mode.default reads it from memory" in str(report)
    assert str(report).count("to change:") == 2


def test_a_file_is_named_as_it_is_imported():
    assert str(SourceLine(nn.modules.linear.__file__, 7, "")) == os.path.join(
        "torch", "nn", "modules", "linear.py:7"
    )
    assert str(SourceLine("/nowhere/model.py", 7, "")) == "/nowhere/model.py:7"


def test_a_break_that_stops_all_compilation_is_shown():
    def program(x):
        for _ in range(2):
            x = x + 1
            torch._dynamo.graph_break()
        return x

    assert "graph_break" in explain(program)(randn(3)).graph_breaks[0].reason


def test_a_graph_that_fails_to_compile_is_a_fallback(monkeypatch):
    monkeypatch.setattr(Pipeline, "compile_module", None)
    with pytest.warns(dynabackend.FallbackWarning):
        report = explain(gaussian)(randn(3), randn(4))
    assert [fallback.op for fallback in report.fallbacks] == ["the whole graph"]


@pytest.mark.parametrize("is_compiled_first", [False, True])
def test_other_compilations_are_undisturbed(is_compiled_first):
    def program(x):
        return x.sin() + 1

    torch._dynamo.reset()
    counter = CompileCounter()
    compiled = torch.compile(program, backend=counter, fullgraph=True)
    if is_compiled_first:
        compiled(randn(5))
    with torch._dynamo.config.patch(recompile_limit=2):
        for function, size in ((program, 5), (program, 5), (compiled, 7)):
            (graph,) = explain(function)(randn(size)).graphs
            assert len(graph.kernels) == 1 and graph.inputs[0].type == f"f32[{size}]"
        compiled(randn(5))
        assert counter.frame_count == 1
        compiled(randn(6))  # only now does it see a second size
        assert counter.frame_count == 2


def test_equal_layers_are_shown_once():
    def text_of(depth):
        layers = (nn.Sequential(nn.Linear(200, 200), nn.LayerNorm(200)) for _ in range(depth))
        with torch.no_grad():
            return str(explain(torch.compile(nn.Sequential(*layers)))(randn(16, 200)))

    shallow, deep = text_of(3), text_of(12)
    assert len(deep.splitlines()) == len(shallow.splitlines())
    assert "11 times" in deep and "input: f32[16, 200], 48 parameters and buffers" in deep


def test_only_functional_ops_take_a_decomposition():
    with pytest.raises(TypeError, match="expected a torch"):
        dynabackend.register_decomposition(torch.sin)
    with pytest.raises(ValueError, match="mutate"):
        dynabackend.register_decomposition(torch.ops.aten.add_.Tensor)
