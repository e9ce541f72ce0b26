"""With the `background` option, no call waits for a variant."""

import threading

import pytest
import torch
from torch import randn
from torch.fx.experimental.proxy_tensor import make_fx

from dynabackend.errors import CompileError
from dynabackend.options import Options
from dynabackend.pipeline import Pipeline
from dynabackend.runtime import fallback
from tests.support import compare, compile_strict


def builders():
    return [thread for thread in threading.enumerate() if thread.name == "dynabackend-compile"]


@pytest.fixture
def finish(monkeypatch):
    """Holds up every build on another thread, and gives the function that lets those end."""
    gate = threading.Event()

    def build(*args, real=Pipeline.build):
        assert threading.current_thread() is threading.main_thread() or gate.wait(60)
        return real(*args)

    def finish():
        gate.set()
        for thread in builders():
            thread.join()
        gate.clear()

    monkeypatch.setattr(Pipeline, "build", build)
    yield finish
    finish()


def test_a_general_variant_serves_until_a_better_one_is_built(finish, monkeypatch):
    monkeypatch.setattr(fallback, "through_aten", None)
    fn = lambda x, y: (x[:, None] - y).square().sum(-1).neg().exp().sum(1)
    compiled = compile_strict(fn, dynamic=True, background=True)
    for rows, features in [(9, 3), (2000, 5), (40, 30)]:
        compare(compiled, fn, randn(rows, features), randn(7, features))
    assert len(compiled.compilations) == len(builders()) == 1
    finish()
    general, better = compiled.launches
    assert len(better.sizes) < len(general.sizes)  # the three features are a constant
    compare(compiled, fn, randn(10, 3), randn(7, 3))
    assert not builders()


@pytest.mark.parametrize(("budget", "variants"), [(1 << 20, 1), (9, 2)])
def test_aten_serves_what_the_general_variant_cannot_if_it_fits(budget, variants, finish):
    fn = lambda x: (torch.ops.aten.slice(x, 0, 0, 20).sin(),)
    module, seen = make_fx(fn, tracing_mode="symbolic")(randn(50)), []
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    options = Options(strict=True, background=True, memory_budget=budget)
    run = Pipeline(options, seen.append).compile_aten_graph(module, examples)
    compare(lambda x: run([x]), fn, randn(10))  # the general variant takes 20 elements for granted
    assert len(seen) == variants and seen[0].plan.launches


def test_a_failure_is_raised_by_a_later_call_under_strict(finish, monkeypatch):
    def fail(*args):
        raise CompileError("on purpose")

    compiled = compile_strict(lambda x: x.sin(), dynamic=True, background=True)
    compiled(randn(9))
    monkeypatch.setattr(Pipeline, "compile_module", fail)
    finish()
    with pytest.raises(CompileError, match="on purpose"):
        compiled(randn(9))
