"""What fusion will make of each op of a traced graph, as far as the partitioner needs to know."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from dynabackend.frontend.signature import expression, is_plain
from dynabackend.graph.graph import leaves, may_alias
from dynabackend.graph.values import PAIRWISE_GROWTH
from dynabackend.ops.contractions import is_worth_not_storing
from dynabackend.ops.registry import LOWERINGS, aten
from dynabackend.shapes.types import KERNEL_DTYPES

_DATA_DEPENDENT_SIZE = 1024  # a guess


class Kind(enum.Enum):
    VIEW = enum.auto()
    ELEMENTWISE = enum.auto()  # each element is a formula of a few elements of the operands
    REDUCTION = enum.auto()
    PRODUCT = enum.auto()
    CALL = enum.auto()  # its operands and results are in memory


def _packets(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


# These read nothing of their tensor operand but its type.
_FACTORIES = _packets(
    "empty_like full_like new_empty new_full new_ones new_zeros ones_like zeros_like"
)
# Those that lack torch's `pointwise` tag.
_ELEMENTWISE = _FACTORIES | _packets(
    "_prelu_kernel _to_copy _unsafe_index addr arange cat constant_pad_nd copy diag_embed "
    "diagonal_scatter embedding eye fill flip floor_divide full gather glu hardswish index "
    "index_select lift_fresh_copy linspace log_sigmoid_forward masked_fill ones repeat roll rsub "
    "scalar_tensor select_scatter slice_scatter stack tril triu zeros"
)

_REDUCTIONS = _packets(
    "_cdist_forward _euclidean_dist "
    "_fused_rms_norm _log_softmax _safe_softmax _softmax all amax amin aminmax any argmax argmin "
    "binary_cross_entropy binary_cross_entropy_with_logits count_nonzero huber_loss "
    "linalg_vector_norm logsumexp max mean min mse_loss nansum native_layer_norm norm prod "
    "smooth_l1_loss std std_mean sum var var_mean"
)
_PRODUCTS = _packets("addmm addmv baddbmm bmm dot mm mv")


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [value for value in leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def estimate(size: int | torch.SymInt) -> int:
    """Its value while tracing, read without adding a guard."""
    if isinstance(size, int):
        return size
    return _DATA_DEPENDENT_SIZE if size.node.hint is None else int(size.node.hint)


def estimated_numel(tensor: torch.Tensor) -> int:
    return math.prod(map(estimate, tensor.shape))


def kind_of(node: fx.Node) -> Kind:
    op: Any = node.target
    if op is operator.getitem:
        return Kind.VIEW if kind_of(node.all_input_nodes[0]) is Kind.VIEW else Kind.CALL
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
    if op not in LOWERINGS or not all(is_plain(t) and t.dtype in KERNEL_DTYPES for t in tensors):
        return Kind.CALL
    if may_alias(op):
        return Kind.VIEW
    if len({tensor.device for tensor in tensors if tensor.ndim}) > 1:
        return Kind.CALL
    if torch.Tag.dynamic_output_shape in op.tags and any(t.dtype is torch.bool for t in tensors):
        return Kind.CALL
    if torch.Tag.pointwise in op.tags or op.overloadpacket in _ELEMENTWISE:
        return Kind.ELEMENTWISE
    if op.overloadpacket in _REDUCTIONS:
        return Kind.REDUCTION
    return Kind.PRODUCT if op.overloadpacket in _PRODUCTS else Kind.CALL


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
        extent, operands = _Extent.of(tensors[0]), node.all_input_nodes
        if getattr(node.target, "overloadpacket", None) in _FACTORIES:
            operands = []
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
    kind = kind_of(node)
    if kind is Kind.PRODUCT:
        a, b = (operand.meta["val"] for operand in node.args[-2:])  # type: ignore[union-attr]
        return b.ndim > 1 and _joins(a.shape, b.shape)
    return kind is not Kind.CALL


def _joins(a: Sequence[Any], b: Sequence[Any]) -> bool:
    sizes = (a[-2], a[-1], b[-1])
    return is_worth_not_storing([*map(expression, sizes)], [*map(estimate, sizes)])
