"""The `_foreach_` ops of optimizers: each is its single-tensor op, once for each position."""

from __future__ import annotations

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


def _apply(context: Context, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    # One function lowers all the overloads of each of these ops.
    lowering = next(filter(None, map(LOWERINGS.get, overloads(op))), None)
    if lowering is None:
        raise Unsupported(f"{op} has no lowering")
    return lowering.function(*([context] if lowering.takes_context else []), *args, **kwargs)


def _is_packed(name: str, arg: Any) -> bool:
    return name.startswith("addc") and isinstance(arg, Tensor) and arg.ndim == 1


def _lower_each(name: str, single: Any) -> None:
    @lowers(getattr(aten, f"_foreach_{name}"), context=True)
    def lowering(context: Context, *args: Any, **kwargs: Any) -> list[Tensor]:
        # The `scalars` of addcmul and addcdiv may come packed in a vector.
        args = tuple(unbind(x) if _is_packed(name, x) else x for x in args)
        lengths = {len(arg) for arg in args if isinstance(arg, list | tuple)}
        if len(lengths) != 1 or 0 in lengths:
            raise Unsupported("the lists are empty or differ in length")
        (count,) = lengths
        columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
        return [_apply(context, single, *row, **kwargs) for row in zip(*columns, strict=True)]


for _name, _single in SINGLE_OPS.items():
    if hasattr(aten, f"_foreach_{_name}"):  # older releases of torch lack a few
        _lower_each(_name, _single)
