"""Estimates of size and work, on which schedules are chosen."""

from __future__ import annotations

import math
from collections.abc import Iterable

from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.expr import Apply, Call, Expr, Load, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Indirect, Var
from dynabackend_codegen.ir.sizes import Hints, Size, estimate

MEMORY_ACCESS_COST = 4


def operation_cost(node: Expr, machine: Machine | None = None) -> float:
    """Return the cost of one evaluation in simple vector instructions: nominal, or on a machine."""
    if isinstance(node, Call):
        return node.cost
    if isinstance(node, Apply | Reduce):
        cost = node.prim.cost if isinstance(node, Apply) else node.reducer.cost
        if isinstance(node, Reduce) and node.shares_state:
            cost /= len(node.initial)  # they share one state
        return cost * machine.math_factor if machine and cost >= prims.EXP.cost else cost
    return 1 if node.operands or node.indices or isinstance(node, Scan) else 0


def element_cost(node: Expr) -> float:
    return MEMORY_ACCESS_COST if isinstance(node, Load) else operation_cost(node)


class Estimator:
    def __init__(self, hints: Hints) -> None:
        self._hints = hints

    def including(self, hints: Hints) -> Estimator:
        return Estimator({**self._hints, **hints})

    def size(self, size: Size) -> int:
        return estimate(size, self._hints)

    def extent(self, var: Var) -> int:
        """Return the likely steps. Limits from memory share out their range, and not evenly."""
        steps = self.size(var.extent)
        for atom, _ in var.limit.terms if var.limit else ():
            if isinstance(atom, Indirect):
                share = 3 * self.size(atom.limit) // max(2 * self.points(atom.free), 1)
                steps = min(steps, 1 + share)
        return steps

    def points(self, variables: Iterable[Var]) -> int:
        return math.prod(map(self.extent, variables))

    def work(self, nodes: Iterable[Expr]) -> float:
        return sum(element_cost(node) * self.points(loops_of(node)) for node in nodes)
