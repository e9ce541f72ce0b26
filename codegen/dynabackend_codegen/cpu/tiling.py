"""Register tiles: several results of a reduction at once, which share loads and hide latency."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.work import Estimator, loops_of, operation_cost
from dynabackend_codegen.index import Var
from dynabackend_codegen.ir import Expr, Fold, Load, Reduce
from dynabackend_codegen.sizes import is_static
from dynabackend_codegen.traversal import postorder

# Two units, four cycles each: fewer operations than this in a step leave them waiting.
_LATENCY = 8
_LOOP_COST = 1.0
_SCALAR_LOAD_COST = 0.25
_VECTOR_LOAD_COST = 0.5
_MOST_WORK_IN_A_STEP = 160
_MOST_VECTORS = 8
_MOST_ROWS = 14
_MOST_ADDRESSES = 8
_STATE_REGISTERS = {Fold.ARGMAX: 3, Fold.ARGMIN: 3}


def copies(unrolled: Iterable[Var], loops: Collection[Var]) -> int:
    return math.prod(var.extent for var in unrolled if var in loops)


@dataclass(frozen=True)
class Tiling:
    tiles: dict[Var, int]
    reusing: list[Var]  # kept variables along which the bulkiest operand stays the same


@dataclass(frozen=True)
class Tiler:
    variables: Sequence[Var]  # those that may be tiled, outermost first
    rows: Sequence[Var]
    lanes: frozenset[Var]
    width: int
    unrolled: Sequence[Var]
    sizes: Estimator
    host: Host

    def tile(self, reductions: Sequence[Reduce]) -> Tiling:
        """For the costliest of `reductions`, all of which have loops."""
        bodies = {node: _own_nodes(node, reductions) for node in reductions}
        main = max(reductions, key=lambda node: self.sizes.work(bodies[node]))
        siblings = [
            n for n in reductions if n.over == main.over and self._looped(n) == self._looped(main)
        ]
        body = list(dict.fromkeys(node for sibling in siblings for node in bodies[sibling]))
        # What lacks one of the loops is computed elsewhere, and only loaded here.
        inner = [
            n for n in body if self._looped(n) == self._looped(main) and not isinstance(n, Load)
        ]
        operands = dict.fromkeys(x for node in inner for x in node.operands if x not in inner)
        inputs = [node for node in operands if not node.free.isdisjoint(main.over)]
        kept = [var for var in self.variables if var in main.free]
        lane = next((var for var in kept if var in self.lanes), None)
        streams = [
            n for n in inputs if isinstance(n, Load) and self._looped(n) == self._looped(main)
        ]
        if lane and any(node.index.stride(lane) not in (0, 1) for node in streams):
            return Tiling({}, [])  # transposing it takes all the registers
        bulkiest = max(inputs, key=lambda node: self.sizes.points(node.free), default=main)
        anchors = [node for node in inputs if lane in node.free] or [bulkiest]
        reusing = [
            var for var in kept if var is not lane and any(var not in n.free for n in anchors)
        ]
        shared = [
            var for var in kept if var not in reusing and any(var not in n.free for n in inputs)
        ]
        first = lane or (shared[-1] if shared else None)
        second = reusing[-1] if reusing else None

        def time(choice: tuple[int, ...]) -> float:
            tiles = {var: n for var, n in zip((first, second), choice, strict=True) if var}

            def count(node: Expr) -> int:
                tiled = math.prod(n for var, n in tiles.items() if var in node.free)
                return tiled * copies(self.unrolled, loops_of(node))

            arithmetic = sum(operation_cost(node) * count(node) for node in inner)
            loads = [count(node) for node in inputs]
            state = sum(count(node) * _STATE_REGISTERS.get(node.fold, 1) for node in siblings)
            temporaries = min(count(main), len(inner) - len(siblings)) * 2
            held = (
                min(loads, default=0)
                + 1
                + temporaries
                + (3 if min(choice) > 1 else 0) * (len(inner) > 1)
            )
            is_single = choice == (1, 1)
            if not is_single and (
                state + held > self.host.vector_registers or arithmetic > _MOST_WORK_IN_A_STEP
            ):
                return math.inf
            latency = _LATENCY * (
                1 if len(inner) == len(siblings) else 1 + arithmetic / count(main) / 3
            )
            step = max(arithmetic, latency if lane else 0, sum(loads)) + _LOOP_COST
            step += sum(
                count(n)
                * (_SCALAR_LOAD_COST if self.lanes.isdisjoint(n.free) else _VECTOR_LOAD_COST)
                for n in inputs
            )
            panel = self.sizes.points(main.over) * choice[0] * self.host.vector_bits // 8
            spills = lane and second and panel > self.host.l2_bytes * 0.6
            total = step * math.prod(self._steps(var, n) for var, n in tiles.items())
            shares = math.prod(self._steps(var, tiles.get(var, 1)) for var in self.rows)
            return total * (1.2 if spills else 1) * (1 + 1 / shares if self.rows else 1)

        # With a symbolic stride each copy needs a register for its address.
        strides = [n.index.stride(second) for n in inputs if isinstance(n, Load) and second]
        most_rows = _MOST_ROWS if all(map(is_static, strides)) else _MOST_ADDRESSES
        most = (_MOST_VECTORS if lane else 4) if first else 1, most_rows if second else 1
        best = min(itertools.product(*(range(1, n + 1) for n in most)), key=time)
        return Tiling(
            {var: n for var, n in zip((first, second), best, strict=True) if var}, reusing
        )

    def _looped(self, node: Expr) -> frozenset[Var]:
        return loops_of(node).difference(self.unrolled)

    def _steps(self, var: Var, tile: int) -> float:
        steps = self.sizes.extent(var) / (tile * (self.width if var in self.lanes else 1))
        # A symbolic extent that is short is most likely a power of two, as its hint is.
        return math.ceil(steps) if is_static(var.extent) or steps < _MOST_ROWS else steps + 0.5


def _own_nodes(reduction: Reduce, others: Sequence[Reduce]) -> list[Expr]:
    """What its loops compute, without the reductions that are nested in them."""
    return postorder([reduction], lambda node: node is not reduction and node in others)
