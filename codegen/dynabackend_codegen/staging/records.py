"""Finds accesses that lie side by side, as the elements of one small matrix in a batch do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from dynabackend_codegen.ir.expr import TRUE, Expr, Load
from dynabackend_codegen.ir.kernel import Nest, Store, StoreMode
from dynabackend_codegen.ir.sizes import is_static

Access = TypeVar("Access", Load, Store)

_WIDEST_GAP = 4  # between two loads that still share a block


def plain_loads(nodes: Iterable[Expr]) -> list[Load]:
    return [node for node in nodes if isinstance(node, Load) and node.mask is TRUE]


def records(accesses: Iterable[Access]) -> list[dict[int, Access]]:
    """Group the accesses that differ only by small offsets. Each group is in their order."""
    groups: dict[Any, dict[int, Access]] = {}
    for access in accesses:
        offset = access.index.offset  # a fraction, for a word that is not aligned
        field = offset if is_static(offset) else int(offset.as_coeff_Add()[0] // 1)
        is_once = not isinstance(access, Store) or access.mode is StoreMode.ONCE
        if is_once and not access.index.values:
            key = access.buffer, access.index.terms, offset - field, getattr(access, "over", None)
            groups.setdefault(key, {})[field] = access
    runs: list[dict[int, Access]] = []
    for group in (group for group in groups.values() if len(group) > 1):
        for number, (field, access) in enumerate(sorted(group.items())):
            if not number or field - max(runs[-1]) > (_WIDEST_GAP if type(access) is Load else 1):
                runs.append({})
            runs[-1][field] = access
    return [run for run in runs if len(run) > 2 or (len(run) == 2 and max(run) - min(run) == 1)]


def fields_of(nest: Nest) -> set[Load | Store]:
    """Return the accesses to records that are long enough to be moved as blocks."""
    runs: list[dict[int, Any]] = [*records(plain_loads(nest.loads)), *records(nest.stores)]
    return {x for run in runs if len(run) > 2 for x in run.values()}
