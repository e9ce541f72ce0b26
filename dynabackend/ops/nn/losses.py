"""Loss functions and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import converted, define, elementwise, reduction, scalar, widen, zeros
from dynabackend.ops.movement import views
from dynabackend.ops.operands import (
    guarded,
    like_strides,
    require_dtype,
    require_indexable,
    require_rank,
    require_shape,
)
from dynabackend.ops.promotion import Kind, require, result_dtype, result_strides, same_dtype
from dynabackend.ops.reduction.reductions import average
from dynabackend.ops.registry import TRACING_KERNELS, aten, keep_whole, lowers
from dynabackend.shapes.layout import contiguous_strides
from dynabackend.shapes.types import Shape
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import F32, F64, I32, I64
from dynabackend_codegen.ir.expr import Expr, Fault, apply, check, const, position, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.sizes import Size

NONE, MEAN, SUM = range(3)  # how a loss reduces its elements


def _sum(x: Tensor) -> Tensor:
    return reduction(reducers.SUM, range(x.ndim), x)


class _Targets:
    """The classes that a negative log likelihood picks, each with its weight."""

    def __init__(
        self, x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: Size
    ) -> None:
        require(Kind.FLOAT, x.dtype)
        require_rank(x, 1, 2, 4)
        require_dtype(target, torch.int64, torch.uint8)
        self.dim = min(x.ndim - 1, 1)
        self.classes = x.shape[self.dim]
        require_indexable(x, self.classes)
        if x.ndim == 1:
            target = views.reshape(target, [])
        require_shape(target, views.replaced(x.shape, self.dim))
        if weight is not None:
            same_dtype(x, weight)
            require_shape(weight, [self.classes])
        self.shape = target.shape
        self._x, self._target, self._weight = x, target, weight
        self._ignored = position(ignore_index)

    def define(self, formula: Callable[[list[Index], Index], Expr], ignored: float) -> Tensor:
        """Build `formula(indices, class)` for each target, or `ignored`. A bad target faults."""

        def checked(at: list[Index]) -> Expr:
            target = self._target.at(at).to(I64)
            index, valid = guarded(target, self.classes)
            skipped = target.eq(self._ignored)
            value = where(skipped, ignored, formula(at, index))
            return check(value, valid | skipped, Fault(IndexError, "Target is out of bounds."))

        return define(self._x.env, self._x.device, self.shape, checked)

    def weighted(self, value: Expr, index: Index) -> Expr:
        return value if self._weight is None else value * widen(self._weight.at([index]))

    def total_weight(self) -> Tensor:
        weight = self._weight
        if weight is None:
            return _sum(self.define(lambda at, index: const(1, I64), 0))
        return _sum(self.define(lambda at, index: weight.at([index]), 0))


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, mode: int, ignore_index: Size
) -> tuple[Tensor, Tensor]:
    targets = _Targets(x, target, weight, ignore_index)

    def loss(at: list[Index], index: Index) -> Expr:
        picked = x.at([*at[: targets.dim], index, *at[targets.dim :]])
        return targets.weighted(-widen(picked), index)

    losses = targets.define(loss, 0)
    if mode == NONE and x.ndim > 1:
        return converted(losses, x.dtype), zeros(x, [])
    total, total_weight = _sum(losses), targets.total_weight()
    if mode == MEAN:
        total = elementwise(lambda s, w: s / w.to(s.dtype), total, total_weight)
    return converted(total, x.dtype), converted(total_weight, x.dtype)


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(grad: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Tensor:
    weight, mode, ignore_index, total_weight = rest
    targets = _Targets(x, target, weight, ignore_index)
    same_dtype(x, grad, total_weight)
    if mode == NONE and x.ndim > 1:
        require_shape(grad, targets.shape)
    else:
        grad = views.reshape(grad, [])
    if mode == MEAN:
        grad = elementwise(lambda g, w: widen(g) / widen(w), grad, total_weight)
    grad = views.expand(grad, targets.shape)
    slopes = targets.define(
        lambda at, index: targets.weighted(-widen(grad.at(at)), index).to(x.element), 0
    )
    # Every element is compared with its target, and int32 fills a vector twice as well.
    width = I32 if x.env.at_most(targets.classes, I32.highest, if_unknown=False) else I64
    picked = targets.define(lambda at, index: position(index).to(width), -1)

    def formula(at: list[Index]) -> Expr:
        row = views.replaced(at, targets.dim)
        return where(position(at[targets.dim]).to(width).eq(picked.at(row)), slopes.at(row), 0)

    return define(x.env, x.device, x.shape, formula)


def _loss(
    formula: Callable[..., Expr], operands: list[Tensor], mode: int, strides: Shape | None = None
) -> Tensor:
    """Compute each element's loss and reduce them, rounding only once, at the end."""
    dtype = result_dtype(*operands)
    require(Kind.FLOAT, dtype)
    losses: Tensor = elementwise(
        lambda *values: formula(*map(widen, values)),
        *(converted(x, dtype) for x in operands),
        strides=result_strides(operands, dtype) if strides is None else strides,
    )
    if mode != NONE:
        losses = average(losses, range(losses.ndim)) if mode == MEAN else _sum(losses)
    return converted(losses, dtype)


def _gradient(
    slope: Callable[..., Expr],
    grad: Tensor,
    operands: list[Tensor],
    mode: int,
    strides: Shape | None = None,
) -> Tensor:
    """Build the gradient for the first operand from the derivative of one element's loss."""
    x = operands[0]
    require(Kind.FLOAT, same_dtype(grad, *operands))
    if mode == MEAN:
        grad = elementwise(lambda g: widen(g) / scalar(x.type.numel, widen(g).dtype), grad)
    return elementwise(
        lambda g, *values: (slope(*map(widen, values)) * widen(g)).to(x.element),
        *(views.expand(operand, x.shape) for operand in (grad, *operands)),
        strides=contiguous_strides(x.shape) if strides is None else strides,
    )


@lowers(aten.mse_loss)
def mse_loss(x: Tensor, target: Tensor, mode: int = MEAN) -> Tensor:
    return _loss(lambda a, b: (a - b) * (a - b), [x, target], mode)


@lowers(aten.mse_loss_backward)
def mse_loss_backward(grad: Tensor, x: Tensor, target: Tensor, mode: int) -> Tensor:
    return _gradient(lambda a, b: 2 * (a - b), grad, [x, target], mode)


def _threshold(value: Any, may_be_zero: bool) -> Expr:
    if not isinstance(value, int | float) or not (value >= 0 if may_be_zero else value > 0):
        raise Unsupported("the threshold is not a valid constant")
    return const(value, F64)


@lowers(aten.smooth_l1_loss)
def smooth_l1_loss(x: Tensor, target: Tensor, mode: int = MEAN, beta: Any = 1.0) -> Tensor:
    def formula(a: Expr, b: Expr) -> Expr:
        gap, knee = abs(a - b), _threshold(beta, may_be_zero=True).to(a.dtype)
        return where(gap < knee, 0.5 * gap * gap / knee, gap - 0.5 * knee)

    return _loss(formula, [x, target], mode)


@lowers(aten.smooth_l1_loss_backward)
def smooth_l1_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, mode: int, beta: Any
) -> Tensor:
    def slope(a: Expr, b: Expr) -> Expr:
        gap, knee = a - b, _threshold(beta, may_be_zero=False).to(a.dtype)
        return where(abs(gap) >= knee, apply(prims.COPYSIGN, 1, gap), gap / knee)

    return _gradient(slope, grad, [x, target], mode)


@lowers(aten.huber_loss)
def huber_loss(x: Tensor, target: Tensor, mode: int = MEAN, delta: Any = 1.0) -> Tensor:
    def formula(a: Expr, b: Expr) -> Expr:
        gap, knee = abs(a - b), _threshold(delta, may_be_zero=False).to(a.dtype)
        return where(gap < knee, 0.5 * gap * gap, knee * (gap - 0.5 * knee))

    same_dtype(x, target)
    return _loss(formula, [x, views.expand(target, x.shape)], mode, like_strides(x))


@lowers(aten.huber_loss_backward)
def huber_loss_backward(grad: Tensor, x: Tensor, target: Tensor, mode: int, delta: Any) -> Tensor:
    def slope(a: Expr, b: Expr) -> Expr:
        knee = _threshold(delta, may_be_zero=False).to(a.dtype)
        return apply(prims.MIN, apply(prims.MAX, a - b, -knee), knee)

    return _gradient(slope, grad, [x, target], mode)


def _binary_operands(x: Tensor, target: Tensor, *weights: Tensor | None) -> list[Tensor]:
    require_shape(target, x.shape)
    operands = [x, target, *(views.expand(w, x.shape) for w in weights if w is not None)]
    same_dtype(*operands)
    return operands


@lowers(aten.binary_cross_entropy)
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, mode: int = MEAN
) -> Tensor:
    def formula(p: Expr, t: Expr, w: Expr | None = None) -> Expr:
        log_p = apply(prims.MAX, apply(prims.LOG, p), -100)
        log_complement = apply(prims.MAX, apply(prims.LOG1P, -p), -100)
        loss = (t - 1) * log_complement - t * log_p
        for name, value in (("input", p), ("target", t)):
            fault = Fault(RuntimeError, f"all elements of {name} should be between 0 and 1")
            loss = check(loss, (value >= 0) & (value <= 1), fault)
        return loss if w is None else loss * w

    return _loss(formula, _binary_operands(x, target, weight), mode, like_strides(x))


@lowers(aten.binary_cross_entropy_backward)
def binary_cross_entropy_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, mode: int = MEAN
) -> Tensor:
    def slope(p: Expr, t: Expr, w: Expr | None = None) -> Expr:
        least_variance = const(1e-12, F32).to(p.dtype)
        unweighted = (p - t) / apply(prims.MAX, (1 - p) * p, least_variance)
        return unweighted if w is None else unweighted * w

    return _gradient(slope, grad, _binary_operands(x, target, weight), mode, like_strides(x))


@lowers(aten.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    mode: int = MEAN,
) -> Tensor:
    def formula(logit: Expr, t: Expr, *weights: Expr) -> Expr:
        tail = apply(prims.LOG1P, apply(prims.EXP, -abs(logit)))
        log_sigmoid = apply(prims.MIN, logit, 0) - tail
        if pos_weight is not None:
            log_sigmoid *= (weights[-1] - 1) * t + 1
        loss = (1 - t) * logit - log_sigmoid
        return loss if weight is None else loss * weights[0]

    operands = _binary_operands(x, target, weight, pos_weight)
    return _loss(formula, operands, mode, result_strides([target, 1]))


# Traced, this takes every pair of classes. ATen's kernel pairs only a sample's few labels.
keep_whole(aten.multilabel_margin_loss_forward)
TRACING_KERNELS[aten.multilabel_margin_loss_backward.default, "Meta"] = lambda _, x, *rest: (
    x.new_empty(x.shape)
)
