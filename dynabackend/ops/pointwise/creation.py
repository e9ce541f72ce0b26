"""New tensors: constants, ranges, copies and conversions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import define, elementwise, kernel_dtype, scalar, widen
from dynabackend.ops.movement import views
from dynabackend.ops.operands import like_strides
from dynabackend.ops.pointwise.powers import power
from dynabackend.ops.promotion import Kind, Number, Operand, dtype_of, parameter, require
from dynabackend.ops.registry import Context, aten, lowers
from dynabackend.shapes.env import SizeEnv, ceil_divide, is_size
from dynabackend.shapes.layout import contiguous_strides, format_strides, is_dense, strides_in_order
from dynabackend.shapes.types import TensorType
from dynabackend_codegen.ir.dtypes import F32, F64
from dynabackend_codegen.ir.expr import Expr, fma, less, position, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.sizes import Size, normal

UNINITIALISED = object()


def _device(name: torch.device | str) -> torch.device:
    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.type != "cuda":
        raise Unsupported(f"no kernels are generated for {device.type} tensors")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _type_like(env: SizeEnv, like: TensorType, **options: Any) -> TensorType:
    """Return the type `like` with a factory function's options applied."""
    if options.get("layout") not in (None, torch.strided) or options.get("pin_memory"):
        raise Unsupported("only plain strided memory is allocated")
    strides = format_strides(env, like, options.get("memory_format"))
    device = _device(options.get("device") or like.device)
    return TensorType(like.shape, strides, options.get("dtype") or like.dtype, device)


def _new_type(
    env: SizeEnv, size: Sequence[Size], default: torch.dtype | None = None, **options: Any
) -> TensorType:
    shape = tuple(map(normal, size))
    if any(env.less(n, 0, if_unknown=False) for n in shape):
        raise Unsupported("a size is negative")
    dtype = default or torch.get_default_dtype()
    plain = TensorType(shape, contiguous_strides(shape), dtype, torch.device("cpu"))
    return _type_like(env, plain, **options)


def _filled(env: SizeEnv, type: TensorType, value: Any) -> Tensor:
    element = kernel_dtype(type.dtype)
    if value is UNINITIALISED:
        value = 0
        if torch.are_deterministic_algorithms_enabled():  # eager marks such memory
            value = math.nan if element.is_float else element.highest
    filler = parameter(value, element)
    return define(env, type.device, type.shape, lambda at: filler, type.strides)


@lowers(aten.full.default, context=True)
def full(context: Context, size: Sequence[Size], fill_value: Number, **options: Any) -> Tensor:
    type = _new_type(context.env, size, dtype_of(fill_value), **options)
    return _filled(context.env, type, fill_value)


@lowers(aten.fill, aten.full_like)
def full_like(x: Tensor, fill_value: Any, **options: Any) -> Tensor:
    return _filled(x.env, _type_like(x.env, x.type, **options), fill_value)


@lowers(aten.new_full)
def new_full(x: Tensor, size: Sequence[Size], fill_value: Any, **options: Any) -> Tensor:
    options["device"] = options.get("device") or x.device
    return _filled(x.env, _new_type(x.env, size, x.dtype, **options), fill_value)


def _of_size(value: Any, context: Context, size: Sequence[Size], **options: Any) -> Tensor:
    return _filled(context.env, _new_type(context.env, size, **options), value)


def _constant_factories(value: Any, sized: Any, like: Any, new: Any) -> None:
    lowers(sized, context=True)(partial(_of_size, value))
    lowers(like)(partial(full_like, fill_value=value))
    lowers(new)(partial(new_full, fill_value=value))


_constant_factories(0, aten.zeros.default, aten.zeros_like, aten.new_zeros)
_constant_factories(1, aten.ones.default, aten.ones_like, aten.new_ones)
_constant_factories(UNINITIALISED, aten.empty.memory_format, aten.empty_like, aten.new_empty)
lowers(aten.scalar_tensor, context=True)(lambda context, x, **kw: _of_size(x, context, (), **kw))
lowers(aten.zero)(partial(full_like, fill_value=0))


def _empty_with(env: SizeEnv, type: TensorType, strides: Sequence[Size]) -> Tensor:
    type = replace(type, strides=tuple(map(normal, strides)))
    if len(strides) != len(type.shape) or not is_dense(env, type):
        raise Unsupported("the strides are not dense")
    return _filled(env, type, UNINITIALISED)


@lowers(aten.empty_strided, context=True)
def empty_strided(
    context: Context, size: Sequence[Size], stride: Sequence[Size], **options: Any
) -> Tensor:
    return _empty_with(context.env, _new_type(context.env, size, **options), stride)


@lowers(aten.new_empty_strided)
def new_empty_strided(
    x: Tensor, size: Sequence[Size], stride: Sequence[Size], **options: Any
) -> Tensor:
    return _empty_with(x.env, new_full(x, size, 0, **options).type, stride)


@lowers(aten.empty_permuted, context=True)
def empty_permuted(
    context: Context, size: Sequence[Size], physical_layout: Sequence[int], **options: Any
) -> Tensor:
    if sorted(physical_layout) != list(range(len(size))):
        raise Unsupported("the layout is not a permutation")
    type = _new_type(context.env, size, **options)
    return _empty_with(context.env, type, strides_in_order(type.shape, physical_layout))


@lowers(aten.copy.default)
def copy(x: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    spread = views.expand(src, x.shape)
    strides = like_strides(x)
    return define(x.env, x.device, x.shape, lambda at: spread.at(at).to(x.element), strides)


@lowers(aten._to_copy, aten.clone, aten.lift_fresh_copy)
def to_copy(x: Tensor, **options: Any) -> Tensor:
    type = _type_like(x.env, x.type, **options)
    if type.device != x.device:
        raise Unsupported("it copies between devices")
    return elementwise(lambda v: v.to(kernel_dtype(type.dtype)), x, strides=type.strides)


lowers(torch.ops.prims.convert_element_type)(lambda x, dtype: to_copy(x, dtype=dtype))


@lowers(aten.eye, context=True)
def eye(context: Context, n: Size, m: Size | None = None, **options: Any) -> Tensor:
    type = _new_type(context.env, (n, n if m is None else m), **options)
    element = kernel_dtype(type.dtype)
    formula = lambda at: position(at[0] - at[1]).eq(0).to(element)
    return define(context.env, type.device, type.shape, formula)


@lowers(aten.arange, context=True)
def arange(context: Context, *bounds: Number, **options: Any) -> Tensor:
    env = context.env
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    is_whole = all(map(is_size, (start, end, step)))
    length = _whole_length(env, start, end, step) if is_whole else _length(start, end, step)
    type = _new_type(env, [length], torch.int64 if is_whole else None, **options)
    require(Kind.NUMERIC if is_whole else Kind.FLOAT, type.dtype)
    element = kernel_dtype(type.dtype)
    wide = F32 if element.is_half else F64

    def formula(at: list[Index]) -> Expr:
        if is_whole:
            return position(at[0] * step + start).to(element)
        return (scalar(start, wide) + scalar(step, wide) * position(at[0]).to(wide)).to(element)

    return define(env, type.device, type.shape, formula)


def _whole_length(env: SizeEnv, start: Size, end: Size, step: Size) -> Size:
    if env.less(step, 0):
        start, end, step = -start, -end, -step
    if env.equal(step, 0) or env.less(end, start, if_unknown=False):
        raise Unsupported("the step does not lead from the start to the end")
    return ceil_divide(normal(end - start), normal(step))


def _length(start: Number, end: Number, step: Number) -> int:
    if not all(isinstance(x, int | float) and math.isfinite(x) for x in (start, end, step)):
        raise Unsupported("the length depends on a float that is not a finite constant")
    if step == 0 or (end - start) / step < 0:
        raise Unsupported("the step does not lead from the start to the end")
    return math.ceil((end - start) / step)


@lowers(aten.linspace, context=True)
def linspace(
    context: Context, start: Operand, end: Operand, steps: Size, base: Number = None, **options: Any
) -> Tensor:
    """Build evenly spaced values, or with a `base` its powers of them, which take float64."""
    steps = context.env.constant(steps)
    type = _new_type(context.env, [steps], **options)
    require(Kind.FLOAT, type.dtype)
    if any(isinstance(x, Tensor) and x.device != type.device for x in (start, end)):
        raise Unsupported("an end is on another device")
    element = kernel_dtype(type.dtype)
    start, end = (widen(parameter(x, element)) for x in (start, end))
    if base is not None:
        start, end = start.to(F64), end.to(F64)

    def formula(at: list[Index]) -> Expr:
        value = start
        if steps > 1:  # each half is measured from its own end, so that both ends are exact
            in_first_half = less(at[0], steps // 2)
            distance = where(in_first_half, position(at[0]), position(at[0] - (steps - 1)))
            origin = where(in_first_half, start, end)
            value = fma((end - start) / (steps - 1), distance.to(start.dtype), origin)
        return (value if base is None else power(scalar(base, F64), value)).to(element)

    return define(context.env, type.device, type.shape, formula)


@lowers(aten.logspace, context=True)
def logspace(
    context: Context, start: Operand, end: Operand, steps: Size, base: Number = 10.0, **options: Any
) -> Tensor:
    return linspace(context, start, end, steps, base, **options)
