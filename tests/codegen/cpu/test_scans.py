"""A long scan with few rows takes a whole vector of its terms at a time."""

import pytest
import torch
from torch import randn

from tests.codegen.cpu.test_schedule import extents, stages_of
from tests.support import check


def lanes_of(fn, *args):
    *_, (_, mapping, _) = stages_of(fn, *args)
    return extents(mapping.lanes)


def test_only_a_scan_that_can_be_regrouped_has_lanes_along_it():
    x = randn(2, 3001)
    assert lanes_of(lambda x: x.cumsum(1), x) == [3001]
    assert 3001 not in lanes_of(lambda x: x.cumsum(1), x.double())
    assert 3001 not in lanes_of(lambda x: x.cumprod(1), 1 + x / 1000)


@pytest.mark.parametrize("dynamic", [False, True])
def test_integers_are_exact(dynamic):
    def fn(x):
        return x.cumsum(1), (x > 0).flip(1).cumsum(1, dtype=torch.int16), (x | 1).cumprod(1)

    check(fn, torch.randint(-9, 9, (3, 2029)), exact=True, dynamic=dynamic)


@pytest.mark.parametrize("length", [1031, 70_001])
def test_a_nan_or_an_infinity_reaches_only_later_totals(length):
    for special in (torch.nan, torch.inf):
        x = randn(length)
        x[length - 22], x[length - 3] = special, -torch.inf
        check(lambda x: x.cumsum(0), x)


def test_a_total_never_falls_and_a_zero_never_changes_it():
    # Each tiny term is half a unit of float64, and the total lies midway between two float32s.
    x = (torch.rand(4, 4099) < 0.3) * 2.0**-53
    x[:, 0], x[:, 1] = 1, 2.0**-24
    steps = check(lambda x: x.cumsum(1), x)(x).diff(dim=1)
    assert (steps >= 0).all() and not steps[x[:, 1:] == 0].any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_flipped_rows_are_transposed_into_the_lanes(dynamic):
    def fn(x, y):
        padded = torch.nn.functional.pad(x.flip(1), (3, 2))
        return x.flip(1).cumsum(1), padded.cumsum(1), y.flip(1).T.contiguous()

    x, y = torch.randint(-9, 9, (37, 70)).double(), torch.randn(35, 45).bfloat16()
    check(fn, x, y, dynamic=dynamic, exact=True)
    assert 37 in lanes_of(lambda x: x.flip(1).cumsum(1), x)
