"""Each factorisation and solve gives eager's values and strides."""

import itertools
import math

import pytest
import torch
from torch import randn

from dynabackend.errors import Unsupported
from tests.ops.stepwise import agrees, assert_like_eager, lowered

aten = torch.ops.aten
FLAGS = list(itertools.product([False, True], repeat=2))


def doubles(*shape):
    return randn(shape, dtype=torch.float64)


def positive(*shape):
    root = doubles(*shape, shape[-1])
    return root @ root.mT + torch.eye(shape[-1])


@pytest.mark.parametrize("size", [0, 1, 2, 3, 5])
def test_factorisations(size):
    general = [aten.linalg_inv_ex, aten._linalg_det, aten._linalg_slogdet, aten.linalg_lu]
    for a in (doubles(2, 7, size, size), doubles(9, size, size).mT, doubles(size, size)):
        assert all(agrees(op.default, a) for op in general)
    for upper in (False, True):
        spoiled = torch.full((size, size), math.nan).triu(1)
        a = positive(9, size) + (spoiled.T if upper else spoiled)
        assert agrees(aten.linalg_cholesky_ex.default, a, upper=upper)


@pytest.mark.parametrize("sides", [(2, 4), (4, 3), (3, 0), (8, 8)])
def test_pivots_and_their_unpacking(sides):
    a = doubles(20, *sides)
    assert agrees(aten.linalg_lu_factor_ex.default, a)
    for flags in FLAGS[1:]:
        assert agrees(aten.lu_unpack.default, *torch.linalg.lu_factor(a), *flags)


@pytest.mark.parametrize("count", [1, 2, 11])
def test_solves(count):
    a = doubles(4, 1, 3, 3)
    for left, flag in FLAGS:
        b = doubles(5, 3, count) if left else doubles(5, count, 3)
        for upper in (False, True):
            options = {"upper": upper, "left": left, "unitriangular": flag}
            assert agrees(aten.linalg_solve_triangular.default, a, b, **options)
        assert agrees(aten._linalg_solve_ex.default, a.mT if flag else a, b, left=left)
        factors = torch.linalg.lu_factor(a)
        assert agrees(aten.linalg_lu_solve.default, *factors, b, left=left, adjoint=flag)
        assert agrees(aten.cholesky_solve.default, doubles(5, 3, count), a, flag)
    for b in (doubles(3), doubles(4, 1, 3)):
        assert agrees(aten._linalg_solve_ex.default, a, b)


def test_pivots_that_a_caller_makes_up():
    factors, b = doubles(30, 4, 4), doubles(30, 4, 2)
    pivots = torch.randint(1, 5, (30, 4), dtype=torch.int32)
    for adjoint in (False, True):
        assert agrees(aten.linalg_lu_solve.default, factors, pivots, b, adjoint=adjoint)
    for pivots[17, 2] in (0, 5):
        assert assert_like_eager(aten.linalg_lu_solve.default, factors, pivots, b) is None


def test_info_and_determinants_of_singular_matrices():
    a = positive(6, 4)
    a[0], a[1, :, 2], a[2, 3], a[3, 1, 1], a[4, 2, 2] = 0, 0, 0, -1, math.nan
    for op in (aten.linalg_inv_ex, aten.linalg_cholesky_ex, aten.linalg_lu_factor_ex):
        assert torch.equal(lowered(op.default, a)[-1], op(a)[-1]) and op(a)[-1].any()
    assert lowered(aten.linalg_cholesky_ex.default, a[:4])[0].isfinite().all()
    ours = lowered(aten._linalg_det.default, a)[0], *lowered(aten._linalg_slogdet.default, a)[:2]
    torch.testing.assert_close(ours, (a.det(), *a.slogdet()), equal_nan=True)


def test_a_repeated_row_is_always_found():
    a = randn(200, 5, 5)
    a[:, 3] = -2 * a[:, 1]
    assert lowered(aten.linalg_inv_ex.default, a)[1].all()


@pytest.mark.parametrize("size", [3, 6])
def test_ill_conditioned_matrices_keep_eagers_accuracy(size):
    u, v = torch.linalg.qr(doubles(2, 500, size, size))[0]
    spectrum = torch.logspace(0, -5, size, dtype=torch.float64)
    a, spread, b = (u * spectrum @ v).float(), (u * spectrum @ u.mT).float(), randn(500, size, 1)
    for op, args in [
        (aten.linalg_inv_ex, [a]),
        (aten._linalg_slogdet, [a]),
        (aten._linalg_solve_ex, [a, b]),
        (aten.linalg_cholesky_ex, [spread]),
    ]:
        pick = int(op is aten._linalg_slogdet)
        exact = op(*(x.double() for x in args))[pick]
        ours, eagers = ((x[pick] - exact).norm() for x in (lowered(op.default, *args), op(*args)))
        assert ours <= 1.5 * eagers, op


def test_other_matrices_are_left_to_the_library():
    for a in (randn(2, 9, 9), randn(2, 3, 3).half(), randn(2, 3, 4)):
        with pytest.raises(Unsupported):
            lowered(aten.linalg_inv_ex.default, a)
