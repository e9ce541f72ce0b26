"""Applies type promotion and rounding around the formula of every elementwise op."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, TypeAlias

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Computed, Tensor
from dynabackend.ops.build import elementwise, kernel_dtype, scalar, widen
from dynabackend.ops.registry import Function, lowers
from dynabackend.shapes.env import Scalar, is_size
from dynabackend.shapes.layout import broadcast_shapes, elementwise_strides, format_strides
from dynabackend.shapes.types import Shape
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, DType
from dynabackend_codegen.ir.expr import FALSE, Expr, Fault, apply, check

Number: TypeAlias = Any  # a Python number, a size or a run-time `Scalar`
Operand: TypeAlias = Any  # a `Tensor` or a `Number`

# Those that a size or a run-time number can overflow.
_NARROW = (U8, I8, I16, I32, F16)


class Kind(enum.Flag):
    """The dtypes that an op is defined for."""

    BOOL = enum.auto()
    INT = enum.auto()
    FLOAT = enum.auto()
    INTEGRAL = BOOL | INT
    NUMERIC = INT | FLOAT
    ANY = BOOL | INT | FLOAT


def kind_of(dtype: torch.dtype) -> Kind:
    return Kind.FLOAT if dtype.is_floating_point else Kind.BOOL if dtype == torch.bool else Kind.INT


def require(kinds: Kind, dtype: torch.dtype) -> None:
    if kind_of(dtype) not in kinds:
        raise Unsupported(f"it is not defined for {dtype}")


def dtype_of(operand: Operand) -> torch.dtype:
    """Return the dtype of a tensor, or that which `torch.tensor` gives to a number."""
    if isinstance(operand, Tensor):
        return operand.dtype
    kind = operand.kind if isinstance(operand, Scalar) else type(operand)
    if issubclass(kind, bool):
        return torch.bool
    if issubclass(kind, float):
        return torch.get_default_dtype()
    if is_size(operand):
        return torch.int64
    raise Unsupported(f"no kernels are generated for {kind.__name__} scalars")


def result_dtype(*operands: Operand) -> torch.dtype:
    """Follow `torch.result_type`: 0-D tensors, then numbers, count only if of a higher kind."""
    tiers: dict[int, list[torch.dtype]] = {}
    for operand in operands:
        if operand is not None:
            weakness = (0 if operand.ndim else 1) if isinstance(operand, Tensor) else 2
            tiers.setdefault(weakness, []).append(dtype_of(operand))
    strongest_first = (reduce(torch.promote_types, tiers[tier]) for tier in sorted(tiers))
    return max(strongest_first, key=lambda dtype: kind_of(dtype).value)


def float_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def same_dtype(*tensors: Tensor) -> torch.dtype:
    """Return the one dtype that the operands of an op without promotion must share."""
    if len({x.dtype for x in tensors}) > 1:
        raise Unsupported("the operands have different dtypes")
    return tensors[0].dtype


def parameter(value: Operand, dtype: DType) -> Expr:
    """Convert a setting such as `alpha` to `dtype`, without promotion, and check its range."""
    if isinstance(value, Tensor):
        if value.ndim:
            raise Unsupported("the value must be 0-D")
        return value.at([]).to(dtype)
    if dtype is BOOL or not (isinstance(value, int | float) or dtype in _NARROW):
        return scalar(value, dtype)
    fits = _fits(value, dtype)
    if fits is FALSE:
        raise Unsupported(f"{value} overflows {dtype}")
    fault = Fault(RuntimeError, f"value cannot be converted to type {dtype} without overflow")
    return check(scalar(value, dtype), fits, fault)


def _fits(value: Number, dtype: DType) -> Expr:
    if dtype.is_float:
        size = abs(scalar(value, F64))
        return (size <= dtype.largest_finite) | ~(size < math.inf)
    is_whole = is_size(value)
    number = scalar(value, I64 if is_whole else F64)
    # A negative integer may wrap into an unsigned type.
    lowest = -dtype.highest if is_whole and not dtype.is_signed_int else dtype.lowest
    return (number >= lowest) & (number <= dtype.highest)


def result_strides(operands: Sequence[Operand], dtype: torch.dtype | None = None) -> Shape:
    """Return eager's result strides. On a CPU, it first copies operands of another dtype."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    env = tensors[0].env
    types = [
        replace(x.type, strides=format_strides(env, x.type, None))
        if dtype not in (None, x.dtype) and x.device.type == "cpu"
        else x.type
        for x in tensors
    ]
    shape = broadcast_shapes(env, *(x.shape for x in tensors))
    return elementwise_strides(env, shape, types, has_scalar=len(tensors) < len(operands))


def pointwise(
    formula: Callable[..., Expr],
    *operands: Operand,
    dtype: torch.dtype | None = None,
    takes: Kind = Kind.ANY,
    to_float: bool = False,
    unrounded: Collection[int] = (),
    strides: Shape | None = None,
) -> Computed:
    """Map `formula` over the operands, promoted to `dtype` and with halves widened to float32.

    Its value is rounded to `dtype`, unless it is a bool. The operands at the positions in
    `unrounded` go straight to float32, without being rounded to a half type first. With
    `to_float`, integers promote to the default dtype.
    """
    dtype = dtype or result_dtype(*operands)
    dtype = float_dtype(dtype) if to_float else dtype
    require(takes, dtype)
    common = kernel_dtype(dtype)
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not tensors:
        raise Unsupported("no operand is a tensor")

    def body(*elements: Expr) -> Expr:
        remaining = iter(elements)
        args = []
        for place, operand in enumerate(operands):
            held = F32 if common.is_half and place in unrounded else common
            is_tensor = isinstance(operand, Tensor)
            args.append(widen(next(remaining).to(held) if is_tensor else scalar(operand, held)))
        value = formula(*args)
        return value if value.dtype is BOOL else value.to(common)

    if strides is None:
        strides = result_strides(operands, dtype)
    return elementwise(body, *tensors, strides=strides)


def formula_of(*ops: Any, **promotion: Any) -> Callable[[Function], Function]:
    """Register a formula of elements as the lowering of `ops`, and return it unchanged.

    Its positional-only parameters are the operands, which `pointwise` promotes by the options
    `takes` and `to_float`. Other arguments of the op reach it as they are.
    """

    def register(formula: Function) -> Function:
        count = formula.__code__.co_posonlyargcount

        @lowers(*ops)
        def lowering(*args: Any, **kwargs: Any) -> Computed:
            with_settings = lambda *elements: formula(*elements, *args[count:], **kwargs)
            return pointwise(with_settings, *args[:count], **promotion)

        return formula

    return register


def lowers_to(op: Any, formula: Callable[..., Expr] | prims.Prim, **promotion: Any) -> None:
    """Do what `formula_of` does for a primitive or a short formula, of an op without settings."""
    formula = partial(apply, formula) if isinstance(formula, prims.Prim) else formula
    lowers(op)(partial(pointwise, formula, **promotion))
