"""When a tensor of sorted rows can be inlined. A kernel sorts each row once, however it is read."""

from __future__ import annotations

from collections.abc import Container, Sequence

from dynabackend.graph.values import Computed, Read, Tensor
from dynabackend.planning.costs import SHORT_EXTENT, points
from dynabackend.planning.fusion.region import Region
from dynabackend_codegen.ir.expr import TRUE
from dynabackend_codegen.ir.index import Var, in_order


class Refusal(Exception):
    """Why a tensor is not inlined into a region."""


def sorted_rows(
    tensor: Computed, region: Region, reads: Sequence[Read], is_streamed: bool
) -> list[Var]:
    """Return the region's parallel axes once it sorts the tensor's rows, or raise a `Refusal`."""
    env, rows = tensor.env, [var for var in tensor.over if var not in tensor.ranks]
    places = [dict(zip(tensor.over, read.at, strict=True)) for read in reads]
    at, *others = {tuple(place[var] for var in rows) for place in places}
    found = region.live(var for index in at for var in in_order(index.free))
    if region.is_closed and (not is_streamed or any(var.limit for var in region.variables)):
        raise Refusal("a scatter, scan or matrix product takes no sort")
    if others or any(index.values for index in at) or points(env, found) > points(env, rows):
        raise Refusal("its use would sort a row more than once")
    for read, place in zip(reads, places, strict=True):
        # A mask may guard a rank that runs off the end of a row, and is then dropped.
        is_inside = all(place[var].within(var.extent) for var in rows)
        is_walked = all(place[var].terms and not place[var].values for var in tensor.ranks)
        if read.mask is not TRUE and not (is_inside and is_walked):
            raise Refusal("only some of its rows are read")
    terms = points(env, {*found, *(var for node in tensor.reductions for var in node.over)})
    if not is_streamed and region.points > SHORT_EXTENT * max(terms, tensor.estimated_numel):
        raise Refusal("it is small beside the kernel that uses it")
    return region.parallel if region.is_closed else found


def crosses_sorted_rows(tensor: Computed, pairwise: Container[Tensor]) -> bool:
    """Return whether a tensor reduces across the rows of a square matrix of sorted pairs.

    Inlined, it might read that matrix along the other axis than its neighbours do.
    """
    known: dict[Tensor, set[Var]] = {}

    def rows_of(each: Computed) -> set[Var]:
        if each not in known:
            known[each] = set(each.over) - each.ranks if each.ranks else set()
            for read in each.reads:
                if isinstance(source := read.tensor, Computed) and source in pairwise:
                    rows, dims = rows_of(source), zip(source.over, read.at, strict=True)
                    known[each].update(var for own, at in dims if own in rows for var in at.free)
        return known[each]

    crossed = set() if tensor in pairwise else rows_of(tensor) - set(tensor.over)
    sizes = set(map(tensor.env.estimate, tensor.shape))
    return any(tensor.env.estimate(var.extent) in sizes for var in crossed)
