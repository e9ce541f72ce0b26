"""Checks the invariants that fusion relies on."""

from __future__ import annotations

from dynabackend.errors import CompileError
from dynabackend.graph.graph import Graph, Route, tensors_in
from dynabackend.graph.values import Computed


def verify(graph: Graph) -> Graph:
    """Check that no lowered op has a data-dependent type or an unbound variable."""
    known = set(graph.env.hints)
    for node in graph.nodes:
        if node.route is not Route.LOWERED:
            known.update(node.binds)
            continue
        for tensor in tensors_in(node.result):
            sizes = (*tensor.shape, *tensor.strides, tensor.offset)
            symbols = {s for size in sizes if type(size) is not int for s in size.free_symbols}
            if node.binds or not symbols <= known:
                raise CompileError(f"the type of {node.name}, {tensor.type}, depends on its data")
            if isinstance(tensor, Computed) and not tensor.body.free.issubset(tensor.over):
                raise CompileError(f"the formula of {node.name} has a variable that nothing binds")
    return graph
