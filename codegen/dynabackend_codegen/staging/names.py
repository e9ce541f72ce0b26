"""Names for stages and values, from what they compute and not from when they were planned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from dynabackend_codegen.ir.expr import Apply, Expr, Load, Reduce, Scan
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Store

Item = TypeVar("Item")


def label(item: Var | Store | Expr) -> str:
    """Return a short identifier, such as `sum_j` for a sum over `j`."""
    match item:
        case Var():
            return item.name
        case Store(buffer) | Load(buffer):
            return buffer.name
        case Reduce(reducer, over):
            return "_".join([reducer.name, *(var.name for var in over)])
        case Scan(reducer):
            return f"running_{reducer}"
    return item.prim.name if isinstance(item, Apply) else "value"


def labels(items: Iterable[Item], name: Callable[[Any], str] = label) -> dict[Item, str]:
    """Give each item a distinct label, by counting those that repeat one."""
    seen: Counter[str] = Counter()
    found = {}
    for item in items:
        seen[text := name(item)] += 1
        found[item] = text if seen[text] == 1 else f"{text}_{seen[text]}"
    return found
