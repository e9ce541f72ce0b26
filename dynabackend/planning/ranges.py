"""Finds the sizes that a plan suits. Every decision and schedule is made for one call's sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import sympy

from dynabackend.graph.values import Computed, Tensor
from dynabackend.shapes.env import Range, SizeEnv
from dynabackend_codegen.ir.sizes import UNKNOWN_SIZE_ESTIMATE, Size, is_static, normal, product

# A plan suits an extent up to this many times longer or shorter than the one that it was made for.
_REACH = 3
# A short loop is scheduled to fill whole tiles and vectors. So it may not grow past these lengths,
_STEPS = (4, 7, 8, 16, 24, 32)
# and up to this length it may shrink by only a third, which leaves some of its tiles empty.
_FEW_TILES = 128
_FLOORS = (7, 8, 12, 16, 24, 32)  # lanes or tiles change past these, so it may not shrink to them
# No plan is much quicker than another over a part of the work that is this many times smaller.
_MINOR = 4
_POINTS_OF_A_CALL = 1 << 16  # a loop this long takes about as long as a call that does nothing


def suited_ranges(env: SizeEnv, tensors: Sequence[Tensor]) -> list[Range]:
    """Return a range for each set of symbols that makes an extent, by its busiest such extent."""
    if not (env.hints and env.pins_sizes):
        return []
    guesses = dict.fromkeys(env.data_dependent, sympy.Integer(UNKNOWN_SIZE_ESTIMATE))
    work = {
        loops: sympy.S(product((count, *loops))).xreplace(guesses)
        for loops, count in Counter(map(_extents, tensors)).items()
    }
    groups: dict[frozenset[sympy.Symbol], dict[tuple[Size, ...], Size]] = {}
    for loops in work:
        for extent in loops:
            if not is_static(extent) and env.hint(extent) is not None:
                groups.setdefault(frozenset(extent.free_symbols), {})[loops] = extent
    ranges, total = [], sum(work.values())
    for group in groups.values():
        extent = group[max(group, key=lambda loops: env.estimate(work[loops]))]
        own = sum(work[loops] for loops in group)
        room = normal(total - own + _POINTS_OF_A_CALL - _MINOR * own)
        is_minor = env.estimate(room) >= 0
        ranges.append(Range(extent, *reach_of(env.estimate(extent)), room if is_minor else None))
    return ranges


def reach_of(length: int) -> tuple[int, int]:
    """Return the shortest and the longest extent that a plan made for `length` suits."""
    least = max(length // _REACH, min(length, _FEW_TILES) * 2 // 3) if length > 0 else length
    most = min([max(length * _REACH, _STEPS[0]), *(step for step in _STEPS if step >= length)])
    return max([least, *(floor + 1 for floor in _FLOORS if floor < length)]), most


def _extents(tensor: Tensor) -> tuple[Size, ...]:
    reductions = tensor.reductions if isinstance(tensor, Computed) else ()
    reduced = dict.fromkeys(var for node in reductions for var in node.over)
    return *tensor.shape, *(var.extent for var in reduced)
