"""What a vector's access to memory costs, by the stride between its lanes."""

from __future__ import annotations

from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.kernel import Store
from dynabackend_codegen.ir.sizes import Size, is_static

TRANSPOSE_COST = 6
GATHER_COST = 24
FEWEST_TRANSPOSED = 3  # shorter runs of adjacent elements are gathered
_LONGEST_SHUFFLED_STRIDE = 4


def is_near(stride: Size) -> bool:
    """Return whether lanes this far apart are picked out of neighbouring vectors."""
    return is_static(stride) and abs(stride) <= _LONGEST_SHUFFLED_STRIDE


def access_cost(index: Index, lane: Var | None) -> float:
    """Return the cost of loading or storing one vector of elements at `index`."""
    stride = 0 if lane is None else index.stride(lane)
    if stride in (0, 1):
        return 1
    if is_near(stride):
        return 2 * abs(stride)
    along = None if stride is None else adjacent_variable(index)
    is_short = along and is_static(along.extent) and along.extent < FEWEST_TRANSPOSED
    return TRANSPOSE_COST if along and not is_short else GATHER_COST


def store_cost(store: Store, lane: Var | None) -> float:
    """An update also reads. A run that fills the gaps between near lanes shares their vectors."""
    cost, along = access_cost(store.index, lane), contiguous_variable(store.index)
    if store.mode.combiner:
        return 2 * cost
    is_filled = lane and along and along.extent == store.index.stride(lane)
    return min(cost, 2) if is_filled and is_near(along and along.extent) else cost


def contiguous_variable(index: Index) -> Var | None:
    return next((v for v, _ in index.terms if isinstance(v, Var) and index.stride(v) == 1), None)


def adjacent_variable(index: Index) -> Var | None:
    """Return the variable whose steps are adjacent in memory, whether they rise or fall."""
    return contiguous_variable(index) or contiguous_variable(index * -1)
