"""A restart traces and plans nothing, and never runs a program that was made for another call."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.utils.checkpoint import checkpoint

import dynabackend
from dynabackend.caching import keys
from dynabackend.ops.registry import DECOMPOSITIONS
from dynabackend.runtime.frozen_values import FrozenValues
from dynabackend.torch_api import aot
from tests.recurrence.programs import looped
from tests.support import assert_same, compare

TABLE = [0.5, -1.0, float("inf"), 2.0]


def leaf(*shape):
    return randn(*shape, requires_grad=True)


def plain(x):
    return (x * 2).tanh() + 1


def updating(x, y):
    x.mul_(2)
    return x[1:], y.sin() + x


def printing(x):
    torch.ops.aten._print("effect")  # it passes a token through the graph
    return x.sin() * 2


PROGRAMS = {
    "inference": (lambda x: (x * torch.tensor(TABLE)).tanh().cumprod(0), lambda: [randn(3, 4)]),
    "training": (lambda x, w: ((x @ w).tanh(), x.sin().t()), lambda: [leaf(3, 4), leaf(4, 5)]),
    "updates and views": (updating, lambda: [randn(3, 4), randn(3, 4)]),
    "effects": (printing, lambda: [leaf(3, 3)]),
    "data-dependent sizes": (lambda x: x[x > 0].square().sum(), lambda: [leaf(9)]),
    "subgraphs": (
        lambda x: torch.cond(x.sum() > 0, plain, torch.cos, (x,)) * 2,
        lambda: [randn(4)],
    ),
    "a loop over time": (
        lambda x: looped(lambda h, x: ((h * x).tanh(),) * 2, x[0], x)[1],
        lambda: [leaf(40, 8)],
    ),
    "random checkpoint": (
        lambda x: checkpoint(lambda x: F.dropout(x.sin()).tanh(), x, use_reentrant=False),
        lambda: [leaf(8)],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_restart_only_loads(name, work, capfd):
    fn, make = PROGRAMS[name]
    compare(work.compile(fn), fn, *make())
    assert work.traces == 1 and work.builds
    compare(work.compile(fn), fn, *make())
    assert work.only_loaded
    assert capfd.readouterr().out.count("effect") == 4 * (fn is printing)


def test_a_restart_keeps_second_derivatives_and_overlap_checks(work):
    def curvature(fn, x):
        (slope,) = torch.autograd.grad(fn(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    def shift(x, y):
        return x.add_(1) * y

    work.compile(plain)(leaf(5))  # its backward pass is not used, and so not compiled
    assert work.builds == 1
    x, compiled = leaf(5), work.compile(plain)
    compiled(x)
    assert work.only_loaded
    assert_same(curvature(compiled, x), curvature(plain, x))

    for _ in range(2):
        compiled = work.compile(shift)
        compiled(randn(5), randn(5))
    assert work.only_loaded
    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_same(compiled(ours[:5], ours[1:]), shift(theirs[:5], theirs[1:]))


def test_a_restart_keeps_the_backward_pass_without_unused_outputs(work):
    x = torch.zeros(3, requires_grad=True)
    for _ in range(2):
        used, _ = work.compile(lambda x: (x.sin(), x.sqrt()))(x)
        assert_same(torch.autograd.grad(used.sum(), x), torch.ones(3))
    assert work.only_loaded


def test_variants_are_cached_and_new_ones_need_no_tracing(work):
    fn = lambda x, scale: F.layer_norm(x * scale, x.shape[1:], eps=scale).flatten()[1:]
    for _ in range(2):
        compiled = work.compile(fn, dynamic=True)
        for shape in [(5, 3), (6, 4)]:
            compare(compiled, fn, randn(shape), 0.5)
    assert work.only_loaded and len(work.loaded) == 2
    compare(work.compile(fn, dynamic=True), fn, randn(7, 30), 0.5)
    assert (work.traces, work.builds) == (0, 1)


def test_guards_that_tracing_added_are_added_again(work):
    fn = lambda x, y: x[1:].sum(0) * y  # only the gradient asks whether the slice has one row

    def graphs_needed(*lengths):
        compiled = work.compile(fn, dynamic=True)
        for rows in lengths:
            compare(compiled, fn, leaf(rows, 3), leaf(3))
        return len(torch._dynamo.eval_frame._debug_get_cache_entry_list(fn))

    assert graphs_needed(8, 9) == 1
    assert graphs_needed(8, 9) == 1 and work.only_loaded
    assert graphs_needed(8, 2) == 2 and work.traces == 1


def test_the_profiler_sees_the_kernels_of_a_cached_program(work):
    for _ in range(2):
        (compiled := work.compile(plain))(randn(4))
    assert work.only_loaded
    with torch.profiler.profile() as profile:
        compare(compiled, plain, randn(4))
    assert "dynabackend::mul_tanh_add" in {event.name for event in profile.events()}


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_what_changes_the_result_changes_the_key(work):
    def make(factor):
        return lambda x: (x @ x.t() * factor + torch.ones(3) / 3, x + 1)

    x, usual = randn(3, 3), contextlib.nullcontext
    for factor, operand, mode in [
        (0.0, x, usual),
        (-0.0, x, usual),
        (0.0, x.t(), usual),
        (0.0, x.clone().requires_grad_(), usual),
        (0.0, x, lambda: default_dtype(torch.float64)),
        (0.0, x, lambda: torch.autocast("cpu")),
    ]:
        with mode():
            compare(work.compile(make(factor)), make(factor), operand)
        assert work.traces == 1 and not work.loaded


def test_other_source_options_and_hardware_get_their_own_programs(work, monkeypatch):
    def is_built(**options):
        compare(work.compile(plain, **options), plain, randn(4))
        return work.builds == 1

    assert is_built() and not is_built()
    assert is_built(reassociate=True)
    with torch.compiler.config.patch(force_disable_caches=True):
        assert is_built()
    monkeypatch.setattr(keys, "SOFTWARE", "a later release")
    assert is_built() and work.traces == 1
    monkeypatch.setattr("dynabackend.targets.cpu.COMPILER", "another LLVM")
    assert is_built() and work.traces == 0


def test_the_users_own_code_is_traced_again(work):
    factor = 2

    @torch.library.custom_op("warm_start::scale", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * factor

    scale.register_fake(torch.empty_like)
    scale.register_autograd(lambda _, gradient: gradient * factor)
    opaque = torch.compiler.allow_in_graph(lambda x: x * factor)
    for fn in (lambda x: scale(x).sin(), lambda x: opaque(x).sin()):
        for factor in (2, 3, 2):  # noqa: B007
            compare(work.compile(fn), fn, leaf(4))
        assert (work.traces, work.builds) == (1, 0)

    fn = lambda x: scale(x).sin()  # without gradients, tracing does not look inside the op
    for factor in (2, 3):  # noqa: B007
        compare(work.compile(fn), fn, randn(4))
    assert work.only_loaded
    try:
        dynabackend.register_decomposition(scale)(lambda x: x * 5)
        assert_same(work.compile(fn)(x := randn(4)), (x * 5).sin())
    finally:
        del DECOMPOSITIONS[torch.ops.warm_start.scale.default]


def test_a_damaged_entry_costs_a_recompile(work, empty_caches):
    folder = empty_caches()
    work.compile(plain)(randn(4))
    for path in folder.rglob("*.entry"):
        path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    compare(work.compile(plain), plain, randn(4))
    assert (work.traces, work.builds) == (1, 1)
    compare(work.compile(plain), plain, randn(4))
    assert work.only_loaded


def test_compile_graph_loads_its_programs(work):
    module = torch.fx.symbolic_trace(plain)
    for _ in range(2):
        work.restart()
        compare(dynabackend.compile_graph(module, {"strict": True}), plain, randn(4))
    assert "run_batch" in work.loaded[0].text and not work.builds


def test_a_float_that_must_be_a_constant_is_found_without_tracing(work, monkeypatch):
    traced = []
    monkeypatch.setattr(
        aot,
        "aot_autograd",
        lambda real=aot.aot_autograd, **given: traced.append(1) or real(**given),
    )
    fn = lambda x, eps, scale: F.layer_norm(x, [4], eps=eps) * scale
    compiled = work.compile(fn, dynamic=True)
    for scale in (0.5, 0.7):
        compare(compiled, fn, randn(3, 4), 1e-3, scale)
    assert work.traces == 2 and len(traced) == 1


def test_frozen_values_come_from_the_parameters_of_this_process(work):
    for _ in range(2):
        model = torch.nn.BatchNorm1d(4).eval()
        model.running_var.uniform_(1, 2)
        with torch.no_grad():
            compare(work.compile(model, freeze=True), model, randn(30, 4))
    assert work.only_loaded
    assert any(isinstance(x, FrozenValues) for x in work.loaded[0].namespace.values())
