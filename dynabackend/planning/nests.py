"""Turns regions into nests of the kernel IR, whose buffers stand for tensors."""

from __future__ import annotations

from dynabackend.graph.values import InRange, Read, Tensor
from dynabackend.ops.registry import Context
from dynabackend.planning.fusion.planner import Layout
from dynabackend.planning.fusion.region import Region
from dynabackend.planning.matrix_units import with_routes_fixed, without_needless_disguise
from dynabackend.planning.ordering import ScheduleNode
from dynabackend_codegen.ir.expr import Buffer, Expr, load, position
from dynabackend_codegen.ir.index import dot
from dynabackend_codegen.ir.kernel import Nest, Store
from dynabackend_codegen.ir.traversal import Rewriter
from dynabackend_codegen.passes.algebra import reassociated, with_shared_squares
from dynabackend_codegen.passes.conditions import with_index_conditions


def buffer_of(tensor: Tensor) -> Buffer:
    return Buffer(f"t{tensor.serial}", tensor.element)


def regions_by_place(layout: Layout) -> dict[ScheduleNode, list[Region]]:
    regions: dict[ScheduleNode, list[Region]] = {}
    for region in layout.regions:
        regions.setdefault(region.place, []).append(region)
    return regions


def nests_of(
    regions: list[Region], destinations: dict[Tensor, Tensor], context: Context
) -> tuple[list[Nest], dict[Buffer, Tensor]]:
    """Return the nests of the regions that store anything, and the tensor of each buffer."""
    tensors: dict[Buffer, Tensor] = {}
    has_matrix_units = any(context.machine(region.device).matrix_units for region in regions)

    def locate(tensor: Tensor) -> tuple[Buffer, Tensor]:
        destination = destinations.get(tensor, tensor)
        buffer = buffer_of(destination)
        tensors[buffer] = destination
        return buffer, destination

    def to_load(node: Expr) -> Expr:
        if isinstance(node, InRange):
            return position(node.index)
        if not isinstance(node, Read):
            return without_needless_disguise(node) if has_matrix_units else node
        buffer, destination = locate(node.tensor)
        return load(buffer, dot(node.at, destination.strides), node.mask)

    nests = []
    for region in regions:
        definitions = (with_routes_fixed if has_matrix_units else dict)(region.definitions)
        resolve = Rewriter(region.renames, to_load, definitions=definitions)
        stores = []
        for tensor, write in region.writes():
            if 0 in tensor.shape or any(var.extent == 0 for var in write.over):
                continue
            buffer, destination = locate(tensor)
            index = dot([resolve.index(index) for index in write.at], destination.strides)
            value = resolve.expr(write.value)
            if write.mode.combiner or value is not load(buffer, index):
                stores.append(Store(buffer, index, value, resolve.bound(write.over), write.mode))
        if stores:
            nest = with_shared_squares(Nest(tuple(stores), resolve.bound(tuple(region.parallel))))
            nest = with_index_conditions(nest)
            nests.append(reassociated(nest) if context.options.reassociate else nest)
    return nests, tensors
