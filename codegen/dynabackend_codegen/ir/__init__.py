"""The kernel IR. The names here are those that a lowering needs most."""

from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import Expr, apply, const, fma, where
from dynabackend_codegen.ir.state import Algebra, Indexed, Reducer

__all__ = ["Algebra", "Expr", "Indexed", "Reducer", "apply", "const", "fma", "reducers", "where"]
