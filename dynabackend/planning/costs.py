"""The sizes of tensors, and the work that it takes to compute them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from dynabackend.graph.graph import Node, sources_of, tensors_in
from dynabackend.graph.values import Computed, Read, Tensor
from dynabackend.ops.registry import LIBRARY_OPS
from dynabackend.planning.contraction import Contraction
from dynabackend.planning.findings import Analysis
from dynabackend.shapes.env import SizeEnv
from dynabackend.shapes.types import KERNEL_DTYPES
from dynabackend_codegen.cost.access import GATHER_COST
from dynabackend_codegen.cost.estimate import CALL, Work, multiplying
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.cost.work import operation_cost
from dynabackend_codegen.ir.dtypes import F32
from dynabackend_codegen.ir.expr import Apply, Expr, Reduce, loops_of
from dynabackend_codegen.ir.index import Var, dot, undividing
from dynabackend_codegen.ir.sizes import is_static

# Loops of at most this many steps are unrolled into registers, so they need no cache or thread.
SHORT_EXTENT = 8
# A region is split when it has this many nodes, which keeps compile time linear.
LARGEST_REGION = 600
LARGEST_UNROLLED_REGION = 6000  # the nodes of tables are not copied again by a target
UNMASKED_SHARE = 0.5  # a kernel that reduces a masked value is taken to skip the rest
_UNKNOWN_COST = 10  # for each element of an op that is only called, in simple vector instructions


@dataclass(frozen=True)
class ProducerCost:
    """What it takes to compute a tensor from those that would be stored in any case."""

    work: float  # for each element, in simple vector instructions
    bytes_read: float  # in all
    reduces: bool


def is_short(variables: Iterable[Var]) -> bool:
    extents = [var.extent for var in variables]
    return all(map(is_static, extents)) and math.prod(extents) <= SHORT_EXTENT


def points(env: SizeEnv, variables: Iterable[Var]) -> int:
    return math.prod(env.estimate(var.extent) for var in variables)


def nbytes(tensor: Tensor) -> int:
    return tensor.estimated_numel * tensor.dtype.itemsize


def has_long_reduction(tensor: Computed) -> bool:
    return any(not is_short(reduction.over) for reduction in tensor.reductions)


def own_work(tensor: Computed, machine: Machine) -> float:
    """Return the work of one element of a tensor, given the elements that its formula reads."""
    if machine.matrix_units and (found := Contraction.of(tensor)):
        _, rows, terms, columns = map(tensor.env.estimate, found.sizes)
        if (dtype := found.operands[0].dtype).is_half and min(rows, columns) > SHORT_EXTENT:
            return terms * machine.products(dtype).ours
    lanes = [var for var, step in zip(tensor.over, tensor.strides, strict=True) if step == 1]

    def cost(node: Expr) -> float:
        if isinstance(node, Read) and any(x.stride(var) is None for x in node.at for var in lanes):
            place = dot(node.at, node.tensor.strides)
            is_gathered = not undividing(place) and any(place.stride(var) is None for var in lanes)
            return GATHER_COST * is_gathered if machine.panel_bytes else 0  # only a CPU gathers
        return operation_cost(node, machine) if isinstance(node, Apply | Reduce) else 0

    costly = ((cost(node), loops_of(node).difference(tensor.over)) for node in tensor.nodes)
    return sum(n * points(tensor.env, loops) for n, loops in costly if n) / group_size(tensor)


def group_size(tensor: Computed) -> int:
    """Return how many elements of a tensor are computed together."""
    return len(tensor.table.entries) if tensor.table else points(tensor.env, tensor.ranks) or 1


def call_work(node: Node) -> Work:
    """Return the work of a call beside its memory traffic, for which it may have no formula."""
    results, operands = tensors_in(node.result), tensors_in(node.args)
    sizes = [x.estimated_numel for x in operands if x.ndim > 1]
    if node.op not in LIBRARY_OPS or len(sizes) < 2 or not results:
        largest = max((x.estimated_numel for x in (*results, *operands)), default=0)
        return CALL + Work(largest * _UNKNOWN_COST)
    # For matrices, the product of the three sizes is the square of the number of terms.
    terms = math.sqrt(sizes[0] * sizes[1] * results[0].estimated_numel)
    dtype = KERNEL_DTYPES.get(results[0].dtype, F32)
    return CALL + multiplying(terms, dtype, LIBRARY_OPS[node.op])


def producer_costs(analysis: Analysis) -> dict[Tensor, ProducerCost]:
    """Return the cost of each computed tensor."""
    tensors, pairwise, context = analysis.tensors, analysis.pairwise, analysis.context
    stored = analysis.gemms.union(analysis.required)
    readers = Counter(source for tensor in tensors for source in {*sources_of(tensor)})
    found: dict[Tensor, ProducerCost] = {}
    # A source with several readers is computed once, however many paths lead to it. For an element
    # of each tensor, these hold its own work, and how many elements of each such source it takes.
    alone: dict[Tensor, float] = {}
    shared: dict[Tensor, dict[Tensor, float]] = {}
    for tensor in tensors:
        if not isinstance(tensor, Computed):
            continue
        terms = points(tensor.env, {var for node in tensor.reductions for var in node.over})
        work = own_work(tensor, context.machine(tensor.device))
        bytes_read, reduces = 0.0, bool(tensor.reductions)
        needs: dict[Tensor, float] = {}
        for source in dict.fromkeys(read.tensor for read in tensor.reads):
            comes_along = (
                source in found
                and source not in stored
                and (source in pairwise or readers[source] == 1)
                and source.estimated_numel * SHORT_EXTENT >= tensor.estimated_numel
            )
            if comes_along:
                share = min(source.estimated_numel / max(tensor.estimated_numel, 1), terms)
                is_shared = readers[source] > 1 and len(shared[source]) < LARGEST_REGION
                work += 0 if is_shared else alone[source] * share
                for each, count in [*shared[source].items(), *[(source, 1.0)] * is_shared]:
                    needs[each] = max(needs.get(each, 0), count * share)
                bytes_read += found[source].bytes_read
                reduces |= found[source].reduces
            else:
                bytes_read += nbytes(source)
        alone[tensor], shared[tensor] = min(work, 1e9), needs
        work += sum(alone[each] * count for each, count in needs.items())
        # Bytes are counted once for each path to them, which would grow without bound.
        found[tensor] = ProducerCost(min(work, 1e9), min(bytes_read, 1e15), reduces)
    return found
