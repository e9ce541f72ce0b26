"""Lays out the operands of a tiled product so that its kernel reads them in order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from dynabackend.graph.values import Assembled, Computed, Read, Tensor
from dynabackend.ops.build import define
from dynabackend.ops.nn.patches import Patches
from dynabackend.ops.products.convolution import Padded
from dynabackend.planning.contraction import Contraction
from dynabackend.shapes.layout import memory_order, strides_in_order
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir.expr import TRUE, Expr
from dynabackend_codegen.ir.index import Index, Var, dot, in_order
from dynabackend_codegen.ir.sizes import is_static
from dynabackend_codegen.ir.traversal import Rewriter

_CONFLICTING_BYTES = 1024  # pixels a multiple of this apart fall into few sets of a cache
_LINE_BYTES = 64


def pack_operands(contraction: Contraction, machine: Machine) -> None:
    """Redefine a product and its operands, so that it reads them where that is quickest."""
    tensor, terms = contraction.tensor, list(contraction.total.over)
    replaced: dict[Expr, Expr] = {
        read: _behind_copies(read.tensor).at(read.at) for read in contraction.operands
    }
    right, columns = contraction.operands[1], contraction.own(1)
    if right.tensor.is_frozen and len(columns) == 1 and _is_dense_read(right):
        width = machine.panel_bytes // max(right.dtype.itemsize, 4)
        if width and is_static(columns[0].extent) and not columns[0].extent % width:
            others = [var for var in in_order(right.free) if var not in (*terms, *columns)]
            replaced[right] = _copy(tensor, right, [*others, *columns, *terms], columns[0], width)
    if any(old is not new for old, new in replaced.items()):
        tensor.define(Rewriter(replaced=replaced).expr(tensor.body))
    for read in contraction.operands if machine.panel_bytes else ():
        if isinstance(read.tensor, Padded):
            _assemble(read.tensor)
        source = read.tensor
        while isinstance(source, Computed) and isinstance(source.body, Read):
            source = source.body.tensor
        if isinstance(source, Patches):
            source.pad_in_memory(functools.partial(placed_before, source))


def _behind_copies(x: Tensor) -> Tensor:
    """Return the tensor that `x` copies, if the two have one layout."""
    while isinstance(x, Computed) and isinstance(x.body, Read) and x.body.mask is TRUE:
        source, at = x.body.tensor, tuple(var.index for var in x.over)
        is_whole = source.shape == x.shape and x.body.at == at
        if not is_whole or dot(at, source.strides) is not dot(at, x.strides):
            break
        x = source
    return x


def _assemble(image: Padded) -> None:
    """Turn a padded image into writes, with a gap after each pixel if that spreads them better."""
    kind, channels, itemsize = image.type, image.shape[1], image.dtype.itemsize
    if (
        kind.strides[1] == 1
        and is_static(channels)
        and not channels * itemsize % _CONFLICTING_BYTES
    ):
        shape = (kind.shape[0], channels + _LINE_BYTES // itemsize, *kind.shape[2:])
        strides = strides_in_order(shape, memory_order(image.env, kind))
        kind = replace(kind, shape=shape, strides=strides)
    image.become(Assembled(image.env, kind, image.as_writes()))


def _is_dense_read(read: Read) -> bool:
    """Return whether a copy over the read's variables is no larger than its tensor."""
    return all(index.digits() is not None for index in read.at if len(index.free) > 1)


def _copy(
    user: Computed, value: Expr, order: Sequence[Var], split: Var | None = None, run: int = 1
) -> Expr:
    """Return `value` as read from a tensor with its variables in `order`, and `run` innermost."""

    def formula(at: list[Index]) -> Expr:
        place = dict(zip(order, at, strict=False))
        return Rewriter(place | ({split: place[split] * run + at[-1]} if split else {})).expr(value)

    shape = [var.extent // run if var is split else var.extent for var in order]
    copy = placed_before(user, define(user.env, user.device, [*shape, run], formula))
    at = [var.index // run if var is split else var.index for var in order]
    return copy.at([*at, split.index % run if split else 0])


def placed_before(user: Tensor, copy: Tensor) -> Tensor:
    """Give a new tensor a place in the graph's order, just before its user."""
    # Floats would round neighbouring places to one, once the serial numbers are large.
    copy.serial, copy.origin = user.serial - Fraction(1, copy.serial), user.origin
    return copy
