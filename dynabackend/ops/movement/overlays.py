"""A copy of a tensor with some elements replaced, which is how `x[...] = y` arrives.

Each result also says which writes turn its operand into it. Planning may then make just those
writes, in the operand's own memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from dynabackend.graph.values import Assembled, Tensor, Update, View, Write, original
from dynabackend.ops.build import define, indices_of, variables, whole_write, with_strides
from dynabackend.ops.movement.views import view_of
from dynabackend.ops.operands import like_strides, require_shape
from dynabackend.shapes.layout import is_dense
from dynabackend.shapes.types import TORCH_DTYPES, Shape
from dynabackend_codegen.ir.expr import Expr, where
from dynabackend_codegen.ir.index import Index

Locate = Callable[[list[Index]], tuple[Sequence[Index], Expr]]


def overlaid(x: Tensor, window: View, source: Tensor, locate: Locate) -> Tensor:
    """Return `x` with `source` in `window`.

    `locate` maps indices of `x` to those of the window, and tells whether they fall in it.
    """
    require_shape(source, window.shape)

    def formula(at: list[Index]) -> Expr:
        own, inside = locate(at)
        return where(inside, source.at(own, inside).to(x.element), x.at(at))

    result = define(x.env, x.device, x.shape, formula, like_strides(x))
    result.update = Update(x, _writes_of(source, window))
    return result


def laid_over(x: Tensor, window: View, source: Tensor) -> Tensor:
    """Return `x` with `source` in a window of it, as a copy and a write."""
    require_shape(source, window.shape)
    return after_write(x, _write_into(window, source), x.strides)


def _writes_of(source: Tensor, window: View) -> tuple[Write, ...]:
    """`x[:b, :, p] = y` arrives as an update of `x[:b]`, which is then laid over `x`."""
    source = original(source)
    update, at = source.base.update, indices_of(variables(window.shape))
    if (
        update
        and not source.base.is_sealed
        and update.under.element is source.element is window.element
    ):
        inner = source.locate(at) if isinstance(source, View) else at
        covers = source.type.numel == source.base.type.numel
        if covers and update.under.at(inner) is window.at(at):
            return update.writes
    return (_write_into(window, source),)


def _write_into(window: View, source: Tensor) -> Write:
    if source.base is window.base:  # it must be read before it is overwritten
        source = with_strides(source, like_strides(source))
    own = whole_write(window.type, window.env, lambda at: source.at(at).to(window.element))
    return Write(own.over, window.locate(own.at), own.value)


def after_write(x: Tensor, write: Write, strides: Shape) -> Tensor:
    """Return a copy of `x` with `strides` after a write, which may be of a wider type."""
    element, base = write.value.dtype, x.base
    in_base = replace(write, at=x.locate(write.at)) if isinstance(x, View) else write
    if isinstance(x, View) and element is x.element and strides == x.strides and _covers(x):
        # As a view of its updated base, it can be viewed back without a copy.
        result = view_of(after_write(base, in_base, base.strides), x.shape, strides, x.locate)
        result.is_autograd_view = False
        return result
    layout = replace(x.type, strides=strides, dtype=TORCH_DTYPES[element])
    copy = whole_write(layout, x.env, lambda at: x.at(at).to(element))
    whole = Assembled(x.env, layout, [copy, write])
    whole.update = Update(x, (in_base,)) if element is x.element else None
    return whole


def _covers(x: View) -> bool:
    is_whole = x.type.numel == x.base.type.numel and x.offset == 0
    return is_whole and is_dense(x.env, x.type) and is_dense(x.env, x.base.type)
