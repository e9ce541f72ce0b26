"""Higher-order ops, custom ops, effects, random draws and errors, each between kernels."""

import pytest
import torch
from torch._higher_order_ops import while_loop
from torch.nn.attention.flex_attention import flex_attention

from tests.support import assert_same, check, compare, compile_strict

seen = []


@torch.library.custom_op("robustness::transposed", mutates_args=())
def transposed(x: torch.Tensor) -> torch.Tensor:
    return x.t().clone(memory_format=torch.contiguous_format).t()


@torch.library.custom_op("robustness::negated", mutates_args=())
def negated(x: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(x.clone())


@torch.library.custom_op("robustness::shortened", mutates_args=())
def shortened(x: torch.Tensor) -> torch.Tensor:
    return x[1:].clone()


for op in (transposed, negated, shortened):
    op.register_fake(torch.empty_like)


@torch.library.custom_op("robustness::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor | None, scale: float) -> None:
    total.add_(scale if x is None else x * scale)


@torch.library.custom_op("robustness::positives", mutates_args=())
def positives(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    return x[x > 0], int((x < 0).sum())


@positives.register_fake
def _(x):
    context = torch.library.get_ctx()
    return x.new_empty(context.new_dynamic_size()), context.new_dynamic_size()


@torch.library.custom_op("robustness::record", mutates_args=())
def record(x: torch.Tensor) -> None:
    seen.append(x.clone())


record.register_fake(lambda x: None)
torch._higher_order_ops.effects._register_effectful_op(
    torch.ops.robustness.record.default, torch._higher_order_ops.effects._EffectType.ORDERED
)


@pytest.mark.parametrize("dynamic", [False, True])
def test_cond_and_its_gradient(dynamic):
    def fn(x):
        y = torch.cond(x.sum() > 0, lambda a: a.sin() * 2, lambda a: a.cos(), (x + 1,))
        return torch.cond(len(x) > 6, lambda a: a * a, lambda a: -a, (y,)) + x

    compiled = compile_strict(fn, dynamic=dynamic)
    for rows, shift in ((5, 3), (7, -3)) if dynamic else ((5, 3), (5, -3)):
        compare(compiled, fn, (torch.randn(rows, 19) + shift).requires_grad_())
    assert compiled.launches


def test_cond_with_branches_of_different_sizes():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda a: a[:3] + 1, lambda a: a * 2, (x + 1,)).exp()

    compiled = compile_strict(fn)
    for sign in (1, -1):
        compare(compiled, fn, torch.rand(19) * sign)
    assert compiled.launches


def test_while_loop():
    def fn(x, steps):
        start = torch.zeros((), dtype=torch.int64), x * 2
        count, y = while_loop(lambda n, y: n < steps, lambda n, y: (n + 1, y.cos()), start)
        return y + count, y

    compiled = compile_strict(fn)
    for steps in (3, 0):
        x = torch.randn(19)
        expected = x * 2
        for _ in range(steps):
            expected = expected.cos()
        assert_same(compiled(x, torch.tensor(steps)), (expected + steps, expected))
    assert compiled.launches


def test_flex_attention():
    q, k, v = torch.randn(3, 1, 2, 16, 8)
    slope, steps = torch.rand(2), torch.arange(16)

    def fn(q, k, v):
        return flex_attention(q * 2, k, v, lambda s, b, h, i, j: s + slope[h] * (j - i)) + 1

    compiled = compile_strict(fn)
    bias = slope[:, None, None] * (steps - steps[:, None])
    expected = torch.nn.functional.scaled_dot_product_attention(q * 2, k, v, bias) + 1
    assert_same(compiled(q, k, v), expected, strides=False)
    assert compiled.launches


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_nested_compile_region(requires_grad):
    @torch.compiler.nested_compile_region
    def block(x, y):
        return (x * y).tanh()

    fn = lambda x, y: block(block(x + 1, y), y) * 2
    compiled = compile_strict(fn)
    compare(compiled, fn, torch.randn(5, 19, requires_grad=requires_grad), torch.randn(5, 19))
    assert compiled.launches and not compiled.fallbacks


@pytest.mark.parametrize("op", [transposed, negated])
def test_a_result_that_is_laid_out_otherwise_than_its_fake(op):
    check(lambda x: op(x + 1) * x, torch.randn(5, 19), fallbacks=1, strides=False)


def test_a_result_that_is_smaller_than_its_fake_is_never_read():
    with pytest.raises(RuntimeError, match="check its fake implementation"):
        compile_strict(lambda x: shortened(x) * 2)(torch.randn(19))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mutating_custom_op(dynamic):
    def fn(x, y):
        before, z = x * 2, y + 1
        accumulate(x, z, 0.5)
        accumulate(z[1:], None, 3.0)
        accumulate(y[:, 2], x[:, 0], 1.0)
        return before, x * 2, z, y + 1

    compiled = compile_strict(fn, dynamic=dynamic)
    compare(compiled, fn, torch.randn(5, 19), torch.randn(5, 19))
    assert compiled.launches


def test_a_custom_op_with_data_dependent_results():
    def fn(x):
        kept, count = positives(x - 1)
        return kept * count, torch.ones(count) + kept.sum()

    compiled = compile_strict(fn)
    for x in (torch.randn(37), torch.zeros(37), torch.full((37,), 2.0)):
        compare(compiled, fn, x)
    assert compiled.launches


def test_effects_happen_once_and_in_order():
    def fn(x, matrix):
        record(x + 1)
        x.mul_(2)
        record(x)
        record(x)
        return torch.linalg.inv(matrix + torch.eye(3)) * 2

    compiled, x = compile_strict(fn), torch.randn(19)
    seen.clear()
    assert_same(compiled(x.clone(), torch.eye(3)), torch.eye(3), strides=False)
    assert_same(seen, [x + 1, x * 2, x * 2])
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(x, -torch.eye(3))
    assert compiled.launches


def test_random_draws_are_eagers():
    def fn(x):
        first, _unused, second = torch.rand_like(x), torch.randn(7), torch.rand_like(x)
        order, noise = torch.randperm(len(x)), torch.empty_like(x).normal_()
        picked = torch.multinomial(first, 2), torch.bernoulli(second), torch.randint(9, (5,))
        return second - first, noise[order] + noise, picked, torch.rand(19).expand(3, 19) + 1

    compiled, x = compile_strict(fn), torch.randn(19, 5).t()
    results = []
    for run in (compiled, fn):
        torch.manual_seed(3)
        results.append((run(x), run(x), torch.get_rng_state()))
    assert_same(*results, exact=True)
    assert compiled.launches


FAILURES = {
    "index": lambda x, i: x[i] + 1,
    "index_select": lambda x, i: x.index_select(0, i) + 1,
    "gather": lambda x, i: x.gather(0, i) + 1,
    "take": lambda x, i: x.take(i) + 1,
    "embedding": lambda x, i: torch.embedding(x[:, None], i) + 1,
    "index_put": lambda x, i: (x + 1).index_put((i,), x[0]),
    "scatter_add": lambda x, i: x.scatter_add(0, i, x) + 1,
    "index_add": lambda x, i: x.index_add(0, i, x) + 1,
    "one_hot": lambda x, i: torch.nn.functional.one_hot(i, 19) + 1,
    "floor_divide": lambda x, i: 7 // (i.abs() < 19).long(),
    "remainder": lambda x, i: (i % (i.abs() < 19)).sum(),
    "assertion": lambda x, i: (torch._assert_async((i.abs() < 19).all(), "too large"), x + 1),
}


@pytest.mark.parametrize("name", FAILURES)
def test_bad_values_raise_eagers_exception_and_leave_the_function_usable(name):
    fn, x, good = FAILURES[name], torch.randn(19), torch.arange(19)
    compiled = compile_strict(fn)
    for bad in (19, -20, 2**32 + 1, -(2**62)):
        indices = good.index_fill(0, torch.tensor(17), bad)
        with pytest.raises((IndexError, RuntimeError)) as expected:
            fn(x, indices)
        with pytest.raises(expected.type):
            compiled(x, indices)
    compare(compiled, fn, x, good)
    assert compiled.launches


def test_dropout_gives_its_input_outside_training():
    check(lambda x: torch.nn.functional.dropout(x, training=False).add_(1) * 2, torch.randn(19))
