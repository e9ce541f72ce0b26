"""Sizes and Python numbers that change between calls, or that depend on data."""

import math

import pytest
import torch

from tests.support import compare, compile_strict


def check_calls(fn, *calls, dynamic=True, graphs=None, **tolerances):
    compiled = compile_strict(fn, dynamic=dynamic)
    for args in calls:
        compare(compiled, fn, *args, **tolerances)
    assert compiled.launches
    assert graphs is None or compiled.dynamo_graphs == graphs


def test_size_arithmetic_follows_python():
    def fn(x, k):
        n, m = x.shape
        integers = (n - m) // 3, (n - m) % 4, n // -2, n % -3, k // m, k % m, -k // 2, k * k * n
        more = abs(n - m), max(n, k), min(m, k), n**2, (n << 2) >> 1, n & m, n | m, k // (n - 40)
        return [x + value for value in (*integers, *more)], n * m - k

    calls = [
        (torch.arange(n * m).view(n, m), k) for n, m, k in [(5, 19, 7), (23, 9, -8), (2, 3, 0)]
    ]
    check_calls(fn, *calls, exact=True)


def test_sizes_become_floats_as_in_python():
    def fn(x):
        n, m = x.shape
        floats = n / m, math.sqrt(n), n * 0.1, float(m) // 2.5, (n / 7) % 1
        rounded = (
            math.floor(n / 3),
            math.ceil(m / 4),
            round(n / 2),
            int(-m * 0.3),
            math.trunc(n / 4),
        )
        return [x * value for value in (*floats, *rounded)], x[:, : int(m * 0.6)] + 1

    check_calls(fn, *[(torch.randn(n, m).double(),) for n, m in [(5, 19), (7, 33)]], exact=True)


def test_size_predicates_are_values():
    def fn(x):
        n, m = x.shape
        mask = torch.full((m,), n > m)
        return x * (n == 5), x + (m % 2 == 0), mask, (x > 0) & (n < 6), n >= m, x.where(mask, n)

    check_calls(fn, *[(torch.randn(n, m),) for n, m in [(5, 19), (23, 10), (6, 12)]], exact=True)


def test_large_integers_stay_exact():
    def fn(x, k):
        return x + k, x * k, x.int() + k % 1000, torch.full((3,), k), x < k, x.double() + k

    check_calls(fn, *[(torch.arange(19), k) for k in (5, 2**31, 2**53 + 1, -(2**62))], exact=True)


@pytest.mark.parametrize(
    ("dtype", "too_large"),
    [(torch.int8, 128), (torch.uint8, -256), (torch.int32, 2**31), (torch.float16, 70_000)],
)
def test_a_symbolic_setting_that_overflows_raises(dtype, too_large):
    def fn(x, k):
        return x.masked_fill(x > 3, k)

    x, compiled = torch.arange(19).to(dtype), compile_strict(fn, dynamic=True)
    compare(compiled, fn, x, 7, exact=True)
    for function in (fn, compiled):
        with pytest.raises(RuntimeError, match="without overflow"):
            function(x, too_large)
    compare(compiled, fn, x, -100, exact=True)
    assert compiled.launches and not compiled.fallbacks


def test_slices_clamp_and_sizes_of_one_broadcast():
    def fn(x, y, k):
        return x[k:] * 2, x[:k] + 1, x[-k::2] - 1, x[1:] * y, x[2:].sum(), x[1:].squeeze() + 1

    sizes = [(20, 19, 3), (20, 1, 25), (2, 19, -4), (3, 2, 2), (2, 0, 0), (20, 19, -30)]
    check_calls(fn, *[(torch.randn(n), torch.randn(m), k) for n, m, k in sizes])


@pytest.mark.cpu_only  # tracing makes it a tensor's power, and libdevice's is not Python's
def test_a_power_of_a_size_is_pythons():
    calls = [(torch.randn(3, m).double(),) for m in (19, 33)]
    check_calls(lambda x: x * x.shape[1] ** -0.5, *calls, exact=True)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_large_integers_keep_their_digits_in_float_arithmetic(dtype, trains):
    def fn(x, now, start):
        elapsed = (now - start) * 0.1
        ours = x * elapsed, x[0] + elapsed, x * float(now), x * math.sqrt(now * start)
        return ours, x * torch.ops.aten.scalar_tensor(now)  # this one is float32 in eager too

    x = torch.randn(19, dtype=dtype, requires_grad=trains)
    check_calls(fn, (x, 2**24 + 3, 2**24 + 1), (x, 1_800_000_007, 1_800_000_001), graphs=1)


@pytest.mark.parametrize("trains", [False, True])
def test_a_float_that_varies_is_rounded_before_a_comparison(trains):
    def fn(x, whole, a):
        masks = x[0] == a, x[0].half() >= a, x[0].bfloat16() <= a, x[0].double() > a, whole > a
        return masks, x * masks[0]

    x, whole = torch.full((19,), 0.1, requires_grad=trains), torch.arange(19) + 2**24
    check_calls(fn, *[(x, whole, a) for a in (2.5, 0.1, 2**24 + 0.5)], exact=True, graphs=1)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_bounds_beyond_the_dtype_act_as_in_eager(dtype, dynamic):
    def fn(x, low, high):
        return x.clamp(low, high) + 1

    x, compiled = torch.arange(0, 256, 15).to(dtype), compile_strict(fn, dynamic=dynamic)
    for bounds in [(3, 100), (-3, 100), (3, 300), (-300, 100), (300, 400), (4, 90)]:
        try:
            fn(x, *bounds)
        except RuntimeError:
            with pytest.raises(RuntimeError):
                compiled(x, *bounds)
        else:
            compare(compiled, fn, x, *bounds, exact=True)
    assert compiled.launches


def test_python_floats_are_never_baked_in():
    def fn(x, a):
        ops = x * a, a - x, x.half() + a, x.long() * a, x > a, x / (a + 2), x * (a * a)
        return ops, x.bfloat16() * a, x.half() == a

    x = torch.tensor([0.1, 0.0, 3.0, -2.5] * 9)
    values = 0.1, -0.0, 1e-30, 3.0, 1e30
    check_calls(fn, *[(x, a) for a in values], exact=True)


def test_python_floats_in_arguments_that_take_no_tensor():
    def fn(x, a):
        filled = torch.full_like(x, a), x.masked_fill(x > 0, a), x.clamp(max=a)
        return filled, torch.add(x, x, alpha=a), torch.nn.functional.leaky_relu(x, a), x.abs() ** a

    check_calls(fn, *[(torch.randn(19), a) for a in (0.5, 2.0, -1.5)])


def test_the_type_of_a_number_matters():
    x = torch.arange(19)
    check_calls(lambda x, a: (x * a, x + a), *[(x, a) for a in (2, 2.0, True, 1, 1.0)], exact=True)


def test_empty_and_zero_dimensional_tensors():
    def fn(empty, point):
        folded = empty.sum(0), empty.prod(), empty.mean(0), empty.all(), empty.softmax(0)
        single = point.sum(0), point.cumsum(-1), point.softmax(0), point.argmax(0), point.flip(0)
        joined = torch.cat([empty, point.expand(2, 3)]), empty.t() @ empty, empty + point
        return folded, single, joined, torch.outer(empty[:, 0], point[None])

    check_calls(fn, (torch.randn(0, 3, requires_grad=True), torch.randn((), requires_grad=True)))


def test_data_dependent_sizes_may_be_zero_or_one():
    def fn(x, y):
        kept, places = x[x > 0], (y > 0).nonzero()
        pairs = kept[:, None] * places[:, 0]
        return kept.exp(), kept.sum(), kept.mean(), pairs, pairs.sum(0), torch.cat([kept, y]) * 2

    ramp = torch.arange(37.0) / 8
    calls = [(ramp - a, ramp - b) for a, b in [(1, 2), (9, 1), (4.45, 4.45), (-1, 9)]]
    check_calls(fn, *calls, graphs=1)


def test_items_as_numbers_and_as_sizes():
    def fn(x, count, scale):
        n, a = count.sum().item(), scale.sum().item()
        torch._check(n >= 0)
        torch._check(n <= len(x))
        return x[:n] * 2, torch.arange(n) + n, x * a, x.new_ones(n, 2).sum(0), x + (n - 5) // 2

    calls = [(torch.randn(37), torch.tensor(n), torch.tensor(n / 3)) for n in (20, 0, 1, 37)]
    check_calls(fn, *calls, graphs=1)
    with pytest.raises(RuntimeError):
        compile_strict(fn)(torch.randn(37), torch.tensor(38), torch.tensor(1.0))


def test_data_dependent_sizes_that_do_not_match_raise():
    compiled = compile_strict(lambda x, y: x[x > 0] + y[y > 0])
    assert compiled(torch.ones(9), torch.ones(9)).tolist() == [2] * 9
    with pytest.raises(RuntimeError):
        compiled(torch.ones(9), torch.arange(9.0) - 4)


def test_none_may_change_between_calls():
    def fn(x, weight, bias):
        y = torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias)
        return y, None, bias if bias is None else bias * 2

    x, w = torch.randn(4, 19, requires_grad=True), torch.randn(19, requires_grad=True)
    check_calls(
        fn, (x, w, None), (x, None, w), (x, None, None), dynamic=False, atol=1e-5, rtol=1e-5
    )
