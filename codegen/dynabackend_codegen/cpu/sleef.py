"""Finds the vector functions of SLEEF in a library that the process has already loaded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.jit import register_from
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F32, F64, DType
from dynabackend_codegen.ir.prims import Prim

_CIRCULAR = (prims.SIN, prims.COS, prims.TAN)
_USED = {
    F32: _CIRCULAR,
    F64: (
        *_CIRCULAR,
        *(prims.ATAN, prims.ATAN2, prims.ASINH, prims.ACOSH, prims.POW, prims.LGAMMA, prims.FMOD),
    ),
}


def symbol(prim: Prim, dtype: DType, host: Host) -> str:
    """Return the name of the function that takes one whole register of the host."""
    kind = f"{'f' if dtype is F32 else 'd'}{host.vector_bits // dtype.bits}"
    accuracy = "" if prim is prims.FMOD else "u10"  # exact, or within 1.0 ULP
    level = {128: "advsimd", 256: "avx2", 512: "avx512f"}[host.vector_bits]
    return f"Sleef_{prim.name}{kind}_{accuracy}{level}"


def linked(host: Host, libraries: Iterable[Path]) -> Host:
    """Return `host` with SLEEF if one of the libraries has every function, or else as it is."""
    if not host.has_fma or host.is_windows:  # Windows passes vectors in another way
        return host
    names = [symbol(prim, dtype, host) for dtype, used in _USED.items() for prim in used]
    return replace(host, has_sleef=True) if register_from(libraries, names) else host
