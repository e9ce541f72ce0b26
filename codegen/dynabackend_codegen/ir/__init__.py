"""The kernel IR. The names here are those that a lowering needs most."""

from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import Expr, Reducer, apply, const, fma, where

Fold = reducers  # lowerings that were written for the first release say `Fold.MAX`

__all__ = ["Expr", "Fold", "Reducer", "apply", "const", "fma", "reducers", "where"]
