"""Lays out the operands of a tiled product so that its kernel reads them in order."""

from __future__ import annotations

from collections.abc import Sequence

from dynabackend.graph.values import Computed, Read
from dynabackend.ops.build import define
from dynabackend.planning.routes import Contraction
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir.expr import Expr
from dynabackend_codegen.ir.index import Index, Var, dot, in_order
from dynabackend_codegen.ir.sizes import is_static
from dynabackend_codegen.ir.traversal import Rewriter

_MANY_COLUMNS = 32


def pack_operands(contraction: Contraction, machine: Machine) -> None:
    """Redefine a product to read copies of those operands whose layout would slow it down."""
    tensor, terms = contraction.tensor, list(contraction.total.over)
    left, right = contraction.operands
    replaced: dict[Expr, Expr] = {}
    columns = contraction.own(1)
    if right.tensor.is_frozen and len(columns) == 1 and _is_dense_read(right):
        width = machine.panel_bytes // max(right.dtype.itemsize, 4)
        if width and is_static(columns[0].extent) and not columns[0].extent % width:
            others = [var for var in in_order(right.free) if var not in (*terms, *columns)]
            replaced[right] = _copy(tensor, right, [*others, *columns, *terms], columns[0], width)
    # The smaller operand is read one element at a time, which must need no conversion.
    smaller = int(right.tensor.estimated_numel < left.tensor.estimated_numel)
    is_narrow = contraction.operands[smaller].dtype.is_half
    side = smaller if is_narrow else contraction.transposed_side(tensor.env.estimate)
    if side is not None and _is_dense_read(read := contraction.operands[side]):
        kept = [var for var in in_order(read.free) if var not in terms]
        factor = contraction.total.args[side]
        replaced.pop(read, None)
        replaced[factor] = _copy(tensor, factor, [*kept, *terms])
    elif (blocked := _with_channels_blocked(contraction, machine.channel_block)) is not None:
        replaced[left] = blocked
    if replaced:
        tensor.define(Rewriter(replaced=replaced).expr(tensor.body))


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
    copy = _before(user, define(user.env, user.device, [*shape, run], formula))
    at = [var.index // run if var is split else var.index for var in order]
    return copy.at([*at, split.index % run if split else 0])


def _with_channels_blocked(contraction: Contraction, block: int) -> Expr | None:
    """A padded image is copied anyway, so the copy can hold a few channels side by side."""
    read, user = contraction.operands[0], contraction.tensor
    image, channel = read.tensor, contraction.total.over[:1]
    dims = [dim for dim, index in enumerate(read.at) if channel and index is channel[0].index]
    if not (block > 1 and isinstance(image, Computed) and image.origin is user.origin and dims):
        return None
    (dim,), columns = dims, user.env.estimate(contraction.sizes[3])
    if (
        dot(read.at, image.strides).stride(channel[0]) == 1
        or columns < _MANY_COLUMNS
        or image.shape[dim] % block
    ):
        return None

    def formula(at: list[Index]) -> Expr:
        return image.at([*at[:dim], at[dim] * block + at[-1], *at[dim + 1 : -1]])

    shape = [*image.shape[:dim], image.shape[dim] // block, *image.shape[dim + 1 :], block]
    copy = _before(user, define(user.env, user.device, shape, formula))
    return copy.at(
        [*read.at[:dim], read.at[dim] // block, *read.at[dim + 1 :], read.at[dim] % block]
    )


def _before(user: Computed, copy: Computed) -> Computed:
    """Give a new tensor a place in the graph's order, just before its user."""
    copy.serial, copy.origin = user.serial - 1 / copy.serial, user.origin
    return copy
