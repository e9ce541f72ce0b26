"""Programs with complex tensors become real kernels, and give eager's results and gradients."""

import functools
import math

import pytest
import torch

import dynabackend
from dynabackend.backend import backend
from tests.support import Compiled, assert_same, check, compare, compile_strict
from tests.tracing import Traced


def z(*shape, dtype=torch.complex64, grad=True):
    return torch.randn(shape, dtype=dtype, requires_grad=grad)


def x(*shape, grad=True):
    return z(*shape, dtype=torch.float32, grad=grad)


def traced(fn, dynamic=False, **options):
    compiled = Compiled()
    settings = {"options": {"strict": True, **options}, "observer": compiled.compilations.append}
    compiled.function = Traced(fn, functools.partial(backend, **settings), dynamic)
    return compiled


def check_traced(fn, *args, fallbacks=(), dynamic=False, rtol=1e-4, atol=1e-5, **options):
    compiled = traced(fn, dynamic, **options)
    compare(compiled, fn, *args, rtol=rtol, atol=atol)
    assert compiled.launches
    assert {text.split(".")[1] for text in compiled.fallbacks} == set(fallbacks)
    return compiled


def fourier_sum(points, frequencies, weights):
    return [torch.exp(-2j * math.pi * (frequencies @ points.T)) @ weights]


PROGRAMS = {
    "arithmetic": lambda a, b, r: [a * b - 2j / a + (1 - b) / r, torch.add(a, r, alpha=1j), -a],
    "functions": lambda a, b, r: [a.exp() + b.log(), a.sqrt() * b.sin(), (1j * r).exp()],
    "powers": lambda a, b, r: [a**2 + b**-0.5, a**b, 2**a, r**1.5j],
    "polar": lambda a, b, r: [torch.polar(a.abs(), b.angle() * r), a.sgn(), a == b],
    "parts": lambda a, b, r: [torch.complex(r, (a * b).conj().imag), a.real * a.imag],
    "reductions": lambda a, b, r: [(a * r).sum(0), a.mean(), a.cumsum(1), a.norm(dim=1)],
    "products": lambda a, b, r: [a @ a.mH, a @ b, torch.vdot(b, a[0]), torch.outer(b, b)],
    "movement": lambda a, b, r: [
        torch.cat([a.T.flip(0), b[:, None]], 1).reshape(-1)[::2] * 2,
        torch.where(r > 0, a, 1j).chunk(2, 1)[1].clone(),
        a[torch.tensor([2, 0])].to(torch.complex128),
    ],
}


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in PROGRAMS), ("parts", True)]
)
def test_results_and_gradients(name, dynamic):
    check_traced(PROGRAMS[name], z(3, 10), z(10), x(3, 10), dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_arithmetic_has_eagers_bits(dtype):
    def fn(a, b):
        return [a + b, a - b, a * b, a / b, a / b.real, a * 2, 1 - a, a * 1e300]

    values = torch.tensor([0.0, -0.0, 1.0, -2.0, math.inf, math.nan], dtype=dtype.to_real())
    parts = torch.cartesian_prod(*[values] * 4)
    a, b = torch.complex(parts[:, 0], parts[:, 1]), torch.complex(parts[:, 2], parts[:, 3])
    compiled = traced(fn)
    for pair in zip(compiled(a, b), fn(a, b), strict=True):
        actual, expected = map(torch.view_as_real, pair)
        assert_same(actual, expected, exact=True)
        assert torch.equal(*(t.signbit() & ~t.isnan() for t in (actual, expected)))
    assert compiled.launches and not compiled.fallbacks


def test_products_along_a_dim():
    a = torch.polar(torch.rand(5, 70) * 0.2 + 0.9, torch.randn(5, 70))
    check_traced(lambda a: [a.prod(1), a.prod(0, keepdim=True), a[0].prod()], a)


def test_a_fourier_sum_is_one_kernel_with_one_sine_and_one_cosine():
    args = torch.rand(700, 2), x(900, 2, grad=False), z(700, grad=False)
    (launch,) = check_traced(fourier_sum, *args, atol=1e-3, memory_budget=0).launches
    nodes = [node for nest in launch.kernel.nests for node in nest.nodes]
    prims = [node.prim for node in nodes if hasattr(node, "prim")]
    assert sorted(prim.name for prim in prims if prim.is_math) == ["cos", "sin"]


def test_a_fourier_sum_trains_in_linear_memory():
    args = torch.rand(700, 2, requires_grad=True), x(900, 2), z(700)
    compiled = check_traced(fourier_sum, *args, rtol=1e-3, atol=2e-2, memory_budget=0)
    assert max(t.estimated_numel for k in compiled.launches for t in k.tensors) < 10_000


def test_an_imaginary_exponent_that_is_not_finite():
    angle = torch.tensor([0.0, -0.0, 1.0, math.inf, math.nan])
    check_traced(lambda t: [torch.view_as_real((2j * t).exp())], angle)


def test_ffts_stay_calls_with_fused_neighbours():
    def fn(signal, gain):
        return [torch.fft.irfft(torch.fft.rfft(signal * 2) * gain.exp()).abs()]

    ffts = ("_fft_r2c", "_fft_c2r")
    compiled = check_traced(fn, x(4, 16, grad=False), z(9, grad=False), fallbacks=ffts)
    assert len(compiled.launches) <= 4


def test_a_large_product_of_stored_matrices_stays_with_the_library():
    compiled = check_traced(lambda a, b: [(a @ b.mH).abs()], z(40, 40), z(40, 40), atol=1e-4)
    assert set(compiled.library_calls) == {"aten.mm.default"}


def test_results_have_eagers_strides_and_aliases():
    def fn(a):
        b = a.permute(2, 0, 1) * 2
        return b, b.real, b[1], a.conj(), b.abs()

    a = z(3, 4, 5, grad=False)
    b, real, row, conjugate, _ = check(fn, a)(a)
    assert real.data_ptr() == b.data_ptr() and row.data_ptr() == b[1].data_ptr()
    assert conjugate.is_conj() and conjugate.data_ptr() == a.data_ptr()


def test_a_result_is_no_view_and_may_be_modified():
    a = z(9)
    result = traced(lambda a: [a * 2j])(a)[0]
    assert not result._is_view()
    assert_same(torch.autograd.grad(result.mul_(3).real.sum(), a), (torch.full_like(a, -6j),))


def test_inputs_and_gradients_with_the_conjugate_bit():
    fn = lambda a, b: [a * b.exp()]
    a, b, gradient = z(9), z(9), z(9, grad=False).conj()
    compiled = traced(fn)
    ours, theirs = (torch.autograd.grad(f(a.conj(), b), (a, b), gradient) for f in (compiled, fn))
    assert_same(ours, theirs)
    assert compiled.launches and not compiled.fallbacks


def test_an_input_that_is_updated_gives_its_old_values_to_the_backward_pass():
    def gradient(f, a, w):
        state = a.clone()
        return torch.autograd.grad(f(state, w)[0].abs().sum(), w), state

    fn = lambda state, w: [state.clone() * w + state.mul_(2j)]
    a, w = z(9, grad=False), z(9)
    assert_same(gradient(traced(fn), a, w), gradient(fn, a, w))


def test_verify_compares_with_eagers_complex_ops():
    args = z(3, 10, grad=False), z(10, grad=False), x(3, 10, grad=False)
    check_traced(PROGRAMS["functions"], *args, verify=True)


def test_second_derivatives():
    compiled = compile_strict(lambda a, r: (a * torch.exp(1j * r)).abs() * a)
    args = z(3, dtype=torch.complex128), z(3, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(compiled, args)
    assert [done.role for done in compiled.compilations].count("backward") >= 2


def test_reports_and_standalone_graphs():
    fn, args = lambda a, r: (a * torch.exp(1j * r)).sum(0), (z(9, 4, grad=False), x(4, grad=False))
    report = dynabackend.explain(fn)(*args)
    assert len(report.kernels) == 1 and not report.fallbacks
    standalone = dynabackend.compile_graph(torch.fx.symbolic_trace(fn), options={"strict": True})
    assert_same(standalone(*args), fn(*args))
