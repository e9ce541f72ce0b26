"""Formulas that give a few elements of a tensor together, as those of one small matrix."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dynabackend_codegen.ir.expr import Expr, less, where
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.sizes import is_static

Entries: TypeAlias = dict[tuple[int, ...], Expr]


@dataclass(frozen=True)
class Table:
    """A tensor's elements in groups, with a formula for each place in a group.

    A group spans `periods` elements along each dim. Its formulas share their work, and depend on
    the tensor's indices only by way of `index // period`. Fusion computes or stores whole groups.
    """

    periods: tuple[int, ...]
    entries: Entries

    def first(self, at: Sequence[Index]) -> tuple[Index, ...] | None:
        """Return where the group of an element starts, if its place in that group is fixed."""
        places = [index % period for index, period in zip(at, self.periods, strict=True)]
        if any(place.terms or not is_static(place.offset) for place in places):
            return None
        return tuple(index - place for index, place in zip(at, places, strict=True))

    def group(self, at: Sequence[Index]) -> Iterator[tuple[tuple[Index, ...], Expr]]:
        """Yield the indices and the formula of each element in the group of `at`, if fixed."""
        if (first := self.first(at)) is not None:
            for place, entry in self.entries.items():
                yield tuple(index + n for index, n in zip(first, place, strict=True)), entry

    def formula(self, at: Sequence[Index], place: tuple[int, ...] = ()) -> Expr:
        """Return the formula of any element, which picks among the entries."""
        if len(place) == len(self.periods):
            return self.entries[place]
        period = self.periods[len(place)]
        *others, value = (self.formula(at, (*place, n)) for n in range(period))
        for n in reversed(range(period - 1)):
            value = where(less(at[len(place)] % period, n + 1), others[n], value)
        return value
