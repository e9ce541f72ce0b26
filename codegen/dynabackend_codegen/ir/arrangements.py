"""The ways in which an `Arranged` expression puts a row of terms in order."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from dynabackend_codegen.ir.expr import Arranged, Expr, looped
from dynabackend_codegen.ir.index import Index, Var, as_index
from dynabackend_codegen.ir.sizes import Size, product
from dynabackend_codegen.ir.state import Reducer


@functools.cache
def arrangement(name: str, cost: float) -> Reducer:
    """Return a row whose state is all of its terms, so that no accumulator can hold it."""
    origin = arrangement, (name, cost)
    return Reducer(name, init=lambda *_: (), combine=operator.add, cost=cost, origin=origin)


SORTED = arrangement("sorted", 100)  # int32 or int64 keys, in rising order
MERGED = arrangement("merged", 20)  # the same, of keys that first rise and then fall
PLACED = arrangement("placed", 8)  # terms `(value, place)`, with zeros where no term goes


def of_rank(key: Expr, over: Sequence[Var], rank: Index, how: Reducer = SORTED) -> Expr:
    """Return the key that `rank` of the others come before."""
    loops = looped(over)
    length = as_index(product(var.extent for var in over))
    return Arranged(how, loops, (key,), False, 0, rank, length) if loops else key


def placed(value: Expr, place: Expr, over: Var, at: Index, length: Size) -> Expr:
    """Return the value whose int64 `place` is `at`. Places differ, and are below `length`."""
    return Arranged(PLACED, looped([over]), (value, place), False, 0, at, as_index(length))
