"""Activation functions and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor, View
from dynabackend.ops.build import broadcast_at, define, scalar, widen, with_strides, zeros
from dynabackend.ops.movement import views
from dynabackend.ops.operands import like_strides, require_dims
from dynabackend.ops.pointwise.arithmetic import scaled
from dynabackend.ops.pointwise.selection import at_least, at_most, clamp
from dynabackend.ops.promotion import (
    Kind,
    Number,
    formula_of,
    lowers_to,
    parameter,
    pointwise,
    require,
    same_dtype,
)
from dynabackend.ops.registry import TRACING_KERNELS, aten, keep_whole, lowers
from dynabackend.shapes.env import floor_divide
from dynabackend.shapes.layout import broadcast_shapes, contiguous_strides, wrap_dim
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.expr import Expr, apply, fma, less, where
from dynabackend_codegen.ir.index import Index

# The tanh form of GELU is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715


lowers_to(aten.relu, lambda x: at_least(x, 0), takes=Kind.NUMERIC)
lowers_to(aten.sigmoid_backward, lambda grad, y: grad * (1 - y) * y, takes=Kind.FLOAT)
lowers_to(aten.tanh_backward, lambda grad, y: grad * fma(-y, y, 1), takes=Kind.FLOAT)
lowers_to(aten.silu, lambda x: x / (1 + _exp(-x)), takes=Kind.FLOAT)
lowers_to(aten.mish, lambda x: x * _mish_gate(x)[0], takes=Kind.FLOAT)
lowers_to(aten.hardsigmoid, lambda x: at_most(at_least(x + 3, 0), 6) * (1 / 6), takes=Kind.FLOAT)


def _exp(x: Expr) -> Expr:
    return apply(prims.EXP, x)


def _gradient(formula: Callable[[Expr, Expr], Expr], x: Tensor, grad: Tensor) -> Tensor:
    """Build a gradient that eager lays out like `x` rather than like `grad`."""
    return pointwise(formula, x, grad, takes=Kind.NUMERIC)


@formula_of(aten.threshold, takes=Kind.NUMERIC)
def threshold(x: Expr, /, threshold: Number, value: Number) -> Expr:
    return where(x <= parameter(threshold, x.dtype), parameter(value, x.dtype), x)


@lowers(aten.threshold_backward)
def threshold_backward(grad: Tensor, x: Tensor, threshold: Number) -> Tensor:
    return _gradient(lambda v, g: where(v <= parameter(threshold, v.dtype), 0, g), x, grad)


@formula_of(aten.leaky_relu, takes=Kind.FLOAT)
def leaky_relu(x: Expr, /, negative_slope: Number = 0.01) -> Expr:
    return where(x > 0, x, scaled(x, negative_slope))


@lowers(aten.leaky_relu_backward)
def leaky_relu_backward(grad: Tensor, x: Tensor, slope: Number, self_is_result: bool) -> Tensor:
    require(Kind.FLOAT, x.dtype)
    if self_is_result:
        _require_nonnegative(slope)
    return _gradient(lambda v, g: where(v > 0, g, scaled(g, slope)), x, grad)


def _require_nonnegative(setting: Number) -> None:
    if not (isinstance(setting, int | float) and 0 <= setting < math.inf):
        raise Unsupported(f"{setting} may be out of range")


@lowers(aten._prelu_kernel)
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    require(Kind.FLOAT, same_dtype(x, weight))
    operands = x, views.expand(weight, x.shape)
    strides = like_strides(x)
    return pointwise(lambda v, w: where(v > 0, v, w * v), *operands, strides=strides)


@lowers(aten._prelu_kernel_backward)
def prelu_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    require(Kind.FLOAT, same_dtype(grad, x, weight))
    return (
        pointwise(lambda v, w, g: where(v > 0, g, w * g), x, weight, grad),
        pointwise(lambda v, w, g: where(v > 0, 0, v * g), x, weight, grad),
    )


@formula_of(aten.sigmoid, to_float=True)
def sigmoid(x: Expr, /) -> Expr:
    return 1 / (1 + _exp(-x))


@formula_of(aten.silu_backward, takes=Kind.FLOAT)
def silu_backward(grad: Expr, x: Expr, /) -> Expr:
    gate = sigmoid(x)
    return grad * gate * fma(x, 1 - gate, 1)


def _uses_tanh(approximate: str) -> bool:
    if approximate not in ("none", "tanh"):
        raise Unsupported(f"there is no approximation {approximate!r}")
    return approximate == "tanh"


def _normal_cdf(x: Expr) -> Expr:
    return fma(apply(prims.ERF, x * math.sqrt(0.5)), 0.5, 0.5)


def _inverse_gelu_gate(x: Expr) -> Expr:
    return 1 + _exp(x * fma(x * x, -GELU_CUBIC, -GELU_LINEAR))


@formula_of(aten.gelu, takes=Kind.FLOAT)
def gelu(x: Expr, /, *, approximate: str = "none") -> Expr:
    return x / _inverse_gelu_gate(x) if _uses_tanh(approximate) else x * _normal_cdf(x)


@formula_of(aten.gelu_backward, takes=Kind.FLOAT)
def gelu_backward(grad: Expr, x: Expr, /, *, approximate: str = "none") -> Expr:
    if not _uses_tanh(approximate):
        density = _exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        return grad * fma(x, density, _normal_cdf(x))
    gate = 1 / _inverse_gelu_gate(x)
    return grad * fma(x * gate * (1 - gate), fma(x * x, 3 * GELU_CUBIC, GELU_LINEAR), gate)


def _mish_gate(x: Expr) -> tuple[Expr, Expr]:
    """Return `tanh(softplus(x))` and `exp(x)`, with `x` capped at 20, where the first is 1."""
    growth = _exp(at_most(x, 20))
    # It is the nearer asymptote less a share of at most 0.4, whose own errors count for little.
    limit, excess = where(x < 0, growth, 1), where(x < 0, fma(growth, growth, growth), 2)
    return fma(-limit, excess / fma(growth, growth + 2, 2), limit), growth


@formula_of(aten.mish_backward, takes=Kind.FLOAT)
def mish_backward(grad: Expr, x: Expr, /) -> Expr:
    gate, growth = _mish_gate(x)
    return grad * fma(x * (growth / (growth + 1)), fma(-gate, gate, 1), gate)


@formula_of(aten.softplus, takes=Kind.FLOAT)
def softplus(x: Expr, /, beta: Number = 1, threshold: Number = 20) -> Expr:
    sharpened = scaled(x, beta)
    soft = apply(prims.LOG1P, _exp(sharpened))
    soft = soft if beta == 1 else soft / parameter(beta, x.dtype)
    return where(sharpened > parameter(threshold, x.dtype), x, soft)


@formula_of(aten.softplus_backward, takes=Kind.FLOAT)
def softplus_backward(grad: Expr, x: Expr, /, beta: Number, threshold: Number) -> Expr:
    sharpened = scaled(x, beta)
    growth = _exp(sharpened)
    return where(sharpened > parameter(threshold, x.dtype), grad, grad * growth / (growth + 1))


@lowers(aten.log_sigmoid_forward)
def log_sigmoid_forward(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the result, and a buffer for the gradient that eager fills only on a CPU."""
    each = partial(pointwise, takes=Kind.FLOAT, strides=contiguous_strides(x.shape))
    result = each(lambda v: at_most(v, 0) - apply(prims.LOG1P, _exp(-abs(v))), x)
    return result, each(lambda v: _exp(-abs(v)), x) if x.device.type == "cpu" else zeros(x, [0])


@lowers(aten.log_sigmoid_backward)
def log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    def formula(g: Expr, v: Expr) -> Expr:
        decay = _exp(-abs(v))
        return g * (where(v < 0, 1, decay) / (1 + decay))

    require(Kind.FLOAT, same_dtype(grad, x))
    return pointwise(formula, grad, x, strides=like_strides(grad))


@formula_of(aten.elu, takes=Kind.FLOAT)
def elu(x: Expr, /, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Expr:
    below = scaled(apply(prims.EXPM1, scaled(x, input_scale)), alpha)
    return scaled(where(x < 0, below, x), scale)


@formula_of(aten.celu, takes=Kind.FLOAT)
def celu(x: Expr, /, alpha: Number = 1.0) -> Expr:
    if not isinstance(alpha, int | float) or alpha == 0:
        raise Unsupported("alpha may be zero")
    return elu(x, alpha, 1, 1 / alpha)


@lowers(aten.elu_backward)
def elu_backward(
    grad: Tensor, alpha: Number, scale: Number, input_scale: Number, is_result: bool, x: Tensor
) -> Tensor:
    if is_result:
        _require_nonnegative(alpha)

    def formula(g: Expr, v: Expr) -> Expr:
        depth = scaled(parameter(alpha, v.dtype), scale)
        slope = v + depth if is_result else depth * _exp(scaled(v, input_scale))
        return where(v > 0, scaled(g, scale), scaled(g, input_scale) * slope)

    return pointwise(formula, grad, x, takes=Kind.FLOAT)


@lowers(aten.hardtanh)
def hardtanh(x: Tensor, min_val: Number = -1, max_val: Number = 1) -> Tensor:
    require(Kind.NUMERIC, x.dtype)
    if not x.dtype.is_floating_point:
        min_val, max_val = (int(b) if isinstance(b, float) else b for b in (min_val, max_val))
    return with_strides(clamp(x, min_val, max_val), like_strides(x))


@formula_of(aten.hardtanh_backward, takes=Kind.FLOAT)
def hardtanh_backward(grad: Expr, x: Expr, /, min_val: Number, max_val: Number) -> Expr:
    return where((x > scalar(min_val, x.dtype)) & (x < scalar(max_val, x.dtype)), grad, 0)


@formula_of(aten.hardsigmoid_backward, takes=Kind.FLOAT)
def hardsigmoid_backward(grad: Expr, x: Expr, /) -> Expr:
    return where(abs(x) < 3, grad * (1 / 6), 0)


@formula_of(aten.hardswish, takes=Kind.FLOAT)
def hardswish(x: Expr, /) -> Expr:
    return x * apply(prims.MIN, apply(prims.MAX, x + 3, 0), 6) / 6


@formula_of(aten.hardswish_backward, takes=Kind.FLOAT)
def hardswish_backward(grad: Expr, x: Expr, /) -> Expr:
    return where(x <= -3, 0, where(x >= 3, grad, grad * ((x + 1.5) * (1 / 3))))


# Torch's formulas for tracing give other zeros, and other gradients beside a NaN.
keep_whole(aten.hardshrink, aten.softshrink)
for _op in (aten.hardshrink_backward, aten.softshrink_backward):  # theirs take no symbolic sizes
    TRACING_KERNELS[_op.default, "Meta"] = lambda grad, x, _: grad * x


@lowers(aten.hardshrink)
def hardshrink(x: Tensor, lambd: Number = 0.5) -> Tensor:
    width = widen(parameter(lambd, x.element))
    return pointwise(lambda v: where(abs(v) <= width, 0, v), x, takes=Kind.FLOAT)


@lowers(aten.softshrink)
def softshrink(x: Tensor, lambd: Number = 0.5) -> Tensor:
    _require_nonnegative(lambd)
    width = widen(parameter(lambd, x.element))
    formula = lambda v: where(abs(v) <= width, 0, v - apply(prims.COPYSIGN, width, v))
    return pointwise(formula, x, takes=Kind.FLOAT)


@lowers(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_backward(grad: Tensor, x: Tensor, lambd: Number) -> Tensor:
    require(Kind.FLOAT, same_dtype(grad, x))
    width = widen(parameter(lambd, x.element))
    return pointwise(lambda g, v: where(abs(v) > width, g, 0), grad, x)


def _halves(x: Tensor, dim: int) -> list[View]:
    require_dims(x, 1)
    half = floor_divide(x.shape[wrap_dim(dim, x.ndim)], 2)
    return views.split_with_sizes(x, [half, half], dim)


@lowers(aten.glu)
def glu(x: Tensor, dim: int = -1) -> Tensor:
    return pointwise(lambda a, b: a / (1 + _exp(-b)), *_halves(x, dim), takes=Kind.FLOAT)


@lowers(aten.glu_backward)
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    require(Kind.FLOAT, same_dtype(grad, x))
    values, gates = _halves(x, dim)
    broadcast_shapes(x.env, grad.shape, values.shape)
    dim = wrap_dim(dim, x.ndim)

    def formula(at: list[Index]) -> Expr:
        within = views.replaced(at, dim)
        g, value, gate = (widen(broadcast_at(part, within)) for part in (grad, values, gates))
        gate = sigmoid(gate)
        return (g * where(less(at[dim], 1), gate, (1 - gate) * gate * value)).to(x.element)

    halves = define(x.env, x.device, views.replaced(x.shape, dim, 2, values.shape[dim]), formula)
    result = views.reshape(halves, x.shape)
    result.is_autograd_view = False
    return result
