"""Splits the complex ops that mix the parts: arithmetic, functions, norms and products."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from dynabackend.errors import Unsupported
from dynabackend.graph.traced import likely
from dynabackend.ops.complex import operators
from dynabackend.ops.complex.linear import alike
from dynabackend.ops.complex.parts import RULES, Axis, Complex, Rewrite, is_tensor, splits
from dynabackend.ops.registry import aten
from dynabackend.shapes.layout import wrap_dims

# A matrix product with an extent this short does too little for each element to need a library.
_THIN = 16
# A matrix that is this many times the size of the graph's largest input should not be stored.
_OUTGROWING = 4


def _axis_of_product(x: Complex, y: Complex) -> Axis | None:
    if x.axis is None or y.axis is None:
        return None
    return Axis.REAL if x.axis is y.axis else Axis.IMAGINARY


@splits(aten.add)
def add(rewrite: Rewrite, a: Any, b: Any, alpha: Any = 1) -> Complex:
    x, y, factor = map(rewrite.operand, (a, b, alpha))
    axis = x.axis if x.axis is _axis_of_product(y, factor) else None
    return rewrite.formula(operators.ADD, x, y, factor, axis=axis)


@splits(aten.sub)
def sub(rewrite: Rewrite, a: Any, b: Any, alpha: Any = 1) -> Complex:
    if isinstance(alpha, fx.Node):
        raise Unsupported("its factor is known only at run time")
    return add(rewrite, a, b, -alpha)


splits(aten.rsub)(lambda rewrite, a, b, alpha=1: sub(rewrite, b, a, alpha))


@splits(aten.mul)
def mul(rewrite: Rewrite, a: Any, b: Any) -> Complex:
    x, y = map(rewrite.operand, (a, b))
    return rewrite.formula(operators.MUL, x, y, axis=_axis_of_product(x, y))


@splits(aten.div.Tensor, aten.div.Scalar)
def div(rewrite: Rewrite, a: Any, b: Any) -> Complex:
    x, y = map(rewrite.operand, (a, b))
    return rewrite.formula(operators.DIV, x, y, axis=x.axis if y.axis is Axis.REAL else None)


def _plus_scaled(combine: Any, rewrite: Rewrite, x: Any, a: Any, b: Any, value: Any = 1) -> Complex:
    """Unlike `add`, this adds part to part, and multiplies by no alpha."""
    term = combine(rewrite, mul(rewrite, value, a), b)
    return rewrite.each(aten.add.Tensor, rewrite.operand(x), term)


splits(aten.addcmul)(partial(_plus_scaled, mul))
splits(aten.addcdiv)(partial(_plus_scaled, div))


@splits(aten.mean)
def mean(rewrite: Rewrite, *args: Any, **kwargs: Any) -> Complex:
    """Eager divides by a complex count, so a part that is not finite makes the other NaN."""
    op = aten.mean.dim if args[1:] or "dim" in kwargs else aten.mean.default
    return div(rewrite, alike(op, rewrite, *args, **kwargs), 1)


@splits(aten.reciprocal)
def reciprocal(rewrite: Rewrite, z: Complex) -> Complex:
    return div(rewrite, 1, z)


for _name, _op in operators.UNARY.items():
    RULES[getattr(aten, _name).default] = lambda rewrite, z, op=_op: rewrite.formula(op, z)
sqrt, log = RULES[aten.sqrt.default], RULES[aten.log.default]


@splits(aten.exp)
def exp(rewrite: Rewrite, z: Complex) -> Complex:
    if z.axis is Axis.IMAGINARY:  # where the real part is NaN, so are the sine and the cosine
        return Complex.of(rewrite.call(op.default, z.imag) for op in (aten.cos, aten.sin))
    return rewrite.formula(operators.UNARY["exp"], z)


@splits(aten.exp2)
def exp2(rewrite: Rewrite, z: Complex) -> Complex:
    return exp(rewrite, rewrite.each(aten.mul.Tensor, z, math.log(2), axis=z.axis))


def _logarithm(base: int, rewrite: Rewrite, z: Complex) -> Complex:
    return rewrite.each(aten.div.Tensor, log(rewrite, z), math.log(base))


splits(aten.log2)(partial(_logarithm, 2))
splits(aten.log10)(partial(_logarithm, 10))


@splits(aten.rsqrt)
def rsqrt(rewrite: Rewrite, z: Complex) -> Complex:
    return reciprocal(rewrite, sqrt(rewrite, z))


# Eager computes these powers without a logarithm.
_POWERS: dict[complex, Callable[[Rewrite, Complex], Complex]] = {
    0: lambda rewrite, z: rewrite.operand(rewrite.call(aten.ones_like.default, z.real)),
    1: lambda rewrite, z: z,
    2: lambda rewrite, z: mul(rewrite, z, z),
    3: lambda rewrite, z: mul(rewrite, mul(rewrite, z, z), z),
    -1: reciprocal,
    -2: lambda rewrite, z: reciprocal(rewrite, mul(rewrite, z, z)),
    0.5: sqrt,
    -0.5: rsqrt,
}


@splits(aten.pow)
def pow_(rewrite: Rewrite, base: Any, exponent: Any) -> Complex:
    if any(isinstance(x, fx.Node) and not is_tensor(x) for x in (base, exponent)):
        raise Unsupported("the method depends on a number that is known only at run time")
    if isinstance(exponent, int | float | complex) and exponent in _POWERS:
        return _POWERS[exponent](rewrite, rewrite.operand(base))
    if base == 1:
        return _POWERS[0](rewrite, rewrite.operand(exponent))
    return rewrite.formula(operators.POW, rewrite.operand(base), rewrite.operand(exponent))


@splits(aten.polar)
def polar(rewrite: Rewrite, size: fx.Node, angle: fx.Node) -> Complex:
    if size.meta["val"].dtype != angle.meta["val"].dtype:
        raise Unsupported("the operands have different dtypes")
    circular = (rewrite.call(op.default, angle) for op in (aten.cos, aten.sin))
    return Complex.of(rewrite.call(aten.mul.Tensor, size, part) for part in circular)


def _holds_for_either(test: Any, rewrite: Rewrite, *operands: Complex) -> fx.Node:
    return rewrite.call(aten.logical_or.default, *rewrite.each(test, *operands).parts)


@splits(aten.ne.Tensor, aten.ne.Scalar)
def ne(rewrite: Rewrite, *operands: Any) -> fx.Node:
    dtype = torch.result_type(*map(_stand_in, operands))
    converted = (rewrite.operand(x, dtype) for x in operands)
    return _holds_for_either(aten.ne.Tensor, rewrite, *converted)


abs_ = splits(aten.abs)(lambda rewrite, z: rewrite.call(aten.hypot.default, z.real, z.imag))
splits(aten.angle)(lambda rewrite, z: rewrite.call(aten.atan2.default, z.imag, z.real))
splits(aten.isnan)(partial(_holds_for_either, aten.isnan.default))
splits(aten.isinf)(partial(_holds_for_either, aten.isinf.default))


def _stand_in(operand: Any) -> Any:
    """Return a value that promotes as an operand does."""
    if not (isinstance(operand, Complex) or is_tensor(operand)):
        return operand if isinstance(operand, complex) else 0.0
    like = operand.example if isinstance(operand, Complex) else operand.meta["val"]
    dtype = like.dtype.to_complex() if isinstance(operand, Complex) else like.dtype
    return torch.empty([1] * like.ndim, dtype=dtype, device="meta")


@splits(aten.eq.Tensor, aten.eq.Scalar)
def eq(rewrite: Rewrite, a: Any, b: Any) -> fx.Node:
    return rewrite.call(aten.logical_not.default, ne(rewrite, a, b))


@splits(aten.linalg_vector_norm)
def vector_norm(rewrite: Rewrite, z: Complex, *args: Any, dtype: Any = None) -> fx.Node:
    sizes = abs_(rewrite, rewrite.operand(z))
    return rewrite.call(aten.linalg_vector_norm.default, sizes, *args)


@splits(aten.prod)
def prod(
    rewrite: Rewrite, z: Any, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Complex:
    if not rewrite.result.is_complex():
        raise Unsupported("it drops the imaginary parts")
    z = rewrite.operand(z)
    dims = list(range(z.example.ndim)) if dim is None else wrap_dims(dim, z.example.ndim)
    return rewrite.both(operators.PROD, *z.parts, dims, keepdim)


def _product(op: Any, rewrite: Rewrite, a: Any, b: Any) -> Complex:
    """Split a matrix product into four, unless the library's complex one serves as well."""
    dtype = rewrite.result.dtype.to_real()
    if not all(isinstance(x, Complex) and x.example.dtype == dtype for x in (a, b)):
        raise Unsupported("the operands have different dtypes")
    matrices = a.example, b.example, rewrite.result
    is_thin = b.example.ndim < 2 or any(likely(n) <= _THIN for x in matrices for n in x.shape[-2:])
    largest = max(likely(x.numel()) for x in matrices)
    if not is_thin and largest < _OUTGROWING * rewrite.largest_input:
        raise Unsupported("it has little to gain from fusion")
    rr, ri, ir, ii = (rewrite.call(op, x, y) for x in a.parts for y in b.parts)
    real, imag = rewrite.call(aten.sub.Tensor, rr, ii), rewrite.call(aten.add.Tensor, ri, ir)
    return Complex(real, imag, _axis_of_product(a, b))


def _product_plus(
    op: Any, rewrite: Rewrite, x: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1
) -> Complex:
    if isinstance(beta, fx.Node) or not isinstance(x, Complex):
        raise Unsupported("whether the addend counts is known only at run time")
    if isinstance(alpha, fx.Node) or alpha == 0:
        raise Unsupported("with an alpha of 0, only some of ATen's kernels skip the product")
    total = _product(op, rewrite, a, b)
    total = total if alpha == 1 else mul(rewrite, total, alpha)
    return total if beta == 0 else add(rewrite, total, x, beta)


for _op in (aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default):
    RULES[_op] = partial(_product, _op)
for _whole, _op in ((aten.addmm, aten.mm), (aten.baddbmm, aten.bmm), (aten.addmv, aten.mv)):
    RULES[_whole.default] = partial(_product_plus, _op.default)


@splits(aten.vdot)
def vdot(rewrite: Rewrite, a: Complex, b: Complex) -> Complex:
    conjugate = Complex(a.real, rewrite.call(aten.neg.default, a.imag))
    return _product(aten.dot.default, rewrite, conjugate, b)
