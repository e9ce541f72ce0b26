"""Forward convolutions as register-tiled kernels of our own.

The kernel reads and writes whatever layout eager would, transposing tiles in registers, so nothing
is reordered between layers, and batch norm, activations and residuals join it as for any product.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import define
from dynabackend.ops.contractions import in_panels
from dynabackend.ops.promotion import same_dtype
from dynabackend.ops.registry import Context, aten, library, lowers
from dynabackend.shapes.env import floor_divide
from dynabackend.shapes.layout import (
    channels_last_order,
    memory_order,
    strides_in_order,
    suggested_format,
)
from dynabackend_codegen.index import Index, Var
from dynabackend_codegen.ir import TRUE, Expr, Fold, Reduce, less, where
from dynabackend_codegen.sizes import Size, normal

library(aten.convolution, aten.convolution_backward)


def _has_wide_vectors(context: Context, x: Tensor) -> bool:
    if context.runs_on_gpu(x.device) or x.dtype != torch.float32:
        return False
    from dynabackend_codegen.cpu.host import native_host  # loads llvmlite

    return native_host().has_masked_memory


def _zero_padded(x: Tensor, padding: Sequence[Size], order: Sequence[int]) -> Tensor:
    if not any(padding):
        return x
    shape = (
        *x.shape[:2],
        *(normal(n + 2 * pad) for n, pad in zip(x.shape[2:], padding, strict=True)),
    )

    def formula(at: list[Index]) -> Expr:
        inner = [index - pad for index, pad in zip(at[2:], padding, strict=True)]
        inside: Expr = TRUE
        for index, size in zip(inner, x.shape[2:], strict=True):
            inside = inside & less(-1, index) & less(index, size)
        return where(inside, x.at([*at[:2], *inner], inside), 0)

    return define(x.env, x.device, shape, formula, strides_in_order(shape, order))


@lowers(aten.convolution, context=True)
def convolution(
    context: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
) -> Tensor:
    env, rank = context.env, x.ndim - 2
    same_dtype(x, weight, *([bias] if bias else []))
    if transposed or rank not in (1, 2) or not _has_wide_vectors(context, x):
        raise Unsupported("the library is the fastest route for it")
    if rank == 1 and x.strides[1] == 1 and x.shape[1] != 1:
        raise Unsupported("its layout is the library's choice")
    stride, padding, dilation = (
        [env.constant(n) for n in list(setting) * (rank // len(setting))]
        for setting in (stride, padding, dilation)
    )
    groups, (outputs, inputs, *window) = env.constant(groups), map(env.constant, weight.shape)
    env.unify(x.shape[1], inputs * groups)
    if (
        0 in (*x.shape, *weight.shape)
        or outputs % groups
        or min(*stride, *dilation) < 1
        or min(padding) < 0
    ):
        raise Unsupported("it is empty or invalid")
    if bias:
        env.unify(bias.type.numel, outputs)
    formats = {suggested_format(env, operand.type) for operand in (x, weight)}
    order = channels_last_order(4) if torch.channels_last in formats else list(range(x.ndim))
    source = _zero_padded(x, padding, order)
    room = [
        normal(n - (k - 1) * d - 1)
        for n, k, d in zip(source.shape[2:], window, dilation, strict=True)
    ]
    if any(env.less(n, 0) for n in room):
        raise Unsupported("the window does not fit")
    shape = (
        x.shape[0],
        outputs,
        *(normal(floor_divide(n, s) + 1) for n, s in zip(room, stride, strict=True)),
    )
    terms = [Var(size) for size in (inputs, *window)]
    over = tuple(
        terms[dim - 1]
        for dim in memory_order(env, weight.type)
        if dim and terms[dim - 1].extent != 1
    )

    filters = in_panels(weight, 0) if groups == 1 else weight

    def total(at: list[Index]) -> Expr:
        image, channel, *place = at
        taps = [term.index for term in terms]
        first = channel // (outputs // groups) * inputs
        places = [
            p * s + tap * d for p, s, tap, d in zip(place, stride, taps[1:], dilation, strict=True)
        ]
        factors = source.at([image, first + taps[0], *places]), filters.at([channel, *taps])
        return Reduce(Fold.DOT, over, factors, False)

    strides = strides_in_order(shape, order)
    result = define(env, x.device, shape, total, strides)
    result.dense_product = True
    if bias is None:
        return result
    return define(env, x.device, shape, lambda at: result.at(at) + bias.at(at[1:2]), strides)
