"""Every row of the table, and a new one, works by its algebra alone on every target."""

import dataclasses
import functools
import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from torch import randn

import dynabackend
from dynabackend.ops.build import elementwise, reduction
from dynabackend.ops.recurrence.rows import folded
from dynabackend.ops.registry import LOWERINGS, lowers
from dynabackend.targets import target as targets
from dynabackend_codegen.ir import Algebra, Indexed, Reducer, apply, const, prims, reducers
from dynabackend_codegen.ir.dtypes import I64
from dynabackend_codegen.ir.expr import position
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.state import reduced
from tests.support import check


def _two_largest(a, b):
    runner_up = apply(prims.MAX, apply(prims.MIN, a[0], b[0]), apply(prims.MAX, a[1], b[1]))
    return apply(prims.MAX, a[0], b[0]), runner_up


TWO_LARGEST = Reducer(
    "two_largest",
    init=lambda dtype: (const(-math.inf, dtype),) * 2,
    lift=lambda x: (x, const(-math.inf, x.dtype)),
    combine=_two_largest,
    finish=lambda state: state,
    reference=lambda x: (x.max(-1), np.sort(x)[..., -2]),
)
# These copies declare nothing that would give a target a faster way for them.
EXP_SUM = dataclasses.replace(reducers.EXP_SUM, rescaled_by=None)
RUNNING_MAX = dataclasses.replace(reducers.RUNNING_MAX, is_running_max=False)
ARGMIN = dataclasses.replace(reducers.ARGMIN)


def margin(x, dim):
    pair = (reduction(TWO_LARGEST, [dim], x, pick=n) for n in (0, 1))
    return elementwise(lambda a, b: a - b, *pair)


def log_sum(x, dim):
    total = reduction(EXP_SUM, [dim], x, term=lambda v: (v, const(1, v.dtype)))
    top = reduction(RUNNING_MAX, [dim], x)
    return elementwise(lambda s, m: apply(prims.LOG, s) + m, total, top)


def least_key(x, dim):
    return reduction(ARGMIN, [dim], x, term=lambda v: (v, (v * 1000).to(I64)))


library = torch.library.Library("reducers", "DEF")
for lowering, eager in {
    margin: lambda x, dim: -x.topk(2, dim).values.diff(dim=dim).squeeze(dim),
    log_sum: torch.logsumexp,
    least_key: lambda x, dim: (x.amin(dim) * 1000).long(),
}.items():
    library.define(f"{lowering.__name__}(Tensor x, int dim) -> Tensor")
    library.impl(lowering.__name__, eager, "CompositeExplicitAutograd")


@pytest.fixture(autouse=True)
def lowerings():
    """They are withdrawn afterwards, since no graph is cached beside a user's lowering."""
    with mock.patch.dict(LOWERINGS):
        for lowering in (margin, log_sum, least_key):
            lowers(getattr(torch.ops.reducers, lowering.__name__))(lowering)
        yield


@pytest.mark.parametrize("name", ["margin", "log_sum", "least_key"])
@pytest.mark.parametrize(
    ("shape", "dim"), [((70, 5), 1), ((70, 333), 1), ((333, 70), 0), ((2, 70_001), 1)]
)
def test_a_row_needs_no_other_code(name, shape, dim):
    op = getattr(torch.ops.reducers, name)
    check(lambda x: op(x * 3, dim), randn(shape), kernels=1)


@pytest.mark.cpu_only
@pytest.mark.parametrize("target", ["cpu", "cuda:90"])
def test_a_target_knows_the_online_softmax_only_by_what_its_rows_declare(target, monkeypatch):
    def source():
        targets._compiled.clear()  # it knows rows by their names
        report = dynabackend.explain(lambda x: x.logsumexp(1), target)(randn(70, 30_000))
        return [kernel.source for kernel in report.kernels]

    usual = source()
    top = dataclasses.replace(reducers.RUNNING_MAX)
    total = dataclasses.replace(reducers.EXP_SUM, rescaled_by=top, state_before=(top,))
    monkeypatch.setattr(reducers, "RUNNING_MAX", top)
    monkeypatch.setattr(reducers, "EXP_SUM", total)
    assert source() == usual
    monkeypatch.setattr(reducers, "EXP_SUM", dataclasses.replace(total, rescaled_by=None))
    assert source() != usual


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["margin", "log_sum", "least_key"])
def test_the_interpreter_follows_the_references(name):
    op = getattr(torch.ops.reducers, name)
    check(lambda x: op(x * 3, 1), randn(7, 33), target="reference")


def _matrix_product(a, b):
    terms = Var(a.shape[1])
    element = lambda i, j: reduced(reducers.DOT, [terms], a[i, terms.index], b[terms.index, j])[0]
    return Indexed(a.shape, element)


CHAIN = Reducer(
    "chain",
    init=lambda m: (Indexed(m.shape, lambda i, j: position(i - j).eq(0).to(m.dtype)),),
    combine=lambda a, b: (_matrix_product(a[0], b[0]),),
    algebra=Algebra.ASSOCIATIVE,
)
PEAK = Reducer(
    "decaying_peak",
    init=lambda dtype: (const(0, dtype),),
    step=lambda state, x: (apply(prims.MAX, state[0] * 0.9, x),),
    algebra=Algebra.ORDERED,
)
library.define("chain(Tensor x) -> Tensor")
library.impl("chain", lambda x: functools.reduce(torch.matmul, x), "CompositeExplicitAutograd")
library.define("peaks(Tensor x) -> Tensor")
library.impl(
    "peaks",
    lambda x: torch.stack([*itertools.accumulate(x, lambda a, b: (a * 0.9).maximum(b))]),
    "CompositeExplicitAutograd",
)


@pytest.mark.parametrize(("length", "kernels"), [(7, 1), (38, 2)])
def test_a_row_with_matrix_state(length, kernels):
    op = torch.ops.reducers.chain
    lowers(op, context=True)(lambda context, x: folded(context, CHAIN, x, batch_dims=1)[0])
    x = torch.linalg.qr(randn(length, 2, 5, 5))[0]
    compiled = check(op, x.contiguous(), rtol=1e-4, atol=1e-4)
    assert sum(bool(x.kernel.recurrence) for x in compiled.launches) == kernels


def test_an_ordered_row_scans():
    op = torch.ops.reducers.peaks
    lowers(op, context=True)(lambda at, x: folded(at, PEAK, x, batch_dims=1, scans=True)[0])
    check(lambda x: op(x.abs()), randn(20, 37), exact=True)


def test_a_row_must_give_what_its_algebra_needs():
    with pytest.raises(ValueError, match="ordered reducer peak needs `step`"):
        Reducer("peak", init=PEAK.init, algebra=Algebra.ORDERED)
