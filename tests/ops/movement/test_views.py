import pytest
import torch

from dynabackend.ops.registry import aten
from tests.ops.stepwise import assert_like_eager
from tests.support import check, compare


def test_a_chain_of_views_is_one_kernel():
    def fn(x):
        heads = (x * 2).view(3, 7, 4, 10).permute(0, 2, 1, 3).reshape(12, 70)
        return heads[1::2, 3:].t().unsqueeze(0).expand(2, -1, -1) + 1

    check(fn, torch.randn(21, 40), kernels=1, exact=True)


def test_views_and_their_gradients_with_dynamic_sizes():
    def fn(x):
        y = x * 2
        first, second = y.chunk(2, 1)
        return first * 3, second[-1], y.t().flatten(), y.unfold(1, 4, 3) + 1, y.diagonal(1) + 1

    compiled = check(fn, torch.randn(5, 38, requires_grad=True), dynamic=True)
    compare(compiled, fn, torch.randn(9, 70, requires_grad=True))


def test_as_strided_reads_the_memory_of_an_intermediate():
    fn = lambda x: (x.t() * 2)[1:].as_strided((4, 19), (3, 2)) + 1
    check(fn, torch.randn(5, 37), exact=True)


def test_returned_views_share_memory_as_in_eager():
    def fn(x):
        y = x + 1
        return y[1:], y.t(), x[0]

    x = torch.randn(3, 5)
    rows, transposed, first = check(fn, x)(x)
    assert rows.data_ptr() == transposed[:, 1:].data_ptr()
    assert first.data_ptr() == x.data_ptr()


@pytest.mark.parametrize(
    "call",
    [
        (aten.permute_copy.default, [1, 0]),
        (aten.slice_copy.Tensor, 1, -9, 99, 2),
        (aten.select_copy.int, 0, -1),
        (aten.split_copy.Tensor, 2, 1),
        (aten.expand_copy.default, [2, -1, 5]),
        (aten.narrow_copy.default, 1, -3, 2),
        (aten.narrow_copy.default, 1, -3, 4),
        (aten.as_strided.default, [4, 3], [3, 2]),
        (aten.as_strided.default, [4, 4], [3, 2]),
        (aten.select.int, 0, 3),
        (aten.expand.default, [-1, 3, 5]),
        (aten.permute.default, [0, 0]),
        (aten.view.default, [-1, 4]),
        (aten.split.Tensor, 0, 0),
        (aten.unfold.default, 0, 4, 1),
    ],
    ids=str,
)
def test_copies_and_invalid_arguments(call):
    assert_like_eager(call[0], torch.randn(5, 3).t(), *call[1:])
