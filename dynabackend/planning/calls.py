"""Chooses between an op's lowering and a call to ATen, for ops where either may be quicker.

A lowering can lose on its own and still win, since it spares storing the tensors around it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from dynabackend.graph.graph import Node, readers_of, tensors_in
from dynabackend.graph.values import Assembled, Computed, Read, Tensor, Write, writes_of
from dynabackend.ops.movement.groups import FromMemory
from dynabackend.ops.registry import ATEN_WORK, aten
from dynabackend.planning.costs import has_long_reduction, nbytes
from dynabackend.planning.decision import Choice, Decision, decide
from dynabackend.planning.findings import Analysis, call_library
from dynabackend_codegen.cost.access import access_cost
from dynabackend_codegen.cost.estimate import CALL, LAUNCH, Work, reading, seconds
from dynabackend_codegen.cost.work import operation_cost
from dynabackend_codegen.ir.expr import TRUE, Scan, loops_of
from dynabackend_codegen.ir.index import Index, Var, dot
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.traversal import postorder

_PAIRWISE = (aten._pdist_forward.default,)
_LANES = 8  # those of the processor to which ATen's rates are fitted
_SCALAR_SHARE = 0.4  # integer arithmetic on positions runs beside the vector units
_IRREGULAR = 2.5  # strided accesses and short loops take this many times their nominal cost
_NARROW_MASK = 8  # a load of 8-bit or 16-bit elements with a mask that is not always true
_SCATTERED_WRITE = 6  # in instructions, with the read that it must wait for
_DEPENDENT = 20  # each operation of a scan waits for the one before it, on one core


def choose_calls(found: Analysis) -> list[Decision]:
    """Decide each op whose ATen kernel has a price, and that is still as it was lowered."""
    rewritten = found.tabulated | {x.origin for x in found.tensors if isinstance(x, FromMemory)}
    tensors = [x for x in found.tensors if x.origin not in rewritten]
    stored, context = found.required, found.context
    own: dict[Node, list[Computed | Assembled]] = {}
    readers = readers_of(tensors)
    for tensor in (x for x in tensors if isinstance(x, Computed | Assembled)):
        if tensor.origin.op in ATEN_WORK and context.machine(tensor.device).prices_aten:
            own.setdefault(tensor.origin, []).append(tensor)

    decisions: list[Decision] = []
    in_memory = set(stored)
    for node, made in own.items():
        results, operands = tensors_in(node.result), {x.base for x in tensors_in(node.args)}
        is_empty = not all(x.estimated_numel for x in (*results, *operands))
        work = None if is_empty else ATEN_WORK[node.op](results[0], *node.args)
        if work is None or any(x.base is not x or x.origin is not node for x in results):
            continue
        machine = context.machine(results[0].device)
        ours, theirs = Work(sum(map(_work, made))) + LAUNCH, Work(work) + CALL
        for x in {*operands, *results} - in_memory:
            if isinstance(x, Computed) and not has_long_reduction(x):
                # Beside other readers, only the write is spared, and perhaps not even that.
                is_shared = x in operands and any(each.origin is not node for each in readers[x])
                theirs += reading(nbytes(x)) * (1 if is_shared else 2) + LAUNCH
        options: dict[Choice, float | str] = {
            Choice.KERNEL: seconds(ours, machine),
            Choice.LIBRARY: seconds(theirs, machine),
        }
        if node.replicated:
            options[Choice.LIBRARY] = "it is recomputed in another graph, with the same bits"
        elif node.op in _PAIRWISE and results[0] not in stored:
            options[Choice.LIBRARY] = "it would store a value for each pair"
        elif seconds(ours, machine) < seconds(CALL * 4, machine):
            options[Choice.LIBRARY] = "it is too small to be worth a call"
        decisions.append(decide(node, f"call.{node.name}", options, context.policy))
        if decisions[-1].choice is Choice.LIBRARY:
            call_library(decisions[-1])
            in_memory |= operands
    return decisions


def _work(tensor: Computed | Assembled) -> float:
    """Estimate the work of a tensor's own kernel, with its best choice of vector lanes."""
    return sum(
        min(_write_work(tensor, write, lane) for lane in (None, *_possible_lanes(write)))
        for write in writes_of(tensor)
    )


def _possible_lanes(write: Write) -> list[Var]:
    if write.mode is StoreMode.ONCE:
        scanned = {node.along for node in postorder(write.operands) if isinstance(node, Scan)}
        return [var for var in write.over if var not in scanned]
    return [var for var in write.over if any(index is var.index for index in write.at)]


def _write_work(tensor: Tensor, write: Write, lane: Var | None) -> float:
    def steps(loops: Iterable[Var]) -> int:
        counts = ((var, tensor.env.estimate(var.extent)) for var in loops)
        return math.prod(-(-count // _LANES) if var is lane else count for var, count in counts)

    place = dot(write.at, tensor.strides)
    is_plain = write.mode is StoreMode.ONCE or (lane is not None and place.stride(lane) == 1)
    storing = _access(place, lane) + (0 if is_plain else _SCATTERED_WRITE)
    total = storing * steps(write.over)
    for node in postorder(write.operands):
        loops = loops_of(node)
        if isinstance(node, Read):
            cost = _access(dot(node.at, node.tensor.strides), lane if lane in loops else None)
            cost += _NARROW_MASK * (node.mask is not TRUE and node.dtype.itemsize < 4)
        elif isinstance(node, Scan):
            cost = node.reducer.cost * _DEPENDENT
        else:
            cost = operation_cost(node)
        cost *= 1 if loops.issubset(write.over) else _IRREGULAR
        total += cost * steps(loops) * (1 if lane is None or lane in loops else _SCALAR_SHARE)
    return total * _LANES


def _access(index: Index, lane: Var | None) -> float:
    cost = access_cost(index, lane)
    return cost if cost == 1 else cost * _IRREGULAR
