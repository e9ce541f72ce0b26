"""Operations that take several instructions are written as expressions over placeholders.

Every step works on each lane alone, so a result depends neither on the number of lanes nor on
what the others hold. docs/math-accuracy.md has the measured errors.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cache, partial

from dynabackend_codegen.cpu.emit.math import avx512, exact, portable, widened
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

_NARROWER = {EXP_OF_NONPOSITIVE: portable.exp_of_nonpositive, EXP_OF_GAP: portable.exp_of_gap}


@cache
def expansion(prim: Prim, dtype: DType, host: Host, compounds: bool = False) -> Expansion | None:
    """Return the vector form of a math primitive, or None if it is left to the C library.

    It is the function of the primitive's name in the first module here that applies, or SLEEF's.

    An exponential from a table errs to one side near zero, by half a unit in the last place. That
    is avoided where a result `compounds`, as a decay does over the steps of a recurrence.
    """
    if dtype is F64 and not host.has_fma:
        return None
    has_table = not compounds if prim.name in ("exp", "exp2") else dtype is F32
    if host.is_x86 and host.vector_bits == 512 and has_table and hasattr(avx512, prim.name):
        return getattr(avx512, prim.name)
    modules = (widened, exact, portable) if dtype is F32 else (exact, portable)
    found = (getattr(module, prim.name) for module in modules if hasattr(module, prim.name))
    return _NARROWER.get(prim) or next(found, partial(from_sleef, prim))
