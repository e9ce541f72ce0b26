"""Runs a backward pass on its tangents as they come.

AOTAutograd guesses their strides, and copies each one that has others: the expanded gradient of a
sum, or a transposed one. A large tangent is worth a variant that reads it where it is.
"""

from __future__ import annotations

import copy
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from dynabackend.autodiff.traced import estimated_size
from dynabackend.calling.gradients import Gradients
from dynabackend.calling.unused import zero_absent
from dynabackend.importing.signature import Signature
from dynabackend.runtime.aten_graph import AtenGraph
from dynabackend.runtime.executable import Run
from dynabackend.torch_api import wrappers
from dynabackend.torch_api.dynamo import current_stance

aten = torch.ops.aten
# A tangent's dims from the outermost, without those of stride 0, or None for the traced strides.
Layout = tuple[int, ...] | None

_FEWEST_ELEMENTS = 1 << 14  # the copy of a smaller tangent costs too little to compile for
_MOST_VARIANTS = 4
# Eager's gradients hand any strides to these ops, and to those that torch tags as pointwise.
_TAKES_ANY_STRIDES = re.compile(
    r"aten\.(_to_copy|zeros_like|masked_fill|flip|rot90|permute|t|transpose|(un)?squeeze"
    r"|cat|(slice|select|diagonal)(_scatter)?"
    r"|\w*(elu|hard|sigmoid|mish|softplus|_pool|_pad|upsample_)\w*_backward)\."
)


def direct_backward(
    function: Any, backward_in: Callable[[tuple[Layout, ...]], Run] | None, forward_bytes: int
) -> Callable[[Any, list[Any]], Gradients | None]:
    """Return a backward pass without AOTAutograd's wrappers. It gives None if they have work."""
    tests = wrappers.tangent_tests(function)
    is_heavy = forward_bytes >= _FEWEST_ELEMENTS * 64
    programs: dict[tuple[Layout, ...], Run] = {}

    def variant(tangents: list[Any]) -> Run | None:
        odd = {n: _layout(tangents[n]) for n, fits in tests.items() if not fits(tangents[n])}
        if backward_in is None or None in odd.values():
            return None
        layouts = tuple(map(odd.get, tests))
        if layouts not in programs and len(programs) < _MOST_VARIANTS:
            is_large = sum(tangents[n].numel() for n in odd) >= _FEWEST_ELEMENTS
            # The order of a small tangent's dims passes on to the large gradients made from it.
            is_large |= is_heavy and all(all(tangents[n].stride()) for n in odd)
            if is_large and current_stance() == "default":
                programs[layouts] = backward_in(layouts)
        return programs.get(layouts)

    def backward(ctx: Any, tangents: list[Any]) -> Gradients | None:
        run = function.compiled_bw
        for slot, is_traced in tests.items():
            if not is_traced(tangents[slot]):
                run = variant(tangents)
                break
        return wrappers.run_backward(ctx, run, tangents, tests) if run and tests else None

    return backward


def _layout(x: Tensor) -> Layout:
    # CUDA graphs copy into buffers with a program's strides, which therefore must not be 0.
    is_plain = type(x) is Tensor and x.layout is torch.strided and x.is_floating_point()
    return _order(x.shape, x.stride()) if is_plain and x.is_cpu else None


@functools.lru_cache(maxsize=256)
def _order(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    order = sorted((d for d in range(len(shape)) if strides[d]), key=lambda d: -strides[d])
    steps = (math.prod(shape[inner] for inner in order[n + 1 :]) for n in range(len(order)))
    is_dense = all(
        shape[d] == 1 or strides[d] == step for d, step in zip(order, steps, strict=True)
    )
    return tuple(order) if is_dense else None


class ForTangents(AtenGraph):
    """A backward graph for tangents that are not as traced."""

    def __init__(self, whole: AtenGraph, change: int | tuple[Layout, ...]) -> None:
        """`change` has a bit for each tangent that is absent, or else the layout of each."""
        self.whole, self.change = whole, change
        self.role, self.frozen, self.has_symbols = whole.role, whole.frozen, whole.has_symbols

    @functools.cached_property
    def signature(self) -> Signature:
        traced = self.whole.signature
        return traced if isinstance(self.change, int) else traced.with_layouts(self.change)

    @functools.cached_property
    def module(self) -> fx.GraphModule:  # type: ignore[override]
        rewrite: Any = zero_absent if isinstance(self.change, int) else _take_layouts
        rewrite(graph := copy.deepcopy(self.whole.module.graph), self.change)
        return fx.GraphModule(self.whole.module, graph)


def _take_layouts(graph: fx.Graph, layouts: tuple[Layout, ...]) -> None:
    """Have the last inputs of a graph come with other strides, which pass through simple ops.

    Tracing dropped each `contiguous()` that had nothing to do. So all other ops get a copy with
    the traced strides, which fusion makes free.
    """
    inputs = graph.find_nodes(op="placeholder")[-len(layouts) :]
    moved = {x for x, order in zip(inputs, layouts, strict=True) if order is not None}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        op, operands = node.target, [x for x in node.all_input_nodes if x in moved]
        is_free = torch.Tag.pointwise in getattr(op, "tags", ()) or _TAKES_ANY_STRIDES.match(
            str(op)
        )
        if is_free and operands and isinstance(node.meta.get("val"), Tensor):
            moved.add(node)
            continue
        with graph.inserting_before(node):
            for operand in operands:
                node.replace_input_with(operand, _as_traced(operand))


def _as_traced(node: fx.Node) -> fx.Node:
    traced, call = node.meta["val"], node.graph.call_function
    order = sorted(range(traced.ndim), key=lambda dim: -estimated_size(traced.stride(dim)))
    in_order = call(aten.permute.default, (node, order))
    dense = call(aten.clone.default, (in_order,), {"memory_format": torch.contiguous_format})
    result = call(aten.permute.default, (dense, [*map(order.index, range(traced.ndim))]))
    in_order.meta = dense.meta = {key: x for key, x in node.meta.items() if key != "val"}
    result.meta = dict(node.meta)
    return result
