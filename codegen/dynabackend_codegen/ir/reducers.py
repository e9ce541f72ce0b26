"""The table of reducers. A new row here works on every target and in the interpreter.

A target may have a faster or more accurate way to accumulate a row, as the CPU has for long sums.
Each `reference` is written apart from its row's algebra, so that tests can catch a wrong row.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import I64, DType, Number
from dynabackend_codegen.ir.expr import Expr, Reduce, apply, const, where
from dynabackend_codegen.ir.state import Reducer, State


def wide(values: Any) -> Any:
    """Return a numpy array of floats as float64, in which a reference accumulates."""
    return values.astype(np.float64) if values.dtype.kind == "f" else values


def _of_one_value(
    name: str, prim: prims.Prim, neutral: Callable[[DType], Number], ufunc: Any, **traits: Any
) -> Reducer:
    return Reducer(
        name,
        init=lambda dtype, *_: (const(neutral(dtype), dtype),),
        combine=lambda a, b: (apply(prim, a[0], b[0]),),
        reference=lambda x: ufunc.reduce(wide(x), -1),
        prim=prim,
        merges_its_results=True,
        **traits,
    )


SUM = _of_one_value("sum", prims.ADD, lambda _: 0, np.add, rounds=True, cost=1)
PROD = _of_one_value("prod", prims.MUL, lambda _: 1, np.multiply, rounds=True)
# NaN wins in these two. For bools they are `any` and `all`.
MAX = _of_one_value("max", prims.MAX, lambda dtype: dtype.lowest, np.maximum)
MIN = _of_one_value("min", prims.MIN, lambda dtype: dtype.highest, np.minimum)
# The sum of `a * b`, where the products need not be rounded.
DOT = replace(
    SUM,
    name="dot",
    lift=lambda a, b: (a * b,),
    reference=lambda a, b: np.add.reduce(wide(a) * b, -1),
    merged_by=SUM,
)


def _position_of(extremum: Reducer, rises: bool = False) -> Reducer:
    """Build argmax or argmin over terms `(x, position)`. NaN wins; ties go to the first."""

    def beats(x: Expr, y: Expr) -> Expr:
        return ~(x <= y if extremum is MAX else y <= x) & y.eq(y)

    def combine(a: State, b: State) -> State:
        wins = beats(b[0], a[0]) | (~beats(a[0], b[0]) & (b[1] < a[1]))
        return where(wins, b[0], a[0]), where(wins, b[1], a[1])

    def step(state: State, x: Expr, position: Expr) -> State:
        wins = beats(x, state[0])
        return where(wins, x, state[0]), where(wins, position, state[1])

    def reference(x: Any, position: Any) -> Any:
        assert extremum.reference is not None
        wins = (x == extremum.reference(x)[..., None]) | (x != x)
        return np.where(wins, position, I64.highest).min(-1)

    return Reducer(
        f"arg{extremum}",
        init=lambda dtype, *_: (*extremum.init(dtype), const(0 if rises else I64.highest, I64)),
        step=step if rises else None,
        combine=combine,
        reference=reference,
        merges_its_results=True,
        state_before=(extremum,),
    )


ARGMAX = _position_of(MAX)
ARGMIN = _position_of(MIN)
# The same for positions that count up from 0, so that a term never wins a tie.
OF_RISING_POSITIONS = {ARGMAX: _position_of(MAX, True), ARGMIN: _position_of(MIN, True)}


def _finite(t: Expr) -> Expr:
    limit = t.dtype.largest_finite
    return where(t > -limit, where(t < limit, t, limit), -limit)


def _finite_maximum(t: Any) -> Any:
    limit = np.finfo(t.dtype).max
    return np.where(np.isnan(t), -np.inf, t).max(-1).clip(-limit, limit)


def _combine_powers(a: State, b: State) -> State:
    top = where(a[0] < b[0], b[0], a[0])
    return top, a[1] * apply(prims.EXP, a[0] - top) + b[1] * apply(prims.EXP, b[0] - top)


# The largest term that is not NaN, clamped to the finite range.
RUNNING_MAX = Reducer(
    "running_max",
    init=lambda dtype: (const(-dtype.largest_finite, dtype),),
    lift=lambda t: (_finite(t),),
    combine=lambda a, b: (where(a[0] < b[0], b[0], a[0]),),
    reference=_finite_maximum,
    merges_its_results=True,
    is_running_max=True,
)
# The sum of `w * exp(t - RUNNING_MAX(t))` over terms `(t, w)`, in one pass: the online softmax.
EXP_SUM = Reducer(
    "exp_sum",
    init=lambda dtype, *_: (*RUNNING_MAX.init(dtype), const(0, dtype)),
    lift=lambda t, w: (_finite(t), w * apply(prims.EXP, t - _finite(t))),
    combine=_combine_powers,
    reference=lambda t, w: (w * np.exp(wide(t) - _finite_maximum(t)[..., None])).sum(-1),
    rounds=True,
    cost=3 + prims.EXP.cost,
    merges_its_results=True,
    state_before=(RUNNING_MAX,),
    rescaled_by=RUNNING_MAX,
)
# The same sum, with each exponential rounded to the half type of its weight.
ROUNDED_EXP_SUM = replace(EXP_SUM, name="rounded_exp_sum", merged_by=EXP_SUM, rounds_powers=True)


def running_max_of(node: Reduce) -> Reduce:
    """Return the member of an online softmax's state that all sums of one logit share."""
    top = node.reducer.rescaled_by or node.reducer
    return Reduce(top, node.over, node.args[:1], node.fixed_order)


@functools.cache
def merging(reducer: Reducer, dtypes: tuple[DType, ...]) -> Reducer:
    """Return the reducer whose terms are states of `reducer`, for arguments of types `dtypes`."""
    flat = reducer.flat(dtypes)
    return Reducer(
        f"merged_{reducer}",
        init=lambda *_: flat.initial,
        combine=lambda a, b: flat.combine(*a, *b),
        finish=lambda state: flat.picks(*state)[: flat.result_count],
        rounds=reducer.rounds,
        cost=reducer.cost,
        origin=(merging, (reducer, dtypes)),
    )
