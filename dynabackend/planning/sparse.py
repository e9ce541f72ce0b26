"""Sends the gradient of `topk` through the chosen elements only.

That gradient is a matrix of zeros with a few entries in each row. Where all that is made of it
keeps those zeros and ends in sums, each sum needs only the entries. But eager multiplies the zeros
too, and gets NaN where they meet an infinity. So the terms that would be NaN are counted, which for
a matrix product takes linear time, and a sum is NaN if any of them is not a chosen one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dynabackend.graph.values import Assembled, Computed, Read, Tensor, Update, Write
from dynabackend.ops.build import indices_of, whole_write
from dynabackend.ops.reduction.ranking import Selected
from dynabackend.planning.costs import points
from dynabackend.planning.decision import Choice, Decision, decide
from dynabackend.planning.findings import Analysis
from dynabackend.planning.packing import placed_before, stored_before
from dynabackend_codegen.cost.estimate import Work, seconds
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.arrangements import PLACED
from dynabackend_codegen.ir.expr import TRUE, Apply, Const, Expr, Reduce, const, position, where
from dynabackend_codegen.ir.index import Var, in_order
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.sizes import product
from dynabackend_codegen.ir.traversal import Rewriter, postorder

_ENTRY_COST = 20  # a gather and a scatter, in simple vector instructions


@dataclass(frozen=True)
class _Sum:
    tensor: Computed
    over: tuple[Var, ...]
    term: Expr
    read: Read  # of the selection, by plain variables


def follow_selections(found: Analysis) -> list[Decision]:
    """Redefine the sums that each selection's gradient ends in, where that is possible and pays."""
    decisions, context = [], found.context
    for selected in [tensor for tensor in found.tensors if isinstance(tensor, Selected)]:
        machine, sums = context.machine(selected.device), _sums_of(selected, found)
        terms = sum(points(x.tensor.env, (*x.tensor.over, *x.over)) for x in sums or ())
        share = selected.values.estimated_numel / max(selected.estimated_numel, 1)
        each = selected.count if selected.is_compared else PLACED.cost
        dense = selected.estimated_numel * each + terms
        options: dict[Choice, float | str] = {
            Choice.INLINE: seconds(Work(dense), machine),
            Choice.SPARSE: seconds(Work(terms * share * _ENTRY_COST, launches=2), machine),
        }
        if sums is None:
            options[Choice.SPARSE] = "more than sums of multiples is made of it"
        elif machine.writes_race and torch.are_deterministic_algorithms_enabled():
            options[Choice.SPARSE] = "its scatter would add in no fixed order"
        decision = decide(selected, f"sparse.{selected.origin.name}", options, context.policy)
        if sums and decision.choice is Choice.SPARSE:
            decisions.append(decision)
            for total in sums:
                _visit_entries(total, selected)
    return decisions


def _sums_of(selected: Selected, found: Analysis) -> list[_Sum] | None:
    """Return the sums along the selection's dims that all of its uses end in, if they all do."""
    bodies: dict[Tensor, Expr] = {selected: selected.at(indices_of(selected.over))}

    def inlined(node: Expr) -> Expr:
        if not isinstance(node, Read) or node.tensor not in bodies or node.mask is not TRUE:
            return node
        assert isinstance(node.tensor, Computed)
        return node.tensor.formula_at(node.at, bodies[node.tensor])

    sums = []
    for tensor in found.tensors:
        if not any(read.tensor in bodies for read in tensor.reads):
            continue
        if not isinstance(tensor, Computed) or tensor.origin.epoch != selected.origin.epoch:
            return None
        body = Rewriter(after=inlined).expr(tensor.body)
        read, *others = (x for x in postorder([body]) if isinstance(x, Read) and x.tensor in bodies)
        is_plain = read.tensor is selected and read.mask is TRUE and _has_own_variables(read)
        if others or not is_plain or not _keeps_zeros(body, read):
            return None
        if read.free <= body.free:
            bodies[tensor] = body
        elif isinstance(body, Reduce) and read.free <= body.free.union(body.over):
            sums.append(_Sum(tensor, body.over, body.reducer.lift(*body.args)[0], read))
        else:
            return None
    return sums if bodies.keys().isdisjoint(found.required) else None


def _has_own_variables(read: Read) -> bool:
    """Return whether each dim is walked from end to end by a variable of its own."""
    dims = [(at, size) for at, size in zip(read.at, read.tensor.shape, strict=True) if size != 1]
    walks = ([var.extent for var in at.digits() or ()] == [size] for at, size in dims)
    return all(walks) and len(read.free) == len(dims)


def _keeps_zeros(body: Expr, read: Read) -> bool:
    """Return whether `body` is zero or NaN wherever `read` is zero."""
    zeros: set[Expr] = {read}
    for node in postorder([body]):
        known = [x in zeros for x in node.operands]
        match node:
            case Const(value=0):
                zeros.add(node)
            case Apply(prims.MUL) | Reduce(reducers.DOT | reducers.SUM) if any(known):
                zeros.add(node)
            case Apply(prims.DIV | prims.NEG | prims.CAST) if known[0]:
                zeros.add(node)
            case Apply(prims.ADD | prims.SUB | prims.SELECT) if all(known[-2:]):
                zeros.add(node)
    return body in zeros and body.dtype.is_float


def _visit_entries(total: _Sum, selected: Selected) -> None:
    tensor, read, dtype = total.tensor, total.read, total.term.dtype
    (along,), rank = read.at[selected.dim].free, Var(selected.count)
    place, value = selected.entry(read.at, rank.index)
    empty = Rewriter(replaced={read: const(0, read.dtype)}).expr(total.term)
    spoils = empty.ne(empty).to(dtype)
    count = _summed(total.over, spoils)
    kept = in_order(count.free)
    spoilt = stored_before(tensor, count, kept).at(indices_of(kept))
    entry = Rewriter({along: place}, replaced={read: value}).expr(total.term)
    entry_spoils = Rewriter({along: place}).expr(spoils)
    over = tuple(rank if var is along else var for var in total.over)

    def unless_spoilt(count: Expr) -> Expr:
        return where(count > 0, const(math.nan, dtype), 0)

    if along in total.over:
        others = spoilt - _summed(over, entry_spoils)
        tensor.define(_summed(over, entry) + unless_spoilt(others))
        return
    at = tuple(place if var is along else var.index for var in tensor.over)
    loops = (*over, rank, *(var for var in tensor.over if var is not along))

    def scattered(first: Expr, term: Expr) -> Assembled:
        start = whole_write(tensor.type, tensor.env, lambda at: tensor.formula_at(at, first))
        return Assembled(tensor.env, tensor.type, [start, Write(loops, at, term, StoreMode.ADD)])

    # The counts are kept where the sums will be, and are overwritten in place.
    counts = placed_before(tensor, scattered(spoilt, -entry_spoils))
    sums = scattered(unless_spoilt(counts.at(indices_of(tensor.over))), entry)
    tensor.become(sums)
    tensor.update = Update(counts, sums.writes)


def _summed(over: Sequence[Var], term: Expr) -> Expr:
    loops = tuple(var for var in over if var in term.free)
    repeats = position(product(var.extent for var in over if var not in loops)).to(term.dtype)
    return (Reduce(reducers.SUM, loops, (term,), False) if loops else term) * repeats
