"""Resizing of signals, images and volumes, forward and backward.

Tracing would take these ops apart into gathers, whose gradients are scatters. They are kept whole,
so that each is either lowered as what it is or left to ATen.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import converted, define, widen
from dynabackend.ops.movement.views import replaced
from dynabackend.ops.nn.windows import Sliding, over_window
from dynabackend.ops.operands import image_strides, require_indexable, require_shape
from dynabackend.ops.promotion import Kind, require
from dynabackend.ops.registry import TRACING_KERNELS, aten, keep_whole, lowers
from dynabackend.shapes.types import Shape
from dynabackend.torch_api.core import memory_format_of
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import F32, F64, I32, I64, DType
from dynabackend_codegen.ir.expr import Expr, apply, const, position, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.sizes import Size, exact_quotient, is_static

_LONGEST_AXIS = 1 << 22  # up to here, float32 holds the centre of each element exactly


@dataclass(frozen=True)
class _Axis:
    """One dim that is resized from `source` elements to `target`."""

    like: Tensor
    source: Size
    target: Size
    scale: float | None

    @property
    def is_unchanged(self) -> bool:
        return self.like.env.equal(self.source, self.target)

    @property
    def repeats(self) -> int | None:
        """How many times nearest-neighbour resizing repeats each element, if that is regular."""
        count = exact_quotient(self.target, self.source)
        if count is None or not is_static(count) or self.scale not in (None, count):
            return None
        # Eager multiplies by the rounded reciprocal, which is exact only for a power of two.
        return count if count & (count - 1) == 0 else None

    def step(self, dtype: DType, align_corners: bool = False) -> Expr:
        """Return the distance in the source between neighbours in the target."""
        if align_corners:
            gaps = position(self.target - 1).to(dtype)
            return where(gaps > 0, position(self.source - 1).to(dtype) / gaps, 0)
        if self.scale is not None and self.scale > 0:
            return const(1 / self.scale, F64).to(dtype)
        return position(self.source).to(dtype) / position(self.target).to(dtype)

    def table(self, entry: Callable[[Expr], Expr]) -> Callable[[Index], Expr]:
        """Return a function of the position in the target, which fusion may store."""
        env, device = self.like.env, self.like.device
        table = define(env, device, [self.target], lambda at: entry(position(at[0]).to(I32)))
        return lambda index: table.at([index])

    def clamped(self, place: Expr) -> Index:
        last = position(self.source - 1).to(I32)
        return apply(prims.MIN, place, last).to(I64).as_index(self.source)


def _axes(x: Tensor, source: Shape, target: Sequence[Size], scales: Sequence[Any]) -> list[_Axis]:
    env, rank = x.env, len(target)
    if x.ndim != rank + 2 or len(source) != x.ndim:
        raise Unsupported("the sizes do not fit the input's rank")
    require_indexable(x, *source, *target)
    if not all(env.at_most(n, _LONGEST_AXIS) for n in (*source[2:], *target)):
        raise Unsupported("a dim is too long for float32 positions")
    if not all(scale is None or isinstance(scale, int | float) for scale in scales):
        raise Unsupported("a scale is not a constant")
    scales = [*scales, *[None] * (rank - len(scales))]
    return [_Axis(x, *each) for each in zip(source[2:], target, scales, strict=True)]


def _resized(x: Tensor, sizes: Sequence[Size], formula: Callable[[list[Index]], Expr]) -> Tensor:
    shape = [*x.shape[:2], *sizes]
    return define(x.env, x.device, shape, formula, image_strides(x, shape))


def _nearest_source(axis: _Axis, is_exact: bool) -> Callable[[Index], Index]:
    if (repeats := axis.repeats) is not None:
        return lambda index: index // repeats
    # Eager's kernels disagree on whether these sizes or the scale decide.
    if axis.is_unchanged or axis.like.env.equal(axis.target, 2 * axis.source):
        raise Unsupported("the scale does not match the sizes")
    if is_exact or axis.like.element is F64:
        raise Unsupported("ATen's kernels round these positions in several ways")
    table = axis.table(lambda i: (i.to(F32) * axis.step(F32)).to(I32))
    return lambda index: axis.clamped(table(index))


def nearest(is_exact: bool, x: Tensor, output_size: Sequence[Size], *scales: Any) -> Tensor:
    if x.dtype != torch.uint8:
        require(Kind.FLOAT, x.dtype)
    sources = [_nearest_source(axis, is_exact) for axis in _axes(x, x.shape, output_size, scales)]

    def formula(at: list[Index]) -> Expr:
        return x.at([*at[:2], *(source(i) for source, i in zip(sources, at[2:], strict=True))])

    return _resized(x, output_size, formula)


def nearest_backward(
    grad: Tensor, output_size: Sequence[Size], input_size: Sequence[Size], *scales: Any
) -> Tensor:
    require(Kind.FLOAT, grad.dtype)
    axes = _axes(grad, tuple(input_size), output_size, scales)
    require_shape(grad, [*input_size[:2], *output_size])
    if not all(axis.repeats for axis in axes):
        raise Unsupported("its elements are not repeated evenly, and ATen's kernel is as quick")
    windows = [Sliding(axis.target, axis.source, axis.repeats, axis.repeats) for axis in axes]

    def formula(at: list[Index]) -> Expr:
        reaches = [window.members(i) for window, i in zip(windows, at[2:], strict=True)]
        return over_window(reducers.SUM, grad, at, reaches).to(grad.element)

    return _resized(grad, input_size[2:], formula)


Taps = Callable[[Index], list[tuple[Index, Expr]]]


def _linear_taps(axis: _Axis, dtype: DType, align_corners: bool) -> Taps:
    """Return the two elements that each result blends, with their weights."""
    if axis.is_unchanged:
        if axis.scale not in (None, 1):
            raise Unsupported("the scale does not match the sizes")
        return lambda index: [(index, const(1, dtype)), (index, const(0, dtype))]
    step = axis.step(dtype, align_corners)

    def centre(i: Expr) -> Expr:
        if align_corners:
            return step * i.to(dtype)
        return apply(prims.MAX, apply(prims.FMA, step, i.to(dtype) + 0.5, const(-0.5, dtype)), 0)

    def floor(i: Expr) -> Expr:
        return apply(prims.MIN, centre(i).to(I32), position(axis.source - 1).to(I32))

    first = axis.table(floor)
    share = axis.table(lambda i: apply(prims.MIN, centre(i) - floor(i).to(dtype), 1))
    return lambda i: [
        (axis.clamped(first(i)), 1 - share(i)),
        (axis.clamped(first(i) + 1), share(i)),
    ]


def linear(x: Tensor, output_size: Sequence[Size], align_corners: bool, *scales: Any) -> Tensor:
    if not x.element.is_float:
        raise Unsupported("ATen resizes bytes in fixed point, which is quicker")
    dtype = F64 if x.element is F64 else F32
    axes = _axes(x, x.shape, output_size, scales)
    if all(axis.is_unchanged for axis in axes):
        raise Unsupported("no size changes")

    def blended(source: Tensor, dim: int, taps: Taps) -> Tensor:
        def formula(at: list[Index]) -> Expr:
            (a, u), (b, v) = ((widen(source.at(replaced(at, dim, i))), w) for i, w in taps(at[dim]))
            return apply(prims.FMA, b, v, a * u)

        return _resized(x, replaced(source.shape, dim, output_size[dim - 2])[2:], formula)

    # One dim at a time, as eager nests them. Only the pass along the rows then has to gather.
    result = x
    for dim in reversed(range(2, x.ndim)):
        result = blended(result, dim, _linear_taps(axes[dim - 2], dtype, align_corners))
    return converted(result, x.dtype)


def _by_sizes(op: Any, x: torch.Tensor, output_size: Any, *options: Any) -> torch.Tensor:
    """Call `op` as its `vec` overload does, whose own kernel would fix symbolic sizes."""
    *corners, factors = options
    if (output_size is None) == (factors is None):
        raise RuntimeError("Must specify exactly one of output_size and scale_factors")
    if factors is None:
        return op(x, output_size, *corners)
    sizes = [
        size * int(factor) if int(factor) == factor else torch.sym_int(size * factor)
        for size, factor in zip(x.shape[2:], factors, strict=True)
    ]
    return op(x, sizes, *corners, *factors)


def _gradient_like(grad: torch.Tensor, _: Any, input_size: Any, *options: Any) -> torch.Tensor:
    """Give the type of a gradient, for ops whose own meta kernels cannot take symbolic sizes."""
    return torch.empty(
        input_size, dtype=grad.dtype, device=grad.device, memory_format=memory_format_of(grad)
    )


def _register(name: str, forward: Any = None, backward: Any = None) -> None:
    op, gradient = getattr(aten, name), getattr(aten, f"{name}_backward").default
    keep_whole(op.default)
    for key in ("Autograd", "CompositeImplicitAutograd"):
        TRACING_KERNELS[op.vec, key] = partial(_by_sizes, op.default)
    TRACING_KERNELS[gradient, "Meta"] = _gradient_like
    for each, lowering in ((op.default, forward), (gradient, backward)):
        if lowering:
            lowers(each)(lowering)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register(f"upsample_nearest{_rank}d", partial(nearest, False), nearest_backward)
    _register(f"_upsample_nearest_exact{_rank}d", partial(nearest, True), nearest_backward)
    _register(f"upsample_{_linear}{_rank}d", linear)
for _name in ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    _register(_name)
