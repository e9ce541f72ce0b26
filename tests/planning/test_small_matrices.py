"""Programs on small matrices are one kernel, and raise eager's errors."""

import functools

import pytest
import torch
from torch import linalg, randn

from benchmarks.gpu_counts import gpu_kernels
from benchmarks.programs import indexed, matrices
from benchmarks.programs.matrices import covariances
from benchmarks.programs.recurrences import looped, scanned
from tests.calling.test_second_order import check_penalty
from tests.recurrence.programs import recurrences_in
from tests.support import assert_same, check, compare, compile_strict

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def leaves(*args):
    return [x.requires_grad_() for x in args]


def assert_raises_like(eager, compiled, *args):
    with pytest.raises(RuntimeError) as expected:
        eager(*args)
    with pytest.raises(expected.type) as actual:
        compiled(*args)
    assert (actual.type, str(actual.value)) == (expected.type, str(expected.value))


@pytest.mark.parametrize("builder", [indexed.small_gaussians, matrices.splat_covariances])
def test_a_chain_of_small_matrices_is_one_kernel(builder):
    fn, args = builder(77)
    check(fn, *args, kernels=1, **CLOSE)


def test_any_batch_shares_one_kernel_with_its_gradient():
    fn, args = indexed.small_gaussians(77)
    compiled = check(fn, *leaves(*args), kernels=2, dynamic=True, **CLOSE)
    compare(compiled, fn, *leaves(*indexed.small_gaussians(90)[1]), **CLOSE)
    assert len(compiled.launches) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [2, 3, 5])
def test_records_of_any_length_and_stride(size, dtype):
    fn = lambda a, b: (linalg.cholesky(a), linalg.solve_triangular(a, b, upper=True))
    a = covariances(2 * 37, size).to(dtype)[::2]
    check(fn, a, randn(37, size, 4, dtype=dtype)[..., 1:], **CLOSE)


def test_a_mixture_streams_with_its_gradient():
    fn, args = matrices.gaussian_mixture(300)
    compiled = check(fn, *leaves(*args), memory_budget=0, rtol=1e-3, atol=1e-3)
    assert max(x.estimated_numel for each in compiled.launches for x in each.written) < 300 * 33


def test_a_matrix_that_is_assigned_element_by_element():
    def fn(angle, b):
        turn = angle.new_zeros(len(angle), 3, 3)
        turn[:, 0, 0], turn[:, 0, 1], turn[:, 1, 0] = angle.cos(), -angle.sin(), angle.sin()
        turn[:, 1, 1], turn[:, 2, 2] = angle.cos(), 2
        return linalg.cross(linalg.solve(turn, b), b)

    check(fn, randn(41), randn(41, 3), kernels=1, **CLOSE)


def test_a_recomputed_product_keeps_its_bits():
    fn = lambda a, b: (linalg.cross(a[:, None], b[None]) * a[:, None].sin()).sum(-1).amin(1)
    check(fn, *leaves(randn(70, 3), randn(90, 3)), memory_budget=0, **CLOSE)


def test_second_derivatives():
    def fn(a, b):
        return linalg.solve(a, b) * linalg.slogdet(a)[1][:, None] + linalg.cholesky(a)[:, 1]

    check_penalty(fn, *leaves(covariances(19, 2).double(), randn(19, 2).double()))


@pytest.mark.parametrize(
    "op",
    [
        linalg.inv,
        linalg.cholesky,
        linalg.lu_factor,
        torch.cholesky_inverse,
        lambda a: linalg.solve(a, a),
        lambda a: linalg.solve_ex(a, a, check_errors=True),
    ],
)
def test_an_error_names_the_matrix_even_if_nothing_uses_it(op):
    def fn(a, calls):
        op(a)
        return calls.add_(1)

    a, calls = covariances(35, 2).view(5, 7, 2, 2), torch.zeros(3)
    compiled = check(fn, a, calls)
    a[3, 2, 1] = a[3, 2, :, 1] = a[4, 0] = 0
    assert_raises_like(fn, compiled, a, calls)
    assert not calls.any()


def test_the_error_of_a_single_matrix_names_none():
    assert_raises_like(linalg.inv, check(lambda a: linalg.inv(a), torch.eye(2)), torch.ones(2, 2))


@pytest.mark.parametrize("run", [scanned, looped])
def test_a_kalman_filter_is_one_kernel(run):
    fn, args = matrices.kalman_filter(37, 9, run)
    compiled = compile_strict(fn)
    assert_same(compiled(*args), matrices.kalman_filter(1, 1, looped)[0](*args), **CLOSE)
    assert len(recurrences_in(compiled)) == len(compiled.launches) == 1 and not compiled.fallbacks


def factorising(run):
    def step(state, a, b):
        state = linalg.inv(a) @ state + linalg.cholesky(b)
        return state, state.sum(-1)

    return lambda a, b: run(step, torch.zeros_like(a[0]), a, b)


def test_a_loop_has_gradients_and_raises_for_its_first_failure():
    a, b = leaves(*(covariances(5 * 21, 2).view(5, 21, 2, 2) for _ in "ab"))
    compiled, eager = compile_strict(factorising(scanned)), factorising(looped)
    compare(compiled, eager, a, b, **CLOSE)
    assert len(recurrences_in(compiled)) == 2 and not compiled.fallbacks
    for spoiled, step, element in [(a, 4, 0), (b, 2, 19), (b, 3, 1), (a, 2, 20)]:
        spoiled.detach()[step, element] = 0
        assert_raises_like(eager, compiled, a, b)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "builder",
    [
        indexed.small_gaussians,
        indexed.patch_filter,
        functools.partial(matrices.kalman_filter, 20_000, 3),
        matrices.gaussian_mixture,
    ],
    ids=["gaussians", "patches", "kalman", "mixture"],
)
def test_a_gpu_thread_keeps_its_matrices_in_registers(builder):
    pytest.importorskip("triton")
    fn, args = builder()
    compiled = compile_strict(fn, target="cuda:90", dry_run=True)
    compiled(*args)
    kernels = gpu_kernels(compiled.compilations).values()
    assert {x.spilled_bytes for each in kernels for x in each.compile_ahead_of_time()} == {0}
    assert not compiled.fallbacks
