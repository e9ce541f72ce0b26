"""Finds the rows, columns and terms of a product from its indices."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from dynabackend.graph.values import Computed, Read, Tensor
from dynabackend.ops.registry import LIBRARY_OPS
from dynabackend.planning.pairwise import GROWTH
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import Expr, Reduce
from dynabackend_codegen.ir.index import Var, in_order
from dynabackend_codegen.ir.sizes import Size, is_static, normal, product
from dynabackend_codegen.ir.traversal import postorder


@dataclass(frozen=True)
class Contraction:
    """A sum of products in which each factor lacks some of the result's variables."""

    tensor: Computed
    total: Reduce

    @staticmethod
    def of(tensor: Tensor) -> Contraction | None:
        match tensor:
            case Computed(body=Reduce(reducers.DOT) as total):
                if all(len(_reads(factor)) == 1 for factor in total.args):
                    return Contraction(tensor, total)
        return None

    @cached_property
    def operands(self) -> list[Read]:
        return [_reads(factor)[0] for factor in self.total.args]

    def own(self, side: int) -> list[Var]:
        """Return the rows (side 0) or the columns (side 1): what only that factor depends on."""
        return in_order(self.operands[side].free - self.operands[1 - side].free & self.total.free)

    @cached_property
    def sizes(self) -> tuple[Size, Size, Size, Size]:
        """The numbers of matrices, rows, terms and columns."""
        batch = self.total.free.difference(self.own(0), self.own(1))
        groups = batch, self.own(0), self.total.over, self.own(1)
        count, rows, terms, columns = (product(v.extent for v in group) for group in groups)
        return count, rows, terms, columns

    @property
    def may_outgrow_operands(self) -> bool:
        """Whether some values of its symbolic sizes make it far larger than both operands."""
        _, rows, terms, columns = self.sizes
        slacks = (normal(GROWTH * terms - size) for size in (rows, columns))
        is_bounded = any(map(self.tensor.env.proves_nonnegative, slacks))
        return not (is_bounded or self.is_convolution or is_static(self.tensor.type.numel))

    @property
    def is_convolution(self) -> bool:
        return LIBRARY_OPS.get(self.tensor.origin.op) == "convolution_library"

    @property
    def is_grouped(self) -> bool:
        """Whether it is a convolution in which a result's channel picks the image's channels."""
        image, other = self.operands
        return self.is_convolution and not self.total.free.isdisjoint(image.free & other.free)


def _reads(factor: Expr) -> list[Read]:
    return [node for node in postorder([factor]) if isinstance(node, Read)]
