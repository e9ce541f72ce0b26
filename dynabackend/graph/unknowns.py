"""Finds the run-time sizes and scalars that a tensor's definition needs."""

from __future__ import annotations

from dynabackend.graph.values import Tensor, writes_of
from dynabackend_codegen.ir.expr import Argument


def unknowns_in(tensor: Tensor) -> list[str]:
    """Return the names of the run-time sizes and scalars that the tensor's definition uses."""
    writes = writes_of(tensor)
    loops = [var for group in (tensor.reductions, writes) for each in group for var in each.over]
    sizes = [*tensor.shape, *(var.extent for var in loops)]
    indices = [index for node in tensor.nodes for index in node.indices]
    indices += [index for write in writes for index in write.at]
    for quotient in [quotient for index in indices for quotient in index.quotients()]:
        indices.append(quotient.dividend)
        sizes.append(quotient.divisor)
    for index in indices:
        sizes += [index.offset, *(coefficient for _, coefficient in index.terms)]
    names = {s.name for size in sizes if type(size) is not int for s in size.free_symbols}
    return sorted(names.union(node.name for node in tensor.nodes if isinstance(node, Argument)))
