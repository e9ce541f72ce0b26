"""Index arithmetic: sums of loop variables with size coefficients.

There is one non-linear atom, floor division. A remainder is `x - d * (x // d)`, so splitting an
index and flattening it again cancels by plain addition.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, cast

from dynabackend_codegen.ir.interning import Interned, next_serial
from dynabackend_codegen.ir.sizes import Size, exact_quotient, is_nonnegative, normal

if TYPE_CHECKING:
    from dynabackend_codegen.ir.expr import Expr

Bounds: TypeAlias = tuple[Size, Size] | None

# Each reshape of a transposed tensor can triple an index, so past this length a value is stored.
LONGEST_INDEX = 128


class Var:
    """A loop variable over `range(extent)`. Two variables are equal only if they are the same."""

    def __init__(self, extent: Size, name: str | None = None, limit: Index | None = None) -> None:
        """A `limit` ends the loop early: in the last block of a split loop, or where data says.

        The loops over the limit's variables lie outside this one, and take one step at a time.
        """
        self.extent = normal(extent)
        self.limit = limit
        self.serial = next_serial()
        self.name = name or f"v{self.serial}"
        self.values: tuple[Expr, ...] = limit.values if limit else ()
        self._twins: weakref.WeakValueDictionary[Index | None, Var] | None = None

    def with_limit(self, limit: Index) -> Var:
        """Return the same loop with its limit rewritten. Equal limits give one variable."""
        if limit is self.limit:
            return self
        if self._twins is None:
            self._twins = weakref.WeakValueDictionary({self.limit: self})
        twin = self._twins.setdefault(limit, Var(self.extent, self.name, limit))
        twin._twins = self._twins
        return twin

    @property
    def free(self) -> frozenset[Var]:
        return frozenset((self, *self.limit.free) if self.limit else (self,))

    @property
    def index(self) -> Index:
        return Index((), 0) if self.extent == 1 else Index(((self, 1),), 0)

    def bounds(self) -> Bounds:
        return 0, normal(self.extent - 1)

    def __repr__(self) -> str:
        return self.name


class Quotient(metaclass=Interned):
    """`dividend // divisor`, rounded down. The divisor is positive wherever the value is used."""

    dividend: Index
    divisor: Size

    def _derive(self) -> None:
        self.serial: int
        self.free: frozenset[Var] = self.dividend.free
        self.values: tuple[Expr, ...] = self.dividend.values

    def bounds(self) -> Bounds:
        inner = self.dividend.bounds()
        if inner is None:
            return None
        low, high = inner
        if type(low) is type(high) is type(self.divisor) is int:
            return low // self.divisor, high // self.divisor
        if not is_nonnegative(low):
            return None
        count = exact_quotient(normal(high + 1), self.divisor)
        return 0, high if count is None else normal(count - 1)


class Indirect(metaclass=Interned):
    """An int64 value used as an index. It lies in `range(limit)` wherever it is not masked off."""

    value: Expr
    limit: Size

    def _derive(self) -> None:
        self.serial: int
        self.free: frozenset[Var] = self.value.free
        self.values: tuple[Expr, ...] = (self.value,)

    def bounds(self) -> Bounds:
        return 0, normal(self.limit - 1)


Atom: TypeAlias = Var | Quotient | Indirect


class Index(metaclass=Interned):
    """`sum(coefficient * atom) + offset`. Build one with `linear`, `as_index` or the operators."""

    terms: tuple[tuple[Atom, Size], ...]
    offset: Size

    def _derive(self) -> None:
        self.free: frozenset[Var] = frozenset()
        self.values: tuple[Expr, ...] = ()
        self.length = len(self.terms)  # how many atoms it has when it is written out in full
        (atom, step), *others = self.terms or ((None, 0),)
        is_plain = type(atom) is Var and step == 1 and self.offset == 0 and not others
        self.variable = cast(Var, atom) if is_plain else None  # if it is nothing but that
        for atom, _ in self.terms:
            self.free = self.free.union(atom.free)
            self.values += atom.values
            self.length += atom.dividend.length if type(atom) is Quotient else 0

    def __add__(self, other: Index | Size) -> Index:
        other = as_index(other)
        return linear(self.terms + other.terms, self.offset + other.offset)

    __radd__ = __add__

    def __sub__(self, other: Index | Size) -> Index:
        return self + as_index(other) * -1

    def __rsub__(self, other: Size) -> Index:
        return self * -1 + other

    def __mul__(self, factor: Size) -> Index:
        if factor == 1:
            return self
        return linear([(atom, c * factor) for atom, c in self.terms], self.offset * factor)

    def __floordiv__(self, divisor: Size) -> Index:
        divisor = normal(divisor)
        if divisor in (0, 1):  # a zero divisor comes from an empty tensor, which is never read
            return self
        whole, rest = self._split_multiples(divisor)
        if rest.within(divisor):
            return whole
        if len(rest.terms) == 1 and rest.offset == 0:
            atom, coefficient = rest.terms[0]
            if isinstance(atom, Quotient) and coefficient == 1:
                return whole + atom.dividend // (atom.divisor * divisor)
        for _, step in rest.terms:
            # (step * x + y) // (step * n) is x // n when y never reaches step.
            steps = exact_quotient(divisor, step) if step != 1 and is_nonnegative(step) else None
            if steps is not None:
                coarse, fine = rest._split_multiples(step)
                if fine.within(step):
                    return whole + coarse // steps
        return whole + Index(((Quotient(rest, divisor), 1),), 0)

    def __mod__(self, divisor: Size) -> Index:
        return self - (self // divisor) * divisor

    def _split_multiples(self, divisor: Size) -> tuple[Index, Index]:
        """Return `(whole, rest)` such that `self == whole * divisor + rest`."""
        parts = [(atom, c, exact_quotient(c, divisor)) for atom, c in self.terms]
        if type(self.offset) is int and type(divisor) is int:
            carried = self.offset // divisor
        else:
            carried = exact_quotient(self.offset, divisor) or 0
        whole = linear([(atom, q) for atom, _, q in parts if q is not None], carried)
        rest = [(atom, c) for atom, c, q in parts if q is None]
        return whole, linear(rest, self.offset - carried * divisor)

    def bounds(self) -> Bounds:
        """Return inclusive bounds on the value, or None if a coefficient's sign is unknown."""
        low = high = self.offset
        for atom, coefficient in self.terms:
            inner = atom.bounds()
            if inner is None:
                return None
            if not is_nonnegative(coefficient):
                if not is_nonnegative(-coefficient):
                    return None
                inner = inner[::-1]
            low, high = low + inner[0] * coefficient, high + inner[1] * coefficient
        return normal(low), normal(high)

    def within(self, size: Size) -> bool:
        """Return whether the value provably lies in `range(size)`."""
        if self.variable and self.variable.extent == size:
            return True
        bounds = self.bounds()
        return bool(bounds and is_nonnegative(bounds[0]) and is_nonnegative(size - 1 - bounds[1]))

    def stride(self, var: Var) -> Size:
        """Return how far one step of `var` moves the index, or None if that is not constant."""
        stride = 0
        for atom, coefficient in self.terms:
            if atom is var:
                stride = coefficient
            elif not isinstance(atom, Var) and var in atom.free:
                return None
        return stride

    def quotients(self) -> list[Quotient]:
        """Return every division in the index, innermost first."""
        outermost = [atom for atom, _ in self.terms if isinstance(atom, Quotient)]
        return [q for atom in outermost for q in (*atom.dividend.quotients(), atom)]

    def digits(self) -> list[Var] | None:
        """Return the variables, outermost first, if the index counts from 0 in steps of 1."""
        if self.variable:
            return [self.variable]
        remaining = {coefficient: atom for atom, coefficient in self.terms}
        if self.offset != 0 or len(remaining) != len(self.terms):
            return None
        found: list[Var] = []
        step = 1
        while remaining:
            atom = remaining.pop(step, None)
            if not isinstance(atom, Var):
                return None
            found.append(atom)
            step = normal(step * atom.extent)
        return found[::-1]

    def substitute(
        self,
        variables: Mapping[Var, Index],
        value: Callable[[Expr], Expr] | None = None,
        size: Callable[[Size], Size] | None = None,
    ) -> Index:
        """Replace variables, indirect values and sizes, and simplify the result."""
        if size is None and not self.values and self.free.isdisjoint(variables):
            return self
        if size is None and (plain := self.variable) and not plain.values:
            return variables.get(plain, self)
        size = size or _unchanged
        terms: list[tuple[Atom, Size]] = []
        offset = size(self.offset)
        for atom, coefficient in self.terms:
            if isinstance(atom, Var):
                if atom.limit and atom.values and atom not in variables:
                    atom = atom.with_limit(atom.limit.substitute(variables, value, size))
                part = variables.get(atom) or atom.index
            elif isinstance(atom, Quotient):
                part = atom.dividend.substitute(variables, value, size) // size(atom.divisor)
            else:
                part = (value(atom.value) if value else atom.value).as_index(size(atom.limit))
            coefficient = size(coefficient)
            terms += [(inner, c * coefficient) for inner, c in part.terms]
            offset += part.offset * coefficient
        return linear(terms, offset)

    def format(self, value: Callable[[Expr], str] = repr) -> str:
        def show(atom: Atom) -> str:
            if isinstance(atom, Quotient):
                return f"(({atom.dividend.format(value)}) // {_factor(atom.divisor)})"
            return atom.name if isinstance(atom, Var) else value(atom.value)

        parts = [show(a) if c == 1 else f"{_factor(c)}*{show(a)}" for a, c in self.terms]
        if self.offset != 0 or not parts:
            parts.append(str(self.offset))
        return " + ".join(parts).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self.format()


def linear(terms: Iterable[tuple[Atom, Size]], offset: Size = 0) -> Index:
    totals: dict[Atom, Size] = {}
    for atom, coefficient in terms:
        totals[atom] = totals.get(atom, 0) + coefficient
    kept = [(atom, c) for atom, total in totals.items() if (c := normal(total)) != 0]
    kept.sort(key=lambda term: term[0].serial)
    return Index(tuple(kept), normal(offset))


def as_index(value: Index | Size) -> Index:
    return value if type(value) is Index else Index((), normal(value))


def dot(indices: Sequence[Index], strides: Sequence[Size]) -> Index:
    """Return the element offset of `indices` in a tensor with `strides`."""
    pairs = list(zip(indices, strides, strict=True))
    terms = [(atom, c * stride) for index, stride in pairs for atom, c in index.terms]
    return linear(terms, sum(index.offset * stride for index, stride in pairs))


def flatten(indices: Sequence[Index], shape: Sequence[Size]) -> Index:
    """Return the row-major position of `indices` in `shape`."""
    position = as_index(0)
    for index, size in zip(indices, shape, strict=True):
        position = position * size + index
    return position


def unflatten(position: Index, shape: Sequence[Size]) -> list[Index]:
    """Return the indices in `shape` of a row-major position."""
    indices = []
    for size in reversed(shape[1:]):
        indices.append(position % size)
        position = position // size
    return [position, *reversed(indices)] if shape else []


def undividing(index: Index, whole: Container[Var] = ()) -> dict[Var, Index]:
    """Return a split of one variable that removes a division from `index`, if there is any."""
    for quotient in index.quotients():
        for var, step in quotient.dividend.terms:
            if isinstance(var, Var) and not (var in whole or var.limit) and is_nonnegative(step):
                inner = exact_quotient(quotient.divisor, step)
                outer = None if inner in (None, 1) else exact_quotient(var.extent, inner)
                if outer not in (None, 1):
                    return {var: flatten([Var(outer).index, Var(inner).index], [outer, inner])}
    return {}


def in_order(variables: Iterable[Var]) -> list[Var]:
    """Sort variables into an order that is the same in every run."""
    return sorted(variables, key=lambda var: var.serial)


def _unchanged(size: Size) -> Size:
    return size


def _factor(size: Size) -> str:
    return f"({size})" if type(size) is not int and not size.is_Symbol else str(size)
