"""Each piece of advice is given for a program, and following it makes the problem go."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch._higher_order_ops import scan
from torch.utils.checkpoint import checkpoint

import dynabackend
from dynabackend import explain
from dynabackend.ops.registry import DECOMPOSITIONS, LOWERINGS, Lowering
from dynabackend.report.advice import Advice
from tests.support import assert_same, twin
from tests.tuning.clock import MODE, clock

pytestmark = pytest.mark.usefixtures("fixed_machine")

N = 1024
aten = torch.ops.aten
CASES = {}


def follows(advice):
    return lambda case: CASES.setdefault(advice, case)


@pytest.mark.parametrize("advice", Advice, ids=lambda advice: advice.name)
def test_advice(advice):
    assert advice in CASES, "write a case that is given this advice, and then follows it"
    given = []

    def report(fn, *args, **settings):
        found = explain(fn, **settings)(*map(twin, args))
        buffers = [buffer for kernel in found.kernels for buffer in kernel.buffers if buffer.advice]
        causes = [cause for matrix in found.matrices for cause in matrix.causes]
        items = (*found.fallbacks, *found.graph_breaks, *causes, *buffers)
        assert all(type(item.advice) is Advice for item in items)
        given.append({item.advice for item in items})
        return found

    CASES[advice](report)
    assert advice in given[0]
    assert advice.startswith("nothing") or advice is Advice.REPORT or advice not in given[-1]


def is_clean(report):
    return report.kernels and not (report.fallbacks or report.graph_breaks or report.matrices)


def rewriting(advice, program, changed, inputs, **settings):
    """Add a case in which the user changes the code, and gets the same results."""

    def case(report):
        args = inputs()
        report(program, *args, **settings)
        assert is_clean(report(changed, *args, **settings))
        assert_same(changed(*map(twin, args)), program(*map(twin, args)), strides=False)

    follows(advice)(case)


def small():
    return [randn(8, 4)]


# Ops that are left to ATen.


@torch.library.custom_op("advice::soft_clip", mutates_args=())
def soft_clip(x: torch.Tensor, limit: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy() / limit).tanh() * limit


soft_clip.register_fake(lambda x, limit: torch.empty_like(x))


@torch.library.custom_op("advice::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x.mul_(2)


@follows(Advice.DECOMPOSE)
def _(report):
    fn, x = lambda x: torch.special.hermite_polynomial_he(soft_clip(x + 1, 2.0), 2).sum(), randn(50)
    assert [x.advice for x in report(fn, x).fallbacks] == [Advice.DECOMPOSE] * 2
    with mock.patch.dict(DECOMPOSITIONS):
        dynabackend.register_decomposition(soft_clip)(lambda x, n: torch.tanh(x / n) * n)
        dynabackend.register_decomposition(aten.special_hermite_polynomial_he)(
            lambda x, n: x * x - 1 if n == 2 else NotImplemented
        )
        assert len((after := report(fn, x)).kernels) == 1 and is_clean(after)
        assert_same(torch.compile(fn, backend="dynabackend", options={"strict": True})(x), fn(x))


@follows(Advice.OUT_OF_PLACE)
def _(report):
    before = report(lambda x: (y := x.sin(), double(x), x + y)[2], randn(5))
    assert before.fallbacks[0].op == "advice.double.default"
    assert {fallback.advice for fallback in before.fallbacks} == {Advice.OUT_OF_PLACE}
    assert is_clean(report(lambda x: x.sin() + x.mul_(2), randn(5)))


rewriting(
    Advice.FIXED_SHAPE,
    lambda x, y: (d := gaps(x, y))[d < 0.1].sum(),
    lambda x, y: torch.where((d := gaps(x, y)) < 0.1, d, 0).sum(),
    lambda: randn(2, N),
    fullgraph=True,
)
rewriting(
    Advice.FIXED_BINS,
    lambda x: x.unique(return_counts=True)[1].square().sum(),
    lambda x: x.bincount(minlength=5).square().sum(),
    lambda: [torch.randint(5, (30,))],
    fullgraph=True,
)
rewriting(
    Advice.PASS_INDEX,
    lambda x, counts, _: x.repeat_interleave(counts).sin(),
    lambda x, _, index: x[index].sin(),
    lambda: (
        randn(3),
        counts := torch.tensor([2, 1, 3]),
        torch.arange(3).repeat_interleave(counts),
    ),
    fullgraph=True,
)
rewriting(
    Advice.WHERE,
    lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + 1,
    lambda x: torch.where(x.sum() > 0, x.sin(), x.cos()) + 1,
    small,
)


def newton(root, x):
    return (root + x / root) / 2


def until_close(x):
    is_far = lambda root: (root * root - x).abs().amax() > 1e-9
    return torch.while_loop(is_far, lambda root: (newton(root, x),), (x + 1,))[0]


def six_times(x):
    root = x + 1
    for _ in range(6):
        root = newton(root, x)
    return root


rewriting(Advice.FIXED_TRIPS, until_close, six_times, lambda: [torch.rand(4).double() + 1])


def running(output):
    step = lambda total, x: (total + x, output(total * x))
    return lambda x: scan(step, torch.zeros(4), x)[1]


@follows(Advice.FUSING_STEP)
def _(report):
    program, inner, x = running(torch.special.airy_ai), running(torch.clone), randn(8, 4)
    changed = lambda x: torch.special.airy_ai(inner(x))
    assert "scan" in report(program, x).fallbacks[0].op
    assert [x.op for x in report(changed, x).fallbacks] == ["aten.special_airy_ai.default"]
    assert_same(changed(x), program(x))


rewriting(
    Advice.PLAIN_VIEW, lambda x: x[1:].as_strided((3,), (4,), 0) + 1, lambda x: x[:3, 0] + 1, small
)


@follows(Advice.CONVERT_FIRST)
def _(report):
    fn, x = lambda x: x.float() + 1, randn(8).to(torch.float8_e4m3fn)
    report(fn, x)
    assert is_clean(report(fn, x.bfloat16()))


@follows(Advice.MOVE_OUTSIDE)
def _(report):
    report(lambda x: (x + 1).to("meta"), randn(8))
    assert is_clean(report(lambda x: x + 1, randn(8)))


@follows(Advice.NO_EFFECT)
def _(report):
    noisy = lambda x: (aten._print("here"), torch._assert_async(x.sum() < 99), x + 1)
    assert [x.advice for x in report(noisy, randn(8)).fallbacks] == [Advice.NO_EFFECT] * 2
    assert is_clean(report(lambda x: x + 1, randn(8)))


@follows(Advice.EVAL)
def _(report):
    model = nn.Sequential(nn.Tanh(), nn.Dropout())
    report(model, randn(8))
    assert is_clean(report(model.eval(), randn(8)))


@follows(Advice.UNORDERED)
def _(report):
    fn, args = lambda x, i: x.index_copy(0, i, x.sin()), (randn(8), torch.arange(8))
    torch.use_deterministic_algorithms(True)
    try:
        report(fn, *args, target="cuda:90")
    finally:
        torch.use_deterministic_algorithms(False)
    assert is_clean(report(fn, *args, target="cuda:90"))


@follows(Advice.DISABLE)
def _(report):
    update = lambda x: x.unfold(0, 2, 5).mul_(3)
    apart = torch.compiler.disable(update)
    with pytest.warns(dynabackend.FallbackWarning):
        assert not report(lambda x: update(x).sin(), randn(12)).kernels
    after = report(lambda x: apart(x).sin(), randn(12))
    assert after.kernels and not after.fallbacks


@follows(Advice.REPORT)
def _(report):
    with mock.patch.dict(LOWERINGS, {aten.sin.default: Lowering(lambda x: 1 / 0, False)}):
        with pytest.warns(dynabackend.FallbackWarning):
            report(lambda x: x.sin() + 1, randn(8))
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            report(lambda x: x.sin() + 1, randn(8), options={"strict": True})


@follows(Advice.EAGERS_NUMBERS)
def _(report):
    fn, found = lambda x: x + torch.rand(8), []
    report(fn, x := randn(8))
    for run in (torch.compile(fn, backend="dynabackend"), fn):
        torch.manual_seed(0)
        found.append(run(x))
    assert_same(*found, exact=True)


@follows(Advice.LIBRARY)
def _(report):
    fn = lambda x: torch.linalg.svdvals(torch.fft.rfft(x).abs())
    assert [x.advice for x in report(fn, randn(20, 20)).fallbacks] == [Advice.LIBRARY] * 2


@follows(Advice.QUICKER)
def _(report):
    with clock(library=0.01, ATen=0.01):
        found = report(lambda x: (x + 1).exp().sum(1), randn(40, 500), **MODE)
    assert "max-autotune" in found.fallbacks[0].reason and found.trials


# Values that are stored.


def gaps(x, y):
    return (x[:, None] - y).abs()


def mean_gap(x, y):
    return gaps(x, y).mean(1)


def vectors():
    return randn(2, N)


@follows(Advice.NO_GRAD)
def _(report):
    fn, x = lambda x: x.sum(1).exp().sum(), randn(8, 99, requires_grad=True)
    report(fn, x)
    with torch.no_grad():
        assert is_clean(report(fn, x))


@follows(Advice.NO_BUDGET)
def _(report):
    kernel = lambda x, y: (1 + torch.cdist(x, y)).lgamma().lgamma().sin().exp()
    for fn, trains in (
        (lambda x, y: kernel(x, y).sum(), True),
        (lambda x, y: (k := kernel(x, y)).T @ (1 / k.sum(1)), False),
    ):
        args = randn(N, 24, requires_grad=trains), randn(N, 24)
        assert {matrix.advice for matrix in report(fn, *args).matrices} == {Advice.NO_BUDGET}
        after = report(fn, *args, options={"memory_budget": 0})
        assert is_clean(after) and after.temporary_bytes < N * N


@follows(Advice.FREEZE)
def _(report):
    class Normalised(nn.Linear):
        def forward(self, x):
            return x @ self.weight.softmax(0)

    layer, x = Normalised(N, N).requires_grad_(False), randn(64, N)
    report(layer, x)
    assert is_clean(report(layer, x, options={"freeze": True}))


@follows(Advice.REDUCE_INSIDE)
def _(report):
    report(gaps, *vectors())
    assert is_clean(report(mean_gap, *vectors()))


@follows(Advice.ONE_SIDE)
def _(report):
    def broken(make, finish):
        def program(x, y):
            made = make(x, y)
            torch._dynamo.graph_break()
            return finish(made)

        return report(program, *vectors())

    (matrix,) = broken(gaps, lambda d: d.mean(1)).matrices
    assert "after the graph break at" in matrix.reason and "test_advice.py:" in matrix.reason
    assert not broken(mean_gap, torch.clone).matrices


@follows(Advice.REDUCE_IN_CALLEE)
def _(report):
    def looping(make, finish):
        def program(x, y):
            for _ in range(2):
                torch._dynamo.graph_break()
                x = finish(make(x, y))
            return x

        return report(program, *vectors())

    assert "gaps returns it to" in looping(gaps, partial(torch.mean, dim=1)).matrices[0].reason
    assert not looping(mean_gap, torch.clone).matrices


@follows(Advice.IN_CHUNKS)
def _(report):
    def program(x, y):
        return (x.view(-1, 1).expand(-1, 32).sin() @ y.expand(32, -1).cos()).exp().mode(1).values

    x, y = vectors()
    assert all(matrix.reason.startswith("mode at") for matrix in report(program, x, y).matrices)
    assert not report(program, x[:64], y).matrices


def pieces(x, y):
    return [gaps(x, part) + n for n, part in enumerate(y.chunk(8))]


def without_diagonal(x, y):
    d, places = gaps(x, y), torch.arange(N).flip(0)
    d[places, places] = 9
    return d.amin(1)


rewriting(
    Advice.REDUCE_PIECES,
    lambda x, y: torch.cat(pieces(x, y), 1).amax(1),
    lambda x, y: torch.stack([piece.amax(1) for piece in pieces(x, y)]).amax(0),
    vectors,
)
rewriting(
    Advice.SET_BY_MASK,
    without_diagonal,
    lambda x, y: torch.where(torch.arange(N)[:, None] == torch.arange(N), 9, gaps(x, y)).amin(1),
    vectors,
)


@follows(Advice.CHECKPOINT)
def _(report):
    block = lambda x, w: F.linear(x, w).sin().sum()
    args = randn(2048, 256, requires_grad=True), randn(256, 256)
    report(block, *args)
    after = report(lambda *args: checkpoint(block, *args, use_reentrant=False), *args)
    assert not any("saved for backward" in matrix.reason for matrix in after.matrices)


@follows(Advice.PROPORTIONAL)
def _(report):
    layers = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
    with torch.no_grad():
        matrices = report(layers, x := randn(2048, 256)).matrices
    assert not any(matrix.is_avoidable or matrix.bytes > 2 * x.nbytes for matrix in matrices)


# Graph breaks.

rewriting(
    Advice.BRANCH_ON_TENSORS,
    lambda x: x.sin() if x.sum() > 0 else x.cos(),
    lambda x: torch.where(x.sum() > 0, x.sin(), x.cos()),
    small,
)
rewriting(Advice.MOVE_LINE, lambda x: (print(x), x + 1)[1], lambda x: x + 1, small)


@follows(Advice.FULLGRAPH)
def _(report):
    fn = lambda x: (x * x.sum().item()).nonzero() + 1
    assert [x.advice for x in report(fn, randn(8)).graph_breaks] == [Advice.FULLGRAPH] * 2
    assert not report(fn, randn(8), fullgraph=True).graph_breaks


@follows(Advice.RAISE_LIMIT)
def _(report):
    step = lambda x, name: x + len(name)

    def program(x):
        for name in ("a", "bb", "ccc"):
            torch._dynamo.graph_break()
            x = step(x, name)
        return x

    for limit in (2, 3):
        with torch._dynamo.config.patch(recompile_limit=limit):
            assert len(report(program, randn(3)).kernels) == limit
