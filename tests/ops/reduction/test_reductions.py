import math

import pytest
import torch

from dynabackend.errors import Unsupported
from dynabackend.ops.registry import aten
from tests.ops.stepwise import DTYPES, Stepwise, assert_like_eager
from tests.support import check, compare, compile_strict

SUMS = {"rtol": 1e-4, "atol": 1e-4}


def totals(x, dim):
    return (
        *(x.sum(dim), x.mean(dim, keepdim=True), x.amax(dim), x.logsumexp(dim)),
        *(*torch.var_mean(x, dim), x.std(dim, correction=0), torch.linalg.vector_norm(x, dim=dim)),
    )


@pytest.mark.parametrize("dim", [(2,), (0,), (0, 2), (0, 1, 2)])
def test_totals(dim):
    check(lambda x: totals(x, dim), torch.randn(5, 19, 37), **SUMS)


def test_gradients_with_dynamic_sizes():
    def fn(x):
        return *totals(x, 1), x.min(0).values, x.cumsum(0)

    compiled = check(fn, torch.randn(19, 37, requires_grad=True), dynamic=True, **SUMS)
    compare(compiled, fn, torch.randn(70, 11, requires_grad=True), **SUMS)
    assert compiled.dynamo_graphs == 1


def test_the_first_tie_wins_and_nan_wins_in_logical_order():
    x = torch.randint(3, (37, 41)).float().t()
    x[3, 35] = x[3, 9] = x[20, 9] = math.nan
    x[5] = -math.inf
    check(lambda x: (*x.max(1), *x.min(0), x.argmax(), *x.aminmax(dim=1)), x, exact=True)


def test_integers_and_bools_are_exact():
    def fn(x, flags):
        return (
            *(x.sum(1), x.sum(0, dtype=torch.int8), x.prod(1), x.argmin(1), x.cumsum(1)),
            *(flags.sum(), flags.any(0), flags.all(1), x.count_nonzero(0), *flags.max(1)),
        )

    x = torch.randint(-(2**62), 2**62, (7, 37))
    check(fn, x, torch.rand(9, 70) < 0.97, exact=True)


def test_half_precision_accumulates_in_float32():
    x = torch.ones(3, 1001, dtype=torch.bfloat16)
    check(lambda x: (x.sum(1), x.mean(), x.cumsum(1), x.t().norm(dim=0)), x, exact=True)


def test_logsumexp_at_the_ends_of_the_range():
    x = torch.randn(6, 37) * 1000
    x[0], x[1, 36], x[2, 3], x[3, :30] = -math.inf, math.inf, math.nan, -math.inf
    check(lambda x: (x.logsumexp(1), x.logsumexp(0)), x)


def test_variance_survives_a_large_mean():
    x = torch.randn(67, 301) + 1e6
    variances = lambda x: (x.var(0), x.var(1), x.var())
    for ours, true in zip(compile_strict(variances)(x), variances(x.double()), strict=True):
        torch.testing.assert_close(ours.double(), true, rtol=1e-6, atol=0)


def test_column_statistics_are_one_kernel():
    check(lambda x: torch.var_mean(x, 0), torch.randn(300, 70), kernels=1)


@pytest.mark.parametrize("order", [0, 1, 2, 3, 0.5, -1, math.inf, -math.inf])
def test_norms_of_every_order(order):
    x = torch.randn(4, 9)
    x[1, 2] = 0
    assert_like_eager(aten.linalg_vector_norm.default, x, order, [1])
    assert_like_eager(aten.linalg_vector_norm.default, x[:, :1] * 1e30, order, [1])
    assert_like_eager(aten.norm.ScalarOpt_dtype, x, order, dtype=torch.float64)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 0), (3, 4)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_with_empty_and_0d_tensors(shape, dtype):
    x = torch.randint(3, shape).to(dtype)
    for op in (aten.prod.dim_int, aten.any.dim, aten.all.dim, aten.max.dim, aten.argmin.default):
        assert_like_eager(op, x, -1)
    for op in (aten.sum.dim_IntList, aten.nansum.default, aten.mean.dim, aten.var_mean.correction):
        assert_like_eager(op, x, [-1])
    assert_like_eager(aten.cumprod.default, x, -1)
    assert_like_eager(aten.logsumexp.default, x, [-1])


def test_nansum_and_trace():
    x = torch.tensor([[1.0, math.nan, 2.0], [math.nan, 5.0, math.inf]])
    assert_like_eager(aten.nansum.default, x, [0])
    assert_like_eager(aten.trace.default, x)


@pytest.mark.parametrize("dims", [[2], [0, -2]])
def test_invalid_dims_are_left_to_aten(dims):
    with pytest.raises(Unsupported):
        Stepwise(aten.sum.dim_IntList, (torch.ones(2, 2), dims), {})


def test_variance_of_infinite_and_huge_values():
    x = torch.randn(20, 40)
    x[3, 7], x[5] = math.inf, x[5] * 1e19
    check(lambda x: (x.var(0), x.std(1), x.var()), x)


@pytest.mark.parametrize("dim", [0, 1])
def test_logcumsumexp(dim):
    x = torch.randn(9, 70) * 50
    check(lambda x: x.logcumsumexp(dim), x.clone().requires_grad_(), rtol=1e-4, atol=1e-5)
    x[:2, :2], x[4, 5], x[5, 9], x[7, 60] = -math.inf, math.inf, math.inf, math.nan
    check(lambda x: x.logcumsumexp(dim), x)


@pytest.mark.parametrize("dim", [0, -1])
def test_the_gradient_of_a_running_product_around_zeros(dim):
    x = torch.rand(6, 7) + 0.5
    x[0, 0] = x[1, 3] = x[1, 5] = x[2, 6] = x[4, 3] = 0
    x[3, 2], x[1, 6] = math.nan, math.inf
    check(lambda x: x.cumprod(dim), x.requires_grad_(), dynamic=dim < 0)


def test_the_second_derivative_of_a_running_product_at_a_zero():
    fn = torch.func.jacrev(torch.func.grad(lambda x: x.cumprod(0).sum()))
    compare(compile_strict(fn), fn, torch.tensor([2.0, 0.0, 3.0, 5.0]))
