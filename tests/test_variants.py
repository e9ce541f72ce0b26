"""Symbolic sizes, and sizes that depend on data."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.debugging import aot_eager
from torch._guards import TracingContext

from dynabackend.backend import backend
from dynabackend.runtime.variants import SPECIALISED_VARIANTS
from tests.planning.plans import kernel_ops
from tests.support import check, compare, compile_strict

# Short and long, below and above a vector, the threshold for threads and the size of a tile.
SIZES = [(11, 14), (6, 7), (64, 32), (5, 300), (257, 6), (8, 7), (33, 33), (190, 270)]


def slices(x, y):
    return x[1:] - x[:-1], x[:, 2:-1] * y[2:-1], x[::2, ::3] + 1, x[-1] * y, x.flip(0).roll(1, 1)


def pieces(x, y):
    low, high = torch.cat([x, x * y], 1).chunk(2, 1)
    return low * high, torch.cat([x, y[None]]) + 1, torch.stack([x, -x], -1), F.pad(x, (1, 2))


def reshapes(x, y):
    doubled = x.repeat(2, 1).view(2, *x.shape)
    return (x * y).flatten() + 1, x.t().flatten() * 2, (doubled * y).flatten(0, 1).amax(0)


def rows(x, y):
    return (x * y).softmax(-1), x.log_softmax(0), F.layer_norm(x, y.shape, y), x.var(0), x.argmax()


def sizes_as_values(x, y):
    rows, columns = x.shape
    return x / columns**0.5 + torch.arange(rows)[:, None], y * (rows // 2), x.tril(rows - columns)


def pairs(x, y):
    cost = (x[:, None, 0] - y).square()
    return cost.neg().exp() @ y.abs(), cost.amin(0), cost.neg().logsumexp(1), torch.outer(y, x[0])


PROGRAMS = [slices, pieces, reshapes, rows, sizes_as_values, pairs]


def operands(rows, columns):
    return torch.randn(rows, columns), torch.randn(columns)


@pytest.mark.parametrize("fn", PROGRAMS)
def test_one_dynamo_compile_serves_every_size(fn):
    compiled = compile_strict(fn, dynamic=True)
    for size in SIZES:
        compare(compiled, fn, *operands(*size))
    assert compiled.dynamo_graphs == 1
    assert compiled.launches and not compiled.fallbacks
    assert len(compiled.compilations) < len(SIZES)


def guards_after(compiler, fn, *args):
    """The conditions on sizes under which Dynamo will reuse the graph."""
    guards = []

    def recording(module, examples):
        compiled = compiler(module, examples)
        guards.extend(str(guard.expr) for guard in TracingContext.get().fake_mode.shape_env.guards)
        return compiled

    torch._dynamo.reset()
    torch.compile(fn, backend=recording, dynamic=True, fullgraph=True)(*args)
    return set(guards)


@pytest.mark.parametrize("trains", [False, True])
def test_no_guard_of_ours_reaches_dynamo(trains):
    def fn(x, y):
        scores = (x[:, None] - y).square().sum(-1).softmax(-1)
        return torch.cat([scores @ y, x[1:]]).tanh().t().reshape(-1)

    x, y = torch.randn(40, 3, requires_grad=trains), torch.randn(16, 3)
    ours = guards_after(lambda *args: backend(*args, options={"strict": True}), fn, x, y)
    assert ours <= guards_after(aot_eager, fn, x, y)


def test_variants_for_short_extents_are_few():
    fn = lambda x: x.square().sum(1)
    compiled = compile_strict(fn, dynamic=True)
    for features in range(2, 13):
        compare(compiled, fn, torch.randn(50, features))
    assert compiled.dynamo_graphs == 1
    assert len(compiled.compilations) <= SPECIALISED_VARIANTS + 1


def test_known_sizes_are_constants():
    compiled = check(lambda x, y: (x * y).softmax(-1), *operands(20, 30), kernels=1)
    assert compiled.launches[0].sizes == []


def test_strides_and_offsets_may_vary_too():
    fn = lambda x: (x * 2).sum(1)
    compiled, base = compile_strict(fn, dynamic=True), torch.randn(60, 90)
    for view in (base[3:40:2, 5:80:3], base[1:50:4, 7:60:2], base[2:9:3, 2::5]):
        compare(compiled, fn, view)
    assert compiled.dynamo_graphs == 1 and compiled.launches


def test_python_numbers_may_vary():
    fn = lambda x, scale, shift: x * scale + shift
    compiled = compile_strict(fn, dynamic=True)
    for scale, shift in [(0.3, 4), (-2.5, 7), (1e-3, 900)]:
        compare(compiled, fn, torch.randn(20), scale, shift, exact=True)
    assert len(compiled.launches) == 1


def with_positives(count, size=40):
    x = -torch.rand(size) - 0.1
    x[torch.randperm(size)[:count]] *= -1
    return x


def masked_rows(x):
    kept = torch.outer(x, x[:12])[x > 0]
    return (kept * 2).softmax(-1), kept.exp().sum(0)


def two_masks(x):
    a, b = x[x > 0], x[x < 0]
    return (a[:, None] - b).abs().neg().exp().sum(1), torch.cat([a, b]) * 2


def counted(x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return torch.arange(count).float().exp().neg(), x * count


DATA_DEPENDENT = {
    "nonzero": (lambda x: ((x > 0).nonzero() * 2 + 1).neg(), {"mul", "add", "neg"}),
    "mask": (lambda x: (x[x > 0] * 2).exp().sum(), {"mul", "exp", "sum"}),
    "masked_select": (lambda x: (x.masked_select(x > 0) + 1).log(), {"add", "log"}),
    "where": (lambda x: x[torch.where(x > 0)[0]].sqrt().softmax(0), {"sqrt", "_softmax"}),
    "unique": (lambda x: x.clamp(min=0).unique().sin() * 2, {"sin", "mul"}),
    "rows": (masked_rows, {"_softmax"}),
    "two masks": (two_masks, {"sub", "abs", "exp", "sum"}),
    "item as a size": (counted, {"arange", "exp", "neg"}),
    "item as a factor": (lambda x: (x * x.max().item()).tanh(), {"mul", "tanh"}),
}


@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_fusion_resumes_after_a_size_that_depends_on_data(name):
    fn, fused = DATA_DEPENDENT[name]
    compiled = compile_strict(fn, dynamic=name in ("mask", "two masks"))
    for count in (7, 0, 1, 40, 39, 23):
        compare(compiled, fn, with_positives(count))
    assert (compiled.dynamo_graphs, len(compiled.compilations)) == (1, 1)
    assert any(fused.issubset(ops) for ops in kernel_ops(compiled)), kernel_ops(compiled)


def test_data_dependent_sizes_that_do_not_fit_raise():
    compiled = check(
        lambda a, b: a[a > 0] + b[b > 0], with_positives(5), with_positives(5), fallbacks=2
    )
    with pytest.raises(RuntimeError):
        compiled(with_positives(5), with_positives(9))


def test_gradients_flow_through_a_mask():
    fn = lambda x: x[x > 0].square().sum()
    compiled = compile_strict(fn)
    for count in (7, 0, 1):
        compare(compiled, fn, with_positives(count).requires_grad_())
    assert compiled.launches
