"""The backend as `torch.compile` sees it: its name, its options, and what it does when it fails."""

import dataclasses
import subprocess
import sys
import warnings

import pytest
import torch

from dynabackend import pipeline
from dynabackend.errors import CompileError, FallbackWarning
from dynabackend.ops.registry import LOWERINGS
from dynabackend.options import MODES, Options
from dynabackend.targets.target import Target
from tests.planning.plans import kernel_ops
from tests.support import assert_same, check, compare, compile_strict

FRESH_PROCESS = """
import sys, torch
assert "dynabackend" not in sys.modules
x = torch.randn(100)
compiled = torch.compile(lambda x: (x * 2).relu(), backend="dynabackend", options={"strict": True})
assert torch.equal(compiled(x), (x * 2).relu())
assert "dynabackend_codegen.cpu.jit" in sys.modules
for name in ("torch._inductor.lowering", "dynabackend.report", "dynabackend.standalone"):
    assert name not in sys.modules, name
"""


def test_the_name_works_with_no_import(tmp_path):
    subprocess.run([sys.executable, "-c", FRESH_PROCESS], check=True, cwd=tmp_path)


def by_name(**settings):
    torch._dynamo.reset()
    return torch.compile(lambda x: x * 2 + 1, backend="dynabackend", **settings)


def test_torchs_modes_are_accepted():
    from torch._inductor import list_mode_options

    x = torch.randn(9)
    for mode in list_mode_options():
        with warnings.catch_warnings(action="error", category=FallbackWarning):
            assert torch.equal(by_name(mode=mode)(x), x * 2 + 1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"options": {"stricct": True}}, ["stricct", *Options.__dataclass_fields__]),
        ({"options": {"triton.cudagraphs": True}}, ["triton.cudagraphs", "reassociate"]),
        ({"options": {"strict": "yes"}}, ["strict", "True or False"]),
        ({"options": {"target": "tpu"}}, ["tpu", "cuda:90"]),
        ({"mode": "fastest"}, ["fastest", *MODES]),
    ],
)
def test_a_wrong_setting_is_an_error_that_lists_the_right_ones(settings, words):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as raised:
        by_name(**settings)(torch.randn(3))
    assert [word for word in words if word not in str(raised.value)] == []


def test_custom_and_higher_order_ops_run_through_aten_between_kernels():
    @torch.library.custom_op("dynabackend_tests::reverse", mutates_args=())
    def reverse(x: torch.Tensor) -> torch.Tensor:
        return x.flip(0)

    reverse.register_fake(torch.empty_like)

    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [reverse(x * 2)]) + 1

    with warnings.catch_warnings(action="error", category=FallbackWarning):
        compiled = check(fn, torch.rand(9), fallbacks=2)
    compare(compiled, fn, -torch.rand(9))


def out_of_order(*args, **kwargs):
    raise ZeroDivisionError("out of order")


def break_region(monkeypatch):
    compile_kernel = Target.compile

    def compile_or_fail(target, launch):
        return (out_of_order if "tanh" in launch.ops else compile_kernel)(target, launch)

    monkeypatch.setattr(Target, "compile", compile_or_fail)


def break_lowering(monkeypatch):
    op = torch.ops.aten.tanh.default
    monkeypatch.setitem(LOWERINGS, op, dataclasses.replace(LOWERINGS[op], function=out_of_order))


def break_graph(monkeypatch):
    monkeypatch.setattr(pipeline, "form_regions", out_of_order)


def two_regions(u, v, state):
    return torch.outer(u, v).tanh().amax(1), state.mul_(2).relu()


def run_broken(size, dynamic=False):
    """Compiles `two_regions` and calls it twice. Returns it with its only warning."""
    compiled = compile_strict(two_regions, strict=False, dynamic=dynamic)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for n in (size, size + dynamic):
            compare(compiled, two_regions, torch.randn(n), torch.randn(n + 9), torch.randn(5))
    (message,) = [str(each.message) for each in caught if each.category is FallbackWarning]
    assert "ZeroDivisionError: out of order" in message and "strict" in message
    return compiled, message


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("sabotage", [break_region, break_lowering])
def test_a_failure_leaves_only_its_own_ops_to_aten(sabotage, dynamic, monkeypatch):
    sabotage(monkeypatch)
    compiled, message = run_broken(30, dynamic)
    assert "tanh" in message and "MiB" not in message
    assert any("tanh" in each and "out of order" in each for each in compiled.fallbacks)
    assert any("relu" in ops for ops in kernel_ops(compiled))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_failure_of_the_whole_graph_runs_it_through_aten(dynamic, monkeypatch):
    break_graph(monkeypatch)
    compiled, _ = run_broken(30, dynamic)
    assert not compiled.launches


@pytest.mark.parametrize("sabotage", [break_region, break_lowering, break_graph])
def test_the_warning_names_a_large_temporary(sabotage, monkeypatch):
    sabotage(monkeypatch)
    _, message = run_broken(2200)
    assert "18 MiB" in message and "2200, 2209" in message


@pytest.mark.parametrize("sabotage", [break_region, break_lowering, break_graph])
def test_strict_raises_instead(sabotage, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="out of order") as raised:
        compile_strict(two_regions)(torch.randn(30), torch.randn(31), torch.randn(5))
    assert isinstance(raised.value.inner_exception, CompileError | ZeroDivisionError)


def test_a_failure_in_backward_still_gives_the_gradient(monkeypatch):
    op = torch.ops.aten.tanh_backward.default
    monkeypatch.setitem(LOWERINGS, op, dataclasses.replace(LOWERINGS[op], function=out_of_order))
    x = torch.randn(20, requires_grad=True)
    with pytest.warns(FallbackWarning, match="tanh_backward"):
        check(lambda x: (x * 2).tanh(), x, strict=False, fallbacks=1)


def test_a_graph_break_makes_two_compiled_graphs():
    def fn(x):
        y = (x * 2).relu()
        torch._dynamo.graph_break()
        return y.softmax(0)

    compiled, x = compile_strict(fn, fullgraph=False), torch.randn(20)
    assert_same(compiled(x), fn(x))
    assert (compiled.dynamo_graphs, len(compiled.launches)) == (2, 2)
