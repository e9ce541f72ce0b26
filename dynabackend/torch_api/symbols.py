"""Private parts of torch's symbolic integers. Only `identify` adds a guard."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from dynabackend.torch_api import required

with required():
    from torch import _check as assume
    from torch.utils._sympy.functions import FloorDiv, Max, Min
    from torch.utils._sympy.printers import PythonPrinter


@required()
def is_ragged(size: torch.SymInt) -> bool:
    return size.node.is_nested_int()


@required()
def hint_of(size: Any) -> int | None:
    """Return the value that a size had in tracing, or None if it is ragged or depends on data."""
    return None if size.node.is_nested_int() else size.node.hint


@required()
def expr_of(size: torch.SymInt, simplified: bool = True) -> sympy.Expr:
    """Return a size's expression, by default simplified by what tracing has learnt since."""
    return size.node.expr if simplified else size.node._expr


@required()
def identify(size: Any, others: Sequence[Any]) -> None:
    """Guard each symbol of a size on being the first of some other sizes that it equals now."""
    if any(isinstance(x, torch.SymInt) and hint_of(x) is None for x in (size, *others)):
        return
    known = sympy.Tuple(*(x if isinstance(x, int) else expr_of(x) for x in others))
    for symbol in sorted(expr_of(size).free_symbols - known.free_symbols, key=str):
        any(size.node.shape_env.evaluate_expr(sympy.Eq(symbol, other)) for other in known)
