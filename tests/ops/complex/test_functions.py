"""The formulas of complex functions have eager's special values, and are accurate elsewhere."""

import math

import pytest
import torch

from dynabackend.ops.complex import operators
from tests.ops.stepwise import lowered

DTYPES = [torch.complex64, torch.complex128]
BINARY = {"mul": operators.MUL, "div": operators.DIV, "pow": operators.POW}


def ours(op, *operands):
    parts = [part.contiguous() for z in operands for part in (z.real, z.imag)]
    return torch.complex(*(lowered(op, parts, part) for part in range(2)))


def grid(dtype, sizes):
    values = [sign * size for size in (0.0, *sizes, math.inf) for sign in (1, -1)]
    values = torch.tensor([*values, math.nan], dtype=dtype.to_real())
    z = torch.view_as_complex(torch.cartesian_prod(values, values))
    return torch.cat([z, z[: -len(z) % 16]])  # eager's loop over the last few may differ


def assert_same_parts(actual, expected, operands, rtol):
    """A zero has eager's sign, unless an operand is not finite: C99 leaves many of those open."""
    actual, expected = map(torch.view_as_real, (actual, expected))
    tiny = torch.finfo(expected.dtype).tiny
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=rtol * tiny, equal_nan=True)
    counts = torch.stack(operands).isfinite().all(0)[:, None] & ~expected.isnan()
    assert torch.equal(actual.signbit()[counts], expected.signbit()[counts])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", operators.UNARY)
def test_special_values_and_the_ends_of_the_range(name, dtype):
    info = torch.finfo(dtype)
    overflowing = math.log(info.max) + 0.25
    z = grid(dtype, (info.tiny / 64, info.eps, 0.5, 1.0, 2.0, overflowing, info.max))
    assert_same_parts(ours(operators.UNARY[name], z), getattr(torch, name)(z), [z], 4 * info.eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", BINARY)
def test_special_pairs(name, dtype):
    huge = torch.finfo(dtype).max ** 0.75  # its square overflows
    z = grid(dtype, (0.5, 2.0) if name == "pow" else (1 / huge, 1.0, huge))
    x, y = z.repeat_interleave(len(z)), z.repeat(len(z))
    actual, expected = ours(BINARY[name], x, y), getattr(torch, name)(x, y)
    if name == "pow":  # a part may cancel
        is_usual = expected.isfinite() & (expected != 0)
        torch.testing.assert_close(actual[is_usual], expected[is_usual])
        actual, expected, x, y = (each[~is_usual] for each in (actual, expected, x, y))
    assert_same_parts(actual, expected, [x, y], 0)


@pytest.mark.parametrize("name", operators.UNARY)
def test_each_part_is_within_a_few_ulp(name):
    generator = torch.Generator().manual_seed(0)
    angle, exponent = torch.randn(2, 4000, generator=generator)
    z = torch.polar((exponent * torch.logspace(-7, 0, 4000)).exp(), angle * 2)
    true = torch.view_as_real(getattr(torch, name)(z.to(torch.complex128)))
    ulp = 2.0 ** (true.abs().log2().floor() - 23)
    assert ((torch.view_as_real(ours(operators.UNARY[name], z)) - true).abs() / ulp).max() <= 3
