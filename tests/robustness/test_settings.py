"""Torch's own settings and modes are honoured."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch._subclasses import FakeTensor, FakeTensorMode

from dynabackend.errors import FallbackWarning
from dynabackend.options import Options
from dynabackend.pipeline import Pipeline
from dynabackend.runtime import variants
from dynabackend_codegen.cache import DiskCache
from tests.support import check, compare, compile_strict


def test_force_disable_caches_writes_no_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("DYNABACKEND_CACHE_DIR", str(tmp_path))
    with torch.compiler.config.patch(force_disable_caches=True):
        check(lambda x: (x * 0.3712).sinh(), randn(101))
    assert DiskCache().usage().entries == 0
    check(lambda x: (x * 0.3713).sinh(), randn(101))
    assert DiskCache().usage().entries


def test_the_stances_apply_to_variants():
    fn = lambda x: x.sin().sum(-1)
    compiled = check(fn, randn(50, 3), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(compiled, fn, randn(60, 3))
        with pytest.raises(RuntimeError, match="fail_on_recompile"):
            compiled(randn(50, 5))
    with torch.compiler.set_stance("eager_on_recompile"):
        compare(compiled, fn, randn(50, 5))
    assert len(compiled.compilations) == 1
    compare(compiled, fn, randn(50, 5))
    assert len(compiled.compilations) == 2


def test_a_size_that_keeps_changing_is_no_longer_pinned(monkeypatch):
    monkeypatch.setattr(variants, "PINNING_VARIANTS", 2)
    fn = lambda x, w: F.conv2d(x, w).relu()
    compiled = compile_strict(fn, dynamic=True)
    for outputs in range(20, 28):
        compare(compiled, fn, randn(2, 5, 7, 7), randn(outputs, 5, 3, 3), rtol=1e-4, atol=1e-4)
    assert len(compiled.compilations) <= 3 and compiled.compilations[-1].plan.launches


def test_a_valid_call_works_past_the_last_variant(monkeypatch):
    monkeypatch.setattr(variants, "MOST_VARIANTS", 1)
    fn = lambda x: x.sin().sum(-1)
    compiled = check(fn, randn(50, 3), dynamic=True)
    with pytest.warns(FallbackWarning, match="more than 1 variants"):
        compare(compiled, fn, randn(50, 5))


@pytest.mark.parametrize("fn", [lambda x: x.sin() + 1, lambda x: torch.ones(1000) * 2])
def test_fake_tensors_reach_no_kernel(fn):
    compiled = compile_strict(fn)
    for _ in range(2):
        with FakeTensorMode():
            x = randn(1000, requires_grad=True)
            y = compiled(x)
            assert isinstance(y, FakeTensor) and y.shape == (1000,)
            if y.requires_grad:
                y.sum().backward()
                assert isinstance(x.grad, FakeTensor)
        compare(compiled, fn, randn(1000))
    assert compiled.launches


@pytest.mark.parametrize("target", [None, "cpu", "reference"])
def test_meta_tensors_reach_no_kernel(target):
    compiled = compile_strict(lambda x: (x.sin() + 1).sum(0), target=target)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        y = compiled(torch.empty(7, 1000, device="meta"))
    assert y.is_meta and y.shape == (1000,) and compiled.compilations and not compiled.launches


def test_no_work_moves_across_a_stream_op():
    graph = torch.fx.Graph()
    record = torch.ops.streams.record_event.default
    x = graph.placeholder("x")
    graph.call_function(record, (0, 1))
    y = graph.call_function(torch.ops.aten.sin.default, (x,))
    graph.call_function(record, (2, 1))
    graph.output((graph.call_function(torch.ops.aten.cos.default, (y,)), y))
    seen = []
    module = torch.fx.GraphModule({}, graph)
    Pipeline(Options(strict=True), seen.append).compile_aten_graph(module, [randn(9)])
    steps = [getattr(step, "ops", "record") for step in seen[0].plan.steps]
    assert steps == ["record", ["sin"], "record", ["cos"]]
