"""The cost model. Its unit is one element's share of a vector addition."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dynabackend.graph.values import Assembled, Computed, Tensor
from dynabackend.shapes.env import SizeEnv
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import Apply
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.prims import EXP
from dynabackend_codegen.ir.sizes import is_static

# A pairwise temporary that can be recomputed is never allocated if it is larger than this.
LARGEST_PAIRWISE_BYTES = 16 << 20
# Loops of at most this many steps are unrolled into registers, so they need no cache or thread.
SHORT_EXTENT = 8
# A region is split when it has this many nodes, which keeps compile time linear.
LARGEST_REGION = 600


@dataclass(frozen=True)
class Cone:
    """What it takes to compute a tensor from those that would be stored in any case."""

    work: float  # for each element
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


def is_too_large_to_store(tensor: Computed) -> bool:
    is_large = not is_static(tensor.type.numel) or nbytes(tensor) > LARGEST_PAIRWISE_BYTES
    return is_large and tensor.is_pairwise


def find_cones(tensors: Sequence[Tensor], stored: set[Tensor]) -> dict[Tensor, Cone]:
    """`tensors` come in the order of their definitions."""
    readers = Counter(
        source
        for tensor in tensors
        if isinstance(tensor, Computed | Assembled)
        for source in {read.tensor for read in tensor.reads}
    )
    cones: dict[Tensor, Cone] = {}
    for tensor in tensors:
        if not isinstance(tensor, Computed):
            continue
        terms = points(tensor.env, (var for node in tensor.reductions for var in node.over))
        work = sum(node.prim.cost for node in tensor.nodes if isinstance(node, Apply))
        work += sum(1 + EXP.cost * (node.reducer is reducers.EXP_SUM) for node in tensor.reductions)
        work *= terms
        bytes_read, reduces = 0.0, bool(tensor.reductions)
        for source in dict.fromkeys(read.tensor for read in tensor.reads):
            comes_along = (
                isinstance(source, Computed)
                and not (source in stored or source.dense_product)
                and (source.is_pairwise or readers[source] == 1)
                and source.estimated_numel * SHORT_EXTENT >= tensor.estimated_numel
            )
            if comes_along:
                share = min(source.estimated_numel / max(tensor.estimated_numel, 1), terms)
                work += cones[source].work * share
                bytes_read += cones[source].bytes_read
                reduces |= cones[source].reduces
            else:
                bytes_read += nbytes(source)
        # Shared parts are counted once for each path to them, which would grow without bound.
        cones[tensor] = Cone(min(work, 1e9), min(bytes_read, 1e15), reduces)
    return cones
