"""Updates of inputs: right whatever else reads the old values, and with no copy where possible."""

import pytest
import torch
from torch import randn

from tests.planning.plans import is_in_place, largest_loop, temporaries
from tests.support import check, compare, compile_strict


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_optimizer_step_is_one_kernel_that_allocates_nothing(dynamic):
    def step(p, g, m, v):
        m.lerp_(g, 0.1)
        v.mul_(0.999).addcmul_(g, g, value=0.001)
        p.addcdiv_(m, v.sqrt() + 1e-8, value=-1e-3)

    compiled = check(step, *(torch.rand(30, 41) for _ in range(4)), kernels=1, dynamic=dynamic)
    assert is_in_place(compiled) and not temporaries(compiled)


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def swap_transposed(a, b):
    old = a.t() * 2
    a.copy_(b.t())
    b.copy_(old)


def swap_rows(a, b):
    a[[0, 5]] = a[[5, 0]]
    b[0], b[1] = b[1].clone(), b[0].clone()


def shift(a, b):
    a[1:] = a[:-1].clone()
    b[:, :-1] += b[:, 1:] * 2


def old_and_new(a, b):
    before = a.t() + 1, a.sum(0)
    a.add_(b)
    return before, a.t() * 2, a.sum(1)


def stencil(a, b):
    a[1:-1, 1:-1] = (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]) / 4


def eliminate(a, b):
    a -= torch.outer(a[:, 0], a[0])


def through_views(a, b):
    a.t()[2].mul_(3)
    a.diagonal().add_(b[0])
    b.view(-1)[::3].zero_()
    return a + b


HAZARDS = {
    "transposed": lambda a, b: a.copy_(a.t() + b),
    "symmetrised": lambda a, b: a.add_(a.t().clone()),
    "flipped": lambda a, b: (a.copy_(a.flip(0)), b.copy_(b.flip(1) + 1)),
    "rolled": lambda a, b: (a.copy_(a.roll(1, 0)), b.copy_(b.roll(-1, 1))),
    "first row": lambda a, b: (a.sub_(a[0].clone()), b.mul_(b[:, :1].clone())),
    "reductions": lambda a, b: (a.sub_(a.mean(0)), b.div_(b.abs().amax(1, keepdim=True))),
    "total": lambda a, b: (a.div_(a.abs().max()), b.copy_(b.softmax(0))),
    "gathered": lambda a, b: a.copy_(a[b.argmax(1)]),
    "product": lambda a, b: a.copy_(a @ b.softmax(0)),
    "scan": lambda a, b: (a.abs_().cumsum_(0), b.copy_(b.abs().flip(1).cumsum(1))),
    **{
        fn.__name__: fn
        for fn in (
            swap,
            swap_transposed,
            swap_rows,
            shift,
            old_and_new,
            stencil,
            eliminate,
            through_views,
        )
    },
}


@pytest.mark.parametrize("name", HAZARDS)
def test_reads_of_other_elements_see_the_old_values(name):
    compiled = compile_strict(HAZARDS[name], dynamic=None)  # static at first, then symbolic
    for size in (200, 19, 37):
        compare(compiled, HAZARDS[name], randn(size, size), randn(size, size))
    assert compiled.launches and not compiled.fallbacks


def test_an_input_of_any_layout_is_updated_where_it_lies():
    def fn(a, b, c):
        return a.mul_(2).sum(), b.add_(1).amax(0), c.relu_()

    base = randn(3, 30, 40)
    ours, theirs = base.clone(), base.clone()
    views = lambda x: (x[0].t(), x[1, 2::3, 1::2], x[2, :, 7])
    compiled = compile_strict(fn)
    compiled(*views(ours))
    fn(*views(theirs))
    assert torch.equal(ours, theirs) and is_in_place(compiled)


def write_slice(cache, new, position):
    cache[:, :, position : position + 1] = new
    return (cache * new).sum(-1)


def write_indexed(cache, new, position):
    cache[:, :, position] = new
    return (cache * new).sum(-1)


def write_by_index_copy(cache, new, position):
    return (cache.index_copy_(2, position, new) * new).sum(-1)


@pytest.mark.parametrize("fn", [write_slice, write_indexed, write_by_index_copy])
def test_a_cache_is_updated_without_being_copied(fn):
    compiled = compile_strict(fn, dynamic=fn is write_slice)
    for position in (5, 6, 62):
        where = position if fn is write_slice else torch.tensor([position])
        compare(compiled, fn, randn(2, 4, 64, 16), randn(2, 4, 1, 16), where)
    assert compiled.dynamo_graphs == 1 and not compiled.fallbacks
    assert is_in_place(compiled) and not temporaries(compiled)


WINDOWS = {
    "slice": lambda cache, new, position: cache[:, 5:6].copy_(new),
    "nested slices": lambda cache, new, position: cache[:3, 5:6].copy_(new[:3]),
    "integer": lambda cache, new, position: cache[:, -1].copy_(new[:, 0] * 2),
    "both ends": lambda cache, new, position: (cache[:, :1].copy_(new), cache[:, -1].zero_()),
    "index": lambda cache, new, position: cache.index_copy_(1, position, new),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_updating_one_position_does_not_rewrite_the_whole_cache(name):
    def fn(*args):
        WINDOWS[name](*args)

    compiled = check(fn, randn(4, 64, 16), randn(4, 1, 16), torch.tensor([5]), exact=True)
    assert largest_loop(compiled) <= 4 * 16 and is_in_place(compiled)


def test_each_read_of_a_cache_sees_the_updates_before_it():
    def fn(cache, new):
        seen = [cache * 2]
        for window in (cache[1], cache[:, 1], cache[1:3, ::8]):
            window.copy_(new[: window.numel()].view(window.shape))
            seen.append(cache.t() * 2)
        return seen

    check(fn, randn(16, 24).t(), randn(30), exact=True)


MERGES = {
    "sum": lambda x, rows, new, own: x.index_add_(0, rows, new),
    "scattered sum": lambda x, rows, new, own: x.scatter_reduce_(
        0, rows[:, None].expand_as(new), new, "sum", include_self=own
    ),
    **{
        kind: lambda x, rows, new, own, kind=kind: x.index_reduce_(
            0, rows, new, kind, include_self=own
        )
        for kind in ("amax", "amin", "mean", "prod")
    },
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(  # a GPU has no atomic product
    "name", [pytest.param(x, marks=[pytest.mark.cpu_only] * (x == "prod")) for x in MERGES]
)
@pytest.mark.parametrize(
    ("dtype", "own", "dynamic"),
    [(torch.float32, True, False), (torch.bfloat16, True, True), (torch.float16, False, False)],
)
def test_merging_a_few_rows_into_a_table_visits_only_those(name, dtype, own, dynamic):
    def fn(*args):
        MERGES[name](*args, own)

    table, new = (torch.randint(-3, 4, (n, 24)).to(dtype) for n in (500, 5))
    compiled = check(fn, table, torch.tensor([7, 499, 7, 0, 7]), new, dynamic=dynamic)
    assert largest_loop(compiled) <= new.numel() and is_in_place(compiled)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_strided_window_may_be_the_whole_tensor(dynamic):
    def fn(x, new):
        x = x.t() * 2
        return torch.as_strided_scatter(x, new.sin(), x.shape, x.stride()) + x

    check(fn, randn(5, 7), randn(7, 5), kernels=1, dynamic=dynamic)
