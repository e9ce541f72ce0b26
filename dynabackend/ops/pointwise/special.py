"""Digamma and the Bessel functions are composed of primitives, so that every target has them.

They are computed in float64, without branches. Narrower results take shorter series.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Tensor
from dynabackend.ops.pointwise.series import SERIES
from dynabackend.ops.promotion import float_dtype, pointwise
from dynabackend.ops.registry import aten, lowers
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F64, DType
from dynabackend_codegen.ir.expr import Expr, Operand, apply, const, fma, where

Series = Callable[[str, Expr], Expr]

_DIGAMMA_ROOT = (1.4616321449683622, 9.549995429965697e-17)
_HUGE = 1e30  # every series has reached its limit here


def _horner(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total if isinstance(total, Expr) else const(total, F64)


def _series(dtype: DType, name: str, variable: Expr) -> Expr:
    """The higher terms of a long series form two chains, which halves the wait for results."""
    centre, *coefficients = SERIES[name][dtype]
    x = variable - centre if centre else variable
    if len(coefficients) < 8:
        return _horner(x, coefficients)
    even, odd = (_horner(x * x, coefficients[first::2]) for first in (3, 4))
    return _horner(x, (*coefficients[:3], even, odd))


def _share(x: Expr, pole: int) -> Expr:
    """Map all positive numbers into the unit interval, as the fitter does."""
    x = apply(prims.MIN, x, _HUGE)
    return x / (x + pole)


def _digamma(series: Series, x: Expr) -> Expr:
    """Both terms vanish at the positive root, so that nothing cancels there."""
    y = where(x < 0, 1 - x, x)
    past_root = y - _DIGAMMA_ROOT[0] - _DIGAMMA_ROOT[1]
    excess = apply(prims.MIN, past_root, _HUGE) * series("digamma", _share(y, 2))
    r = x - apply(prims.ROUND, x)
    cotangent = fma(-r, r, 0.25) * series("cot", r * r) / r
    value = apply(prims.LOG1P, past_root * 0.25) + excess / apply(prims.MIN, y, _HUGE)
    return where(x < 0, where(r.eq(0), math.nan, value - cotangent), value)


def _scaled_i(order: int, series: Series, x: Expr) -> Expr:
    size = abs(x)
    share = _share(size, 4)
    flat = where(size < 8, series(f"i{order}", share), series(f"i{order}_far", share))
    root = apply(prims.SQRT, size + 1)
    if order == 0:
        return where(size < 2.0**-55, 1, flat / root)
    bounded = apply(prims.MIN, size, _HUGE)
    return apply(prims.COPYSIGN, flat * bounded / fma(bounded, root, root), x)


def _i(order: int, series: Series, x: Expr) -> Expr:
    """The exponential alone would overflow before the result does."""
    is_large = abs(x) > 700
    growth = apply(prims.EXP, where(is_large, abs(x) - 32, abs(x)))
    return _scaled_i(order, series, x) * growth * where(is_large, const(math.exp(32), F64), 1)


def _singular(order: int, x: Expr, rest: Expr, log_factor: Expr) -> Expr:
    """Return `rest / x**order + log(x) * log_factor * x**order`."""
    log = apply(prims.LOG, x)
    if order == 0:
        return fma(log, log_factor, rest)
    return where(x.eq(0), rest, fma(log * (x * x), log_factor, rest)) / abs(x)


def _k(order: int, is_scaled: bool, series: Series, x: Expr) -> Expr:
    regular = series(f"i{order}_near", x * x)
    near = _singular(order, x, series(f"k{order}_near", x * x), regular if order else -regular)
    far = series(f"k{order}", _share(x, 1)) / apply(prims.SQRT, x)
    if is_scaled:
        return where(x < 1, near * apply(prims.EXP, x), far)
    return where(x < 1, near, far * apply(prims.EXP, -x))


def _wave(order: int, series: Series, x: Expr, cosine: Expr, sine: Expr) -> Expr:
    """Return the real part of the Hankel function, given the two parts of `exp(ix)`."""
    real, imaginary = (series(f"h{order}_{part}", _share(x, 2)) for part in ("real", "imag"))
    return fma(real, cosine, -imaginary * sine) / apply(prims.SQRT, x)


def _j(order: int, series: Series, x: Expr) -> Expr:
    size, near = abs(x), series(f"j{order}_near", x * x)
    far = _wave(order, series, size, apply(prims.COS, size), apply(prims.SIN, size))
    if order == 0:
        return where(size < 2, near, far)
    return where(size < 2, near * x, where(x < 0, -far, far))


def _y(order: int, series: Series, x: Expr) -> Expr:
    regular = series(f"j{order}_near", x * x) * (2 / math.pi)
    near = _singular(order, x, series(f"y{order}_near", x * x), regular)
    return where(x < 2, near, _wave(order, series, x, apply(prims.SIN, x), -apply(prims.COS, x)))


def _register(op: Any, formula: Callable[[Series, Expr], Expr], takes_halves: bool) -> None:
    @lowers(op)
    def lowering(x: Tensor) -> Tensor:
        dtype = float_dtype(x.dtype)
        if dtype.itemsize < 4 and not takes_halves:
            raise Unsupported(f"eager does not take {dtype}")
        return pointwise(lambda v: formula(partial(_series, v.dtype), v.to(F64)), x, dtype=dtype)


_register(aten.digamma, _digamma, takes_halves=True)
for _n in (0, 1):
    _register(aten.special_i1 if _n else aten.i0, partial(_i, _n), takes_halves=True)
    _register(getattr(aten, f"special_i{_n}e"), partial(_scaled_i, _n), takes_halves=True)
    for _name, _formula in {
        "bessel_j": partial(_j, _n),
        "bessel_y": partial(_y, _n),
        "modified_bessel_i": partial(_i, _n),
        "modified_bessel_k": partial(_k, _n, False),
        "scaled_modified_bessel_k": partial(_k, _n, True),
    }.items():
        _register(getattr(aten, f"special_{_name}{_n}"), _formula, takes_halves=False)
