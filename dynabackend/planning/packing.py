"""Lays out the operands of a tiled product so that its kernel reads them in order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from dynabackend.graph.values import Assembled, Computed, Read, Tensor, original
from dynabackend.ops.build import define, indices_of
from dynabackend.ops.nn.patches import Patches
from dynabackend.ops.products.convolution import Padded
from dynabackend.planning.contraction import Contraction
from dynabackend.shapes.layout import memory_order, strides_in_order
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir.expr import Expr
from dynabackend_codegen.ir.index import Var, in_order
from dynabackend_codegen.ir.sizes import is_static
from dynabackend_codegen.ir.traversal import Rewriter

_CONFLICTING_BYTES = 1024  # pixels a multiple of this apart fall into few sets of a cache
_LINE_BYTES = 64


def pack_operands(contraction: Contraction, machine: Machine) -> None:
    """Redefine a product and its operands, so that it reads them where that is quickest."""
    tensor, terms = contraction.tensor, list(contraction.total.over)
    reads = contraction.operands
    replaced: dict[Expr, Expr] = {x: original(x.tensor).at(x.at, x.mask) for x in reads}
    right, columns = contraction.operands[1], contraction.own(1)
    if right.tensor.is_frozen and len(columns) == 1 and _is_dense_read(right):
        width = machine.panel_bytes // max(right.dtype.itemsize, 4)
        if width and is_static(columns[0].extent) and not columns[0].extent % width:
            others = [var for var in in_order(right.free) if var not in (*terms, *columns)]
            replaced[right] = _in_panels(tensor, right, others, columns[0], terms, width)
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


def _assemble(image: Padded) -> None:
    """Turn a padded image into writes, with a gap after each pixel if that spreads them better."""
    kind, channels, itemsize = image.type, image.shape[1], image.dtype.itemsize
    conflicts = is_static(channels) and not channels * itemsize % _CONFLICTING_BYTES
    if conflicts and kind.strides[1] == 1:
        shape = (kind.shape[0], channels + _LINE_BYTES // itemsize, *kind.shape[2:])
        strides = strides_in_order(shape, memory_order(image.env, kind))
        kind = replace(kind, shape=shape, strides=strides)
    image.become(Assembled(image.env, kind, image.as_writes()))


def _is_dense_read(read: Read) -> bool:
    """Return whether a copy over the read's variables is no larger than its tensor."""
    return all(index.digits() is not None for index in read.at if len(index.free) > 1)


def _in_panels(
    user: Tensor, value: Expr, batch: list[Var], column: Var, terms: list[Var], width: int
) -> Expr:
    """Return `value` as read from a copy in which the terms of `width` columns lie together."""
    panel, lane = Var(column.extent // width), Var(width)
    value = Rewriter({column: panel.index * width + lane.index}).expr(value)
    copy = stored_before(user, value, [*batch, panel, *terms, lane])
    at = [*indices_of(batch), column.index // width, *indices_of(terms), column.index % width]
    return copy.at(at)


def stored_before(user: Tensor, value: Expr, over: Sequence[Var]) -> Tensor:
    """Return a new tensor of `value`, with a dim for each of `over`, just before its user."""
    formula = lambda at: Rewriter(dict(zip(over, at, strict=True))).expr(value)
    return placed_before(user, define(user.env, user.device, [x.extent for x in over], formula))


def placed_before(user: Tensor, copy: Tensor) -> Tensor:
    """Give a new tensor a place in the graph's order, just before its user."""
    # Floats would round neighbouring places to one, once the serial numbers are large.
    copy.serial, copy.origin = user.serial - Fraction(1, copy.serial), user.origin
    return copy
