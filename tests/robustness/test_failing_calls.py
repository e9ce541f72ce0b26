"""A call that raises has made the updates that eager made before its error, and no others."""

import pytest
import torch
from torch import randn

from tests.support import assert_same, compile_strict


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
    found = torch.take(table.sort().values, index).unique()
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


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize(
    "fn", [around_a_gather, before_a_scatter, around_a_call, into_the_index, without_gradients]
)
def test_updates_stop_where_eagers_do(fn, size):
    compiled, states = compile_strict(fn), []
    for run in (compiled, fn):
        state = torch.ones(size), torch.ones(size), torch.arange(10.0)
        run(*state, torch.tensor([1, 2]))
        index = torch.tensor([1, 99])
        with pytest.raises((IndexError, RuntimeError)):
            run(*state, index)
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        states.append((state, index))
    assert_same(*states)
    assert compiled.launches


def test_a_large_input_is_never_updated_twice():
    def fn(cache, table, index):
        cache.add_(1)
        return table[cache.sort().indices[:2] + index]

    compiled, cache = compile_strict(fn), torch.zeros(100_000)
    with pytest.raises(IndexError):
        compiled(cache, randn(10), torch.tensor([1 << 30, 0]))
    assert_same(cache, torch.ones(100_000))
    assert compiled.launches
