"""Every row of the table, and a new one, works by its algebra alone on every target."""

import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
import torch
from torch import randn

from dynabackend.ops.build import elementwise, reduction
from dynabackend.ops.registry import LOWERINGS, lowers
from dynabackend_codegen.ir import Reducer, apply, const, prims, reducers
from dynabackend_codegen.ir.dtypes import I64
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
# Copies are other reducers to a target, so it has no faster way for them.
EXP_SUM, RUNNING_MAX = map(dataclasses.replace, (reducers.EXP_SUM, reducers.RUNNING_MAX))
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
@pytest.mark.parametrize("name", ["margin", "log_sum", "least_key"])
def test_the_interpreter_follows_the_references(name):
    op = getattr(torch.ops.reducers, name)
    check(lambda x: op(x * 3, 1), randn(7, 33), target="reference")
