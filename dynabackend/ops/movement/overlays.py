"""Lowers `x[...] = y`, which is traced as a copy of `x` with other values in one view of it.

That is a formula, so that it fuses. But a small window on an input is a write instead: the copy
vanishes when the input is updated in place, and a step of a KV cache touches only its own position.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from dynabackend.graph.values import Assembled, Computed, Stored, Tensor, View, Write
from dynabackend.ops.build import indices_of, variables, whole_write
from dynabackend.ops.operands import like_strides, require_shape
from dynabackend_codegen.ir.expr import Expr, where
from dynabackend_codegen.ir.index import Index

# A window is small if its tensor is at least this many times as large.
_SMALL_WINDOW = 4
# How many tensors are searched for one that reads the old values.
_SEARCH_BUDGET = 64

Locate = Callable[[list[Index]], tuple[Sequence[Index], Expr]]


class _Overlay(Computed):
    """A formula that equals `source` inside `window` and `under` elsewhere."""

    def __init__(self, under: Tensor, window: View, source: Tensor, locate: Locate) -> None:
        over = variables(under.shape)
        own, inside = locate(indices_of(over))
        body = where(inside, source.at(own, inside).to(under.element), under.at(indices_of(over)))
        super().__init__(under.env, replace(under.type, strides=like_strides(under)), over, body)
        self.under, self.window, self.source = under, window, source


class _Patched(Assembled):
    """A copy of an input, and then writes to small windows."""


def overlaid(x: Tensor, window: View, source: Tensor, locate: Locate) -> Tensor:
    """Copy `x` with `source` in `window`. `locate` gives an index's place in it, and a mask."""
    require_shape(source, window.shape)
    is_input = isinstance(x, Stored) and x.origin is None
    if is_input or isinstance(x, _Patched):
        inner, values = _innermost(window, source)
        is_small = 0 < inner.estimated_numel * _SMALL_WINDOW <= x.estimated_numel
        if is_small and not _reads(values, x):
            return _patched(x, inner, values)
    return _Overlay(x, window, source, locate)


def _innermost(window: View, source: Tensor) -> tuple[View, Tensor]:
    """Collapse the nested overlays that trace `x[:b, :, p] = y` to one window and its values.

    A selection, as of one layer's part, stays a formula: each layer would read a copy of the whole.
    """
    place = lambda view: (view.base, view.type, view.offset)
    while (
        isinstance(source, _Overlay)
        and window.ndim == window.base.ndim
        and place(source.under) == place(window)
    ):
        window, source = source.window, source.source
    return window, source


def _reads(source: Tensor, x: Tensor) -> bool:
    pending, seen = [source.base], {source.base}
    while pending and x not in seen and len(seen) < _SEARCH_BUDGET:
        tensor = pending.pop(0)
        if isinstance(tensor, Computed | Assembled):
            pending += [read.tensor for read in tensor.reads if read.tensor not in seen]
            seen.update(pending)
    return x in seen


def _patched(x: Tensor, window: View, source: Tensor) -> Tensor:
    layout = replace(x.type, strides=like_strides(x))
    earlier = x.writes if isinstance(x, _Patched) else [whole_write(layout, x.env, x.at)]
    own = whole_write(window.type, x.env, lambda at: source.at(at).to(x.element))
    return _Patched(x.env, layout, [*earlier, Write(own.over, window.locate(own.at), own.value)])
