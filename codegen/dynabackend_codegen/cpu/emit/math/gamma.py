"""The logarithm of the gamma function of float32 operands, which is computed in float64."""

from __future__ import annotations

import math

from dynabackend_codegen.cpu.emit.math import coefficients as fitted
from dynabackend_codegen.cpu.emit.math import portable, ranges
from dynabackend_codegen.cpu.emit.math.steps import horner, mad, unless_rare
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F32, F64
from dynabackend_codegen.ir.expr import Expr, apply, where


def lgamma(x: Expr) -> Expr:
    of_size = _of_positive(abs(x).to(F64))
    result = unless_rare(of_size.to(F32), x < 0, _reflected, x, of_size)
    return where(x.eq(0) | abs(x).eq(math.inf), math.inf, result)


def _log(x: Expr) -> Expr:
    return portable.wide_log2(x) * math.log(2)


def _of_positive(x: Expr) -> Expr:
    """Small operands have the zeros at 1 and 2 as factors, and large ones use Stirling's series."""
    log, is_small = _log(x), x < ranges.LGAMMA_SERIES_END
    y = where(x < 1, x + 1, x)
    t = 1 / where(is_small, y + ranges.LGAMMA_OFFSET, x)
    near = (y - 1) * (y - 2) * horner(t, fitted.LGAMMA_NEAR) - where(x < 1, log, 0)
    far = mad(x - 0.5, log, mad(t, horner(t * t, fitted.LGAMMA_FAR), math.log(math.tau) / 2) - x)
    return where(is_small, near + 0.0, far)  # the sum makes the zero at 1 a positive one


def _reflected(x: Expr, of_size: Expr) -> Expr:
    r = (x - apply(prims.ROUND, x)).to(F64)
    product = abs(x.to(F64) * r) * horner(r * r, fitted.SINC)
    result = where(r.eq(0), math.inf, -_log(product) - of_size).to(F32)
    # The two terms cancel near the zeros, all of which are below -2.
    return unless_rare(result, (abs(result) < 1 / 32) & (x < -2), _in_float64, x)


def _in_float64(x: Expr) -> Expr:
    return apply(prims.LGAMMA, x.to(F64)).to(F32)
