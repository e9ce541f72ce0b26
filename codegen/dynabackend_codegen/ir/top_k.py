"""The reducer that keeps the best `k` terms `(x, position)`, in eager's order.

NaN is the largest value, and of equal values the one at the least position comes first. The state
is a vector of integer keys that sort as the values do, best first, and a vector of positions.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from dynabackend_codegen.ir.dtypes import F32, I32, I64, DType
from dynabackend_codegen.ir.expr import Expr, bitcast, const, where
from dynabackend_codegen.ir.state import Indexed, Reducer, State

Entry = tuple[Expr, Expr]  # a key and a position


@functools.cache
def ranked(k: int, largest: bool, dtype: DType) -> Reducer:
    """Return the reducer whose results are the `k` best values and their positions."""

    def key_of(x: Expr) -> Expr:
        key = x
        if dtype.is_float:
            bits = bitcast(x, I32 if dtype is F32 else I64)
            key = where(x.eq(x), _mirrored(bits), bits.dtype.highest - 1)
        return key if largest else ~key

    def value_of(key: Expr) -> Expr:
        key = key if largest else ~key
        return bitcast(_mirrored(key), dtype) if dtype.is_float else key

    keys = key_of(const(0, dtype)).dtype

    def vacant(place: DType) -> Entry:
        return const(keys.lowest, keys), const(place.highest, place)

    def step(state: State, x: Expr, place: Expr) -> State:
        new, old = (key_of(x), place), _entries(state)
        wins = [_beats(new, entry) for entry in old]
        pushed = [new, *map(_chosen, wins, old[:-1], itertools.repeat(new))]
        return _state([_chosen(*each) for each in zip(wins, pushed, old, strict=True)])

    def may_change(state: State, x: Expr, place: Expr) -> Expr:
        worst = value_of(state[0][k - 1])  # at first it is NaN, or the worst integer
        return ~(x < worst if largest else worst < x)

    def reference(x: Any, place: Any) -> Any:
        signed = -x if dtype.is_float else ~x
        order = np.lexsort((place, signed, x == x) if largest else (place, x), axis=-1)
        return tuple(np.take_along_axis(each, order[..., :k], -1) for each in (x, place))

    return Reducer(
        f"{'largest' if largest else 'smallest'}{k}",
        init=lambda _, place: _state([vacant(place)] * k),
        lift=lambda x, place: _state([(key_of(x), place), *[vacant(place.dtype)] * (k - 1)]),
        combine=lambda a, b: _state(_best_of(_entries(a), _entries(b))),
        finish=lambda state: (Indexed((k,), lambda rank: value_of(state[0][rank])), state[1]),
        reference=reference,
        step=step,
        may_change=may_change,
        cost=4,
        of_entries=lambda: ranked(k, True, keys),
        origin=(ranked, (k, largest, dtype)),
    )


def keeps_largest(row: Reducer) -> bool:
    """Return whether a row that `ranked` made keeps the largest values, or else the smallest."""
    assert row.origin is not None
    return row.origin[1][1]


def _mirrored(bits: Expr) -> Expr:
    """Turn the bits of a float into an integer that sorts as it does, or back."""
    return bits ^ ((bits >> bits.dtype.bits - 1) & bits.dtype.highest)


def _entries(state: State) -> list[Entry]:
    return list(zip(state[0].elements, state[1].elements, strict=True))


def _state(entries: list[Entry]) -> State:
    return tuple(map(Indexed.of, zip(*entries, strict=True)))


def _beats(a: Entry, b: Entry) -> Expr:
    return (b[0] < a[0]) | (a[0].eq(b[0]) & (a[1] < b[1]))


def _chosen(condition: Expr, a: Entry, b: Entry) -> Entry:
    return where(condition, a[0], b[0]), where(condition, a[1], b[1])


def _best_of(a: list[Entry], b: list[Entry]) -> list[Entry]:
    """Merge two sorted lists by a bitonic network. None pads them, and loses to everything."""
    gap = 1 << (len(a) - 1).bit_length()
    entries: list[Entry | None] = [*a, *[None] * (2 * (gap - len(a))), *reversed(b)]
    while gap:
        for first in (n for n in range(len(entries)) if not n & gap):
            x, y = entries[first], entries[first + gap]
            if x is None or y is None:
                entries[first], entries[first + gap] = x or y, None
            else:
                wins = _beats(x, y)
                entries[first], entries[first + gap] = _chosen(wins, x, y), _chosen(wins, y, x)
        gap //= 2
    return [entry for entry in entries if entry][: len(a)]
