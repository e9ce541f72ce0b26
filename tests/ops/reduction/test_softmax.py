import math

import pytest
import torch

from tests.support import check, compare


def both(x, dim):
    return x.softmax(dim), x.log_softmax(dim)


@pytest.mark.parametrize("dim", [-1, 0])
def test_values_and_gradients(dim):
    check(lambda x: both(x, dim), torch.randn(37, 21, requires_grad=True).t())


def test_rows_with_infinities_and_nans():
    x = torch.randn(7, 37) * 200
    x[0], x[1, 36], x[2, 3], x[3, :30] = -math.inf, math.inf, math.nan, -math.inf
    x[4] = torch.finfo(torch.float32).min
    check(lambda x: (*both(x, 1), torch.ops.aten._safe_softmax(x, 1)), x)


def test_half_precision_rounds_once():
    check(lambda x: both(x, 1), torch.randn(5, 70, dtype=torch.float16), atol=1e-3, rtol=1e-3)


def test_a_masked_softmax_is_one_kernel_for_every_size():
    def fn(x, mask):
        return (x * 0.125 + mask).softmax(-1)

    compiled = check(fn, torch.randn(3, 11, 37), torch.randn(37), kernels=1, dynamic=True)
    compare(compiled, fn, torch.randn(2, 5, 130), torch.randn(130))
    assert len(compiled.launches) == 1
