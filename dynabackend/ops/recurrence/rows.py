"""Reduces or scans by any row of the table, whatever its algebra and the size of its state."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dynabackend.graph.recurrence import Recurrence, Round
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import define, widen
from dynabackend.ops.recurrence.scans import Scan, run_scan
from dynabackend.ops.registry import Context
from dynabackend_codegen.ir.expr import Expr, less, where
from dynabackend_codegen.ir.index import Index, as_index
from dynabackend_codegen.ir.sizes import Size, is_static, product
from dynabackend_codegen.ir.state import Algebra, Indexed, Member, Reducer, State

# Gives a state or some results at one position of the batch.
AtBatch = Callable[[list[Index]], Sequence[Member]]


def folded(
    context: Context, row: Reducer, *terms: Tensor, batch_dims: int = 0, scans: bool = False
) -> list[Tensor]:
    """Return a row's results over dim 0 of `terms`, or with `scans` those after each term.

    The next `batch_dims` dims are independent, and the rest are the dims of one term. A long
    reduction with a small batch runs in chunks side by side, if the row's algebra allows that.
    """
    like = terms[0]
    length, batch = like.shape[0], like.shape[1 : 1 + batch_dims]
    rows = _Rows(like, batch)
    kinds = (_member(x, [as_index(0)] * (1 + batch_dims)) for x in terms)
    empty = row.init(*(x if isinstance(x, Indexed) else x.dtype for x in kinds))
    tasks = context.machine(like.device).ample_tasks // max(like.env.estimate(product(batch)), 1)
    parts = min(tasks, int(length**0.5)) if is_static(length) else 1
    if scans or row.algebra is Algebra.ORDERED or parts < 4:
        found = rows.run(empty, terms, row.advanced, row.results if scans else None)
    else:
        assert row.combine is not None
        combine = row.combine
        partials = _in_chunks(row, empty, terms, batch, parts)
        found = rows.run(empty, partials, lambda state, *later: combine(state, later), None)
    return found if scans else rows.tensors(lambda at: row.results(_members(found, at)))


def _in_chunks(
    row: Reducer, empty: State, terms: Sequence[Tensor], batch: Sequence[Size], parts: int
) -> list[Tensor]:
    """Return the states of `parts` runs of the terms, along a new first dim."""
    like, length = terms[0], terms[0].shape[0]
    steps = -(-length // parts)

    def by_chunks(shape: Sequence[Size], element: Callable[[Index, list[Index]], Expr]) -> Tensor:
        formula = lambda at: element(at[1] * steps + at[0], at[2:])
        return define(like.env, like.device, (steps, parts, *shape), formula)

    def advance(state: State, counts: Expr, *term: Member) -> State:
        pairs = zip(row.advanced(state, *term), state, strict=True)
        return tuple(_chosen(counts, *pair) for pair in pairs)

    chunks = [
        by_chunks(x.shape[1:], lambda time, at: x.at([time, *at], less(time, length)))
        for x in terms
    ]
    counts = by_chunks(batch, lambda time, _: less(time, length))
    return _Rows(like, (parts, *batch)).run(empty, [counts, *chunks], advance, None)


class _Rows:
    """Turns members, at each position of a batch, into tensors."""

    def __init__(self, like: Tensor, batch: Sequence[Size]) -> None:
        self._env, self._device, self._batch = like.env, like.device, batch

    def tensors(self, members: AtBatch) -> list[Tensor]:
        count = len(self._batch)

        def tensor(number: int, shape: Sequence[Size]) -> Tensor:
            formula = lambda at: _element(members(at[:count])[number], at[count:])
            return define(self._env, self._device, (*self._batch, *shape), formula)

        first = members([as_index(0)] * count)
        return [tensor(n, x.shape if isinstance(x, Indexed) else ()) for n, x in enumerate(first)]

    def run(
        self,
        empty: State,
        terms: Sequence[Tensor],
        advance: Callable[..., State],
        results: Callable[[State], Sequence[Member]] | None,
    ) -> list[Tensor]:
        """Return the `results` after each term, or without those the last state."""

        def step(_: Round, state: list[Tensor], term: list[Tensor]) -> list[Tensor]:
            new = self.tensors(lambda at: advance(_members(state, at), *_members(term, at)))
            return new + (self.tensors(lambda at: results(_members(new, at))) if results else [])

        count = len(empty)
        wanted = range(count, count + len(results(empty))) if results else range(count)
        loop = Recurrence(self._env, self._device, pulls_formulas=False)
        scan = Scan(step, self.tensors(lambda _: empty), terms, terms[0].shape[0])
        return [x for x in run_scan(loop, scan, wanted) if x is not None]


def _member(x: Tensor, leading: list[Index]) -> Member:
    if x.ndim == len(leading):
        return widen(x.at(leading))
    return Indexed(x.shape[len(leading) :], lambda *at: widen(x.at([*leading, *at])))


def _members(tensors: Sequence[Tensor], leading: list[Index]) -> State:
    return tuple(_member(x, leading) for x in tensors)


def _element(member: Member, at: Sequence[Index]) -> Expr:
    return member[tuple(at)] if isinstance(member, Indexed) else member


def _chosen(condition: Expr, a: Member, b: Member) -> Member:
    if isinstance(a, Indexed):
        return Indexed(a.shape, lambda *at: where(condition, a[at], _element(b, at)))
    return where(condition, a, _element(b, ()))
