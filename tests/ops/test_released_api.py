"""A lowering that is written as the first release's manual taught still works."""

from unittest import mock

import pytest
import torch

from dynabackend.ops.build import converted, elementwise, reduction
from dynabackend.ops.promotion import Kind, formula_of, parameter
from dynabackend.ops.registry import LOWERINGS, Form, lowers
from dynabackend.shapes.layout import wrap_dims
from dynabackend_codegen.ir import Fold, where
from tests.support import check

library = torch.library.Library("released", "DEF")
library.define("dead_zone(Tensor x, float width) -> Tensor")
library.impl("dead_zone", lambda x, width: x * (x.abs() > width), "CompositeExplicitAutograd")
library.define("spread(Tensor x, int dim) -> Tensor")
library.impl("spread", lambda x, dim: x.amax(dim) - x.amin(dim), "CompositeExplicitAutograd")


@pytest.fixture(autouse=True)
def samples():
    """They are withdrawn afterwards, since no graph is cached beside a user's lowering."""
    with mock.patch.dict(LOWERINGS):

        @formula_of(torch.ops.released.dead_zone, takes=Kind.FLOAT)
        def dead_zone(x, /, width):
            return where(abs(x) > parameter(width, x.dtype), x, x * 0)

        @lowers(torch.ops.released.spread, form=Form.REDUCTION)
        def spread(x, dim):
            dims = wrap_dims(dim, x.ndim)
            high, low = (reduction(fold, dims, x) for fold in (Fold.MAX, Fold.MIN))
            return converted(elementwise(lambda a, b: a - b, high, low), x.dtype)

        yield


def test_both_samples_fuse_into_one_kernel():
    ops = torch.ops.released
    check(lambda x: ops.spread(ops.dead_zone(x, 0.5), 1), torch.randn(8, 100), kernels=1)
