"""Finds the sizes that a plan suits. Every decision and schedule is made for one call's sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import sympy

from dynabackend.graph.values import Computed, Tensor
from dynabackend.shapes.env import Range, SizeEnv
from dynabackend_codegen.ir.sizes import UNKNOWN_SIZE_ESTIMATE, Size, is_static, normal, product

# A plan suits an extent up to this many times longer or shorter than the one that it was made for.
REACH = 4
# No plan is much quicker than another over a part of the work that is this many times smaller.
_MINOR = 4
_POINTS_OF_A_CALL = 1 << 16  # a loop this long takes about as long as a call that does nothing


def suited_ranges(env: SizeEnv, tensors: Sequence[Tensor]) -> list[Range]:
    """Return a range for each symbolic extent of the tensors, and for the symbols in them."""
    if not (env.hints and env.pins_sizes):
        return []
    guesses = dict.fromkeys(env.data_dependent, sympy.Integer(UNKNOWN_SIZE_ESTIMATE))
    loops = Counter(map(_extents, tensors))
    terms = [sympy.S(product((count, *each))).xreplace(guesses) for each, count in loops.items()]
    extents = {n for each in loops for n in each if not is_static(n) and env.hint(n) is not None}
    # An extent that follows one symbol needs no range of its own.
    sizes = {symbol for n in extents for symbol in n.free_symbols}
    sizes |= {n.primitive()[1] for n in extents if len(n.free_symbols) > 1}
    ranges = []
    for size in sorted(sizes, key=str):
        own = sum(term for term in terms if term.free_symbols & size.free_symbols)
        room = normal(sum(terms) - own + _POINTS_OF_A_CALL - _MINOR * own)
        value, is_minor = env.estimate(size), env.estimate(room) >= 0
        least, most = sorted((value // REACH, (value or 1) * REACH))
        ranges.append(Range(size, least, most, room if is_minor else None))
    return ranges


def _extents(tensor: Tensor) -> tuple[Size, ...]:
    reductions = tensor.reductions if isinstance(tensor, Computed) else ()
    reduced = dict.fromkeys(var for node in reductions for var in node.over)
    return *tensor.shape, *(var.extent for var in reduced)
