"""Says how to pickle kernel IR, which a GPU kernel keeps in order to serve other sizes."""

from __future__ import annotations

from typing import Any

from dynabackend.caching.names import NotStorable, find
from dynabackend_codegen.choices import Choices
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.interning import Interned
from dynabackend_codegen.ir.prims import PRIMS, Prim
from dynabackend_codegen.ir.state import Reducer

Recipe = tuple[Any, tuple[Any, ...]]  # a function and its arguments


def is_node(value: Any) -> bool:
    return type(value) is Var or type(type(value)) is Interned


def node_recipe(node: Any) -> Recipe:
    """It refers only to nodes with lower serials. Indices are sorted by those, so order matters."""
    if type(node) is Var:
        return Var, (node.extent, node.name, node.limit)
    return type(node), tuple(getattr(node, name) for name in node.__match_args__)


def recipe(value: Any) -> Recipe | None:
    """Return how to get a row of one of the IR's tables, or a schedule's choices."""
    if isinstance(value, Prim):
        return _prim, (value.name,)
    if isinstance(value, Choices):
        return Choices, (value.policy, value.prefix, value.made)
    return _reducer_recipe(value) if isinstance(value, Reducer) else None


def _prim(name: str) -> Prim:
    return PRIMS[name]


def _reducer_recipe(reducer: Reducer) -> Recipe:
    for name, row in vars(reducers).items():
        if row is reducer:
            return find, (f"{reducers.__name__}:{name}",)
    if reducer.origin is None or reducer.origin[0](*reducer.origin[1]) is not reducer:
        raise NotStorable(f"the reducer {reducer} is made at run time")
    return reducer.origin
