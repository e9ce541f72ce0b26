"""Digamma and the Bessel functions are compiled, and compared with mpmath and with eager."""

import math

import pytest
import torch

from benchmarks.special import FUNCTIONS, sample, worst_errors
from tests.ops.stepwise import agrees
from tests.support import check, compile_strict

# The lowerings of `modified_bessel_i0` and `modified_bessel_i1` are those of `i0` and `i1`.
DISTINCT = [name for name in FUNCTIONS if not name.startswith("modified_bessel_i")]
SPECIAL_VALUES = [0.0, -0.0, math.inf, -math.inf, math.nan, -1, -2, -1.5, 1, 2, 8]


def aten_op(name):
    return getattr(torch.ops.aten, name if name in ("digamma", "i0") else f"special_{name}").default


@pytest.mark.parametrize("name", DISTINCT)
def test_errors_are_within_the_bounds(name):
    function = getattr(torch.special, name)
    operands = [sample(name, dtype, 96) for dtype in (torch.float32, torch.float64)]
    compiled = compile_strict(lambda *xs: [function(x) for x in xs])
    results = compiled(*operands)
    assert compiled.launches
    # Eager's largest float64 errors are over 2 ULP for all of these.
    for x, result, bound in zip(operands, results, (2, 4), strict=True):
        assert worst_errors(name, x, result)[0] <= bound


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values_and_types_are_eagers(name):
    x = torch.tensor(SPECIAL_VALUES)
    if name in ("bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1"):
        x = x[:-1]  # beyond 5, eager's float64 results have only six digits
    assert agrees(aten_op(name), x) and agrees(aten_op(name), x.double())
    assert agrees(aten_op(name), torch.arange(-2, 5)) and agrees(aten_op(name), x > 0)
    for dtype in (torch.float16, torch.bfloat16):
        agrees(aten_op(name), x.to(dtype))


def test_gradients_fuse_too():
    def fn(x):
        return x.lgamma() + x.i0() + torch.special.i1e(x) + torch.special.i0e(x) + x.erfc()

    check(fn, (torch.rand(9, 37, dtype=torch.float64) * 6 + 0.1).requires_grad_())


def test_functions_from_sleef_are_linked_into_kernels():
    def fn(x, y):
        return x.abs() ** y, torch.atan2(x, y), (x * 1e20).sin(), (x.float() * 1e9).cos()

    x, y = torch.randn(2, 101, dtype=torch.float64)
    check(fn, x, y)


def test_kernels_work_without_sleef(monkeypatch):
    monkeypatch.setattr("dynabackend.targets.cpu.with_sleef", lambda host: host)
    x = torch.randn(101, dtype=torch.float64)
    check(lambda x: (x.atan(), (x * 1e20).sin()), x)
