"""A `torch.compile` backend that fuses regions into LLVM and Triton kernels.

`torch.compile(model, backend="dynabackend")` needs no import. The names here load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dynabackend.errors import CompileError, FallbackWarning, VerificationError
    from dynabackend.extension import register_decomposition
    from dynabackend.report.explain import explain
    from dynabackend.standalone.compiled import compile_graph

__all__ = [
    "CompileError",
    "FallbackWarning",
    "VerificationError",
    "compile_graph",
    "explain",
    "register_decomposition",
]

_MODULES = {
    "CompileError": "errors",
    "FallbackWarning": "errors",
    "VerificationError": "errors",
    "compile_graph": "standalone.compiled",
    "explain": "report.explain",
    "register_decomposition": "extension",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
