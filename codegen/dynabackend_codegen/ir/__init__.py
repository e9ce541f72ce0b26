"""The kernel IR. The names here are those that a lowering needs most."""

from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import Expr, apply, const, fma, position, where
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.state import Algebra, Indexed, Reducer, reduced

__all__ = [
    "Algebra",
    "Expr",
    "Indexed",
    "Reducer",
    "Var",
    "apply",
    "const",
    "fma",
    "position",
    "reduced",
    "reducers",
    "where",
]
