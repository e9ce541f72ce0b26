"""Storage is shared exactly where eager shares it, and mutations land as eager's do."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.support import assert_same, compare, compile_strict, twin


def sharing(values):
    """For each tensor: the first one with the same storage, and its offset from that one."""
    tensors = [t for t in tree_leaves(values) if isinstance(t, torch.Tensor) and t.numel()]
    first = {}
    for position, tensor in enumerate(tensors):
        first.setdefault(tensor.untyped_storage().data_ptr(), position)
    owners = [first[tensor.untyped_storage().data_ptr()] for tensor in tensors]
    return [
        (owner, tensor.storage_offset() - tensors[owner].storage_offset())
        for owner, tensor in zip(owners, tensors, strict=True)
    ]


def whole_storage(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def check_calls(fn, *calls, dynamic=False):
    compiled = compile_strict(fn, dynamic=dynamic)
    for args in calls:
        ours, theirs = tree_map(twin, args), tree_map(twin, args)
        actual, expected = compiled(*ours), fn(*theirs)
        assert_same(actual, expected)
        assert_same([*map(whole_storage, ours)], [*map(whole_storage, theirs)])
        assert sharing((ours, actual)) == sharing((theirs, expected))
    assert compiled.launches


def identities_are_copies(x, y):
    same = x + 0, x * 1, x / 1, x - 0, x**1, x.clone(), torch.cat([x]), x.repeat(1, 1), x.flip([])
    moved = x.roll(0, 0), torch.nn.functional.pad(x, (0, 0)), x.to(torch.float32, copy=True)
    return same, moved, x.long().ceil(), x[None].sum(0), torch.slice_scatter(y, x), x[:, :1].amax(1)


def identities_are_views(x, y):
    z = x + y
    same = z.contiguous(), z.float(), z.reshape(-1), z.detach(), z.expand_as(x), z[...], +z
    return same, x.contiguous(), x.t().reshape(-1), x.to(x.dtype)


def equal_results_stay_apart(x, y):
    a, b = x + y, x + y
    constants = torch.zeros(3), torch.zeros(3), torch.tensor([1.0, 2.0]), torch.arange(5)[1:]
    return a, b, (x + y)[1], (x + y).view(torch.int32), a, constants, (x + y).split(2)


def views_of_a_result(x, y):
    z = (x * y).t()
    return (
        z[1:],
        z.diagonal(1),
        z.unfold(0, 3, 2),
        z[2, 3],
        z.chunk(3),
        z[:, None].expand(-1, 4, -1),
    )


def copies_keep_old_values(x, y):
    before, shifted, total, flipped = x.clone(), x[1:] + 0, x.sum(0), x.flip(1)
    x.add_(y)
    return before, shifted, total, flipped, x, x[1], x * 2


def a_swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)
    return kept


def one_value_for_two_inputs(x, y):
    z = x * y
    x.copy_(z)
    y.copy_(z)
    return z


def reads_finish_before_writes(x, y):
    x[1:] = x[:-1].clone()
    x.copy_(x.flip(0))
    y.sub_(y.mean(0))
    y[:, :5].add_(y[:, :5].t().clone())
    y.copy_(y.roll(1, 1))
    return x[0] + y[0]


def writes_through_views(x, y):
    row, diagonal = x[1], x.diagonal()
    diagonal.zero_()
    row.mul_(y[0])
    x.t()[::2].add_(1)
    y.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    y.unbind(1)[3].fill_(7)
    return row, diagonal, x + y


def scatters_into_what_they_read(x, y):
    order = torch.tensor([3, 0, 4, 1, 2])
    x[order] = x * 2
    y.index_add_(0, order, y.clone())
    y[order[:2]] += x[:2]
    return x[order] - y


def a_mutated_result_and_its_source(x, y):
    z = x + y
    copied, viewed = z.clone(), z[::2]
    viewed.neg_()
    fresh = torch.tensor([1.0, 2.0]).add_(x[0, :2])
    return z, copied, viewed, fresh


def out_arguments(x, y):
    result = torch.add(x, y, alpha=2, out=x)
    torch.outer(x[:, 0], x[0], out=y)
    wide = torch.mul(x, y, out=torch.empty(x.shape, dtype=torch.float64))
    found = torch.max(y, 1, out=(torch.empty(len(x)), torch.empty(len(x), dtype=torch.int64)))
    torch.cumsum(x, 1, out=x)
    return result, wide, tuple(found)


def library_calls_beside_mutations(x, y):
    before = x.cummax(1).values
    x.mul_(y)
    after = x.sort().values
    y.copy_(x.sort(0).values + y.cummax(0).values)
    return before, after


def changes_of_layout(x, y):
    z = x + y
    z.t_().unsqueeze_(0)
    return z, z.squeeze_(0) * 2


def nothing_is_returned(x, y):
    x.addcmul_(x, y)
    y.zero_()


PROGRAMS = [
    identities_are_copies,
    identities_are_views,
    equal_results_stay_apart,
    views_of_a_result,
    copies_keep_old_values,
    a_swap,
    one_value_for_two_inputs,
    reads_finish_before_writes,
    writes_through_views,
    scatters_into_what_they_read,
    a_mutated_result_and_its_source,
    out_arguments,
    library_calls_beside_mutations,
    changes_of_layout,
    nothing_is_returned,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_sharing_and_mutation(program):
    check_calls(program, (torch.randn(5, 37), torch.randn(5, 37)))


@pytest.mark.parametrize("program", [*PROGRAMS[2::2], out_arguments])
def test_with_gaps_offsets_and_dynamic_sizes(program):
    calls = [(torch.randn(7, n + 3)[1:6, 2:-1], torch.randn(n, 5).t()) for n in (37, 18)]
    if program is out_arguments:  # which Dynamo takes only if they are contiguous
        calls = [(torch.randn(7, n)[2:], torch.randn(6, n)[1:]) for n in (37, 18)]
    check_calls(program, *calls, dynamic=True)


def test_the_storage_offset_may_change_between_calls():
    def fn(x):
        x.mul_(2)
        return x.as_strided((3, 4), (2, 1)) + 1, x[3:].sum()

    base = torch.randn(100)
    check_calls(fn, *[(base[start : start + 37],) for start in (0, 1, 5, 16)])


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_explicit_offset_counts_from_the_start_of_the_storage(dynamic):
    def fn(x):
        return x.as_strided((3, 4), (2, 1), 2) + 1, (x * 2)[5:].as_strided((4,), (3,), 1) + 1

    base = torch.randn(100)
    check_calls(fn, *[(base[start : start + 37],) for start in (7, 3, 0)], dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_expanded_and_overlapping_inputs(dynamic):
    def fn(a, b):
        return (
            a + b,
            a.clone(),
            b.clone(),
            (a * b).sum(0),
            b.cumsum(1),
            a.argmax(0),
            b.t().flatten(),
        )

    calls = [(torch.randn(n).expand(6, n), torch.randn(n + 10).unfold(0, n, 2)) for n in (37, 20)]
    check_calls(fn, *calls, dynamic=dynamic)


def test_gaps_and_offsets_are_kept_where_they_can_be_seen():
    def fn(gappy, shifted):
        scattered = torch.select_scatter(gappy, gappy[1] * 2, 0, 3)
        gappy[1:].add_(1)
        shifted[1:].add_(1)
        around = gappy.as_strided((12,), (1,)) * 2, shifted.as_strided((9,), (1,), 1) * 2
        return scattered, around, gappy.new_empty_strided((5, 4), (10, 2)).copy_(gappy)

    check_calls(fn, (torch.randn(5, 8)[:, ::2], torch.randn(30)[3:20]))


def test_a_write_to_an_expanded_input_is_refused():
    with pytest.raises(RuntimeError, match="more than one element"):
        compile_strict(lambda x: x.add_(1))(torch.zeros(5).expand(3, 5))


def test_results_are_fresh_on_every_call():
    compiled = compile_strict(lambda x: (x + 1, torch.tensor([1.0, 2.0]), torch.ones(3)))
    for result in compiled(torch.zeros(3)):
        result.fill_(9)
    assert_same(compiled(torch.zeros(3)), (torch.ones(3), torch.tensor([1.0, 2.0]), torch.ones(3)))


@pytest.mark.parametrize("fn", [lambda x, w: x.sin() @ w, lambda x, w: (x * 2).mT.reshape(-1)])
def test_a_result_that_is_no_view_in_eager_may_be_modified(fn):
    args = torch.randn(3, 4, 12, requires_grad=True), torch.randn(12, 5, requires_grad=True)
    compiled = compile_strict(fn)
    assert compiled(*args)._base is None and compiled.launches
    compare(lambda x, w: compiled(x, w).mul_(2), lambda x, w: fn(x, w).mul_(2), *args)
