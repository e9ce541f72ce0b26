"""The state that reductions and scans carry from term to term, and the rows that define it.

A state is a tuple whose members are scalars or tensors. A row says how one more term changes it,
and which regroupings of the terms leave the result as it is.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.expr import TRUE, Const, Expr, Reduce, apply, less, where
from dynabackend_codegen.ir.index import Index, Var, as_index, flatten
from dynabackend_codegen.ir.prims import Prim
from dynabackend_codegen.ir.sizes import Size, is_static


@dataclass(frozen=True)
class Indexed:
    """A tensor-valued expression. `formula` takes one index for each dim, and gives an element."""

    shape: tuple[Size, ...]
    formula: Callable[..., Expr]

    @staticmethod
    def of(elements: Sequence[Expr], shape: Sequence[int] | None = None) -> Indexed:
        """Return the tensor that has these elements in row-major order, by default a vector."""
        sizes = (len(elements),) if shape is None else tuple(shape)

        def formula(*at: Index) -> Expr:
            place = flatten(at, sizes)
            if not place.terms and is_static(place.offset):
                return elements[place.offset]
            chosen = elements[-1]
            for number in reversed(range(len(elements) - 1)):
                chosen = where(less(place, number + 1), elements[number], chosen)
            return chosen

        return Indexed(sizes, formula)

    def __getitem__(self, at: Any) -> Expr:
        return self.formula(*map(as_index, at if isinstance(at, tuple) else (at,)))

    @property
    def dtype(self) -> DType:
        return self[(0,) * len(self.shape)].dtype

    @property
    def elements(self) -> list[Expr]:
        """The elements in row-major order. The shape must be known."""
        return [self[at] for at in itertools.product(*map(range, self.shape))]


Member: TypeAlias = Expr | Indexed
State: TypeAlias = tuple[Any, ...]  # of members


class Algebra(enum.Enum):
    """Says how freely a row's terms may be regrouped, up to rounding."""

    ORDERED = "one term after another"
    ASSOCIATIVE = "in chunks, which are combined in order"
    COMMUTATIVE = "in any groups and any order"


@dataclass(frozen=True, eq=False)
class Reducer:
    """One way to reduce or scan terms. `ir/reducers.py` is the table of them.

    An ordered row gives `step`. Any other gives `combine`, and may add a quicker `step`.
    """

    name: str
    # The state of no terms. It takes the dtype of each scalar argument, and each tensor as it is.
    init: Callable[..., State]
    combine: Callable[[State, State], State] | None = None  # of earlier terms, then of later ones
    # The results in numpy, over the last axis of each argument. It lets tests catch a wrong row.
    reference: Callable[..., Any] | None = None
    lift: Callable[..., State] = lambda *args: args  # the state of one term
    finish: Callable[[State], Any] = lambda state: state[-1]  # one member, or a tuple of them
    step: Callable[..., State] | None = None  # it takes the state and one more term
    algebra: Algebra = Algebra.COMMUTATIVE
    may_change: Callable[..., Expr] | None = None  # a cheap test that `step` might do anything
    rounds: bool = False  # the order of the terms changes the bits of a float result
    cost: float = 3  # of one term, in vector additions
    prim: Prim | None = None  # the primitive that `combine` is, if the state is one value
    # A reduction is split by way of its state. If results serve as terms, as partial sums do, it
    # is split by way of those instead: the results of `state_before` and its own, as `merged_by`.
    merges_its_results: bool = False
    state_before: tuple[Reducer, ...] = ()
    merged_by: Reducer | None = None
    # A row that sums `w * exp(t - top)` over terms `(t, w)` names the row that finds `top`.
    # A target may then keep one `top` for all sums of the same `t`, and multiply tiles by `w`.
    rescaled_by: Reducer | None = None
    is_running_max: bool = False  # it is such a `top`: it passes over NaN, and is always finite
    rounds_powers: bool = False  # each `exp(t - top)` may be rounded to the half type of `w`
    # If the state is a list of the greatest keys and a list of their positions, this gives the row
    # that takes such entries as terms.
    of_entries: Callable[[], Reducer] | None = None
    # The call that makes a row which is not in the table, so that another process can repeat it.
    origin: tuple[Callable[..., Reducer], tuple[Any, ...]] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        needed = "step" if self.algebra is Algebra.ORDERED else "combine"
        if getattr(self, needed) is None:
            raise ValueError(f"the {self.algebra.name.lower()} reducer {self} needs `{needed}`")

    def __repr__(self) -> str:
        return self.name

    def advanced(self, state: State, *term: Member) -> State:
        """Return the state after one more term."""
        if self.step:
            return self.step(state, *term)
        assert self.combine is not None
        return self.combine(state, self.lift(*term))

    def results(self, state: State) -> tuple[Member, ...]:
        found = self.finish(state)
        return found if isinstance(found, tuple) else (found,)

    def flat(self, dtypes: tuple[DType, ...]) -> Flat:
        return _flat(self, dtypes)


class Flat:
    """A row whose tensors are written out as scalars, which is how registers hold them.

    Each method takes scalars, state first, and gives a tuple of scalars.
    """

    def __init__(self, reducer: Reducer, dtypes: tuple[DType, ...]) -> None:
        self._reducer = reducer
        self._members = reducer.init(*dtypes)
        self.initial = _scalars(self._members)
        self._results = reducer.results(self._members)
        self.result_count = len(_scalars(self._results))
        self.empty = self.picks(*self.initial)
        self.picker = functools.cache(lambda pick: lambda *state: (self.picks(*state)[pick],))

    def lift(self, *term: Expr) -> tuple[Expr, ...]:
        return _scalars(self._reducer.lift(*term))

    def step(self, *values: Expr) -> tuple[Expr, ...]:
        return _scalars(self._reducer.advanced(self._state(values), *values[len(self.initial) :]))

    def combine(self, *values: Expr) -> tuple[Expr, ...]:
        assert self._reducer.combine is not None
        later = self._state(values[len(self.initial) :])
        return _scalars(self._reducer.combine(self._state(values), later))

    def may_change(self, *values: Expr) -> tuple[Expr]:
        test = self._reducer.may_change or (lambda *_: TRUE)
        return (test(self._state(values), *values[len(self.initial) :]),)

    def picks(self, *state: Expr) -> tuple[Expr, ...]:
        """Return all that a `Reduce` can stand for: the results, and then the state itself."""
        return (*_scalars(self._reducer.results(self._state(state))), *state)

    def as_results(self, values: Sequence[Expr]) -> tuple[Member, ...]:
        return _shaped_like(self._results, values)

    def _state(self, values: Sequence[Expr]) -> State:
        return _shaped_like(self._members, values)


_flat = functools.cache(Flat)


def _scalars(members: Iterable[Member]) -> tuple[Expr, ...]:
    groups = (each.elements if isinstance(each, Indexed) else [each] for each in members)
    return tuple(itertools.chain(*groups))


def _shaped_like(members: Sequence[Member], values: Sequence[Expr]) -> tuple[Member, ...]:
    rest = iter(values)
    return tuple(
        Indexed.of([*itertools.islice(rest, math.prod(each.shape))], each.shape)
        if isinstance(each, Indexed)
        else next(rest)
        for each in members
    )


def reduced(reducer: Reducer, over: Sequence[Var], *term: Expr) -> tuple[Member, ...]:
    """Return the results of a commutative row whose state is small enough for registers."""
    flat = reducer.flat(tuple(arg.dtype for arg in term))
    picks = (Reduce(reducer, tuple(over), term, False, n) for n in range(flat.result_count))
    return flat.as_results([*picks])


def combiner(reducer: Reducer) -> Prim:
    """Return the primitive that merges two results of a reducer whose state is one value."""
    assert reducer.prim is not None
    return reducer.prim


def folded(reducer: Reducer, terms: Iterable[Expr]) -> Expr:
    """Write out the reduction of one or more terms, for a reducer whose state is one value."""
    return functools.reduce(functools.partial(apply, combiner(reducer)), terms)


def identity(reducer: Reducer, dtype: DType) -> Const:
    """Return the first value of the state of no terms, for a first argument of type `dtype`."""
    first = reducer.flat((dtype,)).initial[0]
    assert isinstance(first, Const)
    return first
