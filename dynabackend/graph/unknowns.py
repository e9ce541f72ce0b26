"""Finds the run-time sizes and scalars that a tensor's definition needs."""

from __future__ import annotations

from dynabackend.graph.values import Assembled, Tensor
from dynabackend_codegen.ir.expr import Argument, Reduce


def unknowns_in(tensor: Tensor) -> list[str]:
    """Return the names of the run-time sizes and scalars that the tensor's definition uses."""
    sizes = [*tensor.shape]
    indices = [index for node in tensor.nodes for index in node.indices]
    sizes += [v.extent for node in tensor.nodes if isinstance(node, Reduce) for v in node.over]
    for write in tensor.writes if isinstance(tensor, Assembled) else ():
        indices += write.at
        sizes += [var.extent for var in write.over]
    for quotient in [quotient for index in indices for quotient in index.quotients()]:
        indices.append(quotient.dividend)
        sizes.append(quotient.divisor)
    for index in indices:
        sizes += [index.offset, *(coefficient for _, coefficient in index.terms)]
    names = {s.name for size in sizes if type(size) is not int for s in size.free_symbols}
    return sorted(names.union(node.name for node in tensor.nodes if isinstance(node, Argument)))
