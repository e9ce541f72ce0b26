"""Merges regions that read the same tensor, so that they share a pass over it."""

from __future__ import annotations

from dynabackend.graph.values import Read
from dynabackend.planning.costs import is_short, points
from dynabackend.planning.fusion.parallel_axes import can_narrow
from dynabackend.planning.fusion.region import Region
from dynabackend.shapes.env import SizeEnv
from dynabackend.shapes.layout import memory_order
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir.index import Index, Var, flatten
from dynabackend_codegen.ir.traversal import Rewriter

# Sharing a tensor that is this much smaller than both regions' loops saves nothing worth having.
_NEGLIGIBLE = 64
_NEGLIGIBLE_ON_MATRIX_UNITS = 128  # which take many terms in the time of one shared value


def try_merge(a: Region, read_a: Read, b: Region, read_b: Read, machine: Machine) -> bool:
    """Merges `b` into `a` such that the two reads become one."""
    tensor = read_a.tensor
    smaller = min(a.points, b.points)
    negligible = _NEGLIGIBLE_ON_MATRIX_UNITS if machine.matrix_units else _NEGLIGIBLE
    if (
        a.is_closed
        or b.is_closed
        or a.place.epoch != b.place.epoch
        or a.size + b.size > max(a.largest_size, b.largest_size)
        or smaller > max(tensor.estimated_numel * negligible, machine.serial_points)
    ):
        return False
    dims_a, dims_b = a.covering_loops(read_a), b.covering_loops(read_b)
    if dims_a is None or dims_b is None:
        return False
    unified = _unify(a.env, dims_a, dims_b, a.unsplittable | b.unsplittable)
    if unified is None:
        return False

    def after(variables: list[Var]) -> list[Var]:
        return list(Rewriter(unified).bound(tuple(variables)))

    shared = after([var for dim in memory_order(a.env, tensor.type) for var in dims_a[dim]])
    axes = _merged_axes(a, after(a.parallel), b, after(b.parallel), shared, machine)
    if axes is None or a.place.may_reach(b.place) or b.place.may_reach(a.place):
        return False
    a.absorb(b, unified, axes)
    return True


def _unify(
    env: SizeEnv, dims_a: list[list[Var]], dims_b: list[list[Var]], unsplittable: set[Var]
) -> dict[Var, Index] | None:
    unified: dict[Var, Index] = {}
    for ours, theirs in zip(dims_a, dims_b, strict=True):
        extents = [[env.representative(var.extent) for var in loops] for loops in (ours, theirs)]
        if extents[0] == extents[1]:
            unified.update((old, new.index) for old, new in zip(theirs, ours, strict=True))
            continue
        whole, parts = sorted((ours, theirs), key=len)
        if len(whole) != 1 or whole[0] in unsplittable:
            return None
        unified[whole[0]] = flatten([var.index for var in parts], [var.extent for var in parts])
    return unified


def _merged_axes(
    a: Region, axes_a: list[Var], b: Region, axes_b: list[Var], shared: list[Var], machine: Machine
) -> list[Var] | None:
    """`shared` holds the variables of the common tensor, outermost first."""
    common = [var for var in axes_a if var in axes_b]
    work = max(a.points, b.points)
    if all(can_narrow(a.env, axes, common, work, machine) for axes in (axes_a, axes_b)):
        return common

    # Row results beside column results: one side's reductions run across the other's axes.
    def outermost(axes: list[Var]) -> int:
        own = (n for n, var in enumerate(shared) if var in axes and var not in common)
        return next(own, len(shared))

    sides = sorted([(axes_a, b, axes_b), (axes_b, a, axes_a)], key=lambda side: outermost(side[0]))
    for axes, crossing, its_axes in sides:
        largest = max(points(a.env, write.over) for write in crossing.stores.values())
        if (
            outermost(axes) < len(shared)
            and largest <= points(a.env, its_axes)
            and is_short(var for var in its_axes if var not in shared)
            and all(reduction.reducer.prim for reduction in crossing.reductions)
        ):
            return axes
    return None
