"""Plans each round of a recurrence as any other graph, and makes one kernel of all their nests."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dynabackend.graph.graph import Node
from dynabackend.graph.recurrence import Place, Recurrence, Round
from dynabackend.graph.values import Tensor
from dynabackend.ops.build import whole_write
from dynabackend.ops.registry import Context
from dynabackend.planning.analysis import analyse
from dynabackend.planning.fusion.planner import form_regions
from dynabackend.planning.in_place import find_destinations
from dynabackend.planning.nests import buffer_of, nests_of, regions_by_place
from dynabackend.planning.ordering import in_running_order
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir import kernel as ir
from dynabackend_codegen.ir.expr import Buffer, Expr, Load, load, looped
from dynabackend_codegen.ir.index import dot
from dynabackend_codegen.ir.kernel import Held, Nest, Store, StoreMode
from dynabackend_codegen.ir.traversal import Rewriter
from dynabackend_codegen.passes.canonical import Invocation, canonicalize
from dynabackend_codegen.passes.unification import with_unified_axes

_ANY_SIZE = 1 << 50


def plan_recurrence(
    loop: Recurrence, context: Context
) -> tuple[Invocation | None, dict[Buffer, Tensor], list[Node]]:
    """Return the kernel if it does anything, the tensor of each buffer, and the ops in it."""
    machine = _as_one_task(context.machine(loop.device))
    options = replace(context.options, verify=False)
    context = replace(context, machine_for=lambda _: machine, options=options, is_training=False)
    state = {buffer_of(holder): held for holder, held in loop.state.items()}
    planned = [(x, each.loops) for each in loop.rounds for x in _nests(each, context, state)]
    outputs = {buffer_of(tensor): tensor.type.numel for tensor in loop.outputs}
    tensors = {buffer_of(tensor): tensor for tensor in (*loop.operands, *loop.outputs)}
    nodes = [node for each in loop.rounds for node in each.graph.nodes]
    if not any(store.buffer in outputs for nest, _ in planned for store in nest.stores):
        return None, tensors, nodes
    nests, loops = zip(*planned, strict=True)
    recurrence = ir.Recurrence(loops, state, outputs)
    return canonicalize(nests, context.env.estimates, recurrence), tensors, nodes


def _as_one_task(machine: Machine) -> Machine:
    """Return the machine as a round sees it: one processor, on which a nest starts at once."""
    return replace(
        machine,
        launch=machine.operation * 256,
        call=float(_ANY_SIZE),  # so that no library is called
        fewest_tasks=1,
        ample_tasks=1,
        serial_points=_ANY_SIZE,
        prices_aten=False,
        matrix_units=False,
        joined_tensors=0,
    )


def _nests(now: Round, context: Context, state: dict[Buffer, Held]) -> Iterator[Nest]:
    """Yield the nests of a round. Its temporaries are added to `state`."""
    graph = now.graph
    layout = form_regions(graph, analyse(graph, context), context)
    destinations = find_destinations(graph, layout, context).memory
    regions = regions_by_place(layout)
    order = in_running_order(regions)
    in_order = [region for places in order for place in places for region in regions[place]]
    nests, tensors = nests_of(in_order, destinations, context)
    own = {buffer_of(x) for x in tensors.values() if x not in now.operands.values()}
    nests = [with_unified_axes(nest, own) for nest in nests]
    for update in graph.mutations:
        if destinations.get(update.value) is not update.target and 0 not in update.value.shape:
            source = destinations.get(update.value, update.value)
            tensors[buffer_of(update.target)] = update.target
            in_place = _in_place(nests, source, update.target)
            nests = in_place or [*nests, _copy(source, update.target)]
    places = {buffer_of(x): place for x, place in now.places.items()}
    places |= {buffer_of(own): Place(outer, outer.type) for outer, own in now.operands.items()}  # type: ignore[arg-type]
    state |= {b: Held(tensor.type.numel) for b, tensor in tensors.items() if b not in places}

    def placed(node: Expr) -> Expr:
        if not (isinstance(node, Load) and (place := places.get(node.buffer))):
            return node
        return load(buffer_of(place.holder), node.index + place.offset, node.mask)

    def stored(store: Store) -> Store:
        if (place := places.get(store.buffer)) is None:
            return store
        return replace(store, buffer=buffer_of(place.holder), index=store.index + place.offset)

    for nest in (nest.rewritten(Rewriter(after=placed)) for nest in nests):
        yield Nest(tuple(map(stored, nest.stores)), nest.parallel)


def _in_place(nests: list[Nest], new: Tensor, old: Tensor) -> list[Nest] | None:
    """Have the last nest write `new` over `old`, if its loads of `old` have come to allow that."""
    *earlier, last = nests
    source, target = buffer_of(new), buffer_of(old)
    stores = [store for store in last.stores if store.buffer == source]
    updates = [store for store in last.stores if store.buffer in last.updated_in_place]
    if len(stores) != 1 or stores[0].mode is not StoreMode.ONCE:
        return None
    if (
        any(source == buffer for nest in earlier for buffer, _ in nest.accesses)
        or any(x.buffer == source for x in last.loads)
        or any(x.buffer == target and x.index is not stores[0].index for x in last.loads)
        or any(set(store.over) != set(stores[0].over) for store in updates)
    ):
        return None
    moved = (replace(s, buffer=target) if s is stores[0] else s for s in last.stores)
    return [*earlier, Nest(tuple(moved), last.parallel)]


def _copy(source: Tensor, target: Tensor) -> Nest:
    element = lambda at: load(buffer_of(source), dot(at, source.strides))
    write = whole_write(target.type, target.env, element)
    over = looped(write.over)
    return Nest((Store(buffer_of(target), dot(write.at, target.strides), write.value, over),), over)
