"""Splits the ops that treat both parts alike: views, copies, sums, selections and fills."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import fx

from dynabackend.errors import Unsupported
from dynabackend.graph.traced import likely
from dynabackend.ops.complex import operators
from dynabackend.ops.complex.parts import RULES, Axis, Complex, Rewrite, is_tensor, splits
from dynabackend.ops.registry import aten, overloads
from dynabackend.torch_api.ops import schema_of

# The arguments that hold elements of the result, as opposed to positions, sizes or masks.
_ELEMENTS = {"self", "other", "tensors", "src", "source", "values", "weight", "grad_output"}
_ELEMENTS |= {"value", "fill_value", "s"}

_ALIKE = """
    alias detach permute transpose t expand unsqueeze squeeze slice select diagonal unfold unbind
    split split_with_sizes unsafe_split unsafe_split_with_sizes
    clone copy lift_fresh_copy cat stack flip roll rot90 repeat tril triu diag_embed constant_pad_nd
    slice_scatter select_scatter diagonal_scatter slice_backward select_backward diagonal_backward
    embedding index index_select gather take index_put index_add index_copy index_fill scatter_add
    masked_fill sum cumsum trace
    fill full full_like new_full scalar_tensor zero
"""


def alike(op: Any, rewrite: Rewrite, *args: Any, **kwargs: Any) -> Any:
    """Apply `op` to the real parts of its arguments, and then to their imaginary parts."""
    result = rewrite.result
    whole = result[0] if isinstance(result, list | tuple) else result
    if not whole.is_complex() or kwargs.get("alpha", 1) != 1:
        raise Unsupported("it mixes the parts")
    axes: set[Axis | None] = set()

    def parts(name: str, value: Any) -> tuple[Any, Any]:
        if name not in _ELEMENTS:
            return value, value
        if isinstance(value, list | tuple):
            real, imag = zip(*(parts(name, item) for item in value), strict=True)
            return list(real), list(imag)
        if isinstance(value, Complex) or is_tensor(value):
            operand = rewrite.operand(value, whole.dtype)
            axes.add(operand.axis)
            return operand.parts
        number = Complex.of_number(value)
        axes.add(number.axis)
        return number.parts

    names = [argument.name for argument in schema_of(op).arguments]
    positional = list(map(parts, names, args))
    named = {name: parts(name, value) for name, value in kwargs.items()}
    if "dtype" in names:
        named["dtype"] = (whole.dtype.to_real(),) * 2
    real, imag = (
        rewrite.call(op, *(x[n] for x in positional), **{k: x[n] for k, x in named.items()})
        for n in range(2)
    )
    found = Complex(real, imag, axes.pop() if len(axes) == 1 else None)
    if whole is result:
        return found
    return [rewrite.each(operator.getitem, found, n, axis=found.axis) for n in range(len(result))]


_packets = (getattr(aten, name) for name in _ALIKE.split())
for _op in overloads(*_packets, aten.where.self, aten.scatter.src, aten.scatter.value):
    RULES[_op] = functools.partial(alike, _op)


@splits(aten.view.default, aten._unsafe_view)
def view(rewrite: Rewrite, z: Complex, size: Any) -> Complex:
    """The parts need not have the strides of the whole, so they may have to be copied."""
    return rewrite.each(aten.reshape.default, z, size, axis=z.axis)


def _real_factory(op: Any, rewrite: Rewrite, *args: Any, **kwargs: Any) -> Complex | fx.Node:
    """Split an op that reads no elements and gives real values, in a complex dtype or another."""
    args = tuple(x.real if isinstance(x, Complex) else x for x in args)
    real = rewrite.call(op, *args, **kwargs | {"dtype": rewrite.result.dtype.to_real()})
    return rewrite.operand(real) if rewrite.result.is_complex() else real


for _name in ("zeros", "ones", "empty"):
    _packets = (getattr(aten, name) for name in (_name, f"{_name}_like", f"new_{_name}"))
    for _op in overloads(*_packets, aten.eye):
        RULES[_op] = functools.partial(_real_factory, _op)


@splits(aten._to_copy, torch.ops.prims.convert_element_type)
def convert(rewrite: Rewrite, x: Complex | fx.Node, *_: Any, **options: Any) -> Complex | fx.Node:
    result = rewrite.result
    device = (x.example if isinstance(x, Complex) else x.meta["val"]).device
    if device != result.device or options.get("pin_memory"):
        raise Unsupported("it copies between devices")
    if result.is_complex():
        return rewrite.operand(x)
    assert isinstance(x, Complex)
    if result.dtype == torch.bool:
        return rewrite.call(aten.logical_or.default, *x.parts)
    return rewrite.converted(x.real, result.dtype)


@splits(aten.complex.default)
def from_parts(rewrite: Rewrite, real: fx.Node, imag: fx.Node) -> Complex:
    if real.meta["val"].dtype != imag.meta["val"].dtype:
        raise Unsupported("the parts have different dtypes")
    if str(real.meta["val"].shape) != str(imag.meta["val"].shape):  # `!=` on sizes could guard
        whole = rewrite.call(aten.add.Tensor, real, imag)  # only its type is used
        real, imag = (rewrite.call(aten.copy.default, whole, part) for part in (real, imag))
    return Complex(real, imag)


@splits(aten.view_as_complex)
def view_as_complex(rewrite: Rewrite, x: fx.Node) -> Complex:
    return Complex.of(rewrite.call(aten.select.int, x, -1, part) for part in range(2))


@splits(aten.view_as_real)
def view_as_real(rewrite: Rewrite, z: Complex) -> fx.Node:
    return rewrite.call(aten.stack.default, list(z.parts), -1)


@splits(aten._conj, aten._conj_physical, aten.conj_physical)
def conj(rewrite: Rewrite, z: Any) -> Complex:
    z = rewrite.operand(z)  # the gradient of a product conjugates a Python number too
    return Complex(z.real, rewrite.call(aten.neg.default, z.imag), z.axis)


@splits(aten.neg)
def neg(rewrite: Rewrite, z: Complex) -> Complex:
    """Eager's vector loop subtracts from zero, and so gives no -0. Its scalar loop flips signs.

    The sign decides the branch of a later `sqrt` or `log`, so each element gets eager's.
    """
    given = rewrite.examples[0]
    dims, step = list[int](), 1  # those of eager's inner loop, outermost first
    for dim in sorted(range(given.ndim), key=lambda dim: likely(given.stride(dim))):
        if likely(given.stride(dim)) == step and likely(given.shape[dim]) > 1:
            dims, step = [dim, *dims], step * likely(given.shape[dim])
    return rewrite.both(operators.NEG, *z.parts, dims, axis=z.axis)


@splits(aten._neg_view)
def negated(rewrite: Rewrite, x: Complex | fx.Node) -> Complex | fx.Node:
    """The imaginary part of a conjugate is such a view."""
    return neg(rewrite, x) if isinstance(x, Complex) else rewrite.call(aten.neg.default, x)
