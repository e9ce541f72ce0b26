"""Tensors that are more than sizes, strides and a pointer are never read as plain memory."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from tests.support import assert_same, check, compare, compile_strict


def test_complex_numbers_pass_between_kernels():
    def fn(z, x):
        w = torch.complex(x + 1, x * 2) * z
        spectrum = torch.fft.rfft(x * 3).abs() + 1
        return w.real + w.imag, w.conj().imag * 2, torch.view_as_real(w).sum(-1), x * 1j, spectrum

    compiled = compile_strict(fn)
    z = torch.randn(19, dtype=torch.complex64, requires_grad=True)
    compare(compiled, fn, z, torch.randn(19, requires_grad=True), atol=1e-5, rtol=1e-5)
    assert compiled.launches


def test_conjugate_and_negative_bits_may_change_between_calls():
    fn = lambda z, x: (z.imag * 2 + x, x.clone(), x[1:].sum(), z.real - 1)
    compiled, z = compile_strict(fn), torch.randn(19, dtype=torch.complex64)
    for args in [(z, z.imag), (z.conj(), z.imag), (z, z.conj().imag)]:
        assert_same(compiled(*args), fn(*args))
    assert compiled.launches


def test_a_mutated_input_with_the_negative_bit():
    x = torch.randn(19)
    expected = x - 1
    compile_strict(lambda x: x.add_(1))(torch._neg_view(x))
    assert_same(x, expected)


@pytest.mark.parametrize(
    "make", [lambda: torch._neg_view(torch.randn(19)), lambda: torch._efficientzerotensor(19)]
)
def test_gradients_that_are_not_plain_memory(make):
    x, gradient = torch.randn(19, requires_grad=True), make()
    compiled = compile_strict(torch.sin)
    (actual,) = torch.autograd.grad(compiled(x), x, gradient)
    assert_same(actual, x.detach().cos() * gradient.clone())
    assert len(compiled.launches) == 2


def test_sparse_tensors():
    def fn(sparse, x):
        return torch.sparse.mm(sparse, x * 2).relu() + sparse.to_dense()

    compiled = compile_strict(fn, fullgraph=False)
    for convert in (torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr):
        args = convert(torch.randn(9, 9).relu()), torch.randn(9, 9)
        assert_same(compiled(*args), fn(*args))


def test_a_sparse_gradient():
    table = torch.nn.Embedding(9, 19, sparse=True)
    fn, indices = lambda i: table(i).sin().sum(), torch.tensor([1, 4, 1])
    compiled = compile_strict(fn)
    actual, expected = (torch.autograd.grad(f(indices), table.weight)[0] for f in (compiled, fn))
    assert actual.is_sparse
    assert_same(actual.to_dense(), expected.to_dense())
    assert compiled.launches


def test_quantised_tensors():
    def fn(q, x):
        again = torch.quantize_per_tensor(x * 2, 0.1, 3, torch.quint8)
        return q.dequantize() + again.dequantize() * x

    x = torch.randn(19)
    q = torch.quantize_per_tensor(x, 0.05, 1, torch.qint8)
    compiled = compile_strict(fn, fullgraph=False)
    assert_same(compiled(q, x), fn(q, x))
    assert compiled.launches


def test_dtypes_without_kernels():
    def fn(x, wide):
        return (x * 2).to(torch.float8_e4m3fn).float() + 1, wide.to(torch.int64) + 1, wide[1:]

    check(fn, torch.randn(19), torch.arange(19).to(torch.uint32), fallbacks=4, exact=True)


def test_meta_tensors():
    result = compile_strict(lambda x: (x + 1).sum(0))(torch.empty(5, 19, device="meta"))
    assert result.is_meta and result.shape == (19,)


def test_a_wrapper_subclass_is_taken_apart():
    fn = lambda t, x: (t * x).sin().sum(0)
    pair, x = TwoTensor(torch.randn(5, 19), torch.randn(5, 19)), torch.randn(19)
    compiled = compile_strict(fn)
    actual = compiled(pair, x)
    assert_same((actual.a, actual.b), (fn(pair.a, x), fn(pair.b, x)))
    assert compiled.launches and not compiled.fallbacks


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result * 2 if function is torch.sin else result


@pytest.mark.cpu_only  # Triton's interpreter cannot copy a subclass
def test_a_subclass_keeps_its_type_and_its_overrides():
    compiled, x = compile_strict(lambda a, b: (torch.sin(a) + 1, b.sin())), torch.randn(19)
    doubled, tagged = compiled(x.as_subclass(Doubling), x.clone().as_subclass(Tagged))
    assert type(tagged) is Tagged
    plain = [result.as_subclass(torch.Tensor) for result in (doubled, tagged)]
    assert_same(plain, (x.sin() * 2 + 1, x.sin()))
    assert compiled.launches


@pytest.mark.cpu_only
def test_a_subclass_without_parts_trains():
    layer, x = torch.nn.Linear(3, 3), torch.randn(3).as_subclass(Tagged)
    fn = lambda x: layer(x).sin()
    compiled = compile_strict(fn)
    for _ in range(2):
        ours, theirs = (torch.autograd.grad(f(x).sum(), layer.weight) for f in (compiled, fn))
        assert_same(*([g.as_subclass(torch.Tensor) for g in each] for each in (ours, theirs)))
    assert compiled.launches
