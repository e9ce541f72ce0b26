"""A call that raises has made the updates that eager made before its error, and no others."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from tests.support import assert_same, check, compile_strict


def around_a_gather(a, b, table, index):
    a.add_(1)
    found = table[index]
    b.add_(1)
    return found + a[0]


def before_a_scatter(a, b, table, index):
    a.mul_(2)
    result = table.index_add(0, index, a[:2])
    b.zero_()
    return result


def around_a_call(a, b, table, index):
    a.add_(1)
    found = torch.take(table.cummax(-1).values, index).unique()
    b.add_(1)
    return found


def into_the_index(a, b, table, index):
    index.add_(1)
    b.add_(index[0])
    found = table[index].cumsum(0)
    a.add_(1)
    return found


def without_gradients(a, b, table, index):
    with torch.no_grad(), torch.autocast("cpu"):
        a.add_(1)
        return table[index]


def from_the_updated(a, b, table, index):
    table.add_(a.sum())
    a.mul_(3)
    found = a[index]
    table.add_(1)
    return found


def through_a_call(a, b, table, index):
    a.add_(1)
    table.add_(1)
    return a.cummax(-1).values[index]


def into_the_updated(a, b, table, index):
    table.add_(1)
    a.index_add_(0, index[1:], table[:1])
    b.add_(1)


def like_a_cache(a, b, table, index):
    found = table[index]
    a[:2] = found
    table.add_(1)
    return a.cummax(-1).values[:2] + found


def beside_a_print(a, b, table, index):
    a.add_(1)
    torch.ops.aten._print("once")
    b.add_(1)
    return table[index]


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize(
    "fn",
    [
        *(around_a_gather, before_a_scatter, around_a_call, into_the_index, without_gradients),
        *(from_the_updated, through_a_call, into_the_updated, like_a_cache, beside_a_print),
    ],
)
def test_updates_stop_where_eagers_do(fn, size):
    compiled, states = compile_strict(fn), []
    for run in (compiled, fn):
        state = torch.ones(size), torch.ones(size), torch.arange(10.0)
        run(*state, torch.tensor([1, 2]))
        index = torch.tensor([1, 1 << 30])
        with pytest.raises((IndexError, RuntimeError)):
            run(*state, index)
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        states.append((state, index))
    assert_same(*states)
    assert compiled.launches


def test_a_large_input_is_never_updated_twice():
    def fn(cache, table, index):
        cache.add_(1)
        return table[cache.cummax(-1).indices[:2] + index]

    compiled, cache = compile_strict(fn), torch.zeros(100_000)
    with pytest.raises(IndexError):
        compiled(cache, randn(10), torch.tensor([1 << 30, 0]))
    assert_same(cache, torch.ones(100_000))
    assert compiled.launches


def test_a_cache_is_written_in_place_before_a_call_that_can_fail():
    def fn(cache, count, row, at):
        cache.index_copy_(0, at, row)
        count.add_(1)
        return (cache @ row[0]).cummax(-1).values

    compiled = check(
        fn, randn(400, 100), torch.zeros(()), randn(1, 100), torch.tensor([3]), fallbacks=1
    )
    plan = compiled.compilations[0].plan
    assert plan.graph.inputs[0] in plan.destinations.values() and not plan.graph.checks


def overwritten(x, i):
    found = x[i]
    found[1] = 0
    return found


PARTLY_USED = {
    "slice": lambda x, i: x[i][:1] + 1,
    "last token": lambda x, i: F.embedding(i[None], x)[:, 0].sin(),
    "diagonal": lambda x, i: (
        x.gather(0, torch.stack([i * 0, i], 1)[:, [0, 1]].flip(1)).diagonal() * 2
    ),
    "joined": lambda x, i: torch.cat([x, x.index_select(0, i)])[:11].sum(),
    "gathered again": lambda x, i: x[i][i[:1] - 1] * 2,
    "overwritten": overwritten,
    "masked": lambda x, i: torch.where(torch.zeros(2, 1, dtype=torch.bool), x[i], 1.0) + x[0],
    "loss": lambda x, i: F.nll_loss(x[:2], i, reduction="none")[0] * 2,
    "divisor": lambda x, i: (7 // (i - 99))[0] + 1,
}


@pytest.mark.parametrize("name", PARTLY_USED)
def test_elements_that_go_unused_are_checked(name):
    fn, x = PARTLY_USED[name], randn(10, 4)
    compiled = check(fn, x, torch.tensor([1, 2]))
    with pytest.raises((IndexError, RuntimeError)) as expected:
        fn(x, torch.tensor([1, 99]))
    with pytest.raises(expected.type):
        compiled(x, torch.tensor([1, 99]))


def test_a_lookup_that_is_used_whole_needs_no_kernel_for_its_check():
    def fn(x, i):
        joined = torch.cat([x[i], F.embedding(i.flip(0), x)], 1).sum(1)
        return joined + x[torch.arange(2)][:, 1] + x[i + 1][:, 0] + torch.cat([x[i + 2], x]).sum()

    compiled = check(fn, randn(10, 4), torch.tensor([1, 2]))
    assert not compiled.compilations[0].plan.graph.checks


@pytest.mark.parametrize("size", [1, 100_000])
def test_python_arithmetic_fails_between_two_updates(size):
    def fn(steps, count):
        count.add_(1)
        steps.sub_(1)
        rate = 1 / steps.sum().item()
        count.add_(rate)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled, steps, count = compile_strict(fn), torch.ones(size), torch.zeros(())
        with pytest.raises(ZeroDivisionError):
            compiled(steps, count)
    assert compiled.launches and count == 1 and not steps.any()


def test_an_update_before_an_error_has_eagers_random_numbers():
    def fn(x, index):
        return x.add_(F.dropout(torch.rand_like(x)))[index]

    compiled, found = compile_strict(fn), []
    for run in (compiled, fn):
        torch.manual_seed(0)
        with pytest.raises(IndexError):
            run(x := torch.zeros(8), torch.tensor([9]))
        found.append((x, torch.rand(2)))
    assert_same(*found)
    assert compiled.launches
