"""Turns updates of a few elements into writes of just those, so that they can be made in place."""

from __future__ import annotations

from collections.abc import Sequence

from dynabackend.graph.graph import Graph, Mutation, sources_of
from dynabackend.graph.values import Assembled, Computed, Tensor, Update, View, original
from dynabackend.ops.build import whole_write
from dynabackend.ops.movement.joining import Joined
from dynabackend.ops.registry import Context
from dynabackend.planning.costs import nbytes, points
from dynabackend.planning.decision import Choice, Decision, decide
from dynabackend.planning.findings import Analysis
from dynabackend_codegen.cost.estimate import LAUNCH, Work, round_trip, seconds

# A formula fuses with its readers. After so many updates in a row, it no longer pays.
_LONGEST_CHAIN_OF_FORMULAS = 4
_TESTING = 8  # in simple instructions, to find whether a place is among those that are updated
_LONG_RUN = 256  # pieces that take turns more often than this would share pages and cache lines
SMALL_SHARE = 4  # an update is small if its tensor is at least this many times as large


def make_patches(graph: Graph, tensors: Sequence[Tensor], context: Context) -> list[Decision]:
    """Redefine each small update that is part of a chain, or that an input ends up with."""
    under = {t: source for t in tensors if t.update and (source := _patched_tensor(t, t.update))}
    if not under:
        return []
    for number, mutation in enumerate(graph.mutations):
        value, returned = original(mutation.value), graph.returned
        is_taken = value in returned or any(each.value is value for each in graph.mutations)
        if value in under and not is_taken:
            graph.mutations[number] = Mutation(mutation.target, value)
    roots, lengths = dict[Tensor, Tensor](), dict[Tensor, int]()
    for tensor, source in under.items():
        roots[tensor] = roots.get(source, source)
        lengths[roots[tensor]] = lengths.get(roots[tensor], 0) + 1
    mutated = {mutation.target for mutation in graph.mutations}
    decisions = []
    for tensor, source in under.items():
        assert tensor.update is not None
        root, writes = roots[tensor], tensor.update.writes
        if isinstance(tensor, Computed):
            machine, share = context.machine(tensor.device), 1 / lengths[root]
            changed = sum(points(tensor.env, x.over) for x in writes) * tensor.dtype.itemsize
            copies = root in mutated or lengths[root] > _LONGEST_CHAIN_OF_FORMULAS
            whole = round_trip(nbytes(tensor))
            patch = round_trip(changed) * SMALL_SHARE + whole * ((root not in mutated) * share)
            inline = whole * copies
            if tensor in graph.returned and not (copies or source.reads):
                # Either way it is a plain copy, which a formula slows by testing every place.
                inline, patch = whole + Work(tensor.estimated_numel * _TESTING), patch + LAUNCH
            options = {
                Choice.INLINE: seconds(inline, machine),
                Choice.PATCH: seconds(patch, machine),
            }
            decisions.append(decide(tensor, f"patch.{tensor.origin.name}", options, context.policy))
            if decisions[-1].choice is not Choice.PATCH:
                continue
        tensor.update = Update(source, writes)
        copy = whole_write(tensor.type, tensor.env, source.at)
        tensor.become(Assembled(tensor.env, tensor.type, [copy, *writes]))
    return decisions


def copy_pieces(found: Analysis) -> None:
    """Write a concatenation piece by piece, where it only copies from memory to memory.

    Its formula would try every piece for every element.
    """
    for tensor in found.tensors:
        if isinstance(tensor, Joined) and tensor in found.required:
            machine, sources = found.context.machine(tensor.device), sources_of(tensor)
            is_copy = all(x in found.required or not isinstance(x, Computed) for x in sources)
            is_large = tensor.estimated_numel > machine.serial_points * len(sources)
            is_dear = machine.joined_tensors  # each write is then a launch
            if is_copy and is_large and tensor.shortest_run >= _LONG_RUN and not is_dear:
                tensor.become(Assembled(tensor.env, tensor.type, tensor.as_writes()))


def _patched_tensor(tensor: Tensor, update: Update) -> Tensor | None:
    """Return the tensor that `tensor` is a whole copy of, but for some writes."""
    source = original(update.under)
    is_whole = not isinstance(source, View) and update.under.base.shape == source.shape
    return source if is_whole and 0 not in tensor.shape and original(tensor) is tensor else None
