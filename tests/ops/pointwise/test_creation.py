"""Factories, ranges, copies and conversions."""

import itertools
import math

import pytest
import torch

from dynabackend.errors import Unsupported
from tests.ops.stepwise import DTYPES, FLOATS, agrees, edge_values, layout, lowered

aten = torch.ops.aten
FORMATS = [None, torch.preserve_format, torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("dtype", [None, *DTYPES], ids=str)
def test_fills(dtype):
    like = torch.ones(3, 2, dtype=torch.int16).t()
    for value in (True, 3, -3, 300, 2.7, -0.0, 1e6, math.inf, math.nan):
        agrees(aten.full.default, [2, 3], value, dtype=dtype, exact=True)
        agrees(aten.full_like.default, like, value, dtype=dtype, exact=True)
        agrees(aten.new_full.default, like, [4], value, dtype=dtype, exact=True)
    for op in (aten.zeros.default, aten.ones.default):
        assert agrees(op, [2, 0, 3], dtype=dtype)
        assert agrees(op, [], dtype=dtype)
        assert not agrees(op, [2, -1], dtype=dtype)
    assert agrees(aten.new_ones.default, like, [4], dtype=dtype)
    assert agrees(aten.scalar_tensor.default, 3, dtype=dtype)
    assert agrees(aten.eye.default, 3, dtype=dtype)
    assert agrees(aten.eye.m, 3, 5, dtype=dtype)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_memory_formats(format):
    image = torch.arange(240.0).view(2, 10, 4, 3)
    for x in (image, image.permute(0, 3, 1, 2), image.permute(3, 1, 0, 2)[:, ::2], image[0].mT):
        agrees(aten.clone.default, x, memory_format=format)
        agrees(aten.ones_like.default, x, memory_format=format)
        agrees(aten._to_copy.default, x, dtype=torch.int32, memory_format=format)


def test_empty_tensors_have_eagers_layout():
    like = torch.ones(3, 2).t()
    cases = [
        (aten.empty.memory_format, [2, 3]),
        (aten.empty_like.default, like),
        (aten.new_empty.default, like, [5]),
        (aten.empty_strided.default, [2, 3], [1, 2]),
        (aten.new_empty_strided.default, like, [2, 3], [1, 2]),
        (aten.empty_permuted.default, [2, 3, 4], [2, 0, 1]),
    ]
    for op, *args in cases:
        assert layout(lowered(op, *args)) == layout(op(*args))
    with pytest.raises(Unsupported, match="not dense"):
        lowered(aten.empty_strided.default, [2, 3], [8, 2])


def test_deterministic_mode_marks_empty_tensors():
    torch.use_deterministic_algorithms(True)
    try:
        for dtype in (torch.float32, torch.int32, torch.bool):
            assert agrees(aten.empty.memory_format, [3], dtype=dtype)
    finally:
        torch.use_deterministic_algorithms(False)


def test_conversions_between_all_dtypes():
    for source, target in itertools.product(DTYPES, repeat=2):
        x = edge_values(source)
        if source.is_floating_point and not target.is_floating_point and target != torch.bool:
            x = x[x.abs() < 128]
        assert agrees(aten._to_copy.default, x, dtype=target, exact=True)
        assert agrees(aten.copy.default, torch.zeros(len(x), 2, dtype=target).t(), x, exact=True)


@pytest.mark.parametrize("dtype", [None, *DTYPES], ids=str)
def test_arange(dtype):
    agrees(aten.arange.default, 7, dtype=dtype, exact=True)
    agrees(aten.arange.start, 3, 3, dtype=dtype, exact=True)
    for bounds in ((2, 11, 3), (11, 2, -3), (2, 12, 5), (0, 5, 0), (5, 0, 1), (0, 5, -1)):
        agrees(aten.arange.start_step, *bounds, dtype=dtype, exact=True)


@pytest.mark.parametrize("dtype", [None, *FLOATS], ids=str)
def test_fractional_ranges(dtype):
    for bounds in ((0, 1, 0.1), (1.5, -2, -0.25), (0.0, 40.0, 1), (0, math.inf, 1.0), (1.0, 0, 1)):
        agrees(aten.arange.start_step, *bounds, dtype=dtype)
    for steps in (0, 1, 2, 5, 33):
        assert agrees(aten.linspace.default, -1, 3, steps, dtype=dtype)
        assert agrees(aten.linspace.Tensor_Scalar, torch.tensor(-1), 3, steps, dtype=dtype)
        assert agrees(aten.logspace.default, -1, 3, steps, 2.0, dtype=dtype)


def test_linspace_hits_both_ends():
    values = lowered(aten.linspace.default, 0.1, 0.7, 1001)
    assert torch.equal(values[[0, -1]], torch.tensor([0.1, 0.7]))


def test_large_integers_stay_exact():
    assert agrees(aten.arange.start, 2**60 + 1, 2**60 + 5, exact=True)
    assert agrees(aten.full.default, [2], 2**60 + 1, exact=True)
