"""Matrix products of 8-bit integers."""

import pytest
import torch
from torch import randn

from tests.support import check, own_kernels


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


@pytest.mark.parametrize("terms", [1024, 1100])
def test_integer_products_are_exact(terms, monkeypatch):
    own_kernels(monkeypatch)
    a, b = int8(33, terms), int8(terms, 40)
    a[0], b[:, 0], b[0, 0] = -128, -128, 1  # the largest odd sum
    a[0, 0] = 1
    assert not check(torch._int_mm, a, b, exact=True).library_calls


@pytest.mark.parametrize("rows", [1, 20])
def test_packed_int8_weights(rows, monkeypatch):
    own_kernels(monkeypatch)
    fn = lambda *args: torch._weight_int8pack_mm(*args).relu()
    args = randn(rows, 256).bfloat16(), int8(48, 256), (randn(48) / 100).bfloat16()
    assert not check(fn, *args, kernels=1).library_calls


def test_packed_int4_weights_are_a_call_with_fused_neighbours():
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (64, 128)).int(), 1)
    fn = lambda x, w, s: torch._weight_int4pack_mm_for_cpu(x * 2, w, 32, s).relu() + 1
    assert len(check(fn, randn(3, 128), packed, randn(4, 64, 2), kernels=2).library_calls) == 1
