import pytest
import torch
from torch import randn

from tests.support import assert_same, check, compile_strict, own_kernels

addresses = []


@torch.library.custom_op("reinplacing::add_row", mutates_args=("table",))
def add_row(table: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
    addresses.append(table.untyped_storage().data_ptr())
    table[0] += row
    return table.sum(0)


@add_row.register_fake
def _(table, row):
    return torch.empty_like(row)


def once(table, x):
    return add_row(table, 2 * x) + 1


def twice(table, x):
    add_row(table, 2 * x)
    return add_row(table, x.sin()) * table[0]


def on_a_view(table, x):
    return add_row(table[3:], 2 * x), table[3]


def read_before(table, x):
    before = table * 2
    add_row(table, x + 1)
    return before + table


def then_scaled(table, x):
    total = add_row(table, x + 1)
    table.mul_(2)
    return total


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [once, twice, on_a_view, read_before, then_scaled])
def test_a_mutating_op_gets_its_argument(fn, dynamic):
    table, x = randn(50, 8), randn(8)
    compiled, twin = compile_strict(fn, dynamic=dynamic), table.clone()
    expected = fn(twin, x)
    addresses.clear()
    assert_same((compiled(table, x), table), (expected, twin))
    assert set(addresses) == {table.data_ptr()} and compiled.launches


def test_equal_temporaries_stay_apart():
    def fn(x):
        a, b = x * 2, x * 2
        add_row(a, x[0])
        return a - b

    check(fn, randn(5, 8), fallbacks=1)


def test_a_value_that_backward_needs_is_not_overwritten():
    def fn(table, x, w):
        y = w * (table + 1)
        add_row(table, x)
        return y * (table + 2)

    check(fn, randn(5, 8), randn(8), randn(5, 8, requires_grad=True), fallbacks=1)


def test_a_result_without_the_promised_memory_is_an_error():
    @torch.library.custom_op("reinplacing::on_meta", mutates_args=())
    def on_meta(x: torch.Tensor) -> torch.Tensor:
        return x.to("meta")

    on_meta.register_fake(torch.empty_like)
    with pytest.raises(RuntimeError, match="on meta, but tracing promised"):
        compile_strict(lambda x: on_meta(x) + 1)(randn(100))


@pytest.mark.parametrize(
    "use",
    [
        lambda old: (old @ old.t()).relu(),
        lambda old: old.index_add(0, torch.arange(2), old[:2]),
        lambda old: old.slice_scatter(old[5:7], 0, 2, 4),
        lambda old: old.new_zeros(4, 64, 64).select_scatter(old, 0, 1),
    ],
)
def test_a_copy_keeps_the_values_from_before_a_mutating_op(use, monkeypatch):
    def fn(table, row):
        old = table.clone()
        add_row(table, row)
        return use(old)

    own_kernels(monkeypatch)
    check(fn, randn(64, 64), randn(64), fallbacks=2, rtol=1e-4, atol=1e-4)
