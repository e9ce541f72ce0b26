"""Defines the real ops that give one part of a complex function, such as `complex_exp`.

Each has a lowering. Where a graph runs through ATen instead, as it does for the `verify` option, it
calls eager's own complex op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dynabackend.graph.values import Computed, Read, Tensor
from dynabackend.ops.build import define, elementwise, reduction
from dynabackend.ops.complex import functions
from dynabackend.ops.registry import lowers
from dynabackend.shapes.layout import elementwise_strides
from dynabackend_codegen.ir.expr import Const, Expr, const, less, where
from dynabackend_codegen.ir.index import Index, as_index
from dynabackend_codegen.ir.reducers import wide
from dynabackend_codegen.ir.sizes import is_static, product
from dynabackend_codegen.ir.state import Reducer

_library = torch.library.Library("dynabackend", "FRAGMENT")


def _define(name: str, arguments: str, eager: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define an op whose last argument, 0 or 1, picks a part of what `eager` returns."""

    def part(*args: Any) -> torch.Tensor:
        return torch.view_as_real(eager(*args[:-1]))[..., args[-1]].clone()

    _library.define(f"complex_{name}({arguments}, int part) -> Tensor")
    _library.impl(f"complex_{name}", part, "CompositeExplicitAutograd")
    op = getattr(torch.ops.dynabackend, f"complex_{name}").default
    torch.library.register_fake(op, lambda *args: fake(*args[:-1]), lib=_library)
    return op


def _constant_in(x: Tensor) -> Const | None:
    """Return the value that fills a tensor, if it is known."""
    body = x.base.body if isinstance(x.base, Computed) else None
    if isinstance(body, Read):
        return _constant_in(body.tensor)
    return body if isinstance(body, Const) else None


def _elementwise(name: str, formula: Callable[..., functions.Pair], eager: Any = None) -> Any:
    """Define an op that takes the real and the imaginary part of each operand, in one list."""
    eager = eager or getattr(torch, name)
    op = _define(
        name,
        "Tensor[] parts",
        lambda parts: eager(*(torch.complex(*pair) for pair in _pairs(parts))),
        lambda parts: functools.reduce(torch.add, parts),
    )

    @lowers(op)
    def lowering(parts: Sequence[Tensor], part: int) -> Tensor:
        def body(*elements: Expr) -> Expr:
            constants = zip(map(_constant_in, parts), elements, strict=True)
            return formula(*_pairs([x if known is None else known for known, x in constants]))[part]

        return elementwise(body, *parts)

    return op


def _pairs(parts: Sequence[Any]) -> list[tuple[Any, Any]]:
    return list(zip(parts[::2], parts[1::2], strict=True))


ADD = _elementwise("add", functions.add, lambda x, y, alpha: torch.add(x, y, alpha=alpha.item()))
MUL = _elementwise("mul", functions.mul)
DIV = _elementwise("div", functions.div)
POW = _elementwise("pow", functions.pow_)
UNARY = {
    name: _elementwise(name, getattr(functions, name))
    for name in ("exp", "log", "sqrt", "sgn", "sin", "cos", "sinh", "cosh")
}


NEG = _define(
    "neg",
    "Tensor real, Tensor imag, int[] dims",
    lambda real, imag, dims: -torch.complex(real, imag),
    lambda real, imag, dims: real + imag,
)


@lowers(NEG)
def neg(real: Tensor, imag: Tensor, dims: Sequence[int], part: int) -> Tensor:
    """Negate as eager does on x86, where its vectors run along `dims` for 64 bytes at a time."""
    x, step = (real, imag)[part], 32 // real.dtype.itemsize
    has_vectors = x.device.type == "cpu" and torch.backends.cpu.get_cpu_capability()[:3] == "AVX"
    count = product(x.shape[dim] for dim in dims)
    strides = elementwise_strides(x.env, x.shape, [real.type, imag.type])

    def formula(at: list[Index]) -> Expr:
        if not has_vectors or (is_static(count) and count < step):
            return -x.at(at)
        if is_static(count) and count % step == 0:
            return 0 - x.at(at)
        place = functools.reduce(lambda n, dim: n * x.shape[dim] + at[dim], dims, as_index(0))
        is_in_vector = less(place, as_index(count) // step * step)
        return where(is_in_vector, const(0.0, x.element), -0.0) - x.at(at)

    return define(x.env, x.device, x.shape, formula, strides)


def _reference_prod(real: Any, imag: Any) -> tuple[Any, Any]:
    product = (wide(real) + 1j * wide(imag)).prod(-1)
    return product.real, product.imag


_PRODUCT = Reducer(
    "complex_prod",
    init=lambda dtype, _: (const(1, dtype), const(0, dtype)),
    combine=functions.mul,  # type: ignore[arg-type]
    finish=lambda state: state,
    reference=_reference_prod,
    rounds=True,
    cost=6,
)


def _eager_prod(real: Any, imag: Any, dims: Sequence[int], keepdim: bool) -> torch.Tensor:
    result = torch.complex(real, imag)
    for dim in sorted(dims, reverse=True):
        result = result.prod(dim, keepdim)
    return result


PROD = _define(
    "prod",
    "Tensor real, Tensor imag, int[] dims, bool keepdim",
    _eager_prod,
    lambda real, imag, dims, keepdim: real.sum(dims, keepdim),
)


@lowers(PROD)
def prod(real: Tensor, imag: Tensor, dims: Sequence[int], keepdim: bool, part: int) -> Tensor:
    return reduction(_PRODUCT, dims, real, imag, keepdim=keepdim, pick=part)
