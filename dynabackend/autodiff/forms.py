"""What fusion will make of each op of a traced graph, as far as the partitioner needs to know."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from dynabackend.frontend.importing.signature import expression, is_plain
from dynabackend.graph.graph import leaves, may_alias
from dynabackend.graph.values import PAIRWISE_GROWTH
from dynabackend.ops.products.contractions import is_worth_not_storing
from dynabackend.ops.registry import LOWERINGS, Form
from dynabackend.shapes.types import KERNEL_DTYPES
from dynabackend.torch_api.symbols import hint_of

_DATA_DEPENDENT_SIZE = 1024  # a guess


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [value for value in leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def estimate(size: int | torch.SymInt) -> int:
    """Its value while tracing, read without adding a guard."""
    if isinstance(size, int):
        return size
    hint = hint_of(size)
    return _DATA_DEPENDENT_SIZE if hint is None else int(hint)


def estimated_numel(tensor: torch.Tensor) -> int:
    return math.prod(map(estimate, tensor.shape))


def form_of(node: fx.Node) -> Form:
    op: Any = node.target
    if op is operator.getitem:
        return Form.VIEW if form_of(node.all_input_nodes[0]) is Form.VIEW else Form.STORED
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
    if op not in LOWERINGS or not all(is_plain(t) and t.dtype in KERNEL_DTYPES for t in tensors):
        return Form.STORED
    if may_alias(op):
        return Form.VIEW
    if len({tensor.device for tensor in tensors if tensor.ndim}) > 1:
        return Form.STORED
    if torch.Tag.dynamic_output_shape in op.tags and any(t.dtype is torch.bool for t in tensors):
        return Form.STORED
    return LOWERINGS[op].form


@dataclass(frozen=True)
class _Extent:
    """A number of elements: a constant, times factors that each vary with some symbols."""

    constant: int
    factors: tuple[frozenset[sympy.Symbol], ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> _Extent:
        constant, factors = 1, []
        for size in tensor.shape:
            for factor in sympy.Mul.make_args(sympy.sympify(expression(size))):
                base, power = factor.as_base_exp()
                if factor.is_Integer:
                    constant *= int(factor)
                elif base.free_symbols:
                    factors += [frozenset(base.free_symbols)] * (
                        int(power) if power.is_Integer else 1
                    )
        return _Extent(constant, tuple(factors))

    def outgrows(self, source: _Extent) -> bool:
        unmatched = list(source.factors)
        for factor in self.factors:
            match = next((other for other in unmatched if other & factor), None)
            if match is None:
                return True
            unmatched.remove(match)
        return self.constant > PAIRWISE_GROWTH * source.constant


def find_pairwise(nodes: Iterable[fx.Node], stored: set[fx.Node]) -> set[fx.Node]:
    """The values that are far larger than each tensor in memory behind them, or can grow to be.

    `nodes` come in order. Those in `stored` are in memory whatever their ops.
    """
    sources: dict[fx.Node, set[_Extent]] = {}
    pairwise: set[fx.Node] = set()
    for node in nodes:
        tensors = tensors_of(node)
        if not tensors:
            continue
        extent = _Extent.of(tensors[0])
        operands = [] if form_of(node) is Form.FILL else node.all_input_nodes
        behind = {_Extent(1, ())}.union(*(sources.get(operand, ()) for operand in operands))
        if node not in stored and _is_fused(node, pairwise) and all(map(extent.outgrows, behind)):
            pairwise.add(node)
            sources[node] = behind
        else:
            sources[node] = {extent}
    return pairwise


def _is_fused(node: fx.Node, pairwise: set[fx.Node]) -> bool:
    if node.target is operator.getitem:
        return node.args[0] in pairwise
    form = form_of(node)
    if form is Form.PRODUCT:
        a, b = (operand.meta["val"] for operand in node.args[-2:])  # type: ignore[union-attr]
        return b.ndim > 1 and _joins(a.shape, b.shape)
    return form is not Form.STORED


def _joins(a: Sequence[Any], b: Sequence[Any]) -> bool:
    sizes = (a[-2], a[-1], b[-1])
    return is_worth_not_storing([*map(expression, sizes)], [*map(estimate, sizes)])
