"""Gives the loops of a nest that walk one axis of a buffer one variable, so that they share values.

Fusion lets a reduction reuse any variable of the right extent, which for a square tensor may be
that of the other axis. It then leaves two names for one axis, and two copies of each value.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator

from dynabackend_codegen.ir.expr import Buffer, loops_of
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Nest
from dynabackend_codegen.ir.sizes import Size
from dynabackend_codegen.ir.traversal import Rewriter


def with_unified_axes(nest: Nest, buffers: Container[Buffer]) -> Nest:
    while pair := next(_twins(nest, buffers), None):
        kept, other = pair
        nest = nest.rewritten(Rewriter({other: kept.index}))
        nest = Nest(nest.stores, tuple(dict.fromkeys(nest.parallel)))
    return nest


def _twins(nest: Nest, buffers: Container[Buffer]) -> Iterator[tuple[Var, Var]]:
    """Yield the pairs of variables that walk one axis, and that no value has both of."""
    walkers: dict[tuple[Buffer, Size, Size], dict[Var, None]] = {}
    for buffer, index in nest.accesses:
        for var, step in index.terms if buffer in buffers else ():
            if isinstance(var, Var):
                walkers.setdefault((buffer, step, var.extent), {})[var] = None
    spaces = {*map(loops_of, nest.nodes), *(frozenset(store.over) for store in nest.stores)}
    for variables in walkers.values():
        for pair in itertools.combinations(variables, 2):
            if nest.scanned.isdisjoint(pair) and not any(x.issuperset(pair) for x in spaces):
                yield pair
