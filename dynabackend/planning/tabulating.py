"""Multiplies a table by a matrix before an index picks its rows, where it picks each many times.

So `cat((x[source], x[target]), -1) @ w` is two small products and a sum of two gathers. Every
element still adds up the same terms, and is rounded to its type once.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

from dynabackend.graph.values import Computed, Read, Tensor
from dynabackend.ops.build import indices_of
from dynabackend.ops.products.gathered import Inliner, gathers, is_copy, key_of, picks_in
from dynabackend.ops.registry import LIBRARY_OPS, Context
from dynabackend.planning.contraction import Contraction
from dynabackend.planning.costs import points
from dynabackend.planning.decision import Choice, Decision, decide
from dynabackend.planning.packing import stored_before
from dynabackend_codegen.cost.estimate import LAUNCH, Work, multiplying, reading, seconds
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import Expr, IsNegative, Reduce
from dynabackend_codegen.ir.index import Index, Var, as_index, in_order
from dynabackend_codegen.ir.sizes import is_nonnegative, is_static, normal
from dynabackend_codegen.ir.traversal import Rewriter, postorder

_MOST_WRITTEN_OUT = 4  # so many other terms are added one by one
_FEWEST_PICKS = 2  # for each row of a table


def tabulate_products(tensors: Sequence[Tensor], context: Context) -> list[Decision]:
    gathered, decisions = gathers(tensors), list[Decision]()
    for found in filter(None, map(Contraction.of, tensors)):
        tensor, total = found.tensor, found.total
        is_plain = LIBRARY_OPS.get(tensor.origin.op) == "matrix_library" and len(total.over) == 1
        # Both graphs of a training step must decide alike on a product that each computes.
        is_plain &= not tensor.origin.replicated or is_static(tensor.type.numel)
        if is_plain and total.dtype.is_float and context.machine(tensor.device).fewest_tasks > 1:
            sides = (n for n, read in enumerate(found.operands) if read.tensor in gathered)
            tried = (_tabulate(found, side, gathered, context) for side in sides)
            decisions += itertools.islice(filter(None, tried), 1)
    return decisions


def _tabulate(
    found: Contraction, side: int, gathered: set[Tensor], context: Context
) -> Decision | None:
    tensor, env, machine = found.tensor, context.env, context.machine(found.tensor.device)
    node, operand = tensor.origin, found.operands[side]
    inliner, is_whole = Inliner(node.epoch), lambda x: x.type.numel == operand.tensor.type.numel
    factor = inliner.all(found.total.args[side], lambda x: x in gathered and is_whole(x))
    sums: list[tuple[Reduce, dict[Var, Index]]] = []  # each with where its table is read
    options = {Choice.INLINE: Work(), Choice.TABLES: Work()}
    for term, start in _stretches(factor, *found.total.over):
        at = Rewriter({found.total.over[0]: term.index + start})
        other = at.expr(found.total.args[1 - side])
        own = inliner.all(at.expr(factor), lambda x: x in gathered or is_copy(x))
        picks = [x for x in picks_in(own) if x.free.isdisjoint({term, *other.free})]
        key, group, by_group = key_of(picks, [own])
        before, after = (
            Reduce(reducers.DOT, (term,), (x, other), False) for x in (own, by_group.expr(own))
        )
        size, table = points(env, before.free), points(env, after.free)
        if picks and table * _FEWEST_PICKS <= size:
            sums.append((after, dict(zip(group, key, strict=True))))
            length, passing = env.estimate(term.extent), reading(table * before.dtype.itemsize)
            options[Choice.INLINE] += multiplying(size * length, operand.dtype)
            options[Choice.TABLES] += multiplying(table * length, operand.dtype) + LAUNCH
            options[Choice.TABLES] += passing * (2 + size / max(table, 1))
        else:
            # Any other stretch stays as the program has made it, since it may have been rounded.
            rest = at.expr(inliner.all(found.total.args[side], lambda x: is_whole(x) and _joins(x)))
            sums.append((Reduce(reducers.DOT, (term,), (rest, other), False), {}))
    if not any(places for _, places in sums):
        return None
    costs: dict[Choice, float | str] = {c: seconds(work, machine) for c, work in options.items()}
    decision = decide(node, f"tables.{node.name}", costs, context.policy)
    if decision.choice is not Choice.TABLES:
        return None
    parts = (_part(tensor, total, side, places) for total, places in sums)
    tensor.define(functools.reduce(operator.add, parts))
    return decision


def _joins(tensor: Computed) -> bool:
    """Return whether a tensor is a concatenation, or one converted to another type."""
    if any(isinstance(node, IsNegative) for node in tensor.nodes):
        return True
    return len(tensor.reads) == 1 and tensor.body is tensor.reads[0].to(tensor.element)


def _stretches(factor: Expr, term: Var) -> Iterator[tuple[Var, Index]]:
    """Yield a variable and a start for each range of the terms that one piece of a `cat` gives."""
    tests = (x.index for x in postorder([factor]) if isinstance(x, IsNegative))
    edges = [*{normal(-x.offset) for x in tests if x.terms == ((term, 1),)} - {0, term.extent}]
    inner = sorted(edges, key=lambda x: sum(is_nonnegative(x - y) for y in edges))
    edges = [0, *inner, term.extent]
    if not all(is_nonnegative(end - start) for start, end in itertools.pairwise(edges)):
        edges = [0, term.extent]
    return ((Var(end - start), as_index(start)) for start, end in itertools.pairwise(edges))


def _part(user: Computed, total: Reduce, side: int, places: dict[Var, Index]) -> Expr:
    """Return a sum's value for `user`, as an element of a tensor of its own."""
    (term,), is_fixed = total.over, user.origin.replicated
    if is_static(term.extent) and term.extent <= (1 if places else _MOST_WRITTEN_OUT):
        steps = (Rewriter({term: as_index(n)} | places) for n in range(term.extent))
        terms = (step.expr(total.args[0] * total.args[1]) for step in steps)
        return functools.reduce(operator.add, terms)

    stored = lambda value, over: stored_before(user, value, over).at(indices_of(over))

    factors = list(total.args)
    if sum(isinstance(x, Read) for x in postorder(factors[:1])) > 1:
        factors[0] = stored(factors[0], in_order(factors[0].free))
    ordered = tuple(factors[:: -1 if side else 1])
    over = [*places, *(var for var in user.over if var in total.free)]
    return Rewriter(places).expr(stored(Reduce(total.reducer, (term,), ordered, is_fixed), over))
