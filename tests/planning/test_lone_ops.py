"""Ops with nothing to fuse, whose kernels must walk memory as well as ATen's do."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from tests.support import check, compare

both_shapes = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def stores_of(compiled):
    return [s for x in compiled.launches for nest in x.kernel.nests for s in nest.stores]


@both_shapes
def test_a_concatenation_of_stored_tensors_copies_each_piece(dynamic):
    def fn(a, b):
        return torch.cat([a, b.mT, a[:, 1:]], 1)

    args = randn(3, 200, 150), randn(3, 150, 70).double()
    assert len(stores_of(check(fn, *args, kernels=1, exact=True, dynamic=dynamic))) == 3


def test_a_concatenation_of_formulas_or_short_runs_stays_one_formula():
    x = randn(400, 400)
    for fn in (lambda x: torch.cat([x * 2, x]), lambda x: torch.stack([x, x.T], -1)):
        assert len(stores_of(check(fn, x, kernels=1))) == 1


@pytest.mark.parametrize(
    ("mode", "pad", "dtype", "dynamic"),
    [
        ("reflect", (3, 1, 0, 4), torch.float32, False),
        ("reflect", (2, 2, 4, 4), torch.bfloat16, True),
        ("replicate", (1, 9, 2, 3), torch.float64, True),
        ("replicate", (1, 0, 2, 2, 1, 1), torch.float32, False),
        ("replicate", (-3, 2, 4, -6), torch.float32, False),
        ("reflect", (6, 5, 1, 1), torch.float32, True),
        ("reflect", (4, -2, -1, 3), torch.float32, True),
    ],
)
def test_a_border_and_its_gradient_neither_gather_rows_nor_scatter(mode, pad, dtype, dynamic):
    x = randn(2, 3, 5, 7, dtype=dtype, requires_grad=True)
    compiled = check(lambda x: F.pad(x, pad, mode), x, dynamic=dynamic, rtol=0.02, atol=0.02)
    assert not any(store.colliding for store in stores_of(compiled))
    for nest in (nest for launch in compiled.launches for nest in launch.kernel.nests):
        assert all(x.index.stride(nest.stores[0].over[-1]) is not None for x in nest.loads)


@both_shapes
def test_a_strided_window_is_written_by_a_kernel(dynamic):
    def fn(x, new):
        return (x * 2).as_strided_scatter(new, (3, 4), (2, 9), 5)

    args = randn(5, 8, requires_grad=True), randn(3, 4, requires_grad=True)
    assert check(fn, *(x.detach() for x in args), exact=True, dynamic=dynamic).launches
    compare(torch.compile(fn, backend="dynabackend"), fn, *args, exact=True)


def test_a_window_that_overlaps_itself_is_left_to_aten():
    def fn(x, new):
        return (x * 2).as_strided_scatter(new.expand(3, 4).contiguous(), (3, 4), (2, 1))

    check(fn, randn(20), randn(()), fallbacks=1, exact=True)


def test_the_distances_of_pairs_are_not_stored_for_the_sake_of_a_call():
    x = randn(300, 40)
    assert not check(lambda x: F.pdist(x).amax(), x).library_calls
    assert check(lambda x: (F.pdist(x), x + 1), x).library_calls == ["aten._pdist_forward.default"]


def test_a_copy_with_a_few_changes_is_copied_and_then_patched():
    fn = lambda x, new: x.diagonal_scatter(new)
    assert len(stores_of(check(fn, randn(700, 700), randn(700), kernels=1, exact=True))) == 2
    assert len(stores_of(check(lambda x, new: fn(x * 2, new), randn(700, 700), randn(700)))) == 1
