"""The one estimator. A decision adds up the `Work` of each choice, and compares their `seconds`."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.cost.work import Estimator, operation_cost
from dynabackend_codegen.ir.dots import NARROW_DOT, NARROW_TYPES, is_dot
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.expr import Expr, Load, Reduce, loops_of
from dynabackend_codegen.ir.traversal import postorder


@dataclass(frozen=True)
class Work:
    """What a choice asks of a machine. It can be added, and scaled by a number."""

    operations: float = 0  # on single elements, in simple vector instructions
    launches: float = 0
    calls: float = 0  # of ATen's ops
    cold_bytes: float = 0  # those that have left the caches, however few they are
    passes: tuple[tuple[float, float], ...] = ()  # how often, over how many bytes
    products: tuple[tuple[float, DType, str], ...] = ()  # multiply-adds, and by whom

    def __add__(self, other: Work) -> Work:
        return Work(*map(operator.add, vars(self).values(), vars(other).values()))

    def __mul__(self, factor: float) -> Work:
        counts = (self.operations, self.launches, self.calls, self.cold_bytes)
        operations, launches, calls, cold_bytes = (count * factor for count in counts)
        passes = tuple((times * factor, size) for times, size in self.passes)
        products = tuple((count * factor, dtype, by) for count, dtype, by in self.products)
        return Work(operations, launches, calls, cold_bytes, passes, products)


NOTHING, LAUNCH, CALL = Work(), Work(launches=1), Work(calls=1)


def seconds(work: Work, machine: Machine) -> float:
    times = [work.launches * machine.launch, work.calls * machine.call]
    times += [work.operations * machine.operation, work.cold_bytes * machine.memory_byte]
    for count, size in work.passes:
        cached = min(size, machine.cache_bytes)
        times.append(count * (cached * machine.cached_byte + (size - cached) * machine.memory_byte))
    for count, dtype, by in work.products:
        times.append(count * getattr(machine.products(dtype), by) * machine.operation)
    return math.fsum(times)


def total(parts: Iterable[Work]) -> Work:
    return sum(parts, NOTHING)


def reading(size: float) -> Work:
    """Return the work of one pass over a tensor of `size` bytes."""
    return Work(passes=((1, size),))


def round_trip(size: float, readers: int = 1) -> Work:
    """Return the work of writing a tensor, which fetches it first, and of reading it again."""
    return Work(passes=((2 + readers, size),))


def multiplying(count: float, dtype: DType, by: str = "ours") -> Work:
    """Return the work of a large product. `by` names a field of `ProductCosts`."""
    return Work(products=((count, dtype, by),))


def arithmetic(nodes: Iterable[Expr], sizes: Estimator, machine: Machine) -> Work:
    """Return the work of computing each node of a kernel once for each point of its loops."""

    def of(node: Expr) -> Work:
        count = sizes.points(loops_of(node))
        if isinstance(node, Reduce) and node.reducer is NARROW_DOT and not node.fixed_order:
            return multiplying(count, NARROW_TYPES[node.dtype], "dots")
        if is_dot(node) and node.dtype.is_float:
            factors = (x.dtype for x in postorder(node.args) if isinstance(x, Load))
            return multiplying(count, next((x for x in factors if x.is_half), node.dtype))
        return Work(count * operation_cost(node, machine))

    return total(map(of, nodes))
