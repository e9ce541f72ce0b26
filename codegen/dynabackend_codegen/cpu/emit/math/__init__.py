"""Operations that take several instructions are written as expressions over placeholders.

Every step works on each lane alone, so a result depends neither on the number of lanes nor on
what the others hold. docs/math-accuracy.md has the measured errors.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial

from dynabackend_codegen.cpu.emit.math import avx512, exact, gamma, portable, widened
from dynabackend_codegen.cpu.emit.math.steps import from_sleef
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F32, F64, DType
from dynabackend_codegen.ir.expr import Expr
from dynabackend_codegen.ir.prims import Prim

Expansion = Callable[..., Expr]

# Cheaper on some hosts, and equal to `exp` where they apply.
EXP_OF_NONPOSITIVE = dataclasses.replace(prims.EXP)
EXP_OF_GAP = dataclasses.replace(prims.EXP)  # the argument may also be +inf

_AVX512: dict[tuple[Prim, DType], Expansion] = {
    **{
        (prim, dtype): avx512.exp
        for prim in (prims.EXP, EXP_OF_NONPOSITIVE, EXP_OF_GAP)
        for dtype in (F32, F64)
    },
    (prims.EXP2, F32): avx512.exp2,
    (prims.EXP2, F64): avx512.exp2,
    (prims.LOG, F32): avx512.log,
    (prims.LOG2, F32): avx512.log2,
    (prims.TANH, F32): avx512.tanh,
    (prims.ERF, F32): avx512.erf,
}
_PORTABLE: dict[Prim, Expansion] = {
    prims.EXP: portable.exp,
    EXP_OF_NONPOSITIVE: portable.exp_of_nonpositive,
    EXP_OF_GAP: portable.exp_of_gap,
    prims.EXP2: portable.exp2,
    prims.EXPM1: portable.expm1,
    prims.LOG: portable.log,
    prims.LOG2: portable.log2,
    prims.LOG10: portable.log10,
    prims.LOG1P: portable.log1p,
    prims.SIN: portable.sin,
    prims.COS: portable.cos,
    prims.TAN: portable.tan,
    prims.ASIN: portable.asin,
    prims.ACOS: portable.acos,
    prims.SINH: portable.sinh,
    prims.COSH: portable.cosh,
    prims.TANH: portable.tanh,
    prims.ATANH: portable.atanh,
    prims.ERF: portable.erf,
    prims.ERFC: portable.erfc,
    prims.FMOD: exact.fmod,
    prims.NEXTAFTER: exact.nextafter,
}
_FLOAT32: dict[Prim, Expansion] = {
    prims.POW: widened.power,
    prims.HYPOT: widened.hypot,
    prims.ATAN: widened.atan,
    prims.ATAN2: widened.atan2,
    prims.ASINH: widened.asinh,
    prims.ACOSH: widened.acosh,
    prims.LGAMMA: gamma.lgamma,
}
_FLOAT64: dict[Prim, Expansion] = {
    prims.HYPOT: portable.hypot,
    **{p: partial(from_sleef, p) for p in (prims.POW, prims.ATAN, prims.ATAN2, prims.LGAMMA)},
    **{p: partial(portable.inverse_hyperbolic, p) for p in (prims.ASINH, prims.ACOSH)},
}


def expansion(prim: Prim, dtype: DType, host: Host, compounds: bool = False) -> Expansion | None:
    """Return the vector form of a math primitive, or None if it is left to the C library.

    An exponential from a table errs to one side near zero, by half a unit in the last place. That
    is avoided where a result `compounds`, as a decay does over the steps of a recurrence.
    """
    is_biased = compounds and _AVX512.get((prim, dtype)) in (avx512.exp, avx512.exp2)
    if host.is_x86 and host.vector_bits == 512 and (prim, dtype) in _AVX512 and not is_biased:
        return _AVX512[prim, dtype]
    if dtype is F32:
        return _PORTABLE.get(prim) or _FLOAT32[prim]
    return (_PORTABLE.get(prim) or _FLOAT64[prim]) if host.has_fma else None
