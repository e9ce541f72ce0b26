import pytest
import torch
import torch.nn.functional as F

from dynabackend.ops.registry import aten
from tests.ops.stepwise import assert_like_eager
from tests.support import check, compare


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_a_short_cat_fuses_with_both_sides():
    def fn(x):
        return torch.cat([-x[:, 19:], x[:, :19] * 2], 1) + x

    check(fn, torch.randn(5, 38), kernels=1, exact=True)


def test_joins_with_dynamic_sizes():
    def fn(x, y):
        long = torch.cat([x, y, x * 2, y, x + 1, y], 1)
        return torch.cat([x, y], 1), long, torch.stack([x, -x], -1), x.roll(2, 1), x.flip(1)

    compare(check(fn, leaf(3, 19), leaf(3, 37), dynamic=True), fn, leaf(4, 70), leaf(4, 11))


def test_an_empty_operand_still_promotes():
    def fn(x, flags, legacy):
        return torch.cat([x, legacy, flags]), torch.cat([flags, x[:0]])

    x = torch.randint(9, (3, 37), dtype=torch.int16)
    check(fn, x, x > 4, torch.empty(0, dtype=torch.float64), exact=True)


def test_fill_values_survive_fusion():
    def fn(x):
        padded = F.pad(x.exp(), (3, -2, 1, 0), value=-1.5)
        return padded.sum(1), padded * 2, F.pad(x.softmax(1), (0, 1, 2, 2)).amin(1)

    check(fn, leaf(5, 37), rtol=1e-5, atol=1e-5)


def test_rearrangements():
    def fn(x):
        return (
            *(F.pad(x, (2, 1, -1, 2), "reflect"), F.pad(x, (0, 3, 1, 1), "replicate")),
            *(F.pad(x, (1, 2, 1, 0), "circular"), x.repeat(1, 2, 1, 3), x.roll(5)),
            *(F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)),
            *(x.rot90(turns, (3, 1)) for turns in range(-1, 3)),
        )

    check(fn, leaf(2, 4, 6, 18))


def test_writes_into_views():
    def fn(x, y):
        z = x * 2
        z[1:, 2::3] = y[1:, :12]
        z[:, :20][2] = 7
        z.diagonal(-1).add_(y[0, :4])
        return z, torch.diag_embed(y[:2, :5], 1, 2, 0), x.diagonal(2), x[3, ::2]

    check(fn, leaf(5, 37), leaf(5, 19))


def test_fill_diagonal():
    fn = lambda x: [(m * 2).fill_diagonal_(7) for m in (x, x[:, :3].clone(), x[:, :5].t())]
    check(fn, leaf(5, 19), exact=True)


@pytest.mark.parametrize("pad", [[-2, 4], [-6, 8], [-2, -3], [0, 0]])
def test_negative_padding_crops(pad):
    assert_like_eager(aten.constant_pad_nd.default, torch.randn(2, 5), pad, 3)


def test_a_fill_value_that_overflows_is_refused():
    assert_like_eager(aten.constant_pad_nd.default, torch.ones(2, dtype=torch.int8), [1, 1], 300)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8], ids=str)
def test_interleaved_elements_are_stored_in_order(dtype, dynamic):
    fn = lambda *xs: [torch.stack(xs[:count], -1) for count in (2, 3, 4)]
    check(fn, *((torch.rand(77) * 99).to(dtype) for _ in range(4)), dynamic=dynamic, exact=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8], ids=str)
def test_loads_that_are_masked_wholly_partly_or_not_at_all(dtype):
    fn = lambda x, y: (torch.cat([x, y]), torch.cat([x, y], 1), x.flip(1))
    check(fn, *((torch.rand(5, 43) * 99).to(dtype) for _ in range(2)), exact=True)
