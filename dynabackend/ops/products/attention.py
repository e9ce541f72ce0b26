"""Torch's fused CPU attention as reductions.

Fusion makes one kernel of it, as it does of attention that is written out by hand.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import (
    converted,
    define,
    elementwise,
    reduction,
    scalar,
    widen,
    with_strides,
)
from dynabackend.ops.movement import views
from dynabackend.ops.products import causal
from dynabackend.ops.products.contractions import product
from dynabackend.ops.promotion import Kind, Number, require, same_dtype
from dynabackend.ops.registry import Context, aten, library, lowers
from dynabackend.shapes.layout import format_strides, strides_in_order
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dots import CHECKED_REUSE
from dynabackend_codegen.ir.dtypes import F32, F64
from dynabackend_codegen.ir.expr import Expr, apply, less, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.sizes import exact_quotient, is_static

_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
_POSITION_MAJOR = (0, 2, 1, 3)

_OTHERS = [
    getattr(aten, f"_scaled_dot_product_{kind}_attention{end}")
    for kind in ("flash", "efficient", "cudnn")
    for end in ("", "_backward")
]
library(_FORWARD, _BACKWARD, *_OTHERS, kind="attention_library")
library(aten._native_multi_head_attention, aten._transformer_encoder_layer_fwd)


class _Attention:
    """The scores and the settings that attention shares with its gradient."""

    def __init__(
        self,
        context: Context,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        attn_mask: Tensor | None = None,
        scale: Number | None = None,
    ) -> None:
        require(Kind.FLOAT, same_dtype(query, key, value))
        if dropout_p != 0 or not query.ndim == key.ndim == value.ndim == 4:
            raise Unsupported("the library is the only route for it")
        if 0 in (*query.shape, *key.shape):
            raise Unsupported("it is empty")
        self.is_causal, self.scale = is_causal, _scale(query, scale)
        self.skips_blocks = is_causal and causal.skips_blocks(key)
        # The backward pass subtracts the forward's log-sums from scores of its own making.
        keys = views.transpose(_for_each_head(key, query), -1, -2)
        products, mask = product(query, keys, fixed_order=context.is_training), attn_mask
        if mask is not None:
            same_dtype(products if mask.dtype is torch.float32 else query, mask)
            mask = views.expand(mask, products.shape)

        def formula(at: list[Index]) -> Expr:
            score = products.at(at) * self.scale
            score = where(less(at[2], at[3]), -math.inf, score) if is_causal else score
            return score if mask is None else score + widen(mask.at(at))

        self.scores = define(query.env, query.device, products.shape, formula)

    def product(self, weights: Tensor, factor: Tensor, **kind: bool) -> Tensor:
        if self.skips_blocks:
            return causal.blockwise_product(weights, factor, **kind)
        return product(weights, factor)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values, repeated for the query heads that share them."""
    if x.env.equal(x.shape[1], query.shape[1]):
        return x
    group = exact_quotient(x.env.constant(query.shape[1]), x.env.constant(x.shape[1]))
    if group is None:
        raise Unsupported("the heads do not form groups")
    shape = views.replaced(x.shape, 1, query.shape[1])
    return define(x.env, x.device, shape, lambda at: x.at(views.replaced(at, 1, at[1] // group)))


def _for_each_group(x: Tensor, key: Tensor) -> Tensor:
    """Add up the gradients of the query heads that share a key."""
    if x.env.equal(x.shape[1], key.shape[1]):
        return x
    group = exact_quotient(x.env.constant(x.shape[1]), x.env.constant(key.shape[1]))
    grouped = views.reshape(x, [x.shape[0], key.shape[1], group, *x.shape[2:]])
    return reduction(reducers.SUM, [2], grouped)


def _scale(query: Tensor, scale: Number | None) -> Expr:
    features, dtype = query.shape[-1], F32 if query.element.is_half else query.element
    if scale is None and not is_static(features):
        return (1 / apply(prims.SQRT, scalar(features, F64))).to(dtype)
    return scalar(1 / math.sqrt(features) if scale is None else scale, dtype)


@lowers(_FORWARD, context=True)
def attention(context: Context, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    it, (query, _, value) = _Attention(context, *args, **options), args[:3]
    scores = it.scores
    # A row that is masked throughout gives zeros.
    peak = elementwise(
        lambda m: where(m.eq(-math.inf), 0, m), reduction(reducers.MAX, [3], scores, keepdim=True)
    )
    powers: Tensor = elementwise(lambda s, m: apply(prims.EXP, s - m), scores, peak)
    total = elementwise(
        lambda s: where(s.eq(0), 1, s), reduction(reducers.SUM, [3], powers, keepdim=True)
    )
    has_dots = context.machine(query.device).products(query.element).dots
    if has_dots and context.env.estimate(query.shape[2]) >= CHECKED_REUSE:
        powers = converted(powers, query.dtype)  # as eager's kernel does
    weighted = it.product(powers, _for_each_head(value, query))
    context.env.unify(value.shape[3], query.shape[3])
    layout = format_strides(context.env, query.type, None)
    share = elementwise(lambda s: 1 / s, total)
    output = elementwise(lambda x, r: (x * r).to(query.element), weighted, share, strides=layout)
    log_total = views.select(elementwise(lambda m, s: m + apply(prims.LOG, s), peak, total), 3, 0)
    return output, with_strides(log_total, strides_in_order(log_total.shape, _POSITION_MAJOR[:3]))


@lowers(_BACKWARD, context=True)
def attention_backward(context: Context, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    grad, query, key, value, output, log_total, *settings = args
    it = _Attention(context, query, key, value, *settings, **options)
    scores = it.scores
    same_dtype(scores, log_total)  # torch 2.11 traces it as float32, whatever it is
    weights: Tensor = elementwise(
        lambda s, log: apply(prims.EXP, s - log), scores, views.unsqueeze(log_total, 3)
    )
    weights = causal.without_masked(weights) if it.is_causal else weights  # even in a row of NaN
    grad_weights = product(grad, views.transpose(_for_each_head(value, query), -1, -2))
    mean = reduction(reducers.DOT, [3], grad, output, keepdim=True)
    grad_products: Tensor = elementwise(
        lambda w, g, m: w * (g - m) * it.scale, weights, grad_weights, mean
    )
    if it.skips_blocks:
        grad_products = causal.without_skipped(grad_products)
    for_keys, for_values = (views.transpose(x, -1, -2) for x in (grad_products, weights))
    gradients = (
        it.product(grad_products, _for_each_head(key, query), is_signed=True),
        _for_each_group(it.product(for_keys, query, is_signed=True, is_transposed=True), key),
        _for_each_group(it.product(for_values, grad, is_transposed=True), key),
    )
    rounded = (converted(x, query.dtype) for x in gradients)
    return tuple(with_strides(x, strides_in_order(x.shape, _POSITION_MAJOR)) for x in rounded)
