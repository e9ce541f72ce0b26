"""Lowers a search of a short sorted list to comparisons with all of its elements."""

from __future__ import annotations

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import elementwise, reduction, widen
from dynabackend.ops.movement import views
from dynabackend.ops.promotion import Kind, require, same_dtype
from dynabackend.ops.registry import aten, lowers
from dynabackend_codegen.ir import reducers

# Beyond this many, ATen gains by sorting.
_MOST_CANDIDATES = 64


@lowers(aten.isin.Tensor_Tensor)
def isin(
    x: Tensor, candidates: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    require(Kind.NUMERIC, same_dtype(x, candidates))
    count = candidates.type.numel
    if count == 0 or not x.env.at_most(count, _MOST_CANDIDATES, False):
        raise Unsupported("ATen is faster with that many candidates")
    pairs = views.unsqueeze(x, x.ndim), views.reshape(candidates, [count])
    found = reduction(reducers.MAX, [x.ndim], *pairs, term=lambda a, b: widen(a).eq(widen(b)))
    return elementwise(lambda value: ~value, found) if invert else found
