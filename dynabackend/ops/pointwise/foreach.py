"""The `_foreach_` ops of optimizers: each is its single-tensor op, once for each position."""

from __future__ import annotations

from functools import partial
from typing import Any

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.movement.views import unbind
from dynabackend.ops.registry import LOWERINGS, Context, aten, lowers, overloads

SAME_NAME = (
    "abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf "
    "erfc exp expm1 floor frac lerp lgamma log log10 log1p log2 mul neg pow reciprocal round rsqrt "
    "sigmoid sign sin sinh sqrt sub tan tanh trunc zero"
)
SINGLE_OPS = {name: getattr(aten, name) for name in SAME_NAME.split()} | {
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "max": aten.max.default,
    "norm": aten.linalg_vector_norm,
    "round": aten.round.default,
}


def _for_each(name: str, context: Context, *args: Any, **kwargs: Any) -> list[Tensor]:
    if name.startswith("addc") and isinstance(args[-1], Tensor) and args[-1].ndim == 1:
        args = *args[:-1], unbind(args[-1])  # the `scalars` may come packed in a vector
    lengths = {len(arg) for arg in args if isinstance(arg, list | tuple)}
    if len(lengths) != 1 or 0 in lengths:
        raise Unsupported("the lists are empty or differ in length")
    (count,) = lengths
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    # One function lowers all the overloads of each of these ops.
    single = next(filter(None, map(LOWERINGS.get, overloads(SINGLE_OPS[name]))))
    first = [context] if single.takes_context else []
    return [single.function(*first, *row, **kwargs) for row in zip(*columns, strict=True)]


for _name in SINGLE_OPS:
    if hasattr(aten, f"_foreach_{_name}"):  # older releases of torch lack a few
        lowers(getattr(aten, f"_foreach_{_name}"), context=True)(partial(_for_each, _name))
