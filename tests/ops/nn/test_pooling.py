import math
import re

import pytest
import torch
import torch.nn.functional as F

from dynabackend.ops.registry import aten
from tests.ops.stepwise import assert_like_eager
from tests.support import check, compare


def pools(x):
    return (
        *F.max_pool2d(x, 3, 2, 1, return_indices=True),
        F.max_pool2d(x, (3, 7), 1, (1, 2), 2, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (3, 5)),
        F.interpolate(x, scale_factor=2),
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_pooling_and_its_gradients(layout):
    check(pools, torch.randn(2, 19, 7, 37).contiguous(memory_format=layout).requires_grad_())


def test_pooling_fuses_with_its_input_for_every_size():
    fn = lambda x: F.max_pool2d(x.relu(), 2) + F.avg_pool2d(x, 2)
    compiled = check(fn, torch.randn(2, 3, 11, 37), dynamic=True, kernels=1)
    compare(compiled, fn, torch.randn(4, 5, 6, 70))


@pytest.mark.parametrize("kernel", [3, 5])
def test_the_last_nan_wins_and_else_the_first_maximum(kernel):
    x = torch.randint(2, (3, 6, 7)).float()
    x[0], x[1, 2, 2], x[1, 3, 1] = -math.inf, math.nan, math.nan
    assert_like_eager(aten.max_pool2d_with_indices.default, x, [kernel], [1], [1])
    assert_like_eager(aten.adaptive_max_pool2d.default, x, [kernel - 1, 2])


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("divisor", [(True, None), (False, None), (True, 5)])
@pytest.mark.parametrize("window", [([2, 5], [3, 2], [1, 2]), ([5], [1], [0])])
def test_the_divisor_of_an_average(ceil_mode, divisor, window):
    args = torch.randn(2, 7, 8), *window, ceil_mode, *divisor
    pooled = assert_like_eager(aten.avg_pool2d.default, *args)
    assert_like_eager(aten.avg_pool2d_backward.default, torch.randn_like(pooled), *args)


@pytest.mark.parametrize("size", [[2, 4], [4, 3], [9, 17]])
def test_adaptive_windows(size):
    x = torch.randn(2, 6, 8)
    pooled = assert_like_eager(aten._adaptive_avg_pool2d.default, x, size)
    assert_like_eager(aten._adaptive_avg_pool2d_backward.default, torch.randn_like(pooled), x)
    indices = aten.adaptive_max_pool2d(x, size)[1]
    assert_like_eager(aten.adaptive_max_pool2d.default, x, size)
    assert_like_eager(aten.adaptive_max_pool2d_backward.default, pooled, x, indices)


def test_large_windows_for_every_size():
    def fn(x):
        sliding = F.max_pool2d(x, 5, 2, 2, return_indices=True), F.avg_pool2d(x, 5, 3, 1)
        return sliding, F.adaptive_avg_pool2d(x, (3, 5)), F.adaptive_max_pool2d(x, (4, 2))

    compiled = check(fn, torch.randn(2, 3, 11, 37, requires_grad=True), dynamic=True)
    for height, width in (9, 20), (6, 3):  # the last has more windows than elements
        compare(compiled, fn, torch.randn(2, 3, height, width, requires_grad=True))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (2, 3, 1), (3, 1, 1)])
def test_maxima_and_their_gradients_at_the_edges(layout, window):
    x = torch.randint(3, (2, 8, 7, 10)).float().contiguous(memory_format=layout)
    x[0, 0], x[1, 1, 0, 0], x[1, 2, -1, -2:] = -math.inf, math.nan, math.nan
    args = x, *([n] for n in window), [1], True
    assert_like_eager(aten.max_pool2d_with_indices.default, *args)
    pooled, indices = aten.max_pool2d_with_indices(*args)
    backward = aten.max_pool2d_with_indices_backward.default
    assert_like_eager(backward, torch.randn_like(pooled), *args, indices)


def test_chained_pools_in_half_precision_have_few_gathers_for_llvm_to_expand():
    fn = lambda x: F.avg_pool2d(F.avg_pool2d(x, 3), 3)
    (compilation,) = check(fn, torch.randn(2, 3, 81, 81).bfloat16()).compilations
    for kernel in compilation.kernels.values():
        assert len(re.findall(r"call .* @llvm.masked.gather.v\d+i16", kernel.source)) <= 40
        assert len(kernel.source.splitlines()) < 6000
