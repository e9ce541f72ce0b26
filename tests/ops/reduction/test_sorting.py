"""`sort` and the medians, on each way that a row can be sorted."""

import math

import pytest
import torch
from torch import randn

from tests.support import check, compile_strict

INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def awkward(*shape, dtype=torch.float32):
    """Many ties, with both zeros, infinities and NaNs of both signs in some rows."""
    x = (randn(shape) * 4).round() / 2
    if not dtype.is_floating_point:
        return (x * 2).to(torch.int64).mul(1 if dtype.itemsize < 8 else 2**31 + 1).to(dtype)
    x = torch.where(torch.rand(shape) < 0.5, x, randn(shape)).to(dtype)
    for value in (math.nan, -math.nan, math.inf, -math.inf):
        x[::3].masked_fill_(torch.rand(x[::3].shape) < 0.05, value)
    return x


def bits(*tensors):
    return [x.contiguous().view(INTEGERS[x.itemsize]) if x.itemsize > 2 else x for x in tensors]


def assert_same_bits(fn, *args, **options):
    compiled = check(fn, *args, exact=True, **options)
    for ours, theirs in zip(bits(*compiled(*args)), bits(*fn(*args)), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    return compiled


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("length", [5, 37, 700])
def test_a_stable_sort_keeps_every_bit_and_the_order_of_ties(length, descending):
    x = awkward(19, length)
    x.view(torch.int32)[1, :2] = torch.tensor([0x7F800001, -5])  # NaNs with payloads
    assert_same_bits(lambda x: x.sort(stable=True, descending=descending), x, kernels=1)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool]
)
def test_other_types(dtype):
    def fn(x):
        return *x.sort(dim=0, stable=True, descending=True), x.flip(1).msort() + 0

    check(fn, awkward(150, 7, dtype=dtype), exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_alone_keep_the_order_of_zeros(dtype):
    x = awkward(4, 600, dtype=dtype)
    ours = check(lambda x: (x.sort().values, x.sort(1, True).values), x, exact=True)(x)
    for got, descending in zip(ours, (False, True), strict=True):
        wanted = x.sort(stable=True, descending=descending).values
        assert torch.equal(*bits(got.nan_to_num(), wanted.nan_to_num()))


@pytest.mark.parametrize(
    ("length", "dtype"),
    [(6, torch.float32), (301, torch.float32), (40, torch.float64), (301, torch.int16)],
)
def test_medians_give_the_index_that_eager_does(length, dtype):
    def fn(x):
        return *x.median(1), *x[:, 1:].nanmedian(1, True), x[1:3].median() + 0

    assert_same_bits(fn, awkward(20, length, dtype=dtype))


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_of_first_and_second_order(dynamic):
    def fn(x):
        ordered = x.sort(1, descending=True).values
        return (ordered**3 * x).sum() + x.kthvalue(40)[0].square().sum() + x.median(0)[0].prod()

    def derivatives(fn):
        (first,) = torch.autograd.grad(fn(x), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)

    x = randn(7, 50, requires_grad=True)
    compiled = check(fn, x, dynamic=dynamic, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(derivatives(compiled), derivatives(fn), rtol=1e-4, atol=1e-3)


def test_one_plan_serves_other_sizes():
    compiled = compile_strict(lambda x: x.sort(stable=True), dynamic=True)
    for shape in [(300, 400), (301, 399), (700, 150), (2, 3)]:
        x = awkward(*shape)
        assert torch.equal(compiled(x)[1], x.sort(stable=True)[1])
    assert not compiled.fallbacks


def sort_columns(x):
    x.copy_(x.sort(0).values)


def center_columns(x):
    x.sub_(x.median(0, keepdim=True).values)


@pytest.mark.parametrize("update", [sort_columns, center_columns])
def test_no_kernel_overwrites_the_rows_that_it_sorts(update):
    """Only some schedules would load a row again after a store, so values alone prove little."""
    launches = check(update, randn(3, 70), exact=True).launches
    assert not any(nest.updated_in_place for launch in launches for nest in launch.kernel.nests)
