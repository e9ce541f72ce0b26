import pytest
import torch

from tests.support import check


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dynamic", [False, True])
def test_isin_fuses_with_what_surrounds_it(dtype, dynamic):
    def fn(x, stops):
        return torch.where(torch.isin(x + 1, stops), 0, x), torch.isin(x.t(), stops, invert=True)

    x, stops = torch.randint(20, (33, 50)).to(dtype), torch.randint(20, (2, 3)).to(dtype)
    check(fn, x, stops, exact=True, dynamic=dynamic)


def test_nan_is_in_nothing_and_zeros_are_equal():
    x = torch.tensor([torch.nan, -0.0, 1.0, torch.inf])
    check(torch.isin, x, torch.tensor([0.0, torch.nan, torch.inf]), exact=True)


def test_a_long_list_is_left_to_aten():
    check(lambda x, y: torch.isin(x * 2, y), torch.arange(500), torch.arange(300), fallbacks=1)


@pytest.mark.parametrize(("length", "dynamic"), [(7, False), (63, False), (64, False), (900, True)])
def test_a_search_probes_as_eager_does(length, dynamic):
    def fn(rows, x):
        return (
            torch.searchsorted(rows, x, side="right"),
            torch.bucketize(x.t() * 2, rows[1], out_int32=True),
            torch.searchsorted(rows[2].flip(0), 3, sorter=torch.arange(length).flip(0)),
            torch.bucketize(x.nan_to_num(0, 0, 0).int(), rows[1]),
        )

    rows = torch.randint(-9, 9, (3, length)).float().sort().values
    x = torch.randint(-20, 20, (3, 50)) / 2
    rows[0, length // 2 :], x[:, 0], x[:, 1] = torch.nan, torch.nan, torch.inf
    check(fn, rows, x, exact=True, dynamic=dynamic)
