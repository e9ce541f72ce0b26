"""Estimates of size and work, on which schedules are chosen."""

from __future__ import annotations

import math
from collections.abc import Iterable

from dynabackend_codegen.ir.expr import Apply, Expr, Load, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.sizes import Hints, Size, estimate

MEMORY_ACCESS_COST = 4


def operation_cost(node: Expr) -> float:
    if isinstance(node, Apply):
        return node.prim.cost
    if isinstance(node, Reduce):
        return node.reducer.cost
    return 1 if node.operands or node.indices or isinstance(node, Scan) else 0


def element_cost(node: Expr) -> float:
    return MEMORY_ACCESS_COST if isinstance(node, Load) else operation_cost(node)


class Estimator:
    def __init__(self, hints: Hints) -> None:
        self._hints = hints

    def size(self, size: Size) -> int:
        return estimate(size, self._hints)

    def extent(self, var: Var) -> int:
        return self.size(var.extent)

    def points(self, variables: Iterable[Var]) -> int:
        return math.prod(map(self.extent, variables))

    def work(self, nodes: Iterable[Expr]) -> float:
        return sum(element_cost(node) * self.points(loops_of(node)) for node in nodes)
